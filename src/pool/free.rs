//! Freeing a claimed block with no stream: back to its slab or its heap.

use std::sync::Arc;

use super::state::Pool;
use crate::caches::{Cache, EmptySlabs, Locked};
use crate::error::Error;
use crate::heaps::Heaps;
use crate::map::{BlockRef, SpanRef};

/// The sub-pool of a span in which the caller has claimed a block. It is valid until that block is
/// put back and the lock under which that happened is released.
#[inline]
pub(super) fn pool_of<'a>(span: SpanRef) -> &'a Pool {
    // SAFETY: the claimed block keeps its span open, and a sub-pool outlives its spans.
    unsafe { &*span.pool().cast::<Pool>() }
}

/// What becomes of an error from releasing memory during a free.
#[derive(Clone, Copy)]
pub(super) enum Errors {
    Return,
    /// There is no caller to tell, and afterwards the sub-pool may be gone.
    ReportLater,
}

impl Errors {
    /// Finishes a free with `release`, which may call the provider.
    #[inline]
    fn of(
        self,
        pool: Arc<Pool>,
        release: impl FnOnce(&Pool) -> Result<(), Error>,
    ) -> Result<(), Error> {
        release(&pool).or_else(|error| match self {
            Self::Return => Err(error),
            Self::ReportLater => {
                pool.budget().note::<()>(Err(error));
                Ok(())
            }
        })
    }
}

/// Frees a block that the caller owns, and keeps any error for `close`.
#[inline(always)]
pub(crate) fn drop_block(block: BlockRef) {
    if !Cache::free_at_once(block.span, || Some(block)) {
        drop_slowly(block);
    }
}

#[inline(never)]
fn drop_slowly(block: BlockRef) {
    if block.claim_own() {
        let _always_ok = free_block(block, Errors::ReportLater);
    } else {
        drop_exported(block);
    }
}

#[cold]
fn drop_exported(block: BlockRef) {
    if let Some(claimed) = block.span.claim(block.ptr().addr().get(), None) {
        let pool = pool_of(block.span).pin();
        pool.budget().note(pool.free_lent(claimed));
    }
}

/// Frees a block that the caller has claimed.
#[inline(always)]
pub(super) fn free_block(block: BlockRef, errors: Errors) -> Result<(), Error> {
    if block.span.is_slab() { free_in_slab(block, errors) } else { free_span(block.span, errors) }
}

/// Retiring a sub-pool takes each cache's lock, so it lives while one is held.
#[inline(never)]
fn free_in_slab(block: BlockRef, errors: Errors) -> Result<(), Error> {
    let (slab, pool) = (block.span, pool_of(block.span));
    if let Some(mut cache) = pool.caches.current().map(Cache::lock) {
        if cache.owns(slab) {
            cache.count_unused(slab);
            return put_back(cache, block, errors);
        }
        if !cache.is_direct() {
            cache.count_unused(slab);
            return cache
                .send(block)
                .map_or(Ok(()), |owner| collect_for(owner, pool.pin(), cache, errors));
        }
    }
    pool.observers.freed(block, None);
    pool.caches.attach();
    let mut owner = Cache::lock_owner(slab);
    owner.count_unused(slab);
    put_back(owner, block, errors)
}

#[inline]
fn put_back(mut owner: Locked<'_>, block: BlockRef, errors: Errors) -> Result<(), Error> {
    if owner.push(block) { slab_emptied(owner, block.span, errors) } else { Ok(()) }
}

#[inline(never)]
fn slab_emptied(mut owner: Locked<'_>, slab: SpanRef, errors: Errors) -> Result<(), Error> {
    let mut empty = EmptySlabs::new();
    owner.on_empty(slab, &mut empty);
    if empty.is_empty() {
        return Ok(());
    }
    errors.of(pool_of(empty[0]).pin(), |pool| {
        let busy = pool.backing.busy();
        drop(owner);
        let result = pool.return_slabs(empty);
        busy.announce();
        result
    })
}

#[cold]
fn collect_for(
    owner: *const Cache,
    pool: Arc<Pool>,
    own: Locked<'_>,
    errors: Errors,
) -> Result<(), Error> {
    drop(own);
    errors.of(pool, |pool| {
        let (busy, mut empty) = (pool.backing.busy(), EmptySlabs::new());
        // SAFETY: a cache lives as long as its sub-pool. It is no reference, as that may end here.
        unsafe { &*owner }.lock().collect(&mut empty);
        let result = pool.return_slabs(empty);
        busy.announce();
        result
    })
}

#[inline(never)]
fn free_span(span: SpanRef, errors: Errors) -> Result<(), Error> {
    let pool = pool_of(span);
    pool.observers.freed(span.block(0), None);
    if Heaps::is_unpooled(span) {
        pool.backing.account().add_used(-(span.block_size() as isize));
        return errors.of(pool.pin(), |pool| pool.return_span(span));
    }
    let mut heap = pool.heaps.get(span.heap()).lock();
    let Some(named) = heap.park_or_free(span) else { return Ok(()) };
    errors.of(pool.pin(), |pool| pool.unlock_and_release(heap, Some(named)))
}
