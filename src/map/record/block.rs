//! From an address to a block of a record, and that block's state.

use std::num::NonZero;
use std::ptr::NonNull;

use super::fields::{END, LENT, LIVE, SpanRef};
use crate::map::label::LabelSet;
use crate::sync::atomic::AtomicU16;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

impl SpanRef {
    /// # Safety
    ///
    /// `index` is below the record's capacity, as is any from one of a slab's lists.
    #[inline]
    pub(crate) unsafe fn block(self, index: u32) -> BlockRef {
        BlockRef { span: self, index }
    }

    /// Every record has room for one.
    #[inline]
    pub(crate) fn first_block(self) -> BlockRef {
        BlockRef { span: self, index: 0 }
    }

    /// Every block of an open span.
    pub(crate) fn blocks(self) -> impl DoubleEndedIterator<Item = BlockRef> {
        let count = (self.len.load(Relaxed) / self.block_size()).min(self.capacity());
        (0..count as u32).map(move |index| BlockRef { span: self, index })
    }

    /// Takes the live block that starts at `address` out of use, if `manager` (when given) owns
    /// it. Of racing calls, one wins.
    #[inline(always)]
    pub(crate) fn claim(self, address: usize, manager: Option<NonZero<u64>>) -> Option<Claimed> {
        let (block, live) = self.candidate(address, manager)?;
        let state = block.state().load(Acquire);
        let is_ours = state & !LENT == live && block.exchange(state, END as u16).is_ok();
        is_ours.then_some(Claimed { block, state })
    }

    /// The same, if the block is not lent.
    #[inline(always)]
    pub(crate) fn claim_at_once(
        self,
        address: usize,
        manager: Option<NonZero<u64>>,
    ) -> Option<BlockRef> {
        let (block, live) = self.candidate(address, manager)?;
        block.exchange(live, END as u16).is_ok().then_some(block)
    }

    /// The block that seems to start at `address`, and the state that would confirm it.
    #[inline(always)]
    fn candidate(self, address: usize, manager: Option<NonZero<u64>>) -> Option<(BlockRef, u16)> {
        // The other fields may be of later generations than this, but then the state is another.
        let live = self.generation.load(Acquire) as u16;
        let offset = address.wrapping_sub(self.base.load(Acquire).addr());
        let index = divide(offset, self.reciprocal.load(Acquire));
        let is_start = index < self.capacity()
            && index.wrapping_mul(self.block_size.load(Acquire)) == offset
            && self.belongs_to(manager);
        is_start.then_some((BlockRef { span: self, index: index as u32 }, live))
    }

    #[inline(always)]
    fn belongs_to(self, manager: Option<NonZero<u64>>) -> bool {
        manager.is_none_or(|id| id.get() == self.manager.load(Acquire))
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
        let near = divide(offset, self.reciprocal.load(Acquire));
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
            block: BlockRef { span: self, index: index as u32 },
            base: NonNull::new(span_base.wrapping_add(index.wrapping_mul(size)))?,
            size,
            region: (region_base, self.region_size.load(Acquire)),
            label_set,
            generation,
            state,
        };
        (state & LIVE != 0).then_some(view)
    }
}

/// The index of the block at `offset`: exact at a block's start, and at most one too high within.
#[inline(always)]
fn divide(offset: usize, reciprocal: u64) -> usize {
    ((offset as u128 * u128::from(reciprocal)) >> 64) as usize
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

    /// Makes every free of the block take a slow path, unless it has been freed since it was seen.
    #[cfg(target_os = "linux")]
    pub(crate) fn mark_lent(&self) -> bool {
        let marked = self.block.exchange(self.state, self.state | LENT);
        marked.is_ok() || marked == Err(self.state | LENT)
    }
}

/// A block that the caller has taken out of use, and must now put somewhere.
#[derive(Clone, Copy)]
pub(crate) struct Claimed {
    pub(crate) block: BlockRef,
    state: u16,
}

impl Claimed {
    #[inline]
    pub(crate) fn is_lent(self) -> bool {
        self.state & LENT != 0
    }

    /// Makes the block what it was.
    pub(crate) fn undo(self) {
        self.block.state().store(self.state, Release);
    }
}

/// One block of an open span.
#[derive(Clone, Copy)]
pub(crate) struct BlockRef {
    pub(crate) span: SpanRef,
    /// Below the record's capacity.
    pub(super) index: u32,
}

impl BlockRef {
    #[inline]
    pub(crate) fn index(self) -> u32 {
        self.index
    }

    #[inline]
    fn state(&self) -> &AtomicU16 {
        debug_assert!((self.index as usize) < self.span.capacity());
        // SAFETY: the index is that of one of the span's blocks.
        unsafe { self.span.states().get_unchecked(self.index as usize) }
    }

    #[inline(always)]
    fn exchange(self, seen: u16, new: u16) -> Result<u16, u16> {
        self.state().compare_exchange(seen, new, AcqRel, Acquire)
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
        let is_live = self.state().load(Acquire) == self.span.generation.load(Relaxed) as u16;
        if is_live {
            self.set_next(END);
        }
        is_live
    }

    #[inline]
    pub(super) fn make_lent(self) {
        self.state().store(self.span.generation.load(Relaxed) as u16 | LENT, Release);
    }

    pub(crate) fn is_live(self) -> bool {
        self.state().load(Relaxed) & LIVE != 0
    }
}
