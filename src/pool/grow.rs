//! Getting a heap the region or the pages that it needs.

use std::sync::Arc;

use super::free::pool_of;
use super::room::Room;
use super::state::Pool;
use crate::backing::{HeldRegion, Mapping, PageRun, Release, Released};
use crate::contract::PAGE;
use crate::contract::provider::RegionRequest;
use crate::contract::span::{Growth, Span, SpanRequest};
use crate::error::Error;
use crate::heaps::{Found, Heaps, Need, Round};
use crate::map::{BlockRef, SpanRef};
use crate::order::{Ticket, Timeline};

/// Who needs memory, and what they may do to get it.
#[derive(Clone, Copy)]
pub(super) struct Grower<'a> {
    pub(super) request: SpanRequest,
    pub(super) stream: Option<&'a Arc<Timeline>>,
    /// Whether the stream may be made to wait for others, on the device.
    pub(super) may_wait: bool,
    pub(super) room: Option<&'a Room<'a>>,
}

impl Pool {
    /// Gets whatever a heap needs, until the span is open.
    #[inline]
    pub(super) fn complete(&self, mut found: Found, grower: &Grower<'_>) -> Result<SpanRef, Error> {
        loop {
            found = match found {
                Found::Span(span) => return Ok(span),
                Found::Needs(heap, Need::Region(growth)) => {
                    let add = |growth| self.add_region(heap, growth, grower);
                    self.heaps.slot(heap).growing(growth, add)?
                }
                Found::Needs(heap, Need::Pages(span, mapping)) => {
                    return self.map_under(heap, span, *mapping, grower);
                }
            }
        }
    }

    fn add_region(&self, heap: usize, growth: Growth, grower: &Grower<'_>) -> Result<Found, Error> {
        let Grower { request, room, .. } = *grower;
        let size = if room.is_some() { growth.minimum } else { self.backing.region_size(growth) };
        let mut round = Round::before_growth(size, self.budget());
        let mut trade = || self.reclaim_from(self.heaps.get(heap), &mut round);
        match trade() {
            Ok(blockers) if self.pass_any(&blockers, None) => self.budget().note(trade()),
            result => self.budget().note(result),
        }
        let addresses = || self.backing.get_addresses(growth.minimum, request.align);
        let held = match growth.is_virtual.then(addresses).flatten() {
            Some(held) => held,
            None => {
                self.get_region(self.backing.request_for(size, request.align), request.align, room)?
            }
        };
        self.heaps.add_region(heap, held, request).map_err(|(error, release)| {
            self.budget().note(self.release([*release], None));
            error
        })
    }

    #[inline]
    fn get_region(
        &self,
        request: RegionRequest,
        align: usize,
        room: Option<&Room<'_>>,
    ) -> Result<HeldRegion, Error> {
        let needs = |error| (error, request.size());
        self.with_room(room, |turn| self.backing.get_region(request, align, turn).map_err(needs))
    }

    /// Opens a block in a region of its own, which no strategy knows of.
    #[inline]
    pub(super) fn open_unpooled(
        &self,
        size: usize,
        align: usize,
        room: Option<&Room<'_>>,
    ) -> Result<SpanRef, Error> {
        let (size, region) = self.backing.request_alone(size, align);
        Ok(self.heaps.open_unpooled(self.get_region(region, align, room)?, size))
    }

    /// Whether any of `tickets` has completed, or `waiter` now waits for it on the device.
    fn pass_any(&self, tickets: &[Ticket], waiter: Option<&Timeline>) -> bool {
        tickets.iter().filter(|ticket| self.budget().pass(ticket, waiter)).count() > 0
    }

    /// Puts pages under a span. The span is already taken, so making room cannot unmap the pages
    /// that it does have.
    fn map_under(
        &self,
        index: usize,
        span: Span,
        mut mapping: Mapping,
        grower: &Grower<'_>,
    ) -> Result<SpanRef, Error> {
        let mapped = self.move_and_map(index, &mut mapping, grower);
        let heap = self.heaps.get(index);
        match mapped {
            Ok(pending) => {
                let mut heap = heap.lock();
                let pending = pending.as_ref().map(|ticket| (&ticket.timeline, ticket.epoch));
                heap.end_mapping(span.region, &mut mapping, pending);
                Ok(heap.open(span, grower.request))
            }
            Err(error) => {
                self.discard_unmapped(&mut mapping);
                let named = heap.lock().abort_mapping(span, mapping);
                self.budget().note(self.release(named.releases, named.error));
                Err(error)
            }
        }
    }

