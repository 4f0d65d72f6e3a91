//! The slabs of one cache that have free blocks, by class.

use std::hint::select_unpredictable;

use smallvec::SmallVec;

use super::remote::Batch;
use crate::map::{BlockRef, Class, END, SpanRef};
use crate::sync::atomic::Ordering::Relaxed;

/// For each class, a doubly linked list. A full slab is on none.
pub(super) struct Bins([Option<SpanRef>; 256]);

/// Empty slabs that have left their cache.
pub(crate) type EmptySlabs = SmallVec<[SpanRef; 4]>;

/// How many of a slab's blocks are not on its free list.
#[inline]
pub(super) fn taken(slab: SpanRef) -> usize {
    usize::from(slab.slab.taken.load(Relaxed))
}

impl Bins {
    pub(super) fn new() -> Self {
        Self([None; 256])
    }

    #[inline]
    pub(super) fn first(&self, class: Class) -> Option<SpanRef> {
        self.0[usize::from(class)]
    }

    /// Makes a block of `slab`, which is the first of `class`, live.
    #[inline(always)]
    pub(super) fn pop(&mut self, class: Class, slab: SpanRef) -> BlockRef {
        // SAFETY: a slab that is listed has a free block.
        let block = unsafe { slab.block(slab.slab.first_free.load(Relaxed)) };
        let next = block.next();
        block.make_live();
        slab.slab.first_free.store(next, Relaxed);
        slab.slab.taken.store(slab.slab.taken.load(Relaxed).wrapping_add(1), Relaxed);
        // Slabs of large blocks fill up all the time, in no pattern.
        self.0[usize::from(class)] =
            select_unpredictable(next == END, slab.slab.next.get(), Some(slab));
        block
    }

    /// Puts blocks on their slab's free list, and returns whether the slab is now empty.
    #[inline(always)]
    pub(super) fn push(&mut self, batch: Batch) -> bool {
        let fields = &batch.slab.slab;
        let next = fields.first_free.load(Relaxed);
        // SAFETY: a batch is a list of its slab's blocks.
        unsafe { batch.slab.block(batch.last) }.set_next(next);
        fields.first_free.store(batch.first, Relaxed);
        let taken = fields.taken.load(Relaxed).wrapping_sub(batch.count);
        fields.taken.store(taken, Relaxed);
        if next == END {
            self.link(batch.slab);
        }
        taken == 0
    }

    /// Makes `slab`, which is on no list, the first of its class.
    #[inline(always)]
    pub(super) fn link(&mut self, slab: SpanRef) {
        let first = self.0[usize::from(slab.class())].replace(slab);
        slab.slab.next.set(first);
        // The first's `previous` is never read, so it serves where there is no other to write.
        first.unwrap_or(slab).slab.previous.set(Some(slab));
    }

    /// Takes `slab` off its list, if it is on one.
    pub(super) fn unlink(&mut self, slab: SpanRef) {
        if slab.slab.first_free.load(Relaxed) == END {
            return;
        }
        let (first, next) = (&mut self.0[usize::from(slab.class())], slab.slab.next.get());
        if *first == Some(slab) {
            *first = next;
        } else if let Some(previous) = slab.slab.previous.get() {
            previous.slab.next.set(next);
            next.inspect(|next| next.slab.previous.set(Some(previous)));
        }
    }
}
