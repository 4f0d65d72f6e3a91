//! A pickle as plain data. Nothing in it is run.

use std::cell::Cell;

use anyhow::{Context, Result, anyhow};
use pickled::{DeOptions, HashableValue, Value};

use super::opcodes::{CUT, plain_data};

pub fn is_pickle(start: &[u8]) -> bool {
    matches!(start, [0x80, 2..=5, ..])
}

/// Calls `visit` with the pickle's value.
pub fn read<T: Send>(bytes: &[u8], visit: impl FnOnce(Node<'_>) -> Result<T> + Send) -> Result<T> {
    let parse = || {
        let value = pickled::value_from_slice(&plain_data(bytes)?, DeOptions::new());
        let value =
            value.map_err(|error| anyhow!("{CUT}: {}", error.to_string().escape_debug()))?;
        visit(Node { value, items_left: &Cell::new(4 * bytes.len()) })
    };
    // The crate recurses as deep as the values are nested, and each level takes a byte or more.
    let stack = (8 << 20) + bytes.len().min(1 << 20) * 256;
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(stack).spawn_scoped(scope, parse)?;
        thread.join().map_err(|_| anyhow!("the pickle is damaged"))?
    })
}

#[derive(Clone)]
pub struct Node<'a> {
    value: Value,
    /// A pickle can name one long list over and over, in two bytes each time.
    items_left: &'a Cell<usize>,
}

impl Node<'_> {
    fn get(&self, key: &str) -> Option<Value> {
        let Value::Dict(entries) = &self.value else { return None };
        let is_key = |other: &HashableValue| matches!(other, HashableValue::String(text) if text.inner() == key);
        // A dictionary of a snapshot has a dozen or so.
        entries
            .inner()
            .iter()
            .take(256)
            .find(|(other, _)| is_key(other))
            .map(|(_, value)| value.clone())
    }

    /// The items of a list, or none of anything else.
    pub fn items(&self) -> Result<Vec<Self>> {
        let Value::List(items) = &self.value else { return Ok(Vec::new()) };
        let left = self.items_left.get().checked_sub(items.inner().len());
        self.items_left.set(left.context("the pickle names more items than it has bytes")?);
        Ok(items.inner().iter().map(|value| Self { value: value.clone(), ..*self }).collect())
    }

    /// `None` if there is no such key.
    pub fn items_of(&self, key: &str) -> Result<Option<Vec<Self>>> {
        self.get(key).map(|value| Self { value, ..*self }.items()).transpose()
    }

    /// Empty if there is no such text.
    pub fn text(&self, key: &str) -> String {
        let Some(Value::String(text)) = self.get(key) else { return String::new() };
        text.inner().chars().take(40).collect()
    }

    pub fn number(&self, key: &str) -> Result<u64> {
        let number = match self.get(key) {
            Some(Value::I64(number)) => number.try_into().ok(),
            Some(Value::Int(number)) => (*number).try_into().ok(),
            _ => None,
        };
        number.with_context(|| format!("`{key}` is missing, or is no whole number"))
    }
}
