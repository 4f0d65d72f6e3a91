//! The concurrent free lists: how blocks get back to a slab that another thread owns.
//!
//! A thread chains the blocks that it frees into a [`Batch`], and pushes the batch onto the slab's
//! list with one compare-and-swap. The push that finds the list empty also puts the slab into its
//! owner's [`Inbox`]. Both are only ever pushed to or taken whole, so neither has an ABA problem.

use crate::map::{BlockRef, END, Link, SpanRef};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

/// Free blocks of one slab, linked through their states.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub(super) slab: SpanRef,
    pub(super) first: u32,
    pub(super) last: u32,
    pub(super) count: u16,
}

impl Batch {
    #[inline]
    pub(super) fn of(block: BlockRef) -> Self {
        Self { slab: block.span, first: block.index(), last: block.index(), count: 1 }
    }

    #[inline]
    pub(super) fn add(&mut self, block: BlockRef) {
        block.set_next(self.first);
        self.first = block.index();
        self.count += 1;
    }

    /// Pushes the batch onto its slab's list, and returns whether that was empty. If it was not,
    /// the slab may be gone by the time this returns.
    pub(super) fn push(self) -> bool {
        let list = &self.slab.remote;
        let mut word = list.load(Relaxed);
        loop {
            let old = Self::unpack(self.slab, word);
            // SAFETY: a batch is a list of its slab's blocks.
            unsafe { self.slab.block(self.last) }.set_next(old.map_or(END, |old| old.first));
            let joined = old.map_or(self, |old| Self {
                last: old.last,
                count: old.count + self.count,
                ..self
            });
            match list.compare_exchange(word, joined.pack(), AcqRel, Relaxed) {
                Ok(_) => return old.is_none(),
                Err(newer) => word = newer,
            }
        }
    }

    /// Takes all that has been pushed to `slab`.
    pub(super) fn take(slab: SpanRef) -> Option<Self> {
        Self::unpack(slab, slab.remote.swap(0, AcqRel))
    }

    fn pack(self) -> u64 {
        u64::from(self.count) << 32 | u64::from(self.last) << 16 | u64::from(self.first)
    }

    fn unpack(slab: SpanRef, word: u64) -> Option<Self> {
        (word != 0).then_some(Self {
            slab,
            first: (word as u16).into(),
            last: ((word >> 16) as u16).into(),
            count: (word >> 32) as u16,
        })
    }
}

/// The slabs of one cache that other threads have pushed blocks to.
#[derive(Default)]
pub(super) struct Inbox {
    first: Link,
    /// The size of the slabs that are waiting here, roughly.
    bytes: AtomicUsize,
}

impl Inbox {
    /// Adds a slab that is in no inbox, and returns whether it is the first, and how many bytes
    /// are waiting.
    pub(super) fn push(&self, slab: SpanRef) -> (bool, usize) {
        let size = slab.span_size();
        loop {
            let first = self.first.get();
            slab.inbox_next.set(first);
            if self.first.replace(first, slab) {
                return (first.is_none(), self.bytes.fetch_add(size, Relaxed) + size);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.first.get().is_none()
    }

    /// Takes every slab. Each one's link is read before it is yielded, as it may then rejoin.
    pub(super) fn take(&self) -> impl Iterator<Item = SpanRef> + use<> {
        let mut next = self.first.get().and_then(|_| {
            self.bytes.store(0, Relaxed);
            self.first.take()
        });
        std::iter::from_fn(move || {
            let slab = next?;
            next = slab.inbox_next.get();
            Some(slab)
        })
    }
}
