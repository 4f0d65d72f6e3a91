//! Getting a heap the region or the pages that it needs.

use std::sync::Arc;

use super::drain::Drain;
use super::owners::Pool;
use crate::backing::{PageMapping, PageRun, ProviderRegion, Release};
use crate::contract::provider::RegionRequest;
use crate::contract::span::{Growth, Span, SpanRequest};
use crate::error::Error;
use crate::heaps::{Found, Need, Round};
use crate::map::SpanRef;
use crate::order::{Ticket, Timeline};
use crate::pressure::Pressure;
use crate::state::{Operation, Permit};

/// How often the heaps are asked for pages to move: first for those that need no question to the
/// device, and then for those that its answers have freed.
const SEARCHES_FOR_PAGES: usize = 3;

/// Pages that are to move, each with its new offset.
type Moves = Vec<(usize, PageRun)>;

/// The right to get memory for one span.
pub(crate) struct Grower<'a> {
    pool: &'a Pool,
    request: SpanRequest,
    stream: Option<&'a Arc<Timeline>>,
    /// Whether the stream may be made to wait for others, on the device.
    may_wait: bool,
    pressure: &'a Pressure<'a>,
    drain: Drain<'a>,
    _permit: Permit,
}

impl<'a> Grower<'a> {
    pub(crate) fn new(
        pool: &'a Pool,
        request: SpanRequest,
        (stream, may_wait): (Option<&'a Arc<Timeline>>, bool),
        pressure: &'a Pressure<'a>,
    ) -> Result<Self, Error> {
        let (_permit, mut drain) = (pool.state.admit(Operation::Grow)?, Drain::new(pool));
        // A new region may serve others too. A request that is short tells them itself.
        if !pressure.is_short() {
            drain.note_change();
        }
        Ok(Self { pool, request, stream, may_wait, pressure, drain, _permit })
    }

    /// Gets whatever a heap needs, until the span is open.
    #[inline]
    pub(super) fn complete(&mut self, mut found: Found) -> Result<SpanRef, Error> {
        let heaps = &self.pool.heaps;
        loop {
            found = match found {
                Found::Span(span) => return Ok(span),
                Found::Needs(heap, Need::Region(growth)) => {
                    heaps.growing(heap, growth, |growth| self.add_region(heap, growth))?
                }
                Found::Needs(heap, Need::Pages(span, mapping)) => {
                    return self.map_under(heap, span, *mapping);
                }
            }
        }
    }

    fn add_region(&mut self, heap: usize, growth: Growth) -> Result<Found, Error> {
        let (Pool { heaps, backing, .. }, align) = (self.pool, self.request.align);
        let size =
            if self.pressure.is_short() { growth.minimum } else { backing.region_size(growth) };
        let mut round = Round::before_growth(size, backing.budget());
        let blockers = self.drain.reclaim_from(heaps.at(heap), &mut round);
        if self.pass_any(&blockers, None) {
            self.drain.reclaim_from(heaps.at(heap), &mut round);
        }
        let held =
            match growth.is_virtual.then(|| backing.get_addresses(growth.minimum, align)).flatten()
            {
                Some(held) => held,
                None => self.get_region(backing.request_for(size, align), growth.fills_any_size)?,
            };
        heaps.add_region(heap, held, self.request).map_err(|(error, release)| {
            self.drain.release([*release]);
            error
        })
    }

    #[inline]
    fn get_region(
        &self,
        region: RegionRequest,
        may_be_larger: bool,
    ) -> Result<ProviderRegion, Error> {
        let (backing, terms) = (&self.pool.backing, (self.request.align, may_be_larger));
        self.pressure.get(region.size(), false, |waiter| backing.get_region(region, terms, waiter))
    }

    /// Opens a span of `size` in a region of its own, which no strategy knows of.
    #[inline]
    pub(super) fn open_unpooled(&mut self, size: usize) -> Result<SpanRef, Error> {
        let (size, region) = self.pool.backing.request_alone(size, self.request.align);
        Ok(self.pool.heaps.open_unpooled(
            self.get_region(region, true)?,
            size,
            self.request.block_size,
        ))
    }

    /// Whether any of `tickets` has completed, or `waiter` now waits for it on the device.
    fn pass_any(&self, tickets: &[Ticket], waiter: Option<&Timeline>) -> bool {
        tickets.iter().filter(|ticket| self.pool.budget().pass(ticket, waiter)).count() > 0
    }

    /// Puts pages under a span. The span is already taken, so making room cannot unmap the pages
    /// that it does have.
    fn map_under(
        &mut self,
        index: usize,
        span: Span,
        mut mapping: PageMapping,
    ) -> Result<SpanRef, Error> {
        let heap = self.pool.heaps.at(index);
        let wanted = self.pool.heaps.bytes_to_move(index, self.request, mapping.missing());
        let moves = self.plan_moves(index, wanted, &mut mapping);
        match self.move_and_map(moves, &mut mapping) {
            Ok(pending) => Ok(heap.open_mapped((span, self.request), &mapping, pending)),
            Err(error) => {
                self.drain.release_named(heap.abort_mapping(span, mapping));
                Err(error)
            }
        }
    }

    /// Fills `mapping`, which is of the heap at `index`, with all the idle pages that can move, or else in
    /// trade for idle memory. Returns what [`Self::move_and_map`] does.
    pub(crate) fn map_in_place_of_idle(
        &mut self,
        index: usize,
        mapping: &mut PageMapping,
    ) -> Result<Option<Ticket>, Error> {
        let wanted = if self.pool.heaps.pages_move() { mapping.missing() } else { 0 };
        let moves = self.plan_moves(index, wanted, mapping);
        if moves.is_empty() && mapping.missing() > 0 {
            self.drain.reclaim(Round::in_trade_for(mapping.missing(), self.pool.budget()));
        }
        self.move_and_map(moves, mapping)
    }

    /// Fills `mapping` with pages that move, and then with new ones. Returns the ticket until which
    /// a stream may be using the former.
    fn move_and_map(
        &mut self,
        moves: Moves,
        mapping: &mut PageMapping,
    ) -> Result<Option<Ticket>, Error> {
        let Pool { heaps, backing, .. } = self.pool;
        let filled = self.pressure.get(mapping.missing(), true, |waiter| {
            backing.fill(mapping, waiter).map_err(|error| (error, mapping.missing()))
        });
        // Pages that can have two addresses keep the old one until nothing can fail any longer.
        let ready = filled.and_then(|()| {
            moves.iter().for_each(|(offset, run)| backing.add_address(run, mapping, *offset));
            if backing.maps_twice() { backing.map(mapping) } else { Ok(()) }
        });
        let runs: Vec<_> = moves.into_iter().map(|(_, run)| run).collect();
        if let Err(error) = ready {
            runs.iter().for_each(|run| heaps.at(run.place.heap).restore_pages(run.place));
            return Err(error);
        }
        let stream = self.stream.filter(|_| runs.iter().any(|run| run.is_pending));
        let ticket =
            stream.map(|stream| Ticket { timeline: stream.clone(), epoch: stream.epoch_now() });
        let leave = |run: PageRun| {
            mapping.held += run.pages.len();
            let ticket = ticket.clone().filter(|_| run.is_pending);
            Release::Pages(run, ticket)
        };
        let mut leaving = Drain::new(self.pool);
        if !runs.is_empty() {
            leaving.release(runs.into_iter().map(leave));
        }
        if !backing.maps_twice() {
            leaving.finish().and_then(|()| backing.map(mapping))?;
        }
        Ok(ticket)
    }

    /// Takes up to `wanted` bytes of pages that are to move under a span in the heap at `index`.
    fn plan_moves(&self, index: usize, mut wanted: usize, mapping: &mut PageMapping) -> Moves {
        let mut moves = Vec::new();
        // A handle cannot be cut, so each gap gets its own.
        for gap in 0..mapping.gaps.len() {
            let room = mapping.gaps[gap].len();
            for run in self.take_idle_pages(index, wanted.min(room), room) {
                wanted = wanted.saturating_sub(run.pages.len());
                moves.push((mapping.keep_for_move(gap, run.pages.len()), run));
            }
        }
        moves
    }

    /// Takes pages from the heaps, the one at `first` first: `wanted` bytes if it can, and at `most` that many.
    fn take_idle_pages(&self, first: usize, mut wanted: usize, mut most: usize) -> Vec<PageRun> {
        let Pool { heaps, backing, .. } = self.pool;
        if wanted == 0 || (backing.keeps_memory && !backing.may_leave_addresses()) {
            return Vec::new();
        }
        let stream = self.stream.filter(|_| backing.may_leave_addresses());
        let stream = stream.map(|stream| &**stream);
        let mut runs = Vec::new();
        for _ in 0..SEARCHES_FOR_PAGES {
            let mut blockers = Vec::new();
            let others = heaps.indices().filter(|&index| index != first);
            for index in std::iter::once(first).chain(others) {
                if wanted == 0 {
                    return runs;
                }
                let named = heaps.at(index).reclaim(Round::to_move(wanted, most, stream));
                backing.budget().note(named.error.map_or(Ok(()), Err));
                (wanted, most) = (wanted.saturating_sub(named.bytes), most - named.bytes);
                blockers.extend(named.blockers);
                runs.extend(named.releases.into_iter().filter_map(Release::into_pages));
            }
            if wanted == 0 || !self.pass_any(&blockers, stream.filter(|_| self.may_wait)) {
                break;
            }
        }
        runs
    }
}
