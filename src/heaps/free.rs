//! Taking spans back, and asking the strategy what can go.

use super::heap::Heap;
use super::parking::Review;
use super::reclaim::{Checker, Named, Round};
use crate::contract::reclaim::{Reclaim, Releaser};
use crate::contract::span::Span;
use crate::error::{Error, ErrorKind, contain};
use crate::map::SpanRef;
use crate::order::{Ticket, Tickets, Timeline};

impl Heap {
    /// Takes back a single block that was freed with no stream.
    #[inline(always)]
    pub(super) fn park_or_free(&mut self, record: SpanRef) -> Option<Box<Named>> {
        if let Some(review) = self.parking.count_free(self.in_use) {
            return self.review_and_free(review, record);
        }
        self.park_if_wanted(record)
    }

    /// A strategy sees nothing of blocks that are parked, so it gets a routine call at each review.
    #[cold]
    fn review_and_free(&mut self, review: Review, record: SpanRef) -> Option<Box<Named>> {
        self.review_parking(review);
        let span = record.span();
        let named = self.park_if_wanted(record);
        named.or_else(|| self.parking.is_active().then(|| self.after_free(span, Ok(true)))?)
    }

    #[inline(always)]
    fn park_if_wanted(&mut self, record: SpanRef) -> Option<Box<Named>> {
        // The span is longer than the block if a strategy has refused to undo a resize.
        let (span, size) = (record.span(), record.block_size());
        self.count_unused(size);
        // With no stream in the heap, no pending free lies under a parked span.
        let depth = self.regions[span.region].depth + span.offset;
        if !(self.streams.is_empty() && self.parking.push(record, size, depth)) {
            return self.free(record);
        }
        self.in_use -= span.size;
        self.backing.note_idle();
        None
    }

    fn review_parking(&mut self, review: Review) {
        // Near the maximum size, no block may be larger than it has to be.
        let may_park = review != Review::Unsteady
            && !self.is_retired()
            && self.backing.room() >= self.reserved;
        if !may_park || review == Review::Stale {
            self.stop_parking();
        }
        if may_park {
            self.streams.retain(|ticket| !ticket.is_complete());
            self.parking.start(self.reserved);
        }
    }

    /// Gives every parked span back to the strategy, and parks none until use is steady again.
    fn stop_parking(&mut self) {
        self.unpark(usize::MAX);
        self.parking.stop();
    }

    /// Takes back a span that has no live blocks. Returns what is to be released: usually nothing.
    #[inline(always)]
    pub(super) fn free(&mut self, record: SpanRef) -> Option<Box<Named>> {
        let span = self.close(record);
        self.vacate(span);
        self.backing.note_idle();
        let answer = contain(ErrorKind::Strategy, || self.strategy.free(&span));
        if matches!(answer, Ok(false)) && self.idle.is_none() && !self.is_retired() {
            return None;
        }
        self.after_free(span, answer)
    }

    #[cold]
    pub(super) fn after_free(
        &mut self,
        span: Span,
        wants_round: Result<bool, Error>,
    ) -> Option<Box<Named>> {
        let mut named = Named::default();
        match wants_round {
            _ if self.is_retired() => {
                self.checker(Round::down_to(0), &mut named).sweep(span.region, span.range())
            }
            Ok(true) => self.ask_for(Round::routine(self.backing.budget()), &mut named),
            Ok(false) => {}
            Err(error) => named.error = Some(error),
        }
        self.keep_cache_limit(&mut named);
        named.boxed_unless_empty()
    }

    /// The frees under `span` that were pending when it was handed out, and that `epoch` of
    /// `stream` does not cover, if there are any.
    #[inline(always)]
    pub(super) fn inherited(
        &mut self,
        span: Span,
        stream: &Timeline,
        epoch: u64,
    ) -> Option<Tickets> {
        let mut tickets = self.has_other_streams(Some(stream)).then(Tickets::new)?;
        let in_the_way = |ticket: &Ticket| !ticket.is_covered_by(Some(stream), epoch);
        self.regions[span.region].last_blocker(span.range(), in_the_way, &mut tickets)?;
        Some(tickets)
    }

    pub(super) fn reclaim(&mut self, round: Round<'_>) -> Named {
        self.unpark(usize::MAX);
        let mut named = Named::default();
        if !self.is_retired() {
            self.ask_for(round, &mut named);
            if !round.is_move() {
                self.keep_cache_limit(&mut named);
            }
        } else if !round.is_move() {
            self.parking.stop();
            self.checker(Round::down_to(0), &mut named).sweep_all();
        }
        named
    }

    fn keep_cache_limit(&mut self, named: &mut Named) {
        let excess = self.idle.as_ref().map_or(0, |idle| idle.excess());
        if excess > 0 && !self.is_retired() {
            self.ask_for(Round::for_bytes(excess), named);
        }
    }

    fn ask_for(&mut self, round: Round<'_>, named: &mut Named) {
        let Self { strategy, regions, reserved, idle, backing, index, .. } = self;
        let (heap, budget) = (*index, backing.budget());
        let releaser: &mut dyn Releaser =
            &mut Checker { heap, regions, reserved, idle, budget, round, named };
        let reclaim = || {
            strategy.reclaim(&mut Reclaim {
                cause: round.cause,
                now: budget.settings.now(),
                releaser,
            })
        };
        if let Err(error) = contain(ErrorKind::Strategy, reclaim) {
            named.error = Some(error);
        }
    }

    /// For naming memory behind the strategy's back.
    pub(super) fn checker<'a>(&'a mut self, round: Round<'a>, named: &'a mut Named) -> Checker<'a> {
        let Self { regions, reserved, idle, backing, index, .. } = self;
        Checker { heap: *index, regions, reserved, idle, budget: backing.budget(), round, named }
    }
}
