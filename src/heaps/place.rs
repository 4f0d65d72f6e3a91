//! Asking the strategy for a span, and checking its answer.

use std::ops::Range;

use smallvec::SmallVec;

use super::heap::Heap;
use super::region::HeapRegion;
use crate::backing::{PageMapping, ProviderRegion, Ranges, Release};
use crate::contract::span::{Growth, Placement, Region, RegionId, Span, SpanRequest};
use crate::contract::strategy::Placer;
use crate::contract::{MAX_SIZE, PAGE};
use crate::error::{Error, ErrorKind, contain};
use crate::map::SpanRef;
use crate::order::{Ticket, Tickets, Timeline};

/// The memory that a heap needs for a span.
pub(crate) enum Need {
    /// For [`Heap::add_region`].
    Region(Growth),
    /// The span is the caller's, and these pages under it are busy.
    Pages(Span, Box<PageMapping>),
}

pub(super) enum Outcome {
    /// The span is open. If it is a single block, that is live.
    Placed(SpanRef),
    Needs(Need),
    /// The heap would have to grow.
    Full,
    /// These pending frees are in the way or, if there are none, pages that are busy.
    Blocked(Tickets),
}

impl Heap {
    /// Makes live a parked block that suits a request for at most 4 TiB, whatever `align` is.
    #[inline(always)]
    pub(super) fn reuse_parked(&mut self, size: usize, align: usize) -> Option<SpanRef> {
        let record = self.parking.pop_fitting(size, align)?;
        self.in_use += record.span_size();
        record.first_block().make_live();
        self.count_used(record.block_size());
        Some(record)
    }

    /// Places a single block in memory that is ready, if no stream is in the way.
    #[inline(always)]
    pub(super) fn place_at_once(
        &mut self,
        size: usize,
        align: usize,
        stream: Option<&Timeline>,
    ) -> Result<Option<SpanRef>, Error> {
        // Parked spans make way, a few at a time, before the heap grows.
        let mut count = 1;
        loop {
            let placed = self.place_if_clear(size, align, stream)?;
            if placed.is_some() || !self.unpark(count) {
                return Ok(placed);
            }
            count *= 2;
        }
    }

    #[inline(never)]
    fn place_if_clear(
        &mut self,
        size: usize,
        align: usize,
        stream: Option<&Timeline>,
    ) -> Result<Option<SpanRef>, Error> {
        let request = SpanRequest::new(size, align);
        let ask =
            |strategy: &mut dyn Placer| strategy.allocate_quickly(request.size, request.align);
        let Placement::Span(span) = self.ask_strategy(request, ask)? else { return Ok(None) };
        if !self.regions[span.region].is_ready(&span.range()) || self.may_have_other_streams(stream)
        {
            return Ok(self.take_if_clear(span, stream));
        }
        self.occupy(span);
        Ok(Some(self.open(span, request)))
    }

    #[inline(never)]
    fn take_if_clear(&mut self, span: Span, stream: Option<&Timeline>) -> Option<SpanRef> {
        let gaps = self.regions[span.region].gaps(&span.range());
        if !gaps.is_empty()
            || self.blocked_until(span.region, span.range(), stream, &mut Tickets::new()).is_some()
        {
            self.give_back(span, &gaps);
            return None;
        }
        self.occupy(span);
        Some(self.open(span, SpanRequest::new(span.size, 1)))
    }

    /// Places a span for `stream`, or for the CPU and everyone. Up to `most_set_aside` times, it sets aside
    /// a hole that they may not use, so that the strategy picks another.
    pub(super) fn place(
        &mut self,
        request: SpanRequest,
        stream: Option<&Timeline>,
        most_set_aside: usize,
    ) -> Result<Outcome, Error> {
        if request.is_thorough() {
            self.unpark(usize::MAX);
        }
        let (mut set_aside, mut blockers) = (SmallVec::<[_; 8]>::new(), Tickets::new());
        let outcome = loop {
            let span = match self.ask_strategy(request, |strategy| strategy.allocate(&request)) {
                Ok(Placement::Span(span)) => span,
                Ok(Placement::Grow(growth)) if request.may_grow => {
                    let minimum = growth.minimum.clamp(request.size, MAX_SIZE);
                    break Ok(Some(Outcome::Needs(Need::Region(Growth { minimum, ..growth }))));
                }
                Ok(Placement::Grow(_)) => break Ok(None),
                Err(error) => break Err(error),
            };
            let gaps = self.regions[span.region].gaps(&span.range());
            match self.blocked_until(span.region, span.range(), stream, &mut blockers) {
                None if gaps.is_empty() || request.may_grow => {
                    break Ok(Some(self.take(span, request, gaps)));
                }
                Some(end) if set_aside.len() < most_set_aside => {
                    let may_resize = gaps.is_empty() || end >= span.range().end;
                    set_aside.push((if may_resize { self.end_at(span, end) } else { span }, gaps));
                }
                blocked => {
                    set_aside.push((span, gaps));
                    break Ok(blocked.map(|_| Outcome::Blocked(std::mem::take(&mut blockers))));
                }
            }
        };
        set_aside.into_iter().rev().for_each(|(span, gaps)| self.give_back(span, &gaps));
        let no_room =
            || if blockers.is_empty() { Outcome::Full } else { Outcome::Blocked(blockers) };
        outcome.map(|outcome| outcome.unwrap_or_else(no_room))
    }

