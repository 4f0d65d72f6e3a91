//! Naming idle memory: the terms of a round, and the check of what a strategy names.

use std::ops::Range;

use super::region::{HeapRegion, Regions};
use crate::backing::{Backing, Budget, IdleBytes, Place, Release, Transit};
use crate::contract::reclaim::{Cause, Releaser};
use crate::contract::span::{RegionId, Span};
use crate::error::Error;
use crate::order::{Tickets, Timeline};

/// The terms of one round of reclaiming.
#[derive(Clone, Copy)]
pub(crate) struct Round<'a> {
    pub(crate) cause: Cause,
    pub(crate) wanted: usize,
    /// Of a move: how many bytes have room where they are to go.
    pub(crate) most: usize,
    /// The manager keeps at least this many bytes.
    pub(crate) floor: usize,
    /// Pages that are pending may be named if this stream may use them.
    pub(crate) stream: Option<&'a Timeline>,
}

impl<'a> Round<'a> {
    /// Everything idle, down to `floor`.
    pub(crate) fn down_to(floor: usize) -> Self {
        Self { floor, ..Self::for_bytes(usize::MAX) }
    }

    pub(crate) fn for_bytes(wanted: usize) -> Self {
        Self { cause: Cause::Pressure, wanted, most: usize::MAX, floor: 0, stream: None }
    }

    /// What the strategy no longer keeps, down to the release threshold.
    pub(crate) fn routine(budget: &Budget) -> Self {
        Self { cause: Cause::Routine, floor: budget.threshold(), ..Self::for_bytes(0) }
    }

    /// What the strategy would trade for a new region of `bytes`. The threshold lets that much go:
    /// the manager holds no less afterwards, and does not hoard regions that serve no request.
    pub(crate) fn before_growth(bytes: usize, budget: &Budget) -> Self {
        let floor = budget.threshold().min(budget.kept()).saturating_sub(bytes);
        Self { cause: Cause::Growth, floor, ..Self::for_bytes(0) }
    }

    /// Any idle memory, on the same terms, for `bytes` of new pages.
    pub(crate) fn in_trade_for(bytes: usize, budget: &Budget) -> Self {
        Self { floor: Self::before_growth(bytes, budget).floor, ..Self::for_bytes(bytes) }
    }

    /// Pages to move under a span for `stream`.
    pub(crate) fn to_move(wanted: usize, most: usize, stream: Option<&'a Timeline>) -> Self {
        Self { cause: Cause::Move, wanted, most, floor: 0, stream }
    }

    pub(super) fn is_move(&self) -> bool {
        self.cause == Cause::Move
    }
}

/// What a round has named, for the sub-pool to release or move once the heap's lock is free.
#[derive(Default)]
#[must_use]
pub(crate) struct Named {
    pub(crate) releases: Vec<Release>,
    pub(crate) bytes: usize,
    /// Pending frees that kept more from going.
    pub(crate) blockers: Tickets,
    pub(crate) error: Option<Error>,
    /// After a free, whose caller has none of its own.
    pub(crate) transit: Option<Transit>,
}

impl Named {
    #[cold]
    pub(super) fn in_transit(mut self: Box<Self>, backing: &Backing) -> Box<Self> {
        self.transit = Some(backing.begin_transit());
        self
    }

    pub(super) fn boxed_unless_empty(self) -> Option<Box<Self>> {
        (!self.releases.is_empty() || self.error.is_some()).then(|| Box::new(self))
    }
}

/// Checks what a strategy names against the core's records, and takes what may go.
pub(super) struct Checker<'a> {
    pub(super) heap: usize,
    pub(super) regions: &'a mut Regions,
    pub(super) reserved: &'a mut usize,
    pub(super) idle: &'a mut Option<IdleBytes>,
    pub(super) budget: &'a Budget,
    pub(super) round: Round<'a>,
    pub(super) named: &'a mut Named,
}

