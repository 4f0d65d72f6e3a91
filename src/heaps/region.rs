//! A heap's records of its regions.

use std::ops::{Index, IndexMut, Range};
use std::ptr::NonNull;

use super::occupancy::Occupancy;
use super::page_table::PageTable;
use super::pending::Pending;
use crate::backing::{IdleBytes, PageRun, Place, ProviderRegion, Ranges};
use crate::contract::PAGE;
use crate::contract::span::{RegionId, Span, SpanRequest};
use crate::order::{Ticket, Tickets, Timeline, keep_latest};

pub(super) struct HeapRegion {
    pub(super) held: ProviderRegion,
    pub(super) occupancy: Occupancy,
    pub(super) spans: usize,
    /// Whether it is a growable block, which needs its addresses even with no spans.
    pub(super) is_held: bool,
    /// The bytes that the heap had when it got the region.
    pub(super) depth: usize,
    pub(super) pending: Pending,
    /// Only a virtual region has one.
    pub(super) pages: Option<PageTable>,
}

impl HeapRegion {
    pub(super) fn new(held: ProviderRegion, page_size: usize, depth: usize) -> Self {
        let pages = held.is_virtual.then(|| PageTable::new(page_size));
        let (occupancy, pending) = Default::default();
        Self { held, occupancy, spans: 0, is_held: false, depth, pending, pages }
    }

    pub(super) fn whole(&self) -> Range<usize> {
        0..self.held.usable()
    }

    pub(super) fn pages_mut(&mut self) -> &mut PageTable {
        self.pages.as_mut().expect("the region is virtual")
    }

    /// Whether all of `range` has memory behind it.
    #[inline]
    pub(super) fn is_ready(&self, range: &Range<usize>) -> bool {
        self.pages.as_ref().is_none_or(|pages| pages.is_ready(range))
    }

    /// The pages that `range` touches and that are not ready.
    pub(super) fn gaps(&self, range: &Range<usize>) -> Ranges {
        self.pages.as_ref().map_or_else(Ranges::new, |pages| pages.runs(range, false))
    }