    /// Resizes a span that is to be set aside, if the strategy can, so that it ends where what is in
    /// the way does. The next answer then neither lies in that again, nor misses a hole behind it.
    fn end_at(&mut self, span: Span, end: usize) -> Span {
        let (region, mut size) = (&self.regions[span.region], (end - span.offset).div_ceil(PAGE));
        let is_vacant =
            |pages: usize| region.occupancy.is_vacant(&(span.offset..span.offset + pages * PAGE));
        while size * PAGE > span.size && !is_vacant(size) {
            size = (size / 2).max(span.size / PAGE);
        }
        let mut resize =
            |span, size| contain(ErrorKind::Strategy, || self.strategy.resize(span, size));
        match resize(span, size * PAGE).ok().flatten() {
            // The strategy has rounded it up, perhaps over a hole that would serve.
            Some(larger) if larger.size > span.size.max(size * PAGE) => {
                resize(larger, span.size).ok().flatten().unwrap_or(larger)
            }
            resized => resized.unwrap_or(span),
        }
    }

    pub(super) fn place_at(&mut self, span: Span) -> Option<SpanRef> {
        (!self.is_retired() && self.strategy.allocate_at(span)).then(|| {
            self.occupy(span);
            self.open(span, SpanRequest::new(span.size, 1))
        })
    }

    /// The latest ticket of one of the other streams that are busy here.
    pub(super) fn ticket_of_another(&mut self, stream: Option<&Timeline>) -> Option<Ticket> {
        if !self.has_other_streams(stream) {
            return self
                .moved_in
                .clone()
                .filter(|ticket| !ticket.is_on(stream) && !ticket.is_complete());
        }
        self.streams.iter().rfind(|ticket| !ticket.is_on(stream)).cloned()
    }

    /// Gives the strategy the region that it asked for. If it misplaces the span, the region is
    /// named for release instead.
    pub(super) fn add_region(
        &mut self,
        held: ProviderRegion,
        request: SpanRequest,
    ) -> Result<Outcome, (Error, Box<Release>)> {
        let (address, size) = (held.at(0).addr().get(), held.usable());
        let (is_virtual, bytes) = (held.is_virtual, held.bytes());
        let id =
            self.regions.insert(HeapRegion::new(held, self.backing.page_size(), self.reserved));
        let region = Region { id, address, size, is_virtual };
        let placed = contain(ErrorKind::Strategy, || self.strategy.add_region(region, request));
        let checked = placed.and_then(|span| match span.region == id {
            true => self.check(span, request).map(|()| span),
            false => Err(misplaced(
                span.offset,
                span.size,
                request.size,
                request.align,
                "is not in the new region",
            )),
        });
        match checked {
            Ok(span) => {
                self.reserved += bytes;
                self.idle.iter_mut().for_each(|idle| idle.add(bytes));
                Ok(self.take(span, request, self.regions[id].gaps(&span.range())))
            }
            Err(error) => {
                self.backing.budget().let_go(bytes, 0);
                Err((error, Box::new(Release::Region(self.regions.remove(id).held))))
            }
        }
    }

    #[inline(always)]
    fn ask_strategy(
        &mut self,
        request: SpanRequest,
        ask: impl FnOnce(&mut dyn Placer) -> Placement,
    ) -> Result<Placement, Error> {
        if self.is_retired() {
            return Err(Error::closed());
        }
        match contain(ErrorKind::Strategy, || ask(&mut *self.strategy))? {
            Placement::Span(span) => self.check(span, request).map(|()| Placement::Span(span)),
            growth => Ok(growth),
        }
    }

    #[inline(always)]
    fn check(&self, span: Span, request: SpanRequest) -> Result<(), Error> {
        let Some(region) = self.regions.get(span.region) else {
            return Err(misplaced(
                span.offset,
                span.size,
                request.size,
                request.align,
                "is in no region",
            ));
        };
        match region.fault(span, request) {
            None => Ok(()),
            Some(fault) => {
                Err(misplaced(span.offset, span.size, request.size, request.align, fault))
            }
        }
    }

    /// The end of the last thing that keeps `stream`, or the CPU, out of `range`: a pending free,
    /// whose ticket is added to `blockers`, or busy pages.
    pub(super) fn blocked_until(
        &mut self,
        region: RegionId,
        range: Range<usize>,
        stream: Option<&Timeline>,
        blockers: &mut Tickets,
    ) -> Option<usize> {
        let (may_be_pending, region) = (self.has_other_streams(stream), &self.regions[region]);
        let busy = region.pages.as_ref().and_then(|pages| pages.busy_until(&range));
        let in_the_way = |ticket: &Ticket| !ticket.admits(stream);
        let pending = may_be_pending.then(|| region.last_blocker(range, in_the_way, blockers));
        busy.max(pending.flatten().map(|blocker| blocker.end))
    }

    fn take(&mut self, span: Span, request: SpanRequest, gaps: Ranges) -> Outcome {
        self.occupy(span);
        if gaps.is_empty() {
            return Outcome::Placed(self.open(span, request));
        }
        Outcome::Needs(Need::Pages(span, Box::new(self.begin_mapping(span.region, gaps))))
    }
}

#[cold]
fn misplaced(offset: usize, size: usize, wanted: usize, align: usize, fault: &str) -> Error {
    let message = format!(
        "the strategy's span of {size} bytes at offset {offset}, for {wanted} bytes at alignment {align}, {fault}"
    );
    Error::new(ErrorKind::Strategy, message)
}
