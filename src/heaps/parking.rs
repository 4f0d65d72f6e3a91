//! Large blocks that were freed and are kept whole, for a request of nearly the same size.
//!
//! That saves a merge, a split, their checks and an entry in the address map. It also leaves blocks
//! where they happened to be, and two rules keep that from costing much memory. A heap parks only
//! while its use is steady, so a job that rises and falls is packed afresh each time. And unless its
//! spans have only a few sizes, it parks nothing in the last fifth of its memory, which therefore merges
//! into room for the largest blocks.

use crate::contract::{MAX_ALIGN, PAGE};
use crate::map::SpanRef;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::scaled;

/// Use is steady once it has stayed within a quarter of one level for this many frees.
const STEADY_AFTER: u32 = scaled(4096, 1) as u32;
/// All parked spans go back after this many frees, so that sizes nobody asks for do not stay.
const CLEARED_AFTER: u32 = 1 << 18;
/// No more are parked at once, so that giving them all back takes no call long.
const MOST_PARKED: usize = 1024;
/// There are 16 bins for each doubling of size.
const BIN_BITS: u32 = 4;
const BINS: usize = 512;
/// A request looks in its own bin and the next four, so a span is too large by less than a third,
/// or by at most four pages.
const REACH: u64 = 0b11111;

pub(super) struct Parking {
    is_allowed: bool,
    /// The logarithm of how many sizes of span the strategy has for each doubling, if it rounds so.
    rounding: Option<u32>,
    level: usize,
    frees_at_level: u32,
    /// Spans that lie less deep in the heap than this are parked.
    boundary: usize,
    /// `None` until use is steady.
    stacks: Option<Box<Stacks>>,
}

/// Why a heap should think again about parking.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Review {
    Unsteady,
    Steady,
    /// Steady for so long that what is parked should go back.
    Stale,
}

impl Parking {
    pub(super) fn new(is_allowed: bool, rounding: Option<u32>) -> Self {
        Self { is_allowed, rounding, level: 0, frees_at_level: 0, boundary: 0, stacks: None }
    }

    /// A new one with the same settings.
    pub(super) fn fresh(&self) -> Self {
        Self::new(self.is_allowed, self.rounding)
    }

    /// The size of span that the strategy would give for `size`, but for rounding to whole pages.
    #[inline(always)]
    fn rounded(&self, size: usize) -> usize {
        let Some(bits) = self.rounding else { return size };
        let step = 1 << (size | 1).ilog2().saturating_sub(bits);
        (size + step - 1) & !(step - 1)
    }

    pub(super) fn is_active(&self) -> bool {
        self.stacks.is_some()
    }

    /// Counts a free, made with `in_use` bytes out.
    #[inline(always)]
    pub(super) fn count_free(&mut self, in_use: usize) -> Option<Review> {
        if !self.is_allowed {
            return None;
        }
        self.frees_at_level += 1;
        if in_use.abs_diff(self.level) > self.level / 4 {
            self.level = in_use;
            return Some(Review::Unsteady);
        }
        let is_stale = self.frees_at_level >= CLEARED_AFTER;
        let review = if is_stale { Review::Stale } else { Review::Steady };
        self.frees_at_level.is_multiple_of(STEADY_AFTER).then_some(review)
    }

    /// Starts parking, or goes on, in a heap that has `reserved` bytes.
    pub(super) fn start(&mut self, reserved: usize) {
        self.boundary = if self.rounding.is_some() { usize::MAX } else { reserved / 5 * 4 };
        self.stacks.get_or_insert_with(|| {
            Box::new(Stacks { tops: [(None, 0); BINS], bits: [0; BINS / 64 + 1], count: 0 })
        });
    }

    /// Nothing may be parked.
    pub(super) fn stop(&mut self) {
        (self.stacks, self.frees_at_level) = (None, 0);
    }

