//! Blocks that wait for a list of fences.
//!
//! Nothing orders such fences, so each must be asked by itself. A block that is not ready is asked
//! about half as often from then on. So the cost for each grows only with the logarithm of its wait,
//! and thousands on a stalled queue do not hide one on a running queue.

use std::collections::BTreeMap;

use crate::map::BlockRef;
use crate::order::{Ticket, Tickets};

pub(super) struct Held {
    pub(super) block: BlockRef,
    pub(super) tickets: Tickets,
    /// For how many ticks it was last left alone.
    delay: u64,
}

impl Held {
    pub(super) fn new(block: BlockRef, tickets: Tickets) -> Self {
        Self { block, tickets, delay: 0 }
    }

    pub(super) fn is_complete(&self) -> bool {
        self.tickets.iter().all(Ticket::is_complete)
    }
}

#[derive(Default)]
pub(super) struct HeldBlocks {
    /// By the tick at which each is due, and then in the order in which they came.
    queue: BTreeMap<(u64, u64), Held>,
    tick: u64,
    count: u64,
}

impl HeldBlocks {
    pub(super) fn push(&mut self, mut held: Held) {
        held.delay = (2 * held.delay).clamp(1, u32::MAX.into());
        self.count += 1;
        self.queue.insert((self.tick + held.delay, self.count), held);
    }

    pub(super) fn tick(&mut self) {
        self.tick += 1;
    }

    /// The block that is due first, unless that is not due yet and `only_if_due`.
    pub(super) fn pop(&mut self, only_if_due: bool) -> Option<Held> {
        let first = self.queue.first_entry()?;
        (!only_if_due || first.key().0 <= self.tick).then(|| first.remove())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Held> {
        self.queue.values()
    }
}