impl Checker<'_> {
    /// Names the region if it can go, and else the idle handles that `offsets` touch, behind the
    /// strategy's back.
    pub(super) fn sweep(&mut self, region: RegionId, offsets: Range<usize>) {
        if self.release_region(region) {
            return;
        }
        let Some(held @ HeapRegion { pages: Some(pages), .. }) = self.regions.get(region) else {
            return;
        };
        let mut offsets = pages.touched(&(offsets.start..offsets.end.min(held.whole().end)));
        while let Some(run) = self.idle_pages(region, offsets.clone(), self.round.wanted)
            && self.take_pages(Span::new(region, run.start, run.len()), false)
        {
            offsets.end = run.start;
        }
    }

    fn let_go(&mut self, bytes: usize) -> bool {
        // Pages that move stay the manager's.
        let allowed = match self.round.cause {
            Cause::Move => bytes <= self.round.most,
            _ => self.budget.let_go(bytes, self.round.floor),
        };
        if allowed {
            *self.reserved -= bytes;
            self.named.bytes += bytes;
            self.round.most -= bytes;
            self.round.wanted = self.round.wanted.saturating_sub(bytes);
        }
        allowed
    }

    fn count_gone(&mut self, bytes: usize) {
        self.idle.iter_mut().for_each(|idle| idle.subtract(bytes));
    }
}

impl Releaser for Checker<'_> {
    fn wanted(&self) -> usize {
        self.round.wanted
    }

    fn reserved(&self) -> usize {
        *self.reserved
    }

    fn has_met_pending(&self) -> bool {
        !self.named.blockers.is_empty()
    }

    fn sweep_all(&mut self) {
        // With no strategy to keep their old addresses out of use, no pages may go that are pending.
        self.round.stream = None;
        if matches!(self.round.cause, Cause::Routine | Cause::Growth) {
            self.round.wanted = usize::MAX;
        }
        self.regions.ids().for_each(|region| self.sweep(region, 0..usize::MAX));
    }

    fn release_region(&mut self, id: RegionId) -> bool {
        let Some(region) =
            self.regions.get(id).filter(|region| region.spans == 0 && !region.is_held)
        else {
            return false;
        };
        let (pages, blockers) = (region.pages.as_ref(), &mut self.named.blockers);
        if self.round.is_move()
            || pages.is_some_and(|pages| pages.has_busy())
            || region
                .last_blocker(region.whole(), |ticket| !ticket.is_complete(), blockers)
                .is_some()
        {
            return false;
        }
        let runs = pages.map(|pages| pages.runs(&region.whole(), true)).unwrap_or_default();
        let bytes = region.held.bytes() + runs.iter().map(Range::len).sum::<usize>();
        if !self.let_go(bytes) {
            return false;
        }
        self.count_gone(bytes);
        self.named.releases.push(Release::Region(self.regions.remove(id).held));
        true
    }

    fn idle_pages(
        &mut self,
        id: RegionId,
        offsets: Range<usize>,
        enough: usize,
    ) -> Option<Range<usize>> {
        let most = match self.round.cause {
            Cause::Move => self.round.most,
            _ => self.budget.kept().saturating_sub(self.round.floor),
        };
        let (region, blockers) = (self.regions.get(id)?, &mut self.named.blockers);
        region.last_idle_pages(offsets, (enough, most), self.round.stream, blockers)
    }

    fn take_pages(&mut self, span: Span, is_kept: bool) -> bool {
        let Some(run) = span.offset.checked_add(span.size).map(|end| span.offset..end) else {
            return false;
        };
        // Only a kept span stays out of use while a stream may be at its old addresses.
        let stream = self.round.stream.filter(|_| is_kept);
        let is_idle = self.regions.get(span.region).is_some_and(|region| {
            region.last_idle_pages(
                run.clone(),
                (usize::MAX, usize::MAX),
                stream,
                &mut self.named.blockers,
            ) == Some(run.clone())
        });
        if !is_idle || !self.let_go(span.size) {
            return false;
        }
        match is_kept {
            true => self.regions[span.region].occupy(run, self.idle),
            false => self.count_gone(span.size),
        }
        let place = Place { heap: self.heap, span, is_kept };
        let run = self.regions[span.region].take_pages(place);
        self.named.releases.push(Release::Pages(run, None));
        true
    }
}
