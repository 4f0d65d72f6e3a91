//! Freeing a block that may have to wait: for a stream, for fences, or for an export to end.

use std::ptr::NonNull;
use std::sync::Arc;

use super::claim::{Claim, Scope, pool_of};
use super::drain::{Depth, Drain};
use super::observer::{After, Call};
use super::owners::Pool;
use super::put_back::{Errors, announce_free, free_plain, release_named};
use crate::contract::stream::Fence;
use crate::deferred::Reach;
use crate::error::Error;
use crate::heaps::{FreedOnStream, Heaps};
use crate::map::SpanRef;
use crate::order::{Ticket, Tickets, Timeline};

impl Scope<'_> {
    /// Frees the block at `ptr` after the work that `stream` has now.
    ///
    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(always)]
    pub(crate) unsafe fn free_on(
        self,
        ptr: NonNull<u8>,
        stream: &Arc<Timeline>,
    ) -> Result<(), Error> {
        match self.map.claim_likely(ptr.addr().get(), self.manager) {
            Some(claimed) => Claim(claimed).free_on(stream),
            // SAFETY: the caller's promise.
            None => unsafe { self.search_and_free_on(ptr, stream) },
        }
    }

    /// Apart, so that the usual claim stays in registers.
    ///
    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(never)]
    unsafe fn search_and_free_on(
        self,
        ptr: NonNull<u8>,
        stream: &Arc<Timeline>,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.claim(ptr) }?.free_on(stream)
    }
}

impl Claim {
    fn address(&self) -> usize {
        self.0.block.ptr().addr().get()
    }

    /// Frees the block with no stream. One that was pending when it was handed out stays so.
    pub(super) fn free(self, errors: Errors) -> Result<(), Error> {
        let block = self.0.block;
        if !self.0.is_lent() {
            // SAFETY: this is its claim.
            return unsafe { free_plain(block, errors) };
        }
        let pool = self.pool().pin();
        if !announce_free(&pool, block) {
            return Ok(());
        }
        let guards = pool.deferred.take_guards(self.0);
        if !guards.is_empty() {
            return self.hold(&pool, guards, errors);
        }
        let mut drain = Drain::new(&pool);
        self.count_unused();
        match pool.deferred.loan_of(self.0) {
            Some(Ticket { timeline, epoch }) => pool.deferred.put_off(&timeline, (block, epoch)),
            // SAFETY: this is its claim.
            None => unsafe { drain.return_block(block) },
        }
        errors.of(drain)
    }

    /// Frees the block after the work that `stream` has now.
    #[inline(always)]
    fn free_on(self, stream: &Arc<Timeline>) -> Result<(), Error> {
        let pool = self.pool();
        if !pool.state.frees_plainly() || pool.deferred.may_have_tickets(self.0, stream) {
            return self.free_with_care_on(stream);
        }
        match self.put_off(stream, stream.epoch_now()) {
            Ok(result) => result.and_then(|()| stream.health()),
            Err(claim) => claim.free_with_care_on(stream),
        }
    }

    /// Leaves a block that only `stream` can be using in its lane, or else with its heap. The claim
    /// comes back if the stream has no lane.
    #[inline(always)]
    fn put_off(self, stream: &Arc<Timeline>, epoch: u64) -> Result<Result<(), Error>, Self> {
        let (block, lane) = (self.0.block, self.pool().deferred.lane_of(stream));
        if block.span.is_slab() || Heaps::is_unpooled(block.span) {
            return if lane.take((block, epoch)) { Ok(Ok(())) } else { Err(self) };
        }
        // SAFETY: this is its claim.
        lane.home().map(|_| unsafe { return_span_on(block.span, true, stream, epoch) }).ok_or(self)
    }

    /// For a stream that is new here, a free that is observed, or a block that others may be using.
    #[cold]
    fn free_with_care_on(self, stream: &Arc<Timeline>) -> Result<(), Error> {
        let Some(pool) = self.admit([stream])? else { return Ok(()) };
        pool.observers.tell(Call::Free(self.address(), Some(stream)));
        let (epoch, mut tickets) = (stream.epoch_now(), pool.deferred.take_guards(self.0));
        let loan = pool.deferred.loan_of(self.0);
        let is_covered = loan.is_none_or(|loan| loan.is_covered_by(Some(stream), epoch));
        match if tickets.is_empty() && is_covered { self.put_off(stream, epoch) } else { Err(self) }
        {
            Ok(result) => result.inspect(|()| pool.observers.tell(Call::Freed))?,
            Err(claim) => {
                tickets.push(Ticket { timeline: stream.clone(), epoch });
                claim.hold(&pool, tickets, Errors::Return)?;
            }
        }
        stream.health()
    }

