//! Putting back a block that waits for nothing: in its slab, its heap, or the provider's hands.

use std::sync::Arc;

use super::claim::pool_of;
use super::drain::Drain;
use super::observer::Call;
use super::owners::Pool;
use crate::caches::{Aftermath, Freer};
use crate::error::Error;
use crate::heaps::{Heaps, Named};
use crate::map::{BlockRef, SpanRef};

/// What becomes of an error from releasing memory during a free.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Errors {
    Return,
    /// There is no caller to tell, so `close` reports it.
    Keep,
}

/// Frees a block that waits for nothing.
///
/// # Safety
///
/// The caller has claimed it.
#[inline(never)]
pub(super) unsafe fn free_plain(block: BlockRef, errors: Errors) -> Result<(), Error> {
    // SAFETY: the caller's promise.
    unsafe {
        if block.span.is_slab() {
            free_in_slab(block, errors)
        } else {
            free_span(block.span, errors)
        }
    }
}

/// # Safety
///
/// As for [`free_plain`].
#[inline(never)]
unsafe fn free_in_slab(block: BlockRef, errors: Errors) -> Result<(), Error> {
    // SAFETY: the claim lasts until the block is back, and an aftermath keeps the sub-pool alive.
    let pool = unsafe { pool_of(block.span) };
    let freer = match pool.state.frees_plainly() {
        true => pool.caches.freer(),
        false if announce_free(pool, block) => Freer::default(),
        false => return Ok(()),
    };
    // SAFETY: the caller's promise, and the cache is of the block's own sub-pool.
    let Some(aftermath) = (unsafe { freer.free(block) }) else { return Ok(()) };
    finish_in_slab(pool.pin(), aftermath, errors)
}

#[inline(never)]
#[allow(clippy::boxed_local, reason = "the box keeps the caller's frame small")]
fn finish_in_slab(pool: Arc<Pool>, aftermath: Box<Aftermath>, errors: Errors) -> Result<(), Error> {
    let Aftermath { mut empty, overfull, transit } = *aftermath;
    let mut drain = Drain::resume(&pool, transit);
    overfull.inspect(|&cache| pool.caches.collect(cache, &mut empty));
    drain.return_slabs(empty);
    errors.of(drain)
}

/// # Safety
///
/// As for [`free_plain`].
#[inline(never)]
unsafe fn free_span(span: SpanRef, errors: Errors) -> Result<(), Error> {
    // SAFETY: the claim lasts until the block is back, and what is named keeps the sub-pool alive.
    let pool = unsafe { pool_of(span) };
    if !pool.state.frees_plainly() && !announce_free(pool, span.first_block()) {
        return Ok(());
    }
    if Heaps::is_unpooled(span) {
        return free_unpooled(pool.pin(), span, errors);
    }
    let Some(named) = pool.heaps.at(span.heap()).free_block(span) else { return Ok(()) };
    release_named(pool.pin(), named, errors)
}

#[inline(never)]
fn free_unpooled(pool: Arc<Pool>, span: SpanRef, errors: Errors) -> Result<(), Error> {
    let mut drain = Drain::new(&pool);
    pool.backing.account().add_used(-(span.block_size() as isize));
    drain.return_span(span);
    errors.of(drain)
}

#[cold]
pub(super) fn release_named(
    pool: Arc<Pool>,
    mut named: Box<Named>,
    errors: Errors,
) -> Result<(), Error> {
    let transit = named.transit.take().unwrap_or_else(|| pool.backing.begin_transit());
    let mut drain = Drain::resume(&pool, transit);
    drain.release_named(Some(named));
    errors.of(drain)
}

/// Tells the observers of a free with no stream. Returns whether the block is to go back: in a forked
/// child it stays where it is.
#[cold]
pub(super) fn announce_free(pool: &Pool, block: BlockRef) -> bool {
    let may_free = !pool.state.is_inherited();
    if may_free {
        pool.observers.tell(Call::Free(block.ptr().addr().get(), None));
    }
    may_free
}

impl Errors {
    pub(super) fn of(self, drain: Drain<'_>) -> Result<(), Error> {
        if self == Self::Return { drain.finish() } else { Ok(()) }
    }
}
