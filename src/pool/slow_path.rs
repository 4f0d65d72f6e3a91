//! The one slow path of allocation. Its stages are: reuse, gather, grow and recover.

use std::sync::Arc;

use super::drain::{Depth, Drain};
use super::grow::Grower;
use super::observer::Call;
use super::ordered::return_span_on;
use super::owners::Pool;
use super::request::{Request, Shape};
use crate::caches::{Cache, EmptySlabs};
use crate::contract::span::{Effort, SpanRequest};
use crate::deferred::Wanted;
use crate::error::{Error, ErrorKind};
use crate::heaps::{Found, Heaps, Need, Search};
use crate::map::{BlockRef, Class, SpanRef};
use crate::order::Timeline;
use crate::pressure::{Asker, Pressure};
use crate::state::Operation;

/// The least and the most bytes that a sanitizer gets after a block, as from its own `malloc`.
const RED_ZONES: (usize, usize) = (16, 2048);

/// One request on its way through one sub-pool.
#[derive(Clone, Copy)]
pub(crate) struct SlowPath<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) request: Request<'a>,
}

/// How far a try may go.
#[derive(Clone, Copy)]
struct Attempt<'a> {
    effort: Effort,
    may_grow: bool,
    /// Whether a stream may be made to wait for others, on the device.
    may_wait: bool,
    pressure: &'a Pressure<'a>,
}

