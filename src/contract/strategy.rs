//! Where blocks go: the [`Strategy`] trait and its plan.

use std::num::NonZero;
use std::ops::Range;

use super::capabilities::Capabilities;
use super::reclaim::Reclaim;
use super::span::{Placement, Region, Span, SpanRequest};
use crate::error::Error;

/// Decides placement: which span of which region serves a request, and what idle memory goes.
///
/// To give each span a region of its own, and keep freed ones for requests of the same size:
///
/// ```
/// use subpool::placement::{Growth, Placement, Plan, Reclaim, Region, Span, SpanRequest};
/// use subpool::{Capabilities, Error, Strategy};
///
/// struct SameSize(Vec<Span>);
///
/// impl Strategy for SameSize {
///     type Config = ();
///
///     fn plan((): &(), _: &Capabilities) -> Result<Plan, Error> {
///         Ok(Plan::new().with_class(256, 64 << 10))
///     }
///
///     fn new((): &(), _: &Capabilities) -> Self {
///         Self(Vec::new())
///     }
///
///     fn allocate(&mut self, request: SpanRequest) -> Placement {
///         let fits = |span: &Span| span.size() == request.size() && request.align() <= 4096;
///         match self.0.iter().position(fits) {
///             Some(index) => Placement::Span(self.0.swap_remove(index)),
///             None => Placement::Grow(Growth::new(request.size())),
///         }
///     }
///
///     fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
///         Span::new(region.id(), 0, request.size())
///     }
///
///     fn free(&mut self, span: Span) -> bool {
///         self.0.push(span);
///         false
///     }
///
///     fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
///         self.0.retain(|span| reclaim.wanted() == 0 || !reclaim.release_region(span.region()));
///     }
/// }
/// # use subpool::{PoolManager, SubPool, providers::Host};
/// # let manager = PoolManager::<(), SameSize, _>::builder(|()| Ok(SubPool::new(Host::new()))).build()?;
/// # (0..2).try_for_each(|_| manager.allocate(&(), 1 << 20, 8).map(drop))?;
/// # assert_eq!(manager.stats().provider_allocations, 1);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// A strategy is single-threaded, safe code over offsets. The manager does all locking, cuts
/// slabs into blocks, calls the provider, maps pages and keeps stream order. It checks every
/// answer against its own records: a wrong one, or a panic, becomes an error of kind
/// [`Strategy`](crate::ErrorKind::Strategy) and harms no block.
///
/// The methods that take `self` run under a lock, so they must not call back into the manager.
pub trait Strategy: Send + 'static {
    /// The strategy's settings.
    type Config: Default + Send + Sync + 'static;

    /// Checks the settings, and says how a sub-pool over `provider` is laid out.
    fn plan(config: &Self::Config, provider: &Capabilities) -> Result<Plan, Error>;

    /// Makes an instance with no regions. A sub-pool may run several.
    fn new(config: &Self::Config, provider: &Capabilities) -> Self;

    /// Places a span in a region that the instance has, or asks for another region.
    ///
    /// Not every span reaches a user. To get past memory that another stream may still be using, the
    /// manager keeps that span aside, perhaps [resizes](Self::resize) it, asks again, and then frees it.
    fn allocate(&mut self, request: SpanRequest) -> Placement;

    /// Takes the region that [`allocate`](Self::allocate) asked for, and places the span in it.
    ///
    /// The region is aligned for the request, and is at least as large as the
    /// [`Growth`](crate::placement::Growth)'s minimum. Other calls may have come in between.
    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span;

    /// Takes back a span, exactly as it was handed out. Returns whether the strategy would like a
    /// [routine](crate::placement::Cause::Routine) call of [`reclaim`](Self::reclaim) now.
    fn free(&mut self, span: Span) -> bool;

    /// Takes back a span of a virtual region, where the whole pages at `gaps` of that region have
    /// no memory: they have gone, or were never mapped. The gaps are in rising order, and may reach
    /// beyond the span to the ends of its pages. By default this is [`free`](Self::free).
    fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]) {
        let _ = gaps;
        self.free(span);
    }

    /// Names idle memory to give back: at least [`Reclaim::wanted`] bytes if there are that many,
    /// and whatever else the strategy's own policy no longer keeps.
    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>);

    /// Makes a span at least `size` bytes long without moving it, or returns `None` and changes
    /// nothing. `size` is a multiple of [`PAGE`](crate::placement::PAGE), and may be less than it has now.
    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        let _ = (span, size);
        None
    }

    /// About the size of the largest free span that has memory, for [`Stats`](crate::Stats::largest_hole).
    /// It should take no walk over all spans. Zero by default.
    fn largest_hole(&self) -> usize {
        0
    }
}

