//! Pairs frees with allocations, whatever the format.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::clock::Clock;
use super::events::{Event, Growth, Kind, Log, Other};
use super::growable::Growables;

#[derive(Default)]
pub struct Builder {
    pub log: Log,
    /// The allocation of each live pointer.
    live: HashMap<u64, Event>,
    live_bytes: usize,
    /// How many allocations of no bytes each pointer stands for.
    empty: HashMap<u64, usize>,
    vacant_slots: Vec<u32>,
    growables: Growables,
    clock: Clock,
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
        self.log.events.push(event);
        self.log.calls += 1;
        self.log.slots = self.log.slots.max(self.live.len());
        self.add_live(event.size)
    }

    /// Counts the bytes of the latest event.
    fn add_live(&mut self, bytes: usize) -> Result<()> {
        self.live_bytes = (self.live_bytes.checked_add(bytes))
            .context("the live blocks add up to more than 64 bits can count")?;
        if self.live_bytes > self.log.peak_live {
            (self.log.peak_live, self.log.events_to_peak) =
                (self.live_bytes, self.log.events.len());
        }
        Ok(())
    }

    /// Adds a row of a growable block.
    pub fn grow(&mut self, action: &str, pointer: u64, event: Event) -> Result<()> {
        let (number, growth, size) = self.growables.follow(action, pointer, event.size)?;
        self.other(Other::Growable(number, growth), Event { size, ..event });
        match growth {
            Growth::Reserve => {}
            Growth::Commit(_) => self.add_live(size)?,
            Growth::Decommit(_) | Growth::Unreserve => self.live_bytes -= size,
        }
        Ok(())
    }

    /// Notes the time of the row at `line`, ahead of its events.
    pub fn tick(&mut self, time: Duration, line: usize) {
        if let Some(now) = self.clock.see(time) {
            self.other(Other::Clock(now), Event::at(line));
        }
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
        ensure!(self.log.peak_live > 0, "there is no allocation to replay");
        let length = self.log.events.len();
        let mut live: Vec<_> =
            self.live.iter().map(|(&pointer, &event)| (event, pointer)).collect();
        live.sort_unstable_by_key(|&(event, pointer)| (event.line, pointer));
        self.log
            .events
            .extend(live.into_iter().map(|(event, _)| Event { kind: Kind::Free, ..event }));
        for (number, event) in self.growables.left().collect::<Vec<_>>() {
            self.other(Other::Growable(number, Growth::Unreserve), event);
        }
        let (ending, duration) = (self.log.events.split_off(length), self.clock.duration());
        Ok(Log { ending, duration, streams: self.streams.len(), ..self.log })
    }
}
