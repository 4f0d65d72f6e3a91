//! Allocation: the fast paths, and the one slow path behind them.

use std::sync::Arc;

use super::attempt::Attempt;
use super::drain::Depth;
use super::request::{Request, Route};
use super::state::Pool;
use crate::contract::is_valid_align;
use crate::contract::span::Effort;
use crate::deferred::{Locked, Wanted};
use crate::error::{Error, ErrorKind};
use crate::map::{BlockRef, Class};
use crate::order::Timeline;

impl Pool {
    #[inline(always)]
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<BlockRef, Error> {
        match self.caches.allocate_at_once(size, align) {
            Some(block) => Ok(block),
            None => self.allocate_uncached(size, align),
        }
    }

    #[inline(never)]
    fn allocate_uncached(&self, size: usize, align: usize) -> Result<BlockRef, Error> {
        match self.allocate_ready(size, align)? {
            Some(block) => Ok(block),
            None => self.allocate_slowly(&Request { size, align, stream: None }),
        }
    }

    /// Serves a request from this thread's heap or cache, if that takes no search and no call to a
    /// provider, a stream or an observer.
    #[inline(always)]
    pub(crate) fn allocate_ready(
        &self,
        size: usize,
        align: usize,
    ) -> Result<Option<BlockRef>, Error> {
        if self.span_sizes.contains(&size) && !self.has_detours() {
            return Ok(self.heaps.place_for_thread(size, align)?.map(|span| span.block(0)));
        }
        Ok(self.allocate_in_own_slab(size, align))
    }

    #[inline(never)]
    fn allocate_in_own_slab(&self, size: usize, align: usize) -> Option<BlockRef> {
        let class = self.class_of(size, align)?;
        let block = self.caches.current()?.lock().allocate(class)?;
        self.note_size(block, size);
        Some(block)
    }

    #[inline]
    pub(crate) fn note_size(&self, block: BlockRef, size: usize) {
        if self.budget().settings.requested_sizes {
            block.note_size(size);
        }
    }

    /// The class of a request that is valid, and is served from a slab.
    #[inline(always)]
    fn class_of(&self, size: usize, align: usize) -> Option<Class> {
        let guess = self.caches.classes.guess(size, align);
        let sure = guess.filter(|&class| self.caches.classes.is_aligned(class, align));
        sure.or_else(|| self.search_class(size, align))
    }

    #[inline(never)]
    fn search_class(&self, size: usize, align: usize) -> Option<Class> {
        let is_pooled = (1..=self.largest_pooled).contains(&size) && is_valid_align(align);
        is_pooled.then(|| self.caches.classes.find(size, align))?
    }

    #[inline]
    pub(crate) fn allocate_on(
        &self,
        size: usize,
        align: usize,
        stream: &Arc<Timeline>,
    ) -> Result<BlockRef, Error> {
        match self.allocate_ready_on(size, align, stream)? {
            Some(block) => Ok(block),
            None => self.allocate_slowly(&Request { size, align, stream: Some(stream) }),
        }
    }

    /// Like [`Self::allocate_ready`], for a stream that has been here before.
    #[inline(always)]
    pub(crate) fn allocate_ready_on(
        &self,
        size: usize,
        align: usize,
        stream: &Timeline,
    ) -> Result<Option<BlockRef>, Error> {
        stream.health()?;
        if !self.has_detours()
            && let Some(lane) = self.deferred.known_lane(stream)
        {
            return self.allocate_in(lane, (size, align), stream);
        }
        Ok(None)
    }

    #[inline(always)]
    fn allocate_in(
        &self,
        mut lane: Locked<'_>,
        (size, align): (usize, usize),
        stream: &Timeline,
    ) -> Result<Option<BlockRef>, Error> {
        if self.span_sizes.contains(&size) {
            let home = *lane.home();
            drop(lane);
            let moved = |index| {
                self.deferred
                    .known_lane(stream)
                    .into_iter()
                    .for_each(|mut lane| *lane.home() = index);
            };
            let span = self.heaps.place_at_home(home, (size, align), Some(stream), moved)?;
            return Ok(span.map(|span| span.block(0)));
        }
        if let Some(class) = self.class_of(size, align)
            && let Some(block) = lane.lend(Wanted::OfSlab(class))
        {
            return Ok(Some(block));
        }
        drop(lane);
        Ok(self.allocate_in_own_slab(size, align))
    }