    /// Fills `mapping` with pages that move, and then with new ones. Returns the ticket until which
    /// a stream may be using the former.
    fn move_and_map(
        &self,
        heap: usize,
        mapping: &mut Mapping,
        grower: &Grower<'_>,
    ) -> Result<Option<Ticket>, Error> {
        let wanted = self.heaps.bytes_to_move(heap, grower.request, mapping.missing());
        let runs = self.take_idle_pages(heap, wanted, grower);
        runs.iter().for_each(|run| mapping.add_moving(run));
        let filled = self.with_room(grower.room, |turn| {
            self.backing.fill(mapping, turn).map_err(|error| (error, mapping.missing()))
        });
        if let Err(error) = filled {
            mapping.cancel_move(self.backing.page_size());
            for run in runs {
                let place = run.place.expect("pages that move have a place");
                self.heaps.get(place.heap).lock().restore_pages(place, run);
            }
            return Err(error);
        }
        let stream = grower.stream.filter(|_| runs.iter().any(|run| run.is_pending));
        let ticket =
            stream.map(|stream| Ticket { timeline: stream.clone(), epoch: stream.epoch_now() });
        let leave = |run: PageRun| {
            let ticket = ticket.clone().filter(|_| run.is_pending);
            Release::Pages(run, ticket)
        };
        let left = self.release(runs.into_iter().map(leave), None);
        match self.backing.maps_twice() {
            true => self.budget().note(left),
            false => left?,
        }
        self.backing.map(mapping).map(|()| ticket)
    }

    /// Takes up to `wanted` bytes of pages from the heaps, the one at `first` first.
    fn take_idle_pages(
        &self,
        first: usize,
        mut wanted: usize,
        grower: &Grower<'_>,
    ) -> Vec<PageRun> {
        let stream = grower.stream.filter(|_| self.backing.may_move_pending_pages());
        let stream = stream.map(|stream| &**stream);
        let mut runs = Vec::new();
        // What needs no question to the device goes first.
        for _ in 0..3 {
            let mut blockers = Vec::new();
            let others = (0..self.heaps.iter().count()).filter(|&index| index != first);
            for index in std::iter::once(first).chain(others) {
                if wanted == 0 {
                    return runs;
                }
                let named = self.heaps.get(index).lock().reclaim(Round::to_move(wanted, stream));
                self.budget().note(named.error.map_or(Ok(()), Err));
                wanted -= named.bytes;
                blockers.extend(named.blockers);
                runs.extend(named.releases.into_iter().filter_map(Release::into_pages));
            }
            if wanted == 0 || !self.pass_any(&blockers, stream.filter(|_| grower.may_wait)) {
                break;
            }
        }
        runs
    }

    fn discard_unmapped(&self, mapping: &mut Mapping) {
        let mut released = Released::default();
        self.backing.discard_unmapped(mapping, &mut released);
        self.budget().note(self.end_release(released));
    }

    /// Makes the caller's block at least `size` bytes long without moving it, if it has a span to
    /// itself and the strategy can. It may shrink. A block that a route took from a private pool stays
    /// as it is.
    pub(crate) fn resize(&self, BlockRef { span: record, .. }: BlockRef, size: usize) -> bool {
        if !std::ptr::eq(pool_of(record), self)
            || record.is_slab()
            || Heaps::is_unpooled(record)
            || self.observers.see_calls
            || size > self.largest_pooled
        {
            return false;
        }
        let shared = self.heaps.get(record.heap());
        let mut heap = shared.lock();
        let Some(mut mapping) = heap.begin_resize(record, size.max(1).next_multiple_of(PAGE))
        else {
            return false;
        };
        if mapping.missing() > 0 {
            let busy = self.backing.busy();
            drop(heap);
            let filled = self.backing.fill(&mut mapping, None);
            if filled.and_then(|()| self.backing.map(&mut mapping)).is_err() {
                self.discard_unmapped(&mut mapping);
                let named = shared.lock().abort_resize(record, mapping);
                self.budget().note(self.release(named.releases, named.error));
                busy.announce();
                return false;
            }
            heap = shared.lock();
            heap.end_mapping(record.span().region, &mut mapping, None);
        }
        let named = heap.end_resize(record);
        self.budget().note(self.unlock_and_release(heap, named));
        true
    }
}
