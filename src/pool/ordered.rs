//! Freeing in stream order.

use std::sync::Arc;

use smallvec::SmallVec;

use super::drain::Depth;
use super::free::pool_of;
use super::observer::After;
use super::state::Pool;
use crate::contract::stream::Fence;
use crate::deferred::{Locked, Reach};
use crate::error::Error;
use crate::heaps::Heaps;
use crate::map::{BlockRef, Claimed, SpanRef};
use crate::order::{Ticket, Tickets, Timeline, origin_of};

/// Frees a block after the work that `stream` has now. Once the block is in a lane or a heap, and
/// that is unlocked, the sub-pool may be gone.
#[inline(always)]
pub(super) fn free_on(claimed: Claimed, stream: &Arc<Timeline>) -> Result<(), Error> {
    let (block, pool) = (claimed.block, pool_of(claimed.block.span));
    if pool.observers.see_calls || pool.deferred.may_have_tickets(claimed, stream) {
        return pool.pin().free_with_care_on(claimed, stream);
    }
    let epoch = stream.epoch_now();
    let lane = pool.deferred.admit(stream).inspect_err(|_| claimed.undo())?;
    put_off(lane, block, stream, epoch).and_then(|()| stream.health())
}

/// Leaves a claimed block that only `stream` can be using in its lane, or else with its heap.
#[inline(always)]
fn put_off(
    mut lane: Locked<'_>,
    block: BlockRef,
    stream: &Arc<Timeline>,
    epoch: u64,
) -> Result<(), Error> {
    if block.span.is_slab() || Heaps::is_unpooled(block.span) {
        lane.count_unused(block);
        lane.push((block, epoch));
        return Ok(());
    }
    drop(lane);
    return_span_on(block.span, true, stream, epoch)
}

/// Gives a single block back to its heap behind `epoch`.
#[inline(never)]
fn return_span_on(
    record: SpanRef,
    counts_as_used: bool,
    stream: &Arc<Timeline>,
    epoch: u64,
) -> Result<(), Error> {
    let (pool, span) = (pool_of(record), record.span());
    let mut heap = pool.heaps.get(record.heap()).lock();
    if counts_as_used {
        heap.count_unused(record.block_size());
    }
    if let Some(mut tickets) = heap.inherited(span, stream, epoch) {
        drop(heap);
        tickets.push(Ticket { timeline: stream.clone(), epoch });
        pool.pin().deferred.hold(record.block(0), tickets);
        return Ok(());
    }
    heap.mark_pending(span.region, span.range(), stream, epoch);
    let Some(named) = heap.free(record) else { return Ok(()) };
    pool.pin().unlock_and_release(heap, Some(named))
}

impl Pool {
    /// For a free that is observed, or of a block that an export or another stream may be using.
    #[cold]
    fn free_with_care_on(&self, claimed: Claimed, stream: &Arc<Timeline>) -> Result<(), Error> {
        drop(self.deferred.admit(stream).inspect_err(|_| claimed.undo())?);
        self.observers.freed(claimed.block, Some(stream));
        let (epoch, mut tickets) = (stream.epoch_now(), self.deferred.take_exported(claimed));
        let loan = self.deferred.loan_of(claimed);
        if tickets.is_empty() && loan.is_none_or(|loan| loan.is_covered_by(Some(stream), epoch)) {
            put_off(self.deferred.lane(stream), claimed.block, stream, epoch)?;
            self.observers.end_free();
        } else {
            tickets.push(Ticket { timeline: stream.clone(), epoch });
            self.hold(claimed, tickets)?;
        }
        stream.health()
    }

    /// Frees a block after all of `fences`.
    pub(super) fn free_after(
        &self,
        claimed: Claimed,
        fences: Vec<Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let origins: SmallVec<[_; 2]> = fences.iter().map(|fence| origin_of(&**fence)).collect();
        // With a lane, the sub-pool hears when the stream of a fence is synchronised.
        origins.iter().flatten().for_each(|stream| drop(self.deferred.admit(stream)));
        let tickets: Tickets = fences.into_iter().map(Ticket::for_fence).collect();
        let after =
            |(stream, ticket): (_, &Ticket)| After { stream, fence: Some(ticket.timeline.clone()) };
        self.observers.freed_after(claimed.block, origins.into_iter().zip(&tickets).map(after));
        self.hold(claimed, tickets)
    }

    /// Frees a block after the work that each of `streams` has now.
    pub(super) fn free_after_streams(
        &self,
        claimed: Claimed,
        streams: &[&Arc<Timeline>],
    ) -> Result<(), Error> {
        for stream in streams {
            drop(self.deferred.admit(stream).inspect_err(|_| claimed.undo())?);
        }
        let after = |&stream: &&Arc<Timeline>| After { stream: Some(stream.clone()), fence: None };
        self.observers.freed_after(claimed.block, streams.iter().map(after));
        let ticket = |&stream: &&Arc<Timeline>| Ticket {
            timeline: stream.clone(),
            epoch: stream.epoch_now(),
        };
        self.hold(claimed, streams.iter().map(ticket).collect())
    }

    /// Puts off a block until `tickets`, and those that it has already, are complete.
    fn hold(&self, claimed: Claimed, mut tickets: Tickets) -> Result<(), Error> {
        let (due, _) = self.deferred.take_complete(Reach::Due);
        self.observers.end_free();
        let result = due.iter().map(|&block| self.return_block(block)).fold(Ok(()), Result::and);
        tickets.extend(self.deferred.take_exported(claimed));
        tickets.extend(self.deferred.loan_of(claimed));
        self.count_unused(claimed.block);
        if tickets.iter().all(Ticket::is_complete) {
            return result.and(self.return_block(claimed.block));
        }
        // An export that ends just now does not find the block, and none may come after it.
        let exported = claimed.is_lent().then(|| tickets.clone());
        self.deferred.hold(claimed.block, tickets);
        match exported.filter(|tickets| tickets.iter().all(Ticket::is_complete)) {
            Some(_) => result.and(self.gather(Depth::All)),
            None => result,
        }
    }

    /// Frees, with no stream, a block that was pending when it was handed out, or is exported.
    pub(super) fn free_lent(&self, claimed: Claimed) -> Result<(), Error> {
        let (block, exports) = (claimed.block, self.deferred.take_exported(claimed));
        self.observers.freed(block, None);
        if !exports.is_empty() {
            return self.hold(claimed, exports);
        }
        self.count_unused(block);
        let Some(Ticket { timeline, epoch }) = self.deferred.loan_of(claimed) else {
            return self.return_block(block);
        };
        self.deferred.lane(&timeline).push((block, epoch));
        Ok(())
    }

    fn count_unused(&self, block: BlockRef) {
        self.backing.account().add_used(-(block.span.block_size() as isize));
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
                self.deferred.lane(stream).push((block, epoch));
            } else {
                self.budget().note(return_span_on(block.span, false, stream, epoch));
            }
        }
        self.budget().note(self.gather(Depth::Shortage));
    }
}
