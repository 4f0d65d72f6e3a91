//! One step down for memory that is no longer used: a block to its slab, a span to its heap, and
//! what a heap has named to the provider. The caller has an `Arc` of the sub-pool.

use super::state::Pool;
use crate::backing::{Release, Released};
use crate::caches::{Cache, EmptySlabs};
use crate::error::Error;
use crate::heaps::{Heap, Heaps, Named};
use crate::map::{BlockRef, SpanRef};
use crate::sync::Guard;

impl Pool {
    /// Puts back a block that was claimed earlier, and no longer counts as used.
    pub(super) fn return_block(&self, block: BlockRef) -> Result<(), Error> {
        if !block.span.is_slab() {
            return self.return_span(block.span);
        }
        let (mut owner, mut empty) = (Cache::lock_owner(block.span), EmptySlabs::new());
        if owner.push(block) {
            owner.on_empty(block.span, &mut empty);
        }
        drop(owner);
        self.return_slabs(empty)
    }

    pub(super) fn return_slabs(&self, slabs: EmptySlabs) -> Result<(), Error> {
        slabs.into_iter().map(|slab| self.return_span(slab)).fold(Ok(()), Result::and)
    }

    #[inline]
    pub(super) fn return_span(&self, span: SpanRef) -> Result<(), Error> {
        if Heaps::is_unpooled(span) {
            let _busy = self.backing.busy();
            return self.release([self.heaps.close_unpooled(span)], None);
        }
        let mut heap = self.heaps.get(span.heap()).lock();
        let named = heap.free(span);
        self.unlock_and_release(heap, named)
    }

    #[inline(always)]
    pub(super) fn unlock_and_release(
        &self,
        heap: Guard<'_, Heap>,
        named: Option<Box<Named>>,
    ) -> Result<(), Error> {
        let Some(named) = named else { return Ok(()) };
        let busy = self.backing.busy();
        drop(heap);
        let result = self.release(named.releases, named.error);
        busy.announce();
        result
    }

    /// Gives back what has been named, and returns `error` or else the first failure.
    #[inline]
    pub(super) fn release(
        &self,
        releases: impl IntoIterator<Item = Release>,
        error: Option<Error>,
    ) -> Result<(), Error> {
        let mut released = Released { error, ..Released::default() };
        releases.into_iter().for_each(|release| self.backing.release(release, &mut released));
        self.end_release(released)
    }

    /// Tells the heaps which addresses they have again.
    pub(super) fn end_release(&self, released: Released) -> Result<(), Error> {
        let mut result = released.error.map_or(Ok(()), Err);
        for &place in &released.places {
            let mut heap = self.heaps.get(place.heap).lock();
            let named = heap.end_unmapping(place);
            result = result.and(self.unlock_and_release(heap, named));
        }
        self.end_if_spent();
        result
    }
}
