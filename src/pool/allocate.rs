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
    #[inline]
    fn class_of(&self, size: usize, align: usize) -> Option<Class> {
        let is_pooled = (1..=self.largest_pooled).contains(&size) && is_valid_align(align);
        is_pooled.then(|| self.caches.classes.find(size, align))?
    }

    pub(crate) fn allocate_on(
        &self,
        size: usize,
        align: usize,
        stream: &Arc<Timeline>,
    ) -> Result<BlockRef, Error> {
        stream.health()?;
        if self.has_detours() {
            return self.allocate_slowly(&Request { size, align, stream: Some(stream) });
        }
        match self.allocate_ready_on(size, align, stream, self.deferred.lock_with(stream)?)? {
            Some(block) => Ok(block),
            None => self.allocate_slowly(&Request { size, align, stream: Some(stream) }),
        }
    }

    /// Like [`Self::allocate_ready`], for a stream that has been here before.
    #[inline]
    pub(crate) fn allocate_known_on(
        &self,
        size: usize,
        align: usize,
        stream: &Arc<Timeline>,
    ) -> Result<Option<BlockRef>, Error> {
        stream.health()?;
        let lanes = (!self.has_detours()).then(|| self.deferred.lock_if_known(stream)).flatten();
        lanes.map_or(Ok(None), |lanes| self.allocate_ready_on(size, align, stream, lanes))
    }

    #[inline(always)]
    fn allocate_ready_on(
        &self,
        size: usize,
        align: usize,
        stream: &Arc<Timeline>,
        mut lanes: Locked<'_>,
    ) -> Result<Option<BlockRef>, Error> {
        if self.span_sizes.contains(&size) {
            let home = *lanes.home(stream);
            drop(lanes);
            return Ok(self
                .heaps
                .place_for_stream((size, align), stream, home)?
                .map(|span| span.block(0)));
        }
        let lent =
            self.class_of(size, align).and_then(|class| lanes.lend(stream, Wanted::OfSlab(class)));
        drop(lanes);
        Ok(lent.or_else(|| self.caches.allocate_at_once(size, align)))
    }

    /// Does what the fast paths would have, so that a detour changes no placement.
    fn serve_after_detour(&self, request: &Request<'_>) -> Result<BlockRef, Error> {
        let Request { size, align, stream } = *request;
        let ready = match stream {
            Some(stream) => {
                self.allocate_ready_on(size, align, stream, self.deferred.lock_with(stream)?)?
            }
            None if self.span_sizes.contains(&size) => {
                self.heaps.place_for_thread(size, align)?.map(|span| span.block(0))
            }
            None => None,
        };
        ready.map_or_else(|| self.serve(request), Ok).inspect(|&block| self.note_size(block, size))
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
            Some(Ok(None)) => self.serve_after_detour(request),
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
        let attempt = |effort, may_grow| {
            let may_wait = budget.settings.device_waits;
            self.attempt(request, &route, Attempt { effort, may_grow, may_wait, room: None })
        };
        // An unpooled block can only come from a stream's lane.
        if !matches!(route, Route::Unpooled) || self.deferred.is_used() {
            if let Some(block) = attempt(Effort::Quick, false)? {
                return Ok(block);
            }
            budget.note(self.gather(Depth::Glance(request.timeline())));
            if let Some(block) = attempt(Effort::Thorough, false)? {
                return Ok(block);
            }
        }
        let busy = self.backing.busy();
        let grown = attempt(Effort::Thorough, true);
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

    #[inline]
    fn route_of(&self, &Request { size, align, .. }: &Request<'_>) -> Route {
        match self.class_of(size, align) {
            Some(class) => Route::Slab(class, self.caches.classes.slab_request(class)),
            None if size > self.largest_pooled => Route::Unpooled,
            None => Route::Span,
        }
    }
}
