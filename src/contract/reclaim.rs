//! How a strategy names idle memory.

use std::fmt;
use std::ops::Range;
use std::time::Instant;

use super::span::{RegionId, Span};

/// Why a strategy is asked to reclaim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Time has passed, or the strategy asked for the call.
    Routine,
    /// The instance is about to get a new region, because none of its idle ones fits.
    Growth,
    /// A limit, a trim or a full device calls for [`Reclaim::wanted`] bytes.
    Pressure,
    /// A span needs [`Reclaim::wanted`] bytes of pages, and those that are named now move under it.
    /// Only a strategy whose plan [allows that](crate::placement::Plan::with_moving_pages) is asked.
    Move,
}

/// The manager's side of a [`Reclaim`].
pub(crate) trait Releaser {
    fn wanted(&self) -> usize;
    fn reserved(&self) -> usize;
    fn has_met_pending(&self) -> bool;
    /// Names idle memory with no word to a strategy: what is wanted or, in a round that has no such
    /// figure, all of it.
    fn sweep_all(&mut self);
    fn release_region(&mut self, region: RegionId) -> bool;
    fn idle_pages(
        &mut self,
        region: RegionId,
        offsets: Range<usize>,
        enough: usize,
    ) -> Option<Range<usize>>;
    /// With `is_kept`, the span is the manager's until its pages have gone.
    fn take_pages(&mut self, span: Span, is_kept: bool) -> bool;
}

/// One round of giving memory back. The strategy names it; the manager releases it afterwards.
pub struct Reclaim<'a> {
    pub(crate) cause: Cause,
    pub(crate) now: Instant,
    pub(crate) releaser: &'a mut dyn Releaser,
}

impl Reclaim<'_> {
    /// Why this round takes place.
    pub fn cause(&self) -> Cause {
        self.cause
    }

    /// The time of this round.
    pub fn now(&self) -> Instant {
        self.now
    }

    /// How many more bytes the manager wants. It falls as memory is named.
    pub fn wanted(&self) -> usize {
        self.releaser.wanted()
    }

    /// How many bytes this instance holds from the provider. It falls as memory is named.
    pub fn reserved(&self) -> usize {
        self.releaser.reserved()
    }

    /// Whether pending frees have kept memory from going in this round.
    pub fn has_met_pending(&self) -> bool {
        self.releaser.has_met_pending()
    }

    /// Offers a region that has no spans. On `true` it is gone, and the strategy forgets it. On
    /// `false` the strategy keeps it: a stream may still be using it, or the release threshold
    /// holds it.
    #[must_use]
    pub fn release_region(&mut self, region: RegionId) -> bool {
        self.releaser.release_region(region)
    }

    /// The last run of pages that `offsets` of a virtual region touch and that could go now, cut
    /// down to the pages that make `enough` bytes.
    pub fn idle_pages(
        &mut self,
        region: RegionId,
        offsets: Range<usize>,
        enough: usize,
    ) -> Option<Range<usize>> {
        self.releaser.idle_pages(region, offsets, enough)
    }

    /// Offers a span of [idle pages](Self::idle_pages). On `true` the span is the manager's, as if
    /// it had been allocated. It comes back through
    /// [`free_unmapped`](crate::Strategy::free_unmapped) once its addresses can be used again, or
    /// through [`free`](crate::Strategy::free) if the pages stay after all.
    #[must_use]
    pub fn take_pages(&mut self, span: Span) -> bool {
        self.releaser.take_pages(span, true)
    }
}

impl fmt::Debug for Reclaim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaim")
            .field("cause", &self.cause)
            .field("wanted", &self.wanted())
            .finish_non_exhaustive()
    }
}
