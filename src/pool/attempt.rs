//! One try at a request: on one route, and with one degree of effort.

use std::sync::Arc;

use super::grow::Grower;
use super::request::{Request, Route};
use super::room::Room;
use super::state::Pool;
use crate::caches::{Cache, EmptySlabs};
use crate::contract::span::{Effort, SpanRequest};
use crate::deferred::Wanted;
use crate::error::Error;
use crate::heaps::{Found, Need, Search};
use crate::map::{BlockRef, Class, SpanRef};
use crate::order::{Ticket, Timeline};

/// How far a try may go.
#[derive(Clone, Copy)]
pub(super) struct Attempt<'a> {
    pub(super) effort: Effort,
    pub(super) may_grow: bool,
    /// Whether a stream may be made to wait for others, on the device.
    pub(super) may_wait: bool,
    /// With this, growth makes room, and any thread's slab may serve.
    pub(super) room: Option<&'a Room<'a>>,
}

impl Pool {
    /// `None` if the request needs more than `attempt` allows.
    pub(super) fn attempt(
        &self,
        request: &Request<'_>,
        route: &Route,
        attempt: Attempt<'_>,
    ) -> Result<Option<BlockRef>, Error> {
        let shaped =
            |shape| SpanRequest { effort: attempt.effort, may_grow: attempt.may_grow, ..shape };
        let lend = |wanted| self.deferred.known_lane(request.timeline()?)?.lend(wanted);
        match *route {
            Route::Slab(class, shape) => {
                let cache = self.caches.attach().ok_or_else(Error::closed)?;
                let refill = || self.refill(cache, class, attempt.room.is_some());
                if !attempt.may_grow
                    && let Some(block) = lend(Wanted::OfSlab(class)).or_else(refill)
                {
                    return Ok(Some(block));
                }
                let slab = self.find_span(shaped(shape), request.stream, attempt)?;
                Ok(slab.and_then(|slab| self.install(cache, slab, class, request.stream)))
            }
            Route::Span => {
                let span = self.find_span(shaped(request.alone()), request.stream, attempt)?;
                Ok(span.map(|span| span.block(0)))
            }
            Route::Unpooled if attempt.may_grow => {
                Ok(Some(self.open_unpooled(request.size, request.align, attempt.room)?.block(0)))
            }
            Route::Unpooled => {
                let (size, _) = self.backing.request_alone(request.size, request.align);
                Ok(lend(Wanted::Unpooled(SpanRequest { size, ..shaped(request.alone()) })))
            }
        }
    }

    fn refill(&self, cache: &Cache, class: Class, from_anyone: bool) -> Option<BlockRef> {
        let busy = self.caches.may_find_empty_slabs(cache).then(|| self.backing.busy());
        let mut empty = EmptySlabs::new();
        let block = self.caches.refill(cache, class, from_anyone, &mut empty);
        if !empty.is_empty() {
            self.budget().note(self.return_slabs(empty));
            busy.inspect(|busy| busy.announce());
        }
        block
    }

    /// Opens a span in some heap, which the caller then tries first, unless it was another thread's guest.
    fn find_span(
        &self,
        request: SpanRequest,
        stream: Option<&Arc<Timeline>>,
        Attempt { may_wait, room, .. }: Attempt<'_>,
    ) -> Result<Option<SpanRef>, Error> {
        let last = match stream {
            Some(stream) => *self.deferred.lane(stream).home(),
            None => self.heaps.homes.current(),
        };
        let timeline = stream.map(|stream| &**stream);
        let home = self.heaps.settle(last, timeline)?;
        if home != last {
            self.move_home(home, stream);
        }
        let search = Search { request, stream: timeline, home, may_wait };
        let Some(found) = self.heaps.find(search)? else { return Ok(None) };
        // A strategy would cut up the region once the block is freed. A private pool's placer does not.
        if let Found::Needs(_, Need::Region(growth)) = &found
            && !self.backing.may_share(growth.minimum, request.align)
            && request.block_size.is_none()
            && !self.blueprint.is_private
        {
            let lane = timeline.and_then(|stream| self.deferred.known_lane(stream));
            if let Some(block) = lane.and_then(|mut lane| lane.lend(Wanted::Unpooled(request))) {
                return Ok(Some(block.span));
            }
            return self.open_unpooled(request.size, request.align, room).map(Some);
        }
        let span = self.complete(found, &Grower { request, stream, may_wait, room })?;
        let is_guest = || !request.may_grow && self.heaps.slot(span.heap()).has_other_tenant();
        if span.heap() != home && !is_guest() {
            self.move_home(span.heap(), stream);
            stream.inspect(|on| self.heaps.welcome(span.heap(), Ticket::for_work_so_far(on)));
        }
        Ok(Some(span))
    }

    /// Makes the heap at `index` the one that `stream`, or else this thread, tries first.
    fn move_home(&self, index: usize, stream: Option<&Arc<Timeline>>) {
        match stream {
            Some(stream) => *self.deferred.lane(stream).home() = index,
            None => self.heaps.homes.set_current(index),
        }
    }

    /// Gives a new slab to `cache`, and returns one of its blocks. Those that lie in pending memory
    /// are only for `stream`, so they go to its lane.
    fn install(
        &self,
        cache: &Cache,
        slab: SpanRef,
        class: Class,
        stream: Option<&Arc<Timeline>>,
    ) -> Option<BlockRef> {
        let Some(stream) = stream else {
            let mut cache = cache.lock();
            cache.install(slab, class, |_| true);
            cache.stamp(slab);
            return cache.allocate(class);
        };
        let pending = self.heaps.get(slab.heap()).lock().pending_under(slab.span());
        let is_pending = |block: BlockRef| {
            let first = pending.partition_point(|range| range.end <= block.offset());
            pending.get(first).is_some_and(|range| range.start < block.offset() + slab.block_size())
        };
        cache.lock().install(slab, class, |block| block.index > 0 && !is_pending(block));

        let epoch = if pending.is_empty() { 0 } else { stream.epoch_now() };
        let others = slab.blocks().rev().filter(|&block| block.index > 0 && is_pending(block));
        let (mut lane, first) = (self.deferred.lane(stream), slab.block(0));
        if epoch > 0 {
            lane.put_back(others.map(|block| (block, epoch)));
        }
        Some(lane.hand_out((first, if is_pending(first) { epoch } else { 0 })))
    }
}