    /// Parks a single block of `size` that lies `depth` bytes into the heap, if it should be.
    #[inline(always)]
    pub(super) fn push(&mut self, record: SpanRef, size: usize, depth: usize) -> bool {
        let stacks = self
            .stacks
            .as_mut()
            .filter(|stacks| depth < self.boundary && stacks.count < MOST_PARKED);
        stacks.map(|stacks| stacks.push(record, size)).is_some()
    }

    #[inline(always)]
    pub(super) fn pop_fitting(&mut self, size: usize, align: usize) -> Option<SpanRef> {
        let size = self.rounded(size);
        self.stacks.as_mut()?.pop_fitting(size, align)
    }

    pub(super) fn pop_largest(&mut self) -> Option<SpanRef> {
        let stacks = self.stacks.as_mut()?;
        stacks.pop_if(stacks.last_bin()?, |_| true)
    }

    /// The size of the span that that would give, or zero.
    pub(super) fn largest(&self) -> usize {
        self.stacks.as_ref().and_then(|stacks| Some(stacks.tops[stacks.last_bin()?].1)).unwrap_or(0)
    }

    #[cfg(feature = "testing")]
    pub(super) fn bytes(&self) -> usize {
        let tops = self.stacks.iter().flat_map(|stacks| stacks.tops);
        let parked =
            tops.flat_map(|(top, _)| std::iter::successors(top, |span| span.slab.next.get()));
        parked.map(|record| record.span().size).sum()
    }
}

/// The parked spans of each bin, linked through their records.
struct Stacks {
    /// Each with its size, which spares a branch on whether there is one.
    tops: [(Option<SpanRef>, usize); BINS],
    /// A bit for each bin that has spans, and a word of zeros.
    bits: [u64; BINS / 64 + 1],
    count: usize,
}

#[inline(always)]
fn bin_of(size: usize) -> usize {
    let pages = size / PAGE;
    let shift = (pages | 1 << BIN_BITS).ilog2() - BIN_BITS;
    (((shift as usize) << BIN_BITS) + (pages >> shift)) % BINS
}

impl Stacks {
    #[inline(always)]
    fn push(&mut self, record: SpanRef, size: usize) {
        let bin = bin_of(size);
        let (next, next_size) = std::mem::replace(&mut self.tops[bin], (Some(record), size));
        record.slab.next.set(next);
        record.other_size.store(next_size, Relaxed);
        self.bits[bin / 64] |= 1 << (bin % 64);
        self.count += 1;
    }

    #[inline(always)]
    fn pop_if(&mut self, bin: usize, wanted: impl FnOnce(SpanRef) -> bool) -> Option<SpanRef> {
        let top = self.tops.get_mut(bin)?;
        let record = top.0.filter(|&record| wanted(record))?;
        *top = (record.slab.next.get(), record.other_size.load(Relaxed));
        self.bits[bin / 64] ^= u64::from(top.0.is_none()) << (bin % 64);
        self.count -= 1;
        Some(record)
    }

    #[inline(always)]
    fn pop_fitting(&mut self, size: usize, align: usize) -> Option<SpanRef> {
        let bin = bin_of(size);
        let words = u128::from(self.bits[bin / 64 + 1]) << 64 | u128::from(self.bits[bin / 64]);
        let is_short = self.tops[bin].1 < size;
        let near = (words >> (bin % 64)) as u64 & REACH & !u64::from(is_short);
        // One test for three things: `align` is a power of two, is allowed, and divides the address.
        let is_aligned = |record: SpanRef| {
            (record.first_block().ptr().addr().get() | MAX_ALIGN | align) & align.wrapping_sub(1)
                == 0
        };
        (near != 0).then(|| self.pop_if(bin + near.trailing_zeros() as usize, is_aligned))?
    }

    fn last_bin(&self) -> Option<usize> {
        let word = self.bits.iter().rposition(|&bits| bits != 0)?;
        Some(64 * word + self.bits[word].ilog2() as usize)
    }
}
