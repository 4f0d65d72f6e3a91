//! Freeing in stream order.

use std::sync::Arc;

use smallvec::SmallVec;

use super::drain::Depth;
use super::observer::After;
use super::state::Pool;
use crate::contract::stream::Fence;
use crate::deferred::Reach;
use crate::error::Error;
use crate::heaps::{Heap, Heaps};
use crate::map::{BlockView, SpanRef};
use crate::order::{Ticket, Tickets, Timeline, origin_of};
use crate::sync::Guard;

impl Pool {
    /// Frees a claimed block after the work that `stream` has now.
    #[inline]
    pub(super) fn free_on(&self, view: &BlockView, stream: &Arc<Timeline>) -> Result<(), Error> {
        let block = view.block;
        if self.observers.see_calls {
            drop(self.deferred.lock_with(stream).inspect_err(|_| view.unclaim())?);
            self.observers.freed(block, Some(stream));
        }
        let epoch = stream.epoch_now();
        let mut lanes = self.deferred.lock_with(stream).inspect_err(|_| view.unclaim())?;
        if let Some(mut tickets) = lanes.take_exported(view) {
            drop(lanes);
            tickets.push(Ticket { timeline: stream.clone(), epoch });
            self.hold(view, tickets)?;
        } else if block.span.is_slab() || Heaps::is_unpooled(block.span) {
            match lanes.count_unused(view, Some(stream)) {
                Some(earlier) if !earlier.is_covered_by(Some(stream), epoch) => {
                    drop(lanes);
                    let own = Ticket { timeline: stream.clone(), epoch };
                    self.deferred.hold(block, Tickets::from([earlier, own]));
                }
                _ => lanes.push(stream, (block, epoch)),
            }
        } else {
            drop(lanes);
            let mut heap = self.heaps.get(block.span.heap()).lock();
            heap.count_unused(view.size);
            self.return_span_on(heap, block.span, stream, epoch)?;
        }
        self.observers.end_free();
        stream.health()
    }

    /// Gives a single block, which no longer counts as used, back to its heap behind `epoch`.
    #[inline(always)]
    fn return_span_on(
        &self,
        mut heap: Guard<'_, Heap>,
        record: SpanRef,
        stream: &Arc<Timeline>,
        epoch: u64,
    ) -> Result<(), Error> {
        let span = record.span();
        if let Some(mut tickets) = heap.inherited(span, stream, epoch) {
            drop(heap);
            tickets.push(Ticket { timeline: stream.clone(), epoch });
            self.deferred.hold(record.block(0), tickets);
            return Ok(());
        }
        heap.mark_pending(span.region, span.range(), stream, epoch);
        let named = heap.free(record);
        self.unlock_and_release(heap, named)
    }

    /// Frees a claimed block after all of `fences`.
    pub(super) fn free_after(
        &self,
        view: &BlockView,
        fences: Vec<Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let origins: SmallVec<[_; 2]> = fences.iter().map(|fence| origin_of(&**fence)).collect();
        // With a lane, the sub-pool hears when the stream of a fence is synchronised.
        origins.iter().flatten().for_each(|stream| drop(self.deferred.lock_with(stream)));
        let tickets: Tickets = fences.into_iter().map(Ticket::for_fence).collect();
        let after =
            |(stream, ticket): (_, &Ticket)| After { stream, fence: Some(ticket.timeline.clone()) };
        self.observers.freed_after(view.block, origins.into_iter().zip(&tickets).map(after));
        self.hold(view, tickets)
    }

    /// Frees a claimed block after the work that each of `streams` has now.
    pub(super) fn free_after_streams(
        &self,
        view: &BlockView,
        streams: &[&Arc<Timeline>],
    ) -> Result<(), Error> {
        for stream in streams {
            drop(self.deferred.lock_with(stream).inspect_err(|_| view.unclaim())?);
        }
        let after = |&stream: &&Arc<Timeline>| After { stream: Some(stream.clone()), fence: None };
        self.observers.freed_after(view.block, streams.iter().map(after));
        let ticket = |&stream: &&Arc<Timeline>| Ticket {
            timeline: stream.clone(),
            epoch: stream.epoch_now(),
        };
        self.hold(view, streams.iter().map(ticket).collect())
    }

    /// Puts off a claimed block until `tickets`, and those that it has already, are complete.
    fn hold(&self, view: &BlockView, mut tickets: Tickets) -> Result<(), Error> {
        let (due, _) = self.deferred.take_complete(Reach::Due);
        self.observers.end_free();
        let result = due.iter().map(|&block| self.return_block(block)).fold(Ok(()), Result::and);
        let mut lanes = self.deferred.lock();
        tickets.extend(
            lanes.take_exported(view).into_iter().flatten().chain(lanes.count_unused(view, None)),
        );
        drop(lanes);
        if tickets.iter().all(Ticket::is_complete) {
            return result.and(self.return_block(view.block));
        }
        // An export that ends just now does not find the block, and none may come after it.
        let exported = view.is_lent().then(|| tickets.clone());
        self.deferred.hold(view.block, tickets);
        match exported.filter(|tickets| tickets.iter().all(Ticket::is_complete)) {
            Some(_) => result.and(self.gather(Depth::All)),
            None => result,
        }
    }

    /// Frees, with no stream, a claimed block that was pending when it was handed out, or is exported.
    pub(super) fn free_lent(&self, view: &BlockView) -> Result<(), Error> {
        self.observers.freed(view.block, None);
        let mut lanes = self.deferred.lock();
        if let Some(tickets) = lanes.take_exported(view) {
            drop(lanes);
            return self.hold(view, tickets);
        }
        if let Some(Ticket { timeline, epoch }) = lanes.count_unused(view, None) {
            lanes.push(&timeline, (view.block, epoch));
            return Ok(());
        }
        drop(lanes);
        self.return_block(view.block)
    }

    /// Makes `stream` wait on the device for the blocks that others have put off, so that it can
    /// reuse them.
    pub(super) fn take_behind_waits(&self, stream: &Arc<Timeline>) {
        let blocks = self.deferred.take_behind_waits(stream);
        if blocks.is_empty() {
            return;
        }
        let epoch = stream.epoch_now();
        for block in blocks {
            if block.span.is_slab() || Heaps::is_unpooled(block.span) {
                self.deferred.lock().push(stream, (block, epoch));
            } else {
                let heap = self.heaps.get(block.span.heap()).lock();
                self.budget().note(self.return_span_on(heap, block.span, stream, epoch));
            }
        }
        self.budget().note(self.gather(Depth::Shortage));
    }
}
