//! From an address to a block of a record, and that block's state.

use std::num::NonZero;
use std::ptr::NonNull;

use super::fields::{END, LENT, LIVE, RECIPROCAL_BITS, SpanRef};
use crate::map::label::LabelSet;
use crate::sync::atomic::AtomicU16;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

impl SpanRef {
    /// The block at `index`, which is zero or comes from one of this slab's lists.
    #[inline]
    pub(crate) fn block(self, index: u32) -> BlockRef {
        BlockRef { span: self, index }
    }

    /// Every block of an open span.
    pub(crate) fn blocks(self) -> impl DoubleEndedIterator<Item = BlockRef> {
        (0..(self.len.load(Relaxed) / self.block_size()) as u32).map(move |index| self.block(index))
    }

    /// Takes the live block that starts at `address` out of use, if `manager` (when given) owns
    /// it. Of racing calls, one wins. A lent block is left alone.
    #[inline(always)]
    pub(crate) fn claim(self, address: usize, manager: Option<NonZero<u64>>) -> Option<BlockRef> {
        let (block, live) = self.candidate(address)?;
        if !self.belongs_to(manager) {
            return None;
        }
        block.state().compare_exchange(live, END as u16, AcqRel, Relaxed).ok().map(|_| block)
    }

    /// The same for a block that the caller owns. Nobody races an owner, so this needs no atomic
    /// operation.
    #[inline(always)]
    pub(crate) fn claim_own(self, address: usize) -> Option<BlockRef> {
        let (block, live) = self.candidate(address)?;
        (block.state().load(Acquire) == live).then(|| block.set_next(END)).map(|()| block)
    }

    #[inline(always)]
    fn belongs_to(self, manager: Option<NonZero<u64>>) -> bool {
        manager.is_none_or(|id| id.get() == self.manager.load(Acquire))
    }

    /// The block that seems to start at `address`, and the state that would confirm it. The fields
    /// may be of later generations than the one read first, but then the state is another.
    #[inline(always)]
    fn candidate(self, address: usize) -> Option<(BlockRef, u16)> {
        let generation = self.generation.load(Acquire);
        let offset = address.wrapping_sub(self.base.load(Acquire).addr());
        let index = self.index_near(offset);
        let is_start =
            index < self.capacity() && index.wrapping_mul(self.block_size.load(Acquire)) == offset;
        is_start.then(|| (self.block(index as u32), generation as u16))
    }

    /// The live block that contains `address`, if what this returns [is current](BlockView::is_current).
    #[inline(always)]
    pub(in crate::map) fn read_block(self, address: usize) -> Option<BlockView> {
        let generation = self.generation.load(Acquire);
        let len = self.len.load(Acquire);
        let span_base = self.base.load(Acquire);
        let offset = address.wrapping_sub(span_base.addr());
        if offset >= len {
            return None;
        }
        let size = self.block_size.load(Acquire);
        let near = self.index_near(offset);
        let index = near - usize::from(near.wrapping_mul(size) > offset);
        let state = self.states().get(index)?.load(Acquire);
        // A resize in place starts no generation, so the length may be of another size than this.
        if offset.wrapping_sub(index.wrapping_mul(size)) >= size {
            return None;
        }
        // SAFETY: a length is stored after these, and they are never null again.
        let (region_base, label_set) = unsafe {
            (
                NonNull::new_unchecked(self.region_base.load(Acquire)),
                NonNull::new_unchecked(self.label_set.load(Acquire)),
            )
        };
        let view = BlockView {
            block: self.block(index as u32),
            base: NonNull::new(span_base.wrapping_add(index.wrapping_mul(size)))?,
            size,
            region: (region_base, self.region_size.load(Acquire)),
            label_set,
            generation,
            state,
        };
        (state & LIVE != 0).then_some(view)
    }

    /// The index of the block at `offset`: exact at a block's start, at most one too high within.
    #[inline]
    fn index_near(self, offset: usize) -> usize {
        ((offset as u64).wrapping_mul(self.reciprocal.load(Acquire)) >> RECIPROCAL_BITS) as usize
    }
}

/// A block that was live at one instant, with its record's fields as they were then.
pub(crate) struct BlockView {
    pub(crate) block: BlockRef,
    pub(crate) base: NonNull<u8>,
    pub(crate) size: usize,
    pub(crate) region: (NonNull<u8>, usize),
    pub(crate) label_set: NonNull<LabelSet>,
    pub(super) generation: u32,
    state: u16,
}

impl BlockView {
    /// Whether the span is still the one that was seen.
    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.block.span.generation.load(Acquire) == self.generation
    }

    /// Whether `manager`, if there is one, owns the block. Of a block that has gone, it says anything.
    #[inline]
    pub(crate) fn belongs_to(&self, manager: Option<NonZero<u64>>) -> bool {
        self.block.span.belongs_to(manager)
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.state & LENT != 0
    }

    /// Takes the block out of use, unless someone else has since it was seen.
    pub(crate) fn claim(&self) -> bool {
        self.block.state().compare_exchange(self.state, END as u16, AcqRel, Relaxed).is_ok()
    }

    /// Makes every free of the block take a slow path, unless it has been freed since it was seen.
    #[cfg(target_os = "linux")]
    pub(crate) fn mark_lent(&self) -> bool {
        let marked =
            self.block.state().compare_exchange(self.state, self.state | LENT, AcqRel, Acquire);
        marked.is_ok() || marked == Err(self.state | LENT)
    }

    /// Undoes a successful [`Self::claim`].
    pub(crate) fn unclaim(&self) {
        self.block.state().store(self.state, Release);
    }
}

/// One block of an open span.
#[derive(Clone, Copy)]
pub(crate) struct BlockRef {
    pub(crate) span: SpanRef,
    pub(crate) index: u32,
}

impl BlockRef {
    #[inline]
    fn state(&self) -> &AtomicU16 {
        debug_assert!((self.index as usize) < self.span.capacity());
        // SAFETY: the index is that of one of the span's blocks.
        unsafe { self.span.states().get_unchecked(self.index as usize) }
    }

    #[inline]
    pub(crate) fn offset(self) -> usize {
        self.index as usize * self.span.block_size()
    }

    #[inline]
    pub(crate) fn ptr(self) -> NonNull<u8> {
        // SAFETY: a block lies within its region, which neither starts at zero nor wraps around.
        unsafe { NonNull::new_unchecked(self.span.base.load(Relaxed).wrapping_add(self.offset())) }
    }

    /// The block after this free one on its list.
    #[inline]
    pub(crate) fn next(self) -> u32 {
        self.state().load(Relaxed).into()
    }

    #[inline]
    pub(crate) fn set_next(self, next: u32) {
        self.state().store(next as u16, Relaxed);
    }

    #[inline]
    pub(crate) fn make_live(self) {
        self.state().store(self.span.generation.load(Relaxed) as u16, Release);
    }

    /// Takes a block that the caller owns out of use, unless it is not live. Nobody races an owner,
    /// so this needs no atomic operation.
    #[inline]
    pub(crate) fn claim_own(self) -> bool {
        let is_live = self.state().load(Relaxed) == self.span.generation.load(Relaxed) as u16;
        if is_live {
            self.set_next(END);
        }
        is_live
    }

    pub(crate) fn make_lent(self) {
        self.state().store(self.span.generation.load(Relaxed) as u16 | LENT, Release);
    }

    pub(crate) fn is_live(self) -> bool {
        self.state().load(Relaxed) & LIVE != 0
    }
}
