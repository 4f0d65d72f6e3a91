//! A heap, with hints about the threads that share it. Only speed and sizes depend on those, so
//! loom need not see them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::heap::{Heap, SharedHeap};
use crate::contract::span::Growth;
use crate::sync::{Lock, Tenancy};

pub(crate) struct Slot {
    pub(super) heap: SharedHeap,
    /// Of the thread that has placed a span there last, other than as a guest.
    pub(super) tenancy: Tenancy,
    /// The bytes in use that guests may fill it up to.
    guest_level: AtomicUsize,
    /// Whether a thread is getting it a region.
    is_growing: AtomicBool,
}

impl Slot {
    pub(super) fn new(heap: Heap) -> Self {
        let (tenancy, guest_level, is_growing) = Default::default();
        Self { heap: Lock::new(heap), tenancy, guest_level, is_growing }
    }

    pub(crate) fn has_other_tenant(&self) -> bool {
        self.tenancy.is_anothers()
    }

    /// Notes that a thread leaves for a rival. Its share of the heap will empty, and must not be
    /// got from the provider a second time. The margin is for the tenant's own ups and downs.
    pub(super) fn note_parting(&self, heap: &Heap) {
        self.guest_level.store(heap.in_use - heap.in_use / 16, Relaxed);
    }

    /// Whether `bytes` fit in what such threads have given back.
    pub(super) fn has_vacated(&self, bytes: usize) -> bool {
        let level = self.guest_level.load(Relaxed).checked_sub(bytes);
        level.is_some_and(|level| self.heap.lock().in_use <= level)
    }

    /// Runs `grow`. While another thread is getting the heap a region, with room to spare, `growth`
    /// is cut to its minimum.
    pub(crate) fn growing<T>(&self, growth: Growth, grow: impl FnOnce(Growth) -> T) -> T {
        if self.is_growing.swap(true, Relaxed) {
            return grow(growth.with_preferred(growth.minimum));
        }
        let grown = grow(growth);
        self.is_growing.store(false, Relaxed);
        grown
    }
}
