//! The drain, which takes idle memory down through the owners: a block to its slab, a span to its heap,
//! and what a heap names to the provider.

use std::sync::Arc;

use hashbrown::HashMap;

use super::owners::Pool;
use crate::backing::{Release, Released, Transit};
use crate::caches::{EmptySlabs, evict_if_only, return_to_slab};
use crate::deferred::{Freed, Reach};
use crate::error::Error;
use crate::heaps::{HeapRef, Heaps, Named, Round};
use crate::map::{BlockRef, SpanRef};
use crate::order::{Tickets, Timeline};

/// How hard a drain looks for memory to bring to the heaps.
#[derive(Clone, Copy)]
pub(crate) enum Depth<'a> {
    /// What is near at hand for a request on this stream, at a cost that is small beside growing.
    Nearby(Option<&'a Timeline>),
    /// What has been freed on this stream, and every thread's cache.
    Stream(&'a Timeline),
    /// Every stream and every cache.
    All,
    /// Also the slabs that only one stream's pending blocks keep, as memory is short.
    Shortage,
}

/// The only way to move memory between owners. So requests that are short always know of memory that
/// is on its way, and hear when it has arrived.
///
/// It goes on after a failure. [`Self::finish`] returns the first, and a drop keeps it for `close`.
pub(crate) struct Drain<'a> {
    /// The caller has a handle or an `Arc`.
    pool: &'a Pool,
    transit: Transit,
    error: Option<Error>,
    /// The bytes that the provider has taken back.
    pub(super) released: usize,
}

impl<'a> Drain<'a> {
    #[inline]
    pub(crate) fn new(pool: &'a Pool) -> Self {
        let mut transit = pool.backing.begin_transit();
        transit.is_empty = true;
        Self::resume(pool, transit)
    }

    /// Goes on with memory that has left its owner already.
    #[inline]
    pub(super) fn resume(pool: &'a Pool, transit: Transit) -> Self {
        Self { pool, transit, error: None, released: 0 }
    }

    #[inline]
    pub(crate) fn finish(mut self) -> Result<(), Error> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// Says that memory has changed hands, in some other way than by the calls below.
    #[inline]
    pub(crate) fn note_change(&mut self) {
        self.transit.is_empty = false;
    }

    fn note(&mut self, error: Option<Error>) {
        self.error = self.error.take().or(error);
    }

    /// Brings idle memory to the heaps.
    pub(crate) fn gather(&mut self, depth: Depth<'_>) -> &mut Self {
        let pool = self.pool;
        let reach = match depth {
            Depth::Nearby(stream) => Reach::Nearby(stream),
            Depth::Stream(stream) => Reach::Stream(stream),
            Depth::All | Depth::Shortage => Reach::All,
        };
        if matches!(reach, Reach::All) {
            pool.heaps.tickets().iter().for_each(|ticket| _ = pool.budget().poll(ticket));
        }
        let lanes = self.return_complete(reach);
        let mut empty = match depth {
            Depth::Nearby(_) => pool.caches.drain_own(),
            _ => pool.caches.drain(),
        };
        if let Depth::Nearby(_) | Depth::Shortage = depth {
            for lane in lanes {
                self.coalesce(lane, matches!(depth, Depth::Shortage), &mut empty);
            }
        }
        self.return_slabs(empty);
        self.release_again(matches!(reach, Reach::All), !matches!(depth, Depth::Stream(_)));
        self
    }

    /// Releases what `round` asks for, from every heap. Returns whether they named all that it wanted.
    pub(crate) fn reclaim(&mut self, mut round: Round<'_>) -> bool {
        let pool = self.pool;
        pool.heaps.iter().for_each(|heap| drop(self.reclaim_from(heap, &mut round)));
        round.wanted == 0
    }

    /// Runs `round` on one heap, and returns the pending frees that were in its way.
    pub(super) fn reclaim_from(&mut self, heap: HeapRef<'_>, round: &mut Round<'_>) -> Tickets {
        let Named { releases, bytes, blockers, error, .. } = heap.reclaim(*round);
        if round.wanted != usize::MAX {
            round.wanted = round.wanted.saturating_sub(bytes);
        }
        self.note(error);
        if !releases.is_empty() {
            self.release(releases);
        }
        blockers
    }

    /// Puts back the blocks whose frees have completed. Returns the lanes that it has looked at.
    pub(super) fn return_complete(&mut self, reach: Reach<'_>) -> Vec<u64> {
        let (blocks, lanes) = self.pool.deferred.take_complete(reach);
        // SAFETY: their owner has just handed them over.
        blocks.into_iter().for_each(|block| unsafe { self.return_block(block) });
        lanes
    }