    /// Does what the fast paths would have, so that neither a detour nor a new stream changes a placement.
    fn serve_at_home(&self, request: &Request<'_>) -> Result<Option<BlockRef>, Error> {
        let Request { size, align, stream } = *request;
        self.budget().check_open()?;
        match stream {
            Some(stream) => self.allocate_in(self.deferred.admit(stream)?, (size, align), stream),
            None if self.span_sizes.contains(&size) => {
                Ok(self.heaps.place_for_thread(size, align)?.map(|span| span.block(0)))
            }
            None => Ok(None),
        }
    }

    fn serve_from_the_start(&self, request: &Request<'_>) -> Result<BlockRef, Error> {
        let served = self.serve_at_home(request)?.map_or_else(|| self.serve(request), Ok);
        served.inspect(|&block| self.note_size(block, request.size))
    }

    /// Serves a request only if that takes no more memory, and moves no page.
    pub(crate) fn reuse(&self, request: &Request<'_>) -> Result<Option<BlockRef>, Error> {
        request.check(usize::MAX)?;
        request.stream.map_or(Ok(()), |stream| stream.health())?;
        if self.has_detours()
            && let Some(private) = self.detour(request)?
        {
            return private.reuse(request);
        }
        let block = match self.serve_at_home(request)? {
            None => self.search(request, &self.route_of(request))?,
            ready => ready,
        };
        Ok(block.inspect(|&block| {
            self.note_size(block, request.size);
            self.observers.allocated(request, Some(block));
        }))
    }

    /// Serves any request, with as much effort as it takes.
    #[cold]
    pub(crate) fn allocate_slowly(&self, request: &Request<'_>) -> Result<BlockRef, Error> {
        let Request { size, align, stream } = *request;
        let result = match self.has_detours().then(|| self.detour(request)) {
            Some(Ok(Some(private))) => {
                return stream.map_or_else(
                    || private.allocate(size, align),
                    |on| private.allocate_on(size, align, on),
                );
            }
            Some(Err(error)) => Err(error),
            Some(Ok(None)) => self.serve_from_the_start(request),
            None if stream.is_some_and(|on| self.deferred.known_lane(on).is_none()) => {
                self.serve_from_the_start(request)
            }
            None => self.serve(request),
        };
        self.observers.allocated(request, result.as_ref().ok().copied());
        result.map_err(|error| {
            error.context(format_args!("cannot allocate {size} bytes at alignment {align}"))
        })
    }

    /// The slow path's stages: reuse, gather, grow and recover.
    #[inline(always)]
    fn serve(&self, request: &Request<'_>) -> Result<BlockRef, Error> {
        let (budget, route) = (self.budget(), self.route_of(request));
        match request.check(budget.max_size()) {
            Err(error) if error.is_shortage() => return self.recover(request, route, error),
            checked => checked?,
        }
        budget.check_open()?;
        if let Some(block) = self.search(request, &route)? {
            return Ok(block);
        }
        let busy = self.backing.busy();
        let grown = self.attempt(request, &route, self.usual_attempt(Effort::Thorough, true));
        busy.announce();
        drop(busy);
        match grown {
            Ok(Some(block)) => Ok(block),
            Err(error) if !error.is_shortage() => Err(error),
            Err(error) => self.recover(request, route, error),
            Ok(None) => {
                let error = Error::new(ErrorKind::OutOfMemory, "pending frees are in the way");
                self.recover(request, route, error)
            }
        }
    }

    /// The stages that need no more memory.
    #[inline(always)]
    fn search(&self, request: &Request<'_>, route: &Route) -> Result<Option<BlockRef>, Error> {
        // An unpooled block can only come from a stream's lane.
        if matches!(route, Route::Unpooled) && !self.deferred.is_used() {
            return Ok(None);
        }
        let attempt = |effort| self.attempt(request, route, self.usual_attempt(effort, false));
        if let Some(block) = attempt(Effort::Quick)? {
            return Ok(Some(block));
        }
        self.budget().note(self.gather(Depth::Glance(request.timeline())));
        attempt(Effort::Thorough)
    }

    fn usual_attempt(&self, effort: Effort, may_grow: bool) -> Attempt<'static> {
        Attempt { effort, may_grow, may_wait: self.budget().settings.device_waits, room: None }
    }

    #[inline]
    fn route_of(&self, &Request { size, align, .. }: &Request<'_>) -> Route {
        match self.class_of(size, align) {
            Some(class) => Route::Slab(class, self.caches.classes.slab_request(class)),
            None if size > self.largest_pooled => Route::Unpooled,
            None => Route::Span,
        }
    }
}