    /// Frees the block after all of `fences`.
    pub(crate) fn free_after(self, fences: Vec<Box<dyn Fence>>) -> Result<(), Error> {
        let Some(pool) = self.admit([])? else { return Ok(()) };
        let tickets: Tickets = fences.into_iter().map(Ticket::for_fence).collect();
        self.announce_after(tickets.iter().map(|ticket| After::Fence(ticket.timeline.clone())));
        self.hold(&pool, tickets, Errors::Return)
    }

    /// Frees the block after the work that each of `streams` has now.
    pub(crate) fn free_after_streams(self, streams: &[&Arc<Timeline>]) -> Result<(), Error> {
        let Some(pool) = self.admit(streams.iter().copied())? else { return Ok(()) };
        self.announce_after(streams.iter().map(|&stream| After::Stream(stream.clone())));
        let ticket = |&stream: &&Arc<Timeline>| Ticket {
            timeline: stream.clone(),
            epoch: stream.epoch_now(),
        };
        self.hold(&pool, streams.iter().map(ticket).collect(), Errors::Return)
    }

    /// Gives each of `streams` a lane, or makes the block live again. `None` in a forked child.
    fn admit<'s>(
        &self,
        streams: impl IntoIterator<Item = &'s Arc<Timeline>>,
    ) -> Result<Option<Arc<Pool>>, Error> {
        let pool = self.pool();
        if pool.state.is_inherited() {
            return Ok(None);
        }
        let admitted = streams.into_iter().try_for_each(|stream| pool.admit(stream));
        admitted.map(|()| Some(pool.pin())).inspect_err(|_| self.0.undo())
    }

    fn announce_after(&self, after: impl Iterator<Item = After>) {
        if self.pool().state.is_observed() {
            self.pool().observers.tell(Call::FreeAfter(self.address(), &after.collect::<Vec<_>>()));
        }
    }

    /// Puts off the block until `tickets`, and those that it has already, are complete. `pool` is its own.
    fn hold(self, pool: &Pool, mut tickets: Tickets, errors: Errors) -> Result<(), Error> {
        let mut drain = Drain::new(pool);
        drain.return_complete(Reach::Due);
        pool.observers.tell(Call::Freed);
        tickets.extend(pool.deferred.take_guards(self.0));
        tickets.extend(pool.deferred.loan_of(self.0));
        self.count_unused();
        if tickets.iter().all(Ticket::is_complete) {
            // SAFETY: this is its claim.
            unsafe { drain.return_block(self.0.block) };
            return errors.of(drain);
        }
        // A guard that ends just now does not find the block, and none may come after it.
        let guards = self.0.is_lent().then(|| tickets.clone());
        pool.deferred.hold(self.0.block, tickets);
        if guards.is_some_and(|tickets| tickets.iter().all(Ticket::is_complete)) {
            drain.gather(Depth::All);
        }
        errors.of(drain)
    }

    fn count_unused(&self) {
        self.pool().backing.account().add_used(-(self.0.block.span.block_size() as isize));
    }
}

/// Gives a single block back to its heap behind `epoch`.
///
/// # Safety
///
/// The block is not live, and is the caller's.
#[inline(never)]
pub(super) unsafe fn return_span_on(
    record: SpanRef,
    was_live: bool,
    stream: &Arc<Timeline>,
    epoch: u64,
) -> Result<(), Error> {
    // SAFETY: the caller has the block until it is back, and what is named keeps the sub-pool alive.
    let pool = unsafe { pool_of(record) };
    match pool.heaps.at(record.heap()).free_block_on(record, was_live, (stream, epoch)) {
        FreedOnStream::Placed(None) => Ok(()),
        FreedOnStream::Placed(Some(named)) => release_named(pool.pin(), named, Errors::Return),
        FreedOnStream::Blocked(mut tickets) => {
            tickets.push(Ticket { timeline: stream.clone(), epoch });
            pool.pin().deferred.hold(record.first_block(), tickets);
            Ok(())
        }
    }
}
