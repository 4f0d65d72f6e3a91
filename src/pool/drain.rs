//! The drain, which takes idle memory down through the owners, and those who ask for it.

use std::sync::Arc;

use hashbrown::HashMap;

use super::observer::Call;
use super::state::Pool;
use crate::caches::{Cache, EmptySlabs};
use crate::deferred::{Freed, Reach};
use crate::error::Error;
use crate::heaps::{Round, SharedHeap};
use crate::map::SpanRef;
use crate::order::{Event, Listener, Ticket, Timeline};
use crate::sync::thread::ThreadExit;

/// How hard a drain looks for memory to bring to the heaps.
#[derive(Clone, Copy)]
pub(super) enum Depth<'a> {
    /// What is near at hand for a request on this stream, at a cost that is small beside growing.
    Glance(Option<&'a Timeline>),
    /// What has been freed on this stream, and every thread's cache.
    Stream(&'a Timeline),
    /// Every stream and every cache.
    All,
    /// Also the slabs that only one stream's pending blocks keep, as memory is short.
    Shortage,
}

impl Pool {
    /// Brings idle memory to the heaps, and releases what `round` asks for.
    pub(super) fn drain(&self, depth: Depth<'_>, round: Round<'_>) -> Result<(), Error> {
        self.gather(depth).and(self.reclaim(round))
    }

    /// The first half of a drain.
    pub(super) fn gather(&self, depth: Depth<'_>) -> Result<(), Error> {
        let busy = self.backing.busy();
        let reach = match depth {
            Depth::Glance(stream) => Reach::Glance(stream),
            Depth::Stream(stream) => Reach::Stream(stream),
            Depth::All | Depth::Shortage => Reach::All,
        };
        if matches!(reach, Reach::All) {
            self.heaps.tickets().iter().for_each(|ticket| _ = self.budget().poll(ticket));
        }
        let (blocks, lanes) = self.deferred.take_complete(reach);
        let mut result =
            blocks.iter().map(|&block| self.return_block(block)).fold(Ok(()), Result::and);
        let mut empty = match depth {
            Depth::Glance(_) => self.caches.drain_own(),
            _ => self.caches.drain(),
        };
        let mut has_found = !blocks.is_empty();
        if let Depth::Glance(_) | Depth::Shortage = depth {
            for lane in lanes {
                has_found |= self.coalesce(lane, matches!(depth, Depth::Shortage), &mut empty);
            }
        }
        has_found |= !empty.is_empty();
        result = result.and(self.return_slabs(empty));
        if self.backing.has_leftovers() {
            let (all, may_poll) = (matches!(reach, Reach::All), !matches!(depth, Depth::Stream(_)));
            let released = self.backing.release_leftovers(all, may_poll);
            has_found |= released.has_gone;
            result = result.and(self.end_release(released));
        }
        if has_found {
            busy.announce();
        }
        result
    }

    /// The second half of a drain.
    pub(super) fn reclaim(&self, mut round: Round<'_>) -> Result<(), Error> {
        let results = self.heaps.iter().map(|heap| self.reclaim_from(heap, &mut round).map(drop));
        results.fold(Ok(()), Result::and)
    }

    /// Runs `round` on one heap, and returns the pending frees that were in its way.
    pub(super) fn reclaim_from(
        &self,
        heap: &SharedHeap,
        round: &mut Round<'_>,
    ) -> Result<Vec<Ticket>, Error> {
        let mut heap = heap.lock();
        let mut named = heap.reclaim(*round);
        if round.wanted != usize::MAX {
            round.wanted = round.wanted.saturating_sub(named.bytes);
        }
        let blockers = std::mem::take(&mut named.blockers).into_vec();
        self.unlock_and_release(heap, named.boxed_unless_empty()).map(|()| blockers)
    }

    /// Gives back to the heaps the slabs whose every block is free or in this lane, so that its
    /// stream can use that memory for other sizes. Returns whether there were any. Unless `always`,
    /// it leaves those of other streams' heaps, where they would only be in the way.
    fn coalesce(&self, lane: u64, always: bool, empty: &mut EmptySlabs) -> bool {
        let Some((mut blocks, stream, home)) = self.deferred.take_stacked(lane, always) else {
            return false;
        };
        let mut by_slab: HashMap<SpanRef, Vec<Freed>> = HashMap::new();
        blocks.iter().for_each(|&freed| by_slab.entry(freed.0.span).or_default().push(freed));
        // In the order of the lane, so that the result does not depend on the hash.
        let mut returned = HashMap::new();
        blocks.retain(|(block, _)| {
            let slab = block.span;
            !*returned.entry(slab).or_insert_with(|| {
                (always || slab.heap() == home)
                    && self.return_pending_slab(slab, &by_slab[&slab], &stream, empty)
            })
        });
        self.deferred.lane(&stream).put_back(blocks);
        returned.values().any(|&is_returned| is_returned)
    }

    /// Gives `slab` back to its heap, if `blocks` are all of it that is out.
    fn return_pending_slab(
        &self,
        slab: SpanRef,
        blocks: &[Freed],
        stream: &Arc<Timeline>,
        empty: &mut EmptySlabs,
    ) -> bool {
        let mut owner = Cache::lock_owner(slab);
        owner.collect(empty);
        if !owner.evict_if_only(slab, blocks.len(), empty) {
            return false;
        }
        drop(owner);
        let (mut heap, span) = (self.heaps.get(slab.heap()).lock(), slab.span());
        for &(block, epoch) in blocks {
            let start = span.offset + block.offset();
            heap.mark_pending(span.region, start..start + slab.block_size(), stream, epoch);
        }
        let named = heap.free(slab);
        self.budget().note(self.unlock_and_release(heap, named));
        true
    }

    /// Tickets that cover every pending free, and every page that waits to leave its old address.
    pub(super) fn open_tickets(&self) -> Vec<Ticket> {
        if !self.deferred.is_used() {
            return Vec::new();
        }
        let mut tickets =
            [self.deferred.tickets(), self.heaps.tickets(), self.backing.tickets()].concat();
        tickets.retain(|ticket| !ticket.is_complete());
        tickets
    }

    /// Releases what is idle, while the manager has more than `keep` bytes.
    pub(crate) fn trim(&self, keep: usize) -> Result<(), Error> {
        self.drain(Depth::All, Round::down_to(keep))
    }

    /// Releases what the strategy no longer keeps.
    pub(crate) fn maintain(&self) -> Result<(), Error> {
        let result = self.drain(Depth::All, Round::routine(self.budget()));
        self.observers.tell(Call::Maintain);
        result
    }

    /// Ends allocation. What is idle goes now, and the rest as it is freed.
    fn shut(&self) -> Result<(), Error> {
        self.begin_detour();
        self.caches.retire();
        self.heaps.retire();
        self.trim(0)
    }

    /// Blocks until every pending free is complete, and returns the errors of those that fail.
    pub(super) fn wait_for_pending(&self) -> Vec<Error> {
        let mut tickets = self.open_tickets();
        tickets.sort_by_key(|ticket| (ticket.timeline.id, std::cmp::Reverse(ticket.epoch)));
        tickets.dedup_by_key(|ticket| ticket.timeline.id);
        let wait =
            |ticket: &Ticket| self.budget().call(|| ticket.timeline.wait(ticket.epoch))?.err();
        tickets.iter().filter_map(wait).collect()
    }

    pub(crate) fn close(&self) -> Vec<Error> {
        let mut errors = self.wait_for_pending();
        errors.extend(self.shut().err());
        errors
    }

    /// Shuts the sub-pool, as its last handle has gone.
    pub(crate) fn retire(&self) {
        self.budget().note(self.shut());
        self.observers.retired(|| self.stats());
        self.end_when_spent();
    }
}

impl Listener for Pool {
    fn notify(&self, stream: &Timeline, event: Event) -> Result<(), Error> {
        let result = self.take_back_from(stream, event);
        self.observers.tell(Call::Stream(stream, event));
        result
    }
}

impl Pool {
    pub(super) fn take_back_from(&self, stream: &Timeline, event: Event) -> Result<(), Error> {
        let budget = self.budget();
        let is_over_threshold = budget.totals.reserved.now() as usize > budget.threshold();
        if (event == Event::Synchronized && is_over_threshold) || self.is_shut() {
            return self.drain(Depth::Stream(stream), Round::down_to(budget.threshold()));
        }
        let (blocks, _) = self.deferred.take_complete(Reach::Stream(stream));
        let result = blocks.iter().map(|&block| self.return_block(block)).fold(Ok(()), Result::and);
        // Only a cache limit releases memory below the threshold.
        match budget.settings.cache_limit {
            Some(_) => result.and(self.reclaim(Round::routine(budget))),
            None => result,
        }
    }
}

impl ThreadExit for Pool {
    fn on_thread_exit(&self, slot: usize) {
        let busy = self.backing.busy();
        self.budget().note(self.return_slabs(self.caches.detach(slot)));
        busy.announce();
    }
}
