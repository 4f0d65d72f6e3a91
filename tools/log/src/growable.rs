//! The rows of growable blocks.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::events::{Event, Growth};

pub const ACTIONS: [&str; 4] = ["reserve", "commit", "decommit", "unreserve"];

struct Block {
    number: u32,
    capacity: usize,
    committed: usize,
}

/// The blocks that exist, by address.
#[derive(Default)]
pub struct Growables {
    blocks: BTreeMap<u64, Block>,
    count: u32,
}

impl Growables {
    /// Returns the block's number, what happens to it, and the size for the event.
    pub fn follow(
        &mut self,
        action: &str,
        pointer: u64,
        size: usize,
    ) -> Result<(u32, Growth, usize)> {
        if action == "reserve" {
            let block = Block { number: self.count, capacity: size, committed: 0 };
            ensure!(
                self.blocks.insert(pointer, block).is_none(),
                "{pointer:#x} is reserved already"
            );
            self.count += 1;
            return Ok((self.count - 1, Growth::Reserve, size));
        }
        let fits = |offset: u64, block: &Block| {
            (offset as usize).checked_add(size).is_some_and(|end| end <= block.capacity)
        };
        let (&base, block) = (self.blocks.range_mut(..=pointer).next_back())
            .filter(|(base, block)| fits(pointer - **base, block))
            .with_context(|| format!("no earlier row reserves the {size} bytes at {pointer:#x}"))?;
        let (number, offset) = (block.number, (pointer - base) as usize);
        let (growth, committed) = match action {
            "commit" => (Growth::Commit(offset), block.committed.checked_add(size)),
            "decommit" => (Growth::Decommit(offset), block.committed.checked_sub(size)),
            _ => {
                let committed = block.committed;
                self.blocks.remove(&base);
                return Ok((number, Growth::Unreserve, committed));
            }
        };
        block.committed = (committed.filter(|&bytes| bytes <= block.capacity))
            .with_context(|| format!("the earlier rows leave no {size} bytes to {action}"))?;
        Ok((number, growth, size))
    }

    /// The number of each block that is left, and the event that ends it.
    pub fn left(&self) -> impl Iterator<Item = (u32, Event)> {
        self.blocks
            .values()
            .map(|block| (block.number, Event { size: block.committed, ..Event::at(0) }))
    }
}
