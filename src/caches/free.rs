//! Putting a block back in its slab, when the fast path has declined.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::bins::EmptySlabs;
use super::cache::{Cache, LockedCache};
use crate::backing::Transit;
use crate::map::{BlockRef, SpanRef};

/// What a free leaves for its caller to do. That is rare.
pub(crate) struct Aftermath {
    /// To be given back to their heaps.
    pub(crate) empty: EmptySlabs,
    /// The index of a cache whose inbox is overfull, to be [collected](super::ThreadCaches::collect).
    pub(crate) overfull: Option<usize>,
    pub(crate) transit: Transit,
}

/// The cache of the thread that frees, if it is to be used.
#[derive(Clone, Copy, Default)]
pub(crate) struct Freer<'a> {
    /// No reference: once a free has unlocked the cache, another thread may end the sub-pool.
    cache: Option<NonNull<Cache>>,
    borrows: PhantomData<&'a Cache>,
}

impl<'a> Freer<'a> {
    #[inline]
    pub(super) fn new(cache: Option<&'a Cache>) -> Self {
        Self { cache: cache.map(NonNull::from), borrows: PhantomData }
    }

    /// Takes back a block that was live.
    ///
    /// # Safety
    ///
    /// The caller has claimed the block, which is in a slab of this cache's sub-pool.
    #[inline(always)]
    pub(crate) unsafe fn free(self, block: BlockRef) -> Option<Box<Aftermath>> {
        // SAFETY: it is a reference for `'a`.
        if let Some(mut own) = self.cache.map(|cache| unsafe { cache.as_ref() }.lock()) {
            if own.owns(block.span) {
                return put_back(own, block);
            }
            // A block on its way hides an empty slab, which these must see at once.
            if own.backing().cache_limit().is_none() && !own.backing().state.is_retired() {
                own.count_unused(block.span);
                return own
                    .send(block)
                    .map(|index| aftermath(&own, EmptySlabs::new(), Some(index)));
            }
        }
        // SAFETY: the caller's promise.
        put_back(unsafe { Cache::lock_owner(block.span) }, block)
    }
}

#[inline]
fn put_back(mut owner: LockedCache<'_>, block: BlockRef) -> Option<Box<Aftermath>> {
    owner.count_unused(block.span);
    owner.push(block).then(|| after_emptying(owner, block.span))?
}

#[inline(never)]
fn after_emptying(mut owner: LockedCache<'_>, slab: SpanRef) -> Option<Box<Aftermath>> {
    let mut empty = EmptySlabs::new();
    owner.on_empty(slab, &mut empty);
    (!empty.is_empty()).then(|| aftermath(&owner, empty, None))
}

#[cold]
fn aftermath(
    locked: &LockedCache<'_>,
    empty: EmptySlabs,
    overfull: Option<usize>,
) -> Box<Aftermath> {
    Box::new(Aftermath { empty, overfull, transit: locked.backing().begin_transit() })
}

/// Puts back a block that no longer counts as used, and adds the slabs that become empty to `empty`.
///
/// # Safety
///
/// The block is of a slab, is not live, and is the caller's.
pub(crate) unsafe fn return_to_slab(block: BlockRef, empty: &mut EmptySlabs) {
    // SAFETY: the caller's promise.
    let mut owner = unsafe { Cache::lock_owner(block.span) };
    if owner.push(block) {
        owner.on_empty(block.span, empty);
    }
}

/// Takes `slab` from its cache, if the caller's `count` blocks are all of it that are out.
///
/// # Safety
///
/// The caller holds that many, and at least one.
pub(crate) unsafe fn evict_if_only(slab: SpanRef, count: usize, empty: &mut EmptySlabs) -> bool {
    // SAFETY: the caller's promise.
    let mut owner = unsafe { Cache::lock_owner(slab) };
    owner.collect(empty);
    owner.evict_if_only(slab, count, empty)
}
