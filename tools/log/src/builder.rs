//! Pairs frees with allocations, whatever the format.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, bail, ensure};

use super::events::{Event, Kind, Log, Other};

#[derive(Default)]
pub struct Builder {
    pub log: Log,
    /// The allocation of each live pointer.
    live: HashMap<u64, Event>,
    live_bytes: usize,
    /// How many allocations of no bytes each pointer stands for.
    empty: HashMap<u64, usize>,
    vacant_slots: Vec<u32>,
    /// By handle and, for a handle that means another stream on each thread, by thread.
    streams: HashMap<(u64, Option<String>), u32>,
}

impl Builder {
    fn is_live(&self, pointer: u64) -> bool {
        self.live.contains_key(&pointer)
    }

    pub fn allocate(&mut self, pointer: u64, event: Event) -> Result<()> {
        if event.size == 0 {
            self.log.skipped.zero_sizes += 1;
            *self.empty.entry(pointer).or_default() += 1;
            return Ok(());
        }
        if pointer == 0 {
            self.log.skipped.failed_allocations += 1;
            return Ok(());
        }
        let slot = self.vacant_slots.pop().unwrap_or(self.live.len() as u32);
        let event = Event { slot, kind: Kind::Allocate, ..event };
        if let Some(earlier) = self.live.insert(pointer, event) {
            let (unit, line) = (self.log.unit(), earlier.line);
            bail!(
                "{pointer:#x} is allocated again, but its block from {unit} {line} was never freed"
            );
        }
        self.live_bytes = self
            .live_bytes
            .checked_add(event.size)
            .context("the live blocks add up to more than 64 bits can count")?;
        self.log.events.push(event);
        self.log.calls += 1;
        self.log.slots = self.log.slots.max(self.live.len());
        if self.live_bytes > self.log.peak_live {
            (self.log.peak_live, self.log.events_to_peak) =
                (self.live_bytes, self.log.events.len());
        }
        Ok(())
    }

    /// Whether a free, which need not repeat its size, is of a live block. If not, it is counted.
    pub fn accepts_free(&mut self, pointer: u64, size: Option<usize>) -> bool {
        let may_be_empty = size == Some(0) || !self.is_live(pointer);
        if may_be_empty && let Entry::Occupied(mut count) = self.empty.entry(pointer) {
            self.log.skipped.zero_sizes += 1;
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        } else if self.is_live(pointer) {
            return true;
        } else if pointer == 0 || size == Some(0) {
            self.log.skipped.zero_sizes += 1;
        } else {
            self.log.skipped.unmatched_frees += 1;
        }
        false
    }

    pub fn free(&mut self, pointer: u64, Event { stream, line, .. }: Event) {
        let Some(allocation) = self.live.remove(&pointer) else { return };
        self.live_bytes -= allocation.size;
        self.vacant_slots.push(allocation.slot);
        self.log.events.push(Event { stream, line, kind: Kind::Free, ..allocation });
        self.log.calls += 1;
    }

    pub fn other(&mut self, other: Other, event: Event) {
        self.log.events.push(Event {
            slot: self.log.others.len() as u32,
            kind: Kind::Other,
            ..event
        });
        self.log.others.push(other);
    }

    pub fn stream(&mut self, handle: u64, thread: Option<&str>) -> u32 {
        let next = self.streams.len() as u32;
        *self.streams.entry((handle, thread.map(String::from))).or_insert(next)
    }

    pub fn finish(mut self) -> Result<Log> {
        // A manager's figures are read before it ends.
        let is_ending = |event: &mut Event| {
            use Other::*;
            event.kind == Kind::Other
                && matches!(
                    self.log.others[event.slot as usize],
                    Close | Retire | Progress { .. } | Signal(_) | Clock(_)
                )
        };
        while self.log.events.pop_if(is_ending).is_some() {}
        ensure!(self.log.calls > 0, "there is no allocation to replay");
        Ok(Log { streams: self.streams.len(), ..self.log })
    }
}
