//! Requests for spans, and a strategy's answers.

use std::ops::Range;

use super::sizes::PAGE;

/// The span that a strategy is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SpanRequest {
    pub(crate) size: usize,
    pub(crate) align: usize,
    pub(crate) block_size: Option<usize>,
    pub(crate) effort: Effort,
    pub(crate) may_grow: bool,
}

/// How hard a search tries. Each step includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Effort {
    Quick,
    /// The sub-pool grows if this finds nothing.
    Thorough,
    /// The request fails if this finds nothing.
    LastTry,
}

impl SpanRequest {
    /// A quick search for a single block, in memory that the strategy has.
    #[inline(always)]
    pub(crate) fn new(size: usize, align: usize) -> Self {
        Self::of_pages(size.next_multiple_of(PAGE), align.max(PAGE))
    }

    /// The same for a size and an alignment that are whole pages.
    #[inline(always)]
    pub(crate) fn of_pages(size: usize, align: usize) -> Self {
        Self { size, align, block_size: None, effort: Effort::Quick, may_grow: false }
    }

    /// The least size: a multiple of [`PAGE`], from one page to 4 TiB.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// The alignment of the span's address: a power of two, at least [`PAGE`].
    #[inline]
    pub fn align(self) -> usize {
        self.align
    }

    /// The size class, if the span is to be a slab.
    #[inline]
    pub fn block_size(self) -> Option<usize> {
        self.block_size
    }

    /// Whether to look at every hole that could serve, because the sub-pool grows otherwise. If
    /// not, a search may stop early.
    #[inline]
    pub fn is_thorough(self) -> bool {
        self.effort >= Effort::Thorough
    }

    /// Whether memory is short, so that a hole must serve even if the strategy would rather keep it
    /// for other sizes. Such a search is also [thorough](Self::is_thorough).
    #[inline]
    pub fn is_last_try(self) -> bool {
        self.effort == Effort::LastTry
    }

    /// Whether the manager will get memory for the span. If not, a span over pages that are not
    /// mapped only comes back.
    #[inline]
    pub fn may_grow(self) -> bool {
        self.may_grow
    }
}

/// Names a region within one instance of a strategy. An id is used again once its region is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RegionId(pub(crate) u32);

impl RegionId {
    /// The id as a small, dense number, for indexing.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A region, as a strategy sees it: offsets from zero to its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub(crate) id: RegionId,
    pub(crate) address: usize,
    pub(crate) size: usize,
    pub(crate) is_virtual: bool,
}

impl Region {
    /// The region's id.
    #[inline]
    pub fn id(self) -> RegionId {
        self.id
    }

    /// The size: a multiple of [`PAGE`].
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// Whether this is a range of addresses in which the manager maps pages as spans need them.
    #[inline]
    pub fn is_virtual(self) -> bool {
        self.is_virtual
    }

    /// How many bytes lie between `offset` and the next address that is a multiple of `align`, a
    /// power of two.
    #[inline]
    pub fn padding(self, offset: usize, align: usize) -> usize {
        self.address.wrapping_add(offset).wrapping_neg() & align.wrapping_sub(1)
    }
}

/// A part of a region: one block, or one slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(crate) region: RegionId,
    pub(crate) offset: usize,
    pub(crate) size: usize,
    pub(crate) token: usize,
}

impl Span {
    /// `size` bytes at `offset` in `region`. Both are multiples of [`PAGE`].
    #[inline]
    pub fn new(region: RegionId, offset: usize, size: usize) -> Self {
        Self { region, offset, size, token: 0 }
    }

    /// Attaches a number that comes back with the span, such as the index of the strategy's own
    /// record of it.
    #[inline]
    #[must_use]
    pub fn with_token(mut self, token: usize) -> Self {
        self.token = token;
        self
    }

    /// The region that the span lies in.
    #[inline]
    pub fn region(self) -> RegionId {
        self.region
    }

    /// Where the span starts in its region.
    #[inline]
    pub fn offset(self) -> usize {
        self.offset
    }

    /// The size in bytes.
    #[inline]
    pub fn size(self) -> usize {
        self.size
    }

    /// The number from [`with_token`](Self::with_token), or zero.
    #[inline]
    pub fn token(self) -> usize {
        self.token
    }

    #[inline]
    pub(crate) fn range(self) -> Range<usize> {
        self.offset..self.offset + self.size
    }
}

/// A strategy's answer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// This span serves it.
    Span(Span),
    /// Nothing fits; the strategy needs a region, and has changed nothing.
    Grow(Growth),
}

/// The region that a strategy needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Growth {
    pub(crate) minimum: usize,
    pub(crate) preferred: usize,
    pub(crate) fills_any_size: bool,
    pub(crate) is_virtual: bool,
}

impl Growth {
    /// A region of at least `minimum` bytes.
    pub fn new(minimum: usize) -> Self {
        Self { minimum, preferred: minimum, fills_any_size: false, is_virtual: false }
    }

    /// Asks for this many bytes. The manager gives fewer, down to the minimum, to a sub-pool that
    /// holds little yet or is near a limit, and while another thread is getting a region.
    #[must_use]
    pub fn with_preferred(mut self, bytes: usize) -> Self {
        self.preferred = bytes;
        self
    }

    /// Says that other spans can fill the rest of a larger region, so that the manager's
    /// [smallest region](crate::Builder::smallest_region) applies.
    #[must_use]
    pub fn with_any_size(mut self, fills: bool) -> Self {
        self.fills_any_size = fills;
        self
    }

    /// Asks for a large [virtual](Region::is_virtual) region instead, where the provider has them.
    #[must_use]
    pub fn with_virtual(mut self, wanted: bool) -> Self {
        self.is_virtual = wanted;
        self
    }
}