    /// What is wrong with a span that a strategy has placed here.
    #[inline(always)]
    pub(super) fn fault(&self, span: Span, request: SpanRequest) -> Option<&'static str> {
        if span.size < request.size {
            Some("is too small")
        } else if span.offset.checked_add(span.size).is_none_or(|end| end > self.held.usable()) {
            Some("ends outside its region")
        } else if !span.size.is_multiple_of(PAGE) {
            Some("is not whole pages")
        } else if self.held.at(span.offset).addr().get() & (request.align - 1) != 0 {
            Some("is misaligned")
        } else if !self.occupancy.is_vacant(&span.range()) {
            Some("overlaps another")
        } else {
            None
        }
    }

    /// The last pending range in `range` whose ticket is `in_the_way`. Adds all those tickets.
    pub(super) fn last_blocker(
        &self,
        range: Range<usize>,
        in_the_way: impl Fn(&Ticket) -> bool,
        tickets: &mut Tickets,
    ) -> Option<Range<usize>> {
        let blockers = self.pending.overlapping(range).filter(|(_, ticket)| in_the_way(ticket));
        blockers.fold(None, |_, (entry, ticket)| {
            keep_latest(tickets, &ticket.timeline, ticket.epoch);
            Some(entry)
        })
    }

    /// The last run of ready pages in `range` that no span touches, and no pending free that keeps
    /// `stream`, or the CPU, out. It is whole handles: those that make `enough` bytes, and at `most` that many.
    pub(super) fn last_idle_pages(
        &self,
        mut range: Range<usize>,
        (enough, most): (usize, usize),
        stream: Option<&Timeline>,
        blockers: &mut Tickets,
    ) -> Option<Range<usize>> {
        let pages = self.pages.as_ref()?;
        range.end = range.end.min(self.held.usable());
        while !range.is_empty() {
            let run = pages.last_ready(&range, enough, most)?;
            let taken = self.occupancy.within(run.clone()).next();
            let vacant = taken.as_ref().map_or(run.start, |taken| taken.end)..run.end;
            let pending = self.last_blocker(vacant, |ticket| !ticket.admits(stream), blockers);
            let Some(obstacle) = pending.or(taken).map(|obstacle| pages.touched(&obstacle)) else {
                return Some(run);
            };
            if obstacle.end < run.end {
                return Some(obstacle.end..run.end);
            }
            range.end = obstacle.start;
        }
        None
    }

    /// Makes ready pages busy, and returns them for unmapping.
    pub(super) fn take_pages(&mut self, place: Place) -> PageRun {
        let run = place.span.range();
        let is_pending = self.pending.overlapping(run.clone()).any(|(_, t)| !t.is_complete());
        self.pages_mut().take(&run);
        PageRun { is_pending, ..self.run_at(place) }
    }

    /// Busy pages that no work is using.
    pub(super) fn run_at(&self, place: Place) -> PageRun {
        let pages = NonNull::slice_from_raw_parts(self.held.at(place.span.offset), place.span.size);
        PageRun { pages, place, is_pending: false }
    }

    /// `idle` is the heap's count for the cache limit, if there is one.
    #[inline(always)]
    pub(super) fn occupy(&mut self, range: Range<usize>, idle: &mut Option<IdleBytes>) {
        if let Some(idle) = idle {
            idle.subtract(self.releasable_around(&range));
        }
        self.occupancy.insert(&range);
        self.spans += 1;
    }

    #[inline(always)]
    pub(super) fn vacate(&mut self, range: Range<usize>, idle: &mut Option<IdleBytes>) {
        self.occupancy.remove(&range);
        self.spans -= 1;
        if let Some(idle) = idle {
            idle.add(self.releasable_around(&range));
        }
    }

    pub(super) fn cut_at(&mut self, offset: usize) {
        self.spans += usize::from(self.occupancy.cut_at(offset));
    }

    pub(super) fn join_at(&mut self, offset: usize) {
        self.spans -= usize::from(self.occupancy.join_at(offset));
    }

    /// The bytes that could go back now, but not with a span at `range`, which has none.
    #[inline(never)]
    pub(super) fn releasable_around(&self, range: &Range<usize>) -> usize {
        let Some(pages) = &self.pages else {
            return if self.spans == 0 { self.held.size() } else { 0 };
        };
        let (first, last) = (pages.handle_at(range.start), pages.handle_at(range.end - 1));
        let start = if self.occupancy.is_vacant(&first) { first.start } else { first.end };
        let vacant = start..if self.occupancy.is_vacant(&last) { last.end } else { last.start };
        pages.runs(&vacant, true).iter().map(Range::len).sum()
    }

    /// The bytes that cannot be released while a span is at `range`.
    pub(super) fn pinned_by(&self, range: &Range<usize>) -> usize {
        self.pages.as_ref().map_or(self.held.size(), |pages| pages.touched(range).len())
    }

    /// The bytes that streams have freed, that are not seen complete, and that no span has taken.
    pub(super) fn pending_bytes(&self) -> usize {
        let entries =
            self.pending.overlapping(self.whole()).filter(|(_, ticket)| !ticket.is_complete());
        let taken = |range| self.occupancy.within(range).map(|part| part.len()).sum::<usize>();
        entries.map(|(range, _)| range.len() - taken(range)).sum()
    }
}

/// A heap's regions by id. Indexing is for ids that the core itself has checked.
#[derive(Default)]
pub(super) struct Regions {
    slots: Vec<Option<HeapRegion>>,
    vacant: Vec<RegionId>,
}

impl Regions {
    pub(super) fn insert(&mut self, region: HeapRegion) -> RegionId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            RegionId(self.slots.len() as u32 - 1)
        });
        self.slots[id.index()] = Some(region);
        id
    }

    pub(super) fn remove(&mut self, id: RegionId) -> HeapRegion {
        self.vacant.push(id);
        self.slots[id.index()].take().expect("the region exists")
    }

    #[inline]
    pub(super) fn get(&self, id: RegionId) -> Option<&HeapRegion> {
        self.slots.get(id.index())?.as_ref()
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = RegionId> + use<> {
        (0..self.slots.len() as u32).map(RegionId)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &HeapRegion> {
        self.slots.iter().flatten()
    }
}

impl Index<RegionId> for Regions {
    type Output = HeapRegion;

    #[inline]
    fn index(&self, id: RegionId) -> &HeapRegion {
        self.get(id).expect("the region exists")
    }
}

impl IndexMut<RegionId> for Regions {
    #[inline]
    fn index_mut(&mut self, id: RegionId) -> &mut HeapRegion {
        self.slots[id.index()].as_mut().expect("the region exists")
    }
}