impl SlowPath<'_> {
    /// Serves a request that the fast paths have declined, with as much effort as it takes.
    #[cold]
    pub(crate) fn allocate(self) -> Result<BlockRef, Error> {
        let Request { size, align, stream } = self.request;
        let is_new = |stream: &Arc<Timeline>| self.pool.deferred.lane_of(stream).home().is_none();
        let result = match !self.pool.state.is_plain() || stream.is_some_and(is_new) {
            true => {
                self.begin_with_red_zone().and_then(|ready| ready.map_or_else(|| self.serve(), Ok))
            }
            false => self.serve(),
        };
        self.report(result.as_ref().ok().copied());
        result.map_err(|error| {
            error.context(format_args!("cannot allocate {size} bytes at alignment {align}"))
        })
    }

    /// The same request with room for a red zone, if a sanitizer is watching.
    fn with_red_zone(self) -> Option<Self> {
        // Such a provider's users count on a block's being just its region.
        let is_exact = self.pool.backing.capabilities.exact_sizes();
        let size = Some(self.request.size)
            .filter(|&size| size > 0 && self.pool.blueprint.sanitizer.is_some());
        let size = size?.checked_add((size? / 8).clamp(RED_ZONES.0, RED_ZONES.1));
        let size = size.filter(|&size| !is_exact || size < self.pool.span_sizes.end)?;
        Some(Self { request: Request { size, ..self.request }, ..self })
    }

    /// As [`Self::begin`]. A request that fits only without its red zone goes without.
    fn begin_with_red_zone(self) -> Result<Option<BlockRef>, Error> {
        let Some(padded) = self.with_red_zone() else { return self.begin() };
        let grow =
            || padded.reuse_or_grow(padded.usual_shape(), &Pressure::new(&self.pool.backing));
        match padded.begin()?.map_or_else(grow, |block| Ok(Some(block))) {
            Err(error) if error.is_shortage() => Ok(None),
            result => result,
        }
    }

    /// Serves the request only if that takes no more memory, and moves no page.
    pub(crate) fn reuse(self) -> Result<Option<BlockRef>, Error> {
        self.request.check(usize::MAX)?;
        let padded = self.with_red_zone().unwrap_or(self);
        let block = match padded.begin()? {
            None => padded.search(padded.usual_shape(), &Pressure::new(&self.pool.backing))?,
            ready => ready,
        };
        Ok(block.inspect(|&block| self.report(Some(block))))
    }

    /// Tells those who want to know how the request has ended.
    pub(crate) fn report(self, block: Option<BlockRef>) {
        if self.pool.budget().settings.requested_sizes {
            block.inspect(|block| block.note_size(self.request.size));
        }
        self.pool.observers.tell(Call::Allocate(self.request, block));
    }

    /// Does what the fast paths would have, so that neither a log nor a new stream changes a placement.
    fn begin(self) -> Result<Option<BlockRef>, Error> {
        let Request { size, align, stream } = self.request;
        self.pool.state.check(Operation::Allocate)?;
        if let Some(stream) = stream {
            stream.health().and_then(|()| self.pool.admit(stream))?;
        }
        self.pool.allocate_at_home(size, align, self.request.timeline())
    }

    #[inline(always)]
    fn serve(self) -> Result<BlockRef, Error> {
        let (pool, shape) = (self.pool, self.usual_shape());
        let pressure = Pressure::new(&pool.backing);
        let error = match self.reuse_or_grow(shape, &pressure) {
            Ok(Some(block)) => return Ok(block),
            Ok(None) => Error::new(ErrorKind::OutOfMemory, "pending frees are in the way"),
            Err(error) if error.is_shortage() => error,
            Err(error) => return Err(error),
        };
        let Request { size, align, .. } = self.request;
        let asker = Asker { key: &*pool.identity().key, size: &|| size, align };
        pressure.recover(&asker, error, &|pressure| self.try_everything(shape, pressure))
    }

    #[inline(always)]
    fn reuse_or_grow(
        self,
        shape: Shape,
        pressure: &Pressure<'_>,
    ) -> Result<Option<BlockRef>, Error> {
        self.request.check(self.pool.budget().max_size())?;
        self.pool.state.check(Operation::Allocate)?;
        let block = match self.search(shape, pressure)? {
            None => self.attempt(shape, self.usual_attempt(Effort::Thorough, true, pressure))?,
            found => found,
        };
        self.pool.decay();
        Ok(block)
    }

    /// The stages that need no more memory.
    #[inline(always)]
    fn search(self, shape: Shape, pressure: &Pressure<'_>) -> Result<Option<BlockRef>, Error> {
        // An unpooled block can only come from a stream's lane.
        if matches!(shape, Shape::Unpooled) && !self.pool.deferred.is_used() {
            return Ok(None);
        }
        let attempt = |effort| self.attempt(shape, self.usual_attempt(effort, false, pressure));
        if let Some(block) = attempt(Effort::Quick)? {
            return Ok(Some(block));
        }
        Drain::new(self.pool).gather(Depth::Nearby(self.request.timeline()));
        attempt(Effort::Thorough)
    }

    /// Tries every way to serve a request that is short, the least wasteful first.
    fn try_everything(
        self,
        usual: Shape,
        pressure: &Pressure<'_>,
    ) -> Result<Option<BlockRef>, Error> {
        self.pool.state.check(Operation::Allocate)?;
        Drain::new(self.pool).gather(Depth::Shortage);
        let (shapes, mut shortage) = (self.shapes_from(usual), None);
        let mut try_each = |effort, shapes: &[Shape], may_wait| {
            for (may_grow, &shape) in [false, true]
                .into_iter()
                .flat_map(|grow| shapes.iter().map(move |shape| (grow, shape)))
            {
                match self.attempt(shape, Attempt { effort, may_grow, may_wait, pressure }) {
                    Ok(None) => {}
                    Err(error) if error.is_shortage() => shortage = Some(error),
                    served => return Some(served),
                }
            }
            None
        };
        let may_wait = self.pool.budget().settings.device_waits;
        let served = try_each(Effort::Thorough, &shapes[..1], may_wait)
            .or_else(|| try_each(Effort::LastTry, &shapes, may_wait))
            .or_else(|| {
                self.take_behind_waits().then(|| try_each(Effort::LastTry, &shapes, true))?
            });
        served.unwrap_or(shortage.map_or(Ok(None), Err))
    }

    /// Makes the request's stream wait on the device for the blocks that others have put off, so that it
    /// can reuse them. Returns whether it has a stream, and anything is pending.
    fn take_behind_waits(self) -> bool {
        let pool = self.pool;
        let Some(stream) = self.request.stream.filter(|_| !pool.open_tickets().is_empty()) else {
            return false;
        };
        let blocks = pool.deferred.take_behind_waits(stream);
        if blocks.is_empty() {
            return true;
        }
        let epoch = stream.epoch_now();
        for block in blocks {
            if block.span.is_slab() || Heaps::is_unpooled(block.span) {
                pool.deferred.put_off(stream, (block, epoch));
            } else {
                // SAFETY: its owner has just handed it over.
                pool.budget().note(unsafe { return_span_on(block.span, false, stream, epoch) });
            }
        }
        Drain::new(pool).gather(Depth::Shortage);
        true
    }

    #[inline]
    fn usual_shape(self) -> Shape {
        let Request { size, align, .. } = self.request;
        match self.pool.class_of(size, align) {
            Some(class) => Shape::Slab(class, self.pool.caches.classes.slab_request(class)),
            None if size >= self.pool.span_sizes.end => Shape::Unpooled,
            None => Shape::Span,
        }
    }

    /// A request's usual shape, and then those that need ever less memory.
    fn shapes_from(self, usual: Shape) -> Vec<Shape> {
        let mut shapes = vec![usual];
        if let Shape::Slab(class, whole) = usual {
            let short = self.pool.caches.classes.short_slab_request(class);
            shapes.extend(short.map(|span| Shape::Slab(class, span)));
            shapes.extend([Shape::Span, Shape::UnpooledSlab(class, whole)]);
        }
        // The strategy's rounding may be what does not fit.
        let may_bypass = !matches!(usual, Shape::Unpooled) && !self.pool.backing.keeps_memory;
        shapes.extend(may_bypass.then_some(Shape::Unpooled));
        shapes
    }

    fn usual_attempt<'a>(
        self,
        effort: Effort,
        may_grow: bool,
        pressure: &'a Pressure<'a>,
    ) -> Attempt<'a> {
        Attempt { effort, may_grow, may_wait: self.pool.budget().settings.device_waits, pressure }
    }

    /// One try. `None` if the request needs more than `attempt` allows.
    fn attempt(self, shape: Shape, attempt: Attempt<'_>) -> Result<Option<BlockRef>, Error> {
        let Self { pool, request } = self;
        let with_effort =
            |span| SpanRequest { effort: attempt.effort, may_grow: attempt.may_grow, ..span };
        match shape {
            Shape::Slab(class, span) => {
                let cache = pool.caches.attach().ok_or_else(Error::closed)?;
                let refill = || self.refill(cache, class, attempt.pressure.is_short());
                if !attempt.may_grow
                    && let Some(block) = self.lend(Wanted::OfSlab(class)).or_else(refill)
                {
                    return Ok(Some(block));
                }
                let slab = self.find_span(with_effort(span), attempt)?;
                Ok(slab.and_then(|slab| self.install(cache, slab, class)))
            }
            Shape::Span => {
                Ok(self.find_span(with_effort(request.alone()), attempt)?.map(SpanRef::first_block))
            }
            Shape::UnpooledSlab(_, _) if !attempt.may_grow => Ok(None),
            Shape::UnpooledSlab(class, span) => {
                let cache = pool.caches.attach().ok_or_else(Error::closed)?;
                let slab = self.grower(span, attempt)?.open_unpooled(span.size)?;
                Ok(pool.caches.install(cache, slab, class))
            }
            Shape::Unpooled if attempt.may_grow => {
                let span = self.grower(request.alone(), attempt)?.open_unpooled(request.size)?;
                Ok(Some(span.first_block()))
            }
            Shape::Unpooled => {
                let (size, _) = pool.backing.request_alone(request.size, request.align);
                Ok(self
                    .lend(Wanted::Unpooled(SpanRequest { size, ..with_effort(request.alone()) })))
            }
        }
    }

    fn lend(self, wanted: Wanted) -> Option<BlockRef> {
        self.pool.deferred.lane_of(self.request.timeline()?).lend(wanted)
    }

    fn refill(self, cache: &Cache, class: Class, from_anyone: bool) -> Option<BlockRef> {
        let (pool, mut empty) = (self.pool, EmptySlabs::new());
        let drain = pool.caches.may_find_empty_slabs(cache).then(|| Drain::new(pool));
        let block = pool.caches.refill(cache, class, from_anyone, &mut empty);
        if !empty.is_empty() {
            drain.unwrap_or_else(|| Drain::new(pool)).return_slabs(empty);
        }
        block
    }

    /// Opens a span in some heap, which the caller then tries first.
    fn find_span(
        self,
        request: SpanRequest,
        attempt: Attempt<'_>,
    ) -> Result<Option<SpanRef>, Error> {
        let (heaps, stream) = (&self.pool.heaps, self.request.timeline());
        let lane = stream.map(|stream| self.pool.deferred.lane_of(stream));
        let last = lane.map_or_else(|| heaps.homes.current(), |lane| lane.home().unwrap_or(0));
        let move_home = |from, to| match lane {
            _ if from == to => {}
            Some(lane) => lane.set_home(to),
            None => heaps.homes.set_current(to),
        };
        let home = heaps.settle(last)?;
        move_home(last, home);
        // A search that may grow can set pages aside for the request, so the permit comes first.
        let grower = request.may_grow.then(|| self.grower(request, attempt)).transpose()?;
        let found = heaps.find(Search { request, stream, home, may_wait: attempt.may_wait })?;
        let span = match (found, grower) {
            (Some(Found::Span(span)), _) => span,
            (Some(found), Some(mut grower)) if self.must_be_alone(&found, request) => {
                let lent = self.lend(Wanted::Unpooled(request)).map(|block| Ok(block.span));
                return lent.unwrap_or_else(|| grower.open_unpooled(request.size)).map(Some);
            }
            (Some(found), Some(mut grower)) => grower.complete(found)?,
            _ => return Ok(None),
        };
        move_home(home, span.heap());
        if let Some(stream) = self.request.stream.filter(|_| span.heap() != home) {
            heaps.at(span.heap()).move_in(stream);
        }
        Ok(Some(span))
    }

    /// Whether a single block needs a region that no other may share. A strategy would cut that up once
    /// the block is freed, unless it is one that keeps its memory.
    fn must_be_alone(self, found: &Found, request: SpanRequest) -> bool {
        let Found::Needs(_, Need::Region(growth)) = found else { return false };
        !self.pool.backing.may_share(growth.minimum, request.align)
            && request.block_size.is_none()
            && !self.pool.backing.keeps_memory
    }

    fn grower<'a>(&'a self, span: SpanRequest, attempt: Attempt<'a>) -> Result<Grower<'a>, Error> {
        Grower::new(self.pool, span, (self.request.stream, attempt.may_wait), attempt.pressure)
    }

    /// Gives a new slab to `cache`, and returns one of its blocks. Those that lie in pending memory
    /// are only for the request's stream, so they go to its lane.
    fn install(self, cache: &Cache, slab: SpanRef, class: Class) -> Option<BlockRef> {
        let pool = self.pool;
        let Some(stream) = self.request.stream else {
            return pool.caches.install(cache, slab, class);
        };
        let pending = pool.heaps.at(slab.heap()).pending_under(slab.span());
        let is_pending = |block: BlockRef| {
            let first = pending.partition_point(|range| range.end <= block.offset());
            pending.get(first).is_some_and(|range| range.start < block.offset() + slab.block_size())
        };
        pool.caches
            .install_part(cache, (slab, class), |block| block.index() > 0 && !is_pending(block));

        let (epoch, first) =
            (if pending.is_empty() { 0 } else { stream.epoch_now() }, slab.first_block());
        if epoch > 0 {
            let others =
                slab.blocks().rev().filter(|&block| block.index() > 0 && is_pending(block));
            pool.deferred.put_back(stream, others.map(|block| (block, epoch)));
        }
        Some(pool.deferred.hand_out(stream, (first, if is_pending(first) { epoch } else { 0 })))
    }
}