    /// # Safety
    ///
    /// The block is of this sub-pool, is the caller's, and is neither live nor counted as used.
    pub(super) unsafe fn return_block(&mut self, block: BlockRef) {
        if !block.span.is_slab() {
            return self.return_span(block.span);
        }
        let mut empty = EmptySlabs::new();
        // SAFETY: the caller's promise.
        unsafe { return_to_slab(block, &mut empty) };
        self.note_change();
        self.return_slabs(empty);
    }

    pub(super) fn return_slabs(&mut self, slabs: EmptySlabs) {
        slabs.into_iter().for_each(|slab| self.return_span(slab));
    }

    #[inline]
    pub(super) fn return_span(&mut self, span: SpanRef) {
        debug_assert!(std::ptr::addr_eq(span.pool(), self.pool), "a span goes to its own sub-pool");
        self.note_change();
        match Heaps::is_unpooled(span) {
            true => self.release([self.pool.heaps.close_unpooled(span)]),
            false => self.release_named(self.pool.heaps.at(span.heap()).free(span)),
        }
    }

    /// Gives back to the heaps the slabs whose every block is free or in this lane, so that its
    /// stream can use that memory for other sizes. Unless `always`, it leaves those of other streams'
    /// heaps, where they would only be in the way.
    fn coalesce(&mut self, lane: u64, always: bool, empty: &mut EmptySlabs) {
        let Some((mut blocks, stream, home)) = self.pool.deferred.take_stacked(lane, always) else {
            return;
        };
        let mut by_slab: HashMap<SpanRef, Vec<Freed>> = HashMap::new();
        blocks.iter().for_each(|&freed| by_slab.entry(freed.0.span).or_default().push(freed));
        // In the order of the lane, so that the result does not depend on the hash.
        let mut returned = HashMap::new();
        blocks.retain(|(block, _)| {
            let (slab, own) = (block.span, &by_slab[&block.span]);
            !*returned.entry(slab).or_insert_with(|| {
                // SAFETY: these blocks have just left their lane.
                let is_out = (always || slab.heap() == home)
                    && !Heaps::is_unpooled(slab)
                    && unsafe { evict_if_only(slab, own.len(), empty) };
                if is_out {
                    self.return_pending_slab(slab, own, &stream);
                }
                is_out
            })
        });
        self.pool.deferred.put_back(&stream, blocks);
    }

    fn return_pending_slab(&mut self, slab: SpanRef, blocks: &[Freed], stream: &Arc<Timeline>) {
        let blocks = blocks.iter().map(|&(block, epoch)| (block.offset(), epoch));
        self.note_change();
        self.release_named(self.pool.heaps.at(slab.heap()).free_pending_slab(slab, stream, blocks));
    }

    #[inline]
    pub(crate) fn release_named(&mut self, named: Option<Box<Named>>) {
        if let Some(named) = named {
            let Named { releases, error, .. } = *named;
            self.note(error);
            self.release(releases);
        }
    }

    /// Gives memory back to the provider.
    #[inline]
    pub(super) fn release(&mut self, releases: impl IntoIterator<Item = Release>) {
        let mut released = Released::default();
        releases.into_iter().for_each(|release| self.pool.backing.release(release, &mut released));
        self.note_change();
        self.end_release(released);
    }

    /// Offers the provider again what could not go back before.
    pub(super) fn release_again(&mut self, all: bool, may_poll: bool) {
        let mut released = Released::default();
        self.pool.backing.release_again(all, may_poll, &mut released);
        if released.has_gone {
            self.note_change();
        }
        self.end_release(released);
    }

    /// Tells the heaps which addresses they have again.
    fn end_release(&mut self, Released { places, bytes, error, .. }: Released) {
        self.released += bytes;
        self.note(error);
        for place in places {
            self.release_named(self.pool.heaps.at(place.heap).end_unmapping(place));
        }
    }
}

impl Pool {
    /// Gives a stream a lane. Streams come and go, so each new one clears away a few that have gone.
    pub(crate) fn admit(&self, stream: &Arc<Timeline>) -> Result<(), Error> {
        if self.deferred.admit(stream)? {
            Drain::new(self).return_complete(Reach::Retired);
        }
        Ok(())
    }
}

impl Drop for Drain<'_> {
    #[inline]
    fn drop(&mut self) {
        if !crate::sync::model_is_failing() {
            self.pool.budget().note(self.error.take().map_or(Ok(()), Err));
            self.pool.end_if_spent();
        }
    }
}