/// The part of [`Strategy`] that the core calls, so that only the manager's type is generic. The
/// frequent calls take references: a copy of fields that were just stored stalls the processor.
pub(crate) trait Placer: Send {
    fn allocate(&mut self, request: &SpanRequest) -> Placement;
    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span;
    fn free(&mut self, span: &Span) -> bool;
    fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]);
    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>);
    fn resize(&mut self, span: Span, size: usize) -> Option<Span>;

    fn largest_hole(&self) -> usize {
        0
    }

    /// The same as `allocate` for a quick request for one block, which the compiler can then count on.
    fn allocate_quickly(&mut self, size: usize, align: usize) -> Placement {
        self.allocate(&SpanRequest::of_pages(size, align))
    }

    /// Takes exactly `span`, if it is free. Only a private pool's placer can.
    fn allocate_at(&mut self, _span: Span) -> bool {
        false
    }
}

impl<S: Strategy> Placer for S {
    #[inline(always)]
    fn allocate(&mut self, request: &SpanRequest) -> Placement {
        Strategy::allocate(self, *request)
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        Strategy::add_region(self, region, request)
    }

    fn free(&mut self, span: &Span) -> bool {
        Strategy::free(self, *span)
    }

    fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]) {
        Strategy::free_unmapped(self, span, gaps);
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        Strategy::reclaim(self, reclaim);
    }

    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        Strategy::resize(self, span, size)
    }

    fn largest_hole(&self) -> usize {
        Strategy::largest_hole(self)
    }
}

/// How a sub-pool is laid out: its size classes, its largest pooled size and its instances.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) classes: Vec<(usize, usize)>,
    pub(crate) largest_pooled: usize,
    pub(crate) instances: usize,
    pub(crate) may_park: bool,
    pub(crate) span_sizes_per_doubling: Option<NonZero<u8>>,
    pub(crate) has_short_slabs: bool,
    /// The strategy gives nothing back, and no request may bypass it.
    pub(crate) keeps_memory: bool,
    /// `None` if no pages move.
    pub(crate) slack: Option<f64>,
}

impl Plan {
    /// The most blocks that a slab can have.
    pub const MAX_SLAB_BLOCKS: usize = 0x7fff;

    /// A plan with no size classes and one instance, which pools every size.
    pub fn new() -> Self {
        Self {
            classes: Vec::new(),
            largest_pooled: usize::MAX,
            instances: 1,
            may_park: false,
            span_sizes_per_doubling: None,
            has_short_slabs: false,
            keeps_memory: false,
            slack: None,
        }
    }

    /// Adds a size class, served from thread caches: spans of `slab_size` bytes, a multiple of
    /// [`PAGE`](crate::placement::PAGE), are cut into blocks of `block_size`, a multiple of 8.
    ///
    /// Classes come in rising order, 255 at most. A request that fits none gets a span to itself.
    #[must_use]
    pub fn with_class(mut self, block_size: usize, slab_size: usize) -> Self {
        self.classes.push((block_size, slab_size));
        self
    }

    /// Sets the size above which requests bypass the strategy, unless the user sets another.
    #[must_use]
    pub fn with_largest_pooled(mut self, bytes: usize) -> Self {
        self.largest_pooled = bytes;
        self
    }

    /// Sets how many instances threads spread over when they contend for one.
    #[must_use]
    pub fn with_instances(mut self, instances: usize) -> Self {
        self.instances = instances;
        self
    }

    /// Lets the manager park freed spans while use is steady: it keeps them from the strategy, and
    /// hands them out again for requests of nearly their size. Off by default.
    #[must_use]
    pub fn with_parking(mut self, allowed: bool) -> Self {
        self.may_park = allowed;
        self
    }

    /// Says that the strategy rounds spans up to this many sizes for each doubling, a power of two, so
    /// that a parked span serves every request that would round to it. By default they are whole pages.
    #[must_use]
    pub fn with_span_sizes_per_doubling(mut self, sizes: u8) -> Self {
        self.span_sizes_per_doubling = NonZero::new(sizes);
        self
    }

    /// Lets the manager ask for a slab shorter than its class's, where a whole one does not fit.
    /// Off by default, and the block then gets a span to itself.
    #[must_use]
    pub fn with_short_slabs(mut self, allowed: bool) -> Self {
        self.has_short_slabs = allowed;
        self
    }

    /// Lets the manager [move](crate::placement::Cause::Move) idle pages, where the provider has
    /// [handles](crate::PageHandles) for them. It makes new pages instead while the reserved bytes
    /// exceed the peak of the used bytes by no more than the fraction `slack`. Off by default.
    #[must_use]
    pub fn with_moving_pages(mut self, slack: f64) -> Self {
        self.slack = Some(slack);
        self
    }
}

impl Default for Plan {
    fn default() -> Self {
        Self::new()
    }
}
