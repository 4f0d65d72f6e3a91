//! The fast paths of allocation. They make no search, and call no provider, stream or observer.

use super::owners::Pool;
use crate::contract::is_valid_align;
use crate::error::Error;
use crate::map::{BlockRef, Class};
use crate::order::Timeline;

impl Pool {
    /// A block from this thread's cache, with no atomic operation.
    #[inline(always)]
    pub(crate) fn allocate_cached(&self, size: usize, align: usize) -> Option<BlockRef> {
        if self.state.is_plain() { self.caches.allocate_at_once(size, align) } else { None }
    }

    /// A block from the caller's cache, lane or heap. A stream must have been here before.
    #[inline(always)]
    pub(crate) fn allocate_ready(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Timeline>,
    ) -> Result<Option<BlockRef>, Error> {
        stream.map_or(Ok(()), Timeline::health)?;
        if self.state.is_plain() { self.allocate_at_home(size, align, stream) } else { Ok(None) }
    }

    /// The same, for a caller that has asked the state.
    #[inline(always)]
    pub(super) fn allocate_at_home(
        &self,
        size: usize,
        align: usize,
        stream: Option<&Timeline>,
    ) -> Result<Option<BlockRef>, Error> {
        let lane = stream.map(|stream| self.deferred.lane_of(stream));
        if self.span_sizes.contains(&size) {
            let span = match lane {
                None => self.heaps.place_for_thread(size, align)?,
                Some(lane) => {
                    let Some(home) = lane.home() else { return Ok(None) };
                    self.heaps.place_at_home(home, (size, align), stream, |to| lane.set_home(to))?
                }
            };
            return Ok(span.map(|span| span.first_block()));
        }
        let Some(lane) = lane else { return Ok(self.allocate_in_own_slab(size, align)) };
        let Some(class) = self.class_of(size, align) else { return Ok(None) };
        Ok(match lane.lend_unless_due(class) {
            Some(None) => self.allocate_in_own_slab(size, align),
            Some(lent) => lent,
            None => None,
        })
    }

    #[inline(never)]
    fn allocate_in_own_slab(&self, size: usize, align: usize) -> Option<BlockRef> {
        self.caches.allocate(self.class_of(size, align)?)
    }

    /// The class of a request that is valid, and is served from a slab.
    #[inline(always)]
    pub(super) fn class_of(&self, size: usize, align: usize) -> Option<Class> {
        let guess = self.caches.classes.guess(size, align);
        let sure = guess.filter(|&class| self.caches.classes.is_aligned(class, align));
        sure.or_else(|| self.search_class(size, align))
    }

    #[inline(never)]
    fn search_class(&self, size: usize, align: usize) -> Option<Class> {
        let is_pooled = (1..self.span_sizes.end).contains(&size) && is_valid_align(align);
        is_pooled.then(|| self.caches.classes.find(size, align))?
    }
}
