//! The heap of a sub-pool's growable blocks. Each block is a region, and its committed ranges are spans.
//!
//! No strategy places them, and they have no records. But what is decommitted is idle or pending like
//! any other memory, so it moves, counts and goes back by the same rules.

use std::ops::Range;
use std::sync::Arc;

use super::access::HeapRef;
use super::heap::Heap;
use super::reclaim::{Named, Round};
use super::region::HeapRegion;
use crate::backing::{PageMapping, ProviderRegion};
use crate::contract::reclaim::Reclaim;
use crate::contract::span::{Growth, Placement, Region, RegionId, Span, SpanRequest};
use crate::contract::strategy::Placer;
use crate::order::{Ticket, Tickets, Timeline};

/// Ranges of one block, in order.
pub(crate) type Parts = Vec<Range<usize>>;

/// Stands where that heap's strategy would. No search asks it for a span.
pub(super) struct Sweeper;

impl Placer for Sweeper {
    fn allocate(&mut self, request: &SpanRequest) -> Placement {
        Placement::Grow(Growth::new(request.size))
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        Span::new(region.id, 0, request.size)
    }

    fn free(&mut self, _: &Span) -> bool {
        false
    }

    fn free_unmapped(&mut self, _: Span, _: &[Range<usize>]) {}

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        reclaim.releaser.sweep_all();
    }

    fn resize(&mut self, _: Span, _: usize) -> Option<Span> {
        None
    }
}

fn span_of(region: RegionId, part: &Range<usize>) -> Span {
    Span::new(region, part.start, part.len())
}

impl Heap {
    fn committed(&self, region: RegionId, range: Range<usize>) -> Parts {
        let mut parts: Parts = self.regions[region].occupancy.within(range).collect();
        parts.reverse();
        parts
    }

    fn uncommitted(&self, region: RegionId, range: Range<usize>) -> Parts {
        let (mut start, mut parts) = (range.start, Parts::new());
        for next in
            self.committed(region, range.clone()).into_iter().chain(Some(range.end..range.end))
        {
            parts.extend((start < next.start).then_some(start..next.start));
            start = next.end;
        }
        parts
    }
}

impl HeapRef<'_> {
    /// Adds a block. Its region stays until [`Self::remove_growable`].
    pub(crate) fn add_growable(self, held: ProviderRegion) -> RegionId {
        let mut heap = self.lock();
        let region = HeapRegion::new(held, heap.backing.page_size(), 0);
        heap.regions.insert(HeapRegion { is_held: true, ..region })
    }

    /// Lets the region of a block that has nothing committed go, now or once its streams have done with it.
    pub(crate) fn remove_growable(self, region: RegionId) -> Option<Box<Named>> {
        let (mut heap, mut named) = (self.lock(), Named::default());
        heap.regions[region].is_held = false;
        heap.checker(Round::down_to(0), &mut named).sweep(region, 0..usize::MAX);
        heap.backing.note_idle();
        named.boxed_unless_empty()
    }

    pub(crate) fn uncommitted(self, region: RegionId, range: Range<usize>) -> Parts {
        self.lock().uncommitted(region, range)
    }

    /// Takes `parts`, which are not committed, for `stream`, or for the CPU and everyone. Returns the
    /// pages to map before [`Self::end_commit`] or [`Self::abort_commit`]; or else the pending frees that
    /// are in the way, which are none if that is pages that are busy.
    pub(crate) fn begin_commit(
        self,
        region: RegionId,
        parts: &[Range<usize>],
        stream: Option<&Timeline>,
    ) -> Result<PageMapping, Tickets> {
        let (mut heap, mut blockers) = (self.lock(), Tickets::new());
        let mut is_blocked = |part: &&Range<usize>| {
            heap.blocked_until(region, (*part).clone(), stream, &mut blockers).is_some()
        };
        if parts.iter().filter(&mut is_blocked).count() > 0 {
            return Err(blockers);
        }
        parts.iter().for_each(|part| heap.occupy(span_of(region, part)));
        // What lies between two parts is committed, so no page is in the gaps of both.
        let gaps = parts.iter().flat_map(|part| heap.regions[region].gaps(part)).collect();
        Ok(heap.begin_mapping(region, gaps))
    }

    /// The pages that have moved there are pending until the ticket.
    pub(crate) fn end_commit(
        self,
        region: RegionId,
        parts: &[Range<usize>],
        (mapping, pending): (&PageMapping, Option<Ticket>),
    ) {
        let mut heap = self.lock();
        heap.end_mapping(region, mapping, pending.as_ref());
        for part in parts {
            heap.count_growth(part.len());
            [part.start, part.end].into_iter().for_each(|edge| heap.regions[region].join_at(edge));
        }
    }

    /// Names the pages that were mapped for a commit that has failed.
    pub(crate) fn abort_commit(
        self,
        region: RegionId,
        parts: &[Range<usize>],
        mapping: PageMapping,
    ) -> Option<Box<Named>> {
        let mut heap = self.lock();
        parts.iter().for_each(|part| heap.vacate(span_of(region, part)));
        heap.backing.keep_candidate();
        heap.name_gaps(region, mapping).boxed_unless_empty()
    }

    /// Makes what is committed of `range` idle or, behind an epoch of a stream, pending. Returns those
    /// parts; or else the frees of other streams that were pending there when it was committed, and still are.
    pub(crate) fn decommit(
        self,
        region: RegionId,
        range: Range<usize>,
        after: Option<(&Arc<Timeline>, u64)>,
    ) -> Result<(Parts, Option<Box<Named>>), Tickets> {
        let mut heap = self.lock();
        let parts = heap.committed(region, range.clone());
        let inherited = |part| {
            let (stream, epoch) = after?;
            heap.inherited(span_of(region, part), stream, epoch)
        };
        if let Some(tickets) = parts.iter().find_map(inherited) {
            return Err(tickets);
        }
        [range.start, range.end].into_iter().for_each(|edge| heap.regions[region].cut_at(edge));
        for part in &parts {
            after
                .inspect(|&(stream, epoch)| heap.mark_pending(region, part.clone(), stream, epoch));
            heap.vacate(span_of(region, part));
            heap.count_unused(part.len());
        }
        heap.backing.note_idle();
        Ok((parts, heap.after_free(span_of(region, &range), Ok(false))))
    }
}
