//! Read sections that never wait and write only to their own thread's cache line.

use super::helpers::{Padded, boxed_array};
use super::lock::{Guard, Lock};
use super::shim::scaled;
use super::{kind, thread};

const SLOTS: usize = scaled(64, 2);

type Slot<Hint> = Padded<Lock<Option<Hint>, { kind::KEYS }>>;

/// Tells a writer when nobody can still be reading what it has unlinked. Each slot has a hint, in
/// which a reader can leave what it found for its next section.
pub(crate) struct Readers<Hint> {
    slots: Box<[Slot<Hint>; SLOTS]>,
}

impl<Hint> Readers<Hint> {
    pub(crate) fn new() -> Self {
        Self { slots: boxed_array(Padded::default) }
    }

    /// Starts a read section, or returns `None` if this thread's slot is taken.
    #[inline]
    pub(crate) fn enter(&self) -> Option<Guard<'_, Option<Hint>>> {
        self.slots[thread::slot() % SLOTS].try_lock()
    }

    /// Starts a read section if this thread's slot is biased to it.
    #[inline(always)]
    pub(crate) fn enter_biased(&self) -> Option<Guard<'_, Option<Hint>>> {
        self.slots[thread::slot() % SLOTS].enter_biased()
    }

    /// Waits for the sections in progress to end, and clears their hints. Later ones see the
    /// caller's earlier writes.
    pub(crate) fn wait_for_all(&self) {
        for slot in self.slots.iter() {
            *slot.lock() = None;
        }
    }
}
