//! The manager: from a key to its sub-pool, and the calls that concern them all.

use std::any::Any;
use std::fmt;
use std::hash::Hash;
use std::marker::PhantomData;
use std::num::NonZero;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

use super::allocator::PoolAllocator;
use super::block::Block;
use super::family::{Family, into_tag};
use super::growable::Growable;
use super::handle::SubPoolHandle;
use super::keys::KeyTable;
use super::log::Log;
use super::lookup::{Lookup, ManagerId};
use super::private::{PrivateConfig, PrivatePool};
use super::registry::Registry;
use super::snapshot::{Leak, Report, SubPoolSnapshot};
use crate::abilities::Sanitizing;
use crate::backing::Settings;
use crate::caches::Classes;
use crate::contract::provider::Provider;
use crate::contract::strategy::Strategy;
use crate::contract::stream::Fence;
use crate::error::{Error, ErrorKind};
use crate::map::{AddressMap, Identity, Tag};
use crate::order::StreamHandle;
use crate::pool::{Blueprint, Pool, Request, Scope, Stats};
use crate::state::{Life, Operation};

/// The user's mapping, given the manager's largest pooled size.
pub(super) type KeyMapping<K> =
    Box<dyn Fn(&K, &Settings) -> Result<Blueprint, Error> + Send + Sync>;

/// What can be a manager's key: any type with these traits.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// A set of sub-pools, one for each key `K`, that place blocks with the strategy `S` in memory from
/// providers `P`.
///
/// To give each device a sub-pool, and refuse a device that does not exist:
///
/// ```
/// use subpool::{Error, ErrorKind, PoolManager, SubPool, providers::Host, strategies::Arena};
///
/// let manager = PoolManager::<u32, Arena, Host>::builder(|&device| match device {
///     0 | 1 => Ok(SubPool::new(Host::new())),
///     _ => Err(Error::new(ErrorKind::Unsupported, "there is no such device")),
/// })
/// .build()?;
///
/// let block = manager.allocate(&1, 4096, 64)?;
/// assert_eq!(manager.key_stats(&1).unwrap().used, block.size());
/// assert!(manager.allocate(&2, 4096, 64).is_err());
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Any thread may call it. Clones are the same manager, and its memory goes once the last clone,
/// handle and block have gone.
///
/// Drop never waits. Memory with a free still pending goes once that has completed: when the stream is
/// next synchronised or, if the provider [allows](crate::Capabilities::with_background_calls) it, when any
/// manager is next built, is maintained, or runs out of memory.
pub struct PoolManager<K, S, P> {
    inner: Arc<Inner<K, S, P>>,
    /// The registry's, one load closer.
    map: Arc<AddressMap>,
}

struct Inner<K, S, P> {
    keys: KeyTable<K>,
    id: NonZero<u64>,
    registry: Registry,
    family: Family,
    mapping: KeyMapping<K>,
    log: Option<Arc<Log>>,
    types: PhantomData<fn() -> (S, P)>,
}

impl<K: Key, S: Strategy, P: Provider> PoolManager<K, S, P> {
    /// Allocates an owned block of at least `size` bytes, at a multiple of `align`.
    ///
    /// # Errors
    ///
    /// A size of zero, an alignment that is not a power of two up to 1 GiB, the mapping's refusal,
    /// or no memory even after all that was idle has been taken back. A failure leaks nothing.
    #[inline]
    pub fn allocate(&self, key: &K, size: usize, align: usize) -> Result<Block, Error> {
        self.allocate_cached(key, size, align)
            .map_or_else(|| self.allocate_uncached(key, size, align), Ok)
    }

    #[inline(always)]
    fn allocate_cached(&self, key: &K, size: usize, align: usize) -> Option<Block> {
        Classes::step_of(size, align)?;
        self.inner
            .keys
            .peek_at_last(key, |handle| handle.pool().allocate_cached(size, align))
            .map(Block)
    }

    #[inline(never)]
    fn allocate_uncached(&self, key: &K, size: usize, align: usize) -> Result<Block, Error> {
        let ready = self.inner.keys.peek(key, |handle| {
            let pool = handle.pool();
            let cached = pool.allocate_cached(size, align).map(Ok);
            cached.or_else(|| pool.allocate_ready(size, align, None).transpose())
        });
        ready
            .unwrap_or_else(|| {
                self.sub_pool(key)?.lease.allocate_slowly(Request { size, align, stream: None })
            })
            .map(Block)
    }

    /// Like [`allocate`](Self::allocate), for callers who come back with the bare pointer.
    #[inline]
    pub fn allocate_raw(&self, key: &K, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        match self.allocate_cached(key, size, align) {
            Some(block) => Ok(block.into_raw()),
            None => self.allocate_uncached(key, size, align).map(Block::into_raw),
        }
    }

    /// Allocates a block that work submitted to `stream` from now on may use.
    ///
    /// Earlier work on the stream may still be using it, so the CPU and other streams must order
    /// themselves after this point first.
    pub fn allocate_async(
        &self,
        key: &K,
        size: usize,
        align: usize,
        stream: &StreamHandle,
    ) -> Result<NonNull<u8>, Error> {
        let ready = |handle: &SubPoolHandle| {
            handle.pool().allocate_ready(size, align, Some(&stream.timeline)).transpose()
        };
        let request = Request { size, align, stream: Some(&stream.timeline) };
        let slowly = || self.sub_pool(key)?.lease.allocate_slowly(request);
        self.inner.keys.peek(key, ready).unwrap_or_else(slowly).map(|block| block.ptr())
    }

    /// A handle to the sub-pool of `key`, which is made if need be.
    #[inline]
    pub fn sub_pool(&self, key: &K) -> Result<SubPoolHandle, Error> {
        self.inner.keys.get_or_make(key, |key| self.make_sub_pool(key))
    }

    fn make_sub_pool(&self, key: &Arc<K>) -> Result<SubPoolHandle, Error> {
        let Inner { id, family, mapping, .. } = &*self.inner;
        family.check_open()?;
        let blueprint = mapping(key, &family.budget.settings)?;
        let identity = Identity {
            key: key.clone(),
            tag: None,
            manager: Arc::downgrade(&self.inner) as _,
            manager_id: *id,
            memory_type: blueprint.capabilities.memory_type(),
            device: blueprint.capabilities.device(),
            notes_sizes: family.budget.settings.requested_sizes,
        };
        self.add_pool(blueprint, identity)
    }

    fn add_pool(&self, blueprint: Blueprint, identity: Identity) -> Result<SubPoolHandle, Error> {
        let Inner { registry, family, log, .. } = &*self.inner;
        let log = log.as_ref().map(|log| log.open(&blueprint, &family.budget.settings));
        let sanitizing =
            blueprint.sanitizer.map(|sanitizer| Arc::new(Sanitizing::new(sanitizer)) as _);
        let observers =
            [log.clone(), sanitizing, family.origins.clone().map(|origins| origins as _)];
        let pool = (registry.add_pool(
            blueprint,
            observers.into_iter().flatten().collect(),
            identity,
            family,
        ))
        .inspect_err(|_| log.iter().for_each(|log| log.retired(Stats::default())))?;
        let handle = SubPoolHandle::new(pool);
        family.enrol(&handle.lease.pool).map(|()| handle)
    }

    /// Reserves `capacity` bytes of addresses under `key`, for a block that gets its memory a range at a
    /// time. No route takes it to a private pool.
    ///
    /// # Errors
    ///
    /// The provider has no virtual memory, or the capacity is not from 1 byte to 4 TiB.
    pub fn growable(&self, key: &K, capacity: usize) -> Result<Growable, Error> {
        self.sub_pool(key)?.growable(capacity)
    }

    /// A new private pool, which has the provider of `key` and counts towards this manager.
    pub fn private_pool(&self, key: &K) -> Result<PrivatePool, Error> {
        self.private_pool_with(key, PrivateConfig::default())
    }

    /// A new private pool that differs from the sub-pool of `key` as `config` says.
    pub fn private_pool_with(&self, key: &K, config: PrivateConfig) -> Result<PrivatePool, Error> {
        let parent = self.sub_pool(key)?;
        let permit = parent.pool().state.admit(Operation::AddPrivatePool)?;
        let (blueprint, pin) = config.apply(&parent.pool().blueprint)?;
        let (memory_type, device) =
            (blueprint.capabilities.memory_type(), blueprint.capabilities.device());
        let identity = Identity { tag: None, memory_type, device, ..parent.pool().identity() };
        Ok(PrivatePool::new(self.add_pool(blueprint, identity)?, parent, permit, pin))
    }

    /// The sub-pool of `key` as a Rust allocator. Refused as
    /// [`Unsupported`](crate::ErrorKind::Unsupported) unless the CPU may read and write its memory.
    pub fn allocator(&self, key: &K) -> Result<PoolAllocator, Error> {
        self.sub_pool(key)?.allocator()
    }

    /// Retires the sub-pool of `key`, as when a context goes away, and returns whether there was one.
    ///
    /// Its idle memory goes now. Live blocks and handles stay valid, and its provider is dropped
    /// after the last of them. Using the key again runs the mapping again. A key is refused while it
    /// has a [`PrivatePool`], whose routes would be lost, and while it is asleep.
    pub fn remove(&self, key: &K) -> Result<bool, Error> {
        let admit = |handle: &SubPoolHandle| handle.pool().state.admit(Operation::Remove).map(drop);
        let removed = self.inner.keys.remove(key, admit);
        let removed = removed.map_err(|error| error.context("cannot remove the key"))?;
        removed.map_or(Ok(false), |handle| handle.pool().trim(0).map(|()| true))
    }

    /// The counters of the sub-pool of `key`, if it has one.
    pub fn key_stats(&self, key: &K) -> Option<Stats> {
        self.inner.keys.get(key).map(|handle| handle.stats())
    }

    /// Every sub-pool, with its regions and live blocks. Exact whenever no call is in flight.
    pub fn snapshot(&self) -> Vec<SubPoolSnapshot<K>> {
        self.poll_users_fences();
        self.pools().iter().map(SubPoolSnapshot::of).collect()
    }

    /// Waits for pending frees, releases what is idle, and reports live blocks and errors.
    ///
    /// It is final: from then on, every clone and handle refuses to allocate. The live blocks stay
    /// valid, and their memory goes back as they are freed. A private pool keeps all its memory until it is
    /// dropped, as a graph may still replay it.
    pub fn close(self) -> Report<K> {
        let pools = self.inner.family.close();
        let mut errors = Vec::new();
        for pool in
            pools.iter().filter(|pool| pool.state.advance(Life::Closed).is_ok()).collect::<Vec<_>>()
        {
            errors.extend(pool.wait_for_pending());
            errors
                .extend(if pool.backing.keeps_memory { pool.trim(0) } else { pool.retire() }.err());
        }
        let mut errors = [self.inner.family.budget.take_unreported(), errors].concat();
        errors.extend(self.flush_log().err());
        let origin = |address| self.inner.family.origins.as_ref()?.of(address);
        let leaks =
            self.snapshot().into_iter().flat_map(|SubPoolSnapshot { key, regions, .. }| {
                regions.into_iter().flat_map(|region| region.blocks).map(move |block| Leak {
                    key: key.clone(),
                    block,
                    origin: origin(block.address),
                })
            });
        Report { leaks: leaks.collect(), errors }
    }
}

impl<K, S, P> PoolManager<K, S, P> {
    pub(super) fn new(
        family: Family,
        registry: Registry,
        mapping: KeyMapping<K>,
        log: Option<Arc<Log>>,
    ) -> Self
    where
        K: Key,
    {
        let (keys, id, types) = (KeyTable::new(), family.budget.id, PhantomData);
        Self::from_inner(Arc::new(Inner { keys, id, registry, family, mapping, log, types }))
    }

    fn from_inner(inner: Arc<Inner<K, S, P>>) -> Self {
        Self { map: inner.registry.map.clone(), inner }
    }

    #[inline]
    fn scope(&self) -> Scope<'_> {
        Scope { map: &self.map, manager: Some(self.inner.id) }
    }

    pub(crate) fn pools(&self) -> Vec<Arc<Pool>> {
        self.inner.family.pools.members()
    }

    fn note(&self, action: &'static str, size: usize) {
        self.inner.log.iter().for_each(|log| log.note(action, size));
    }

    /// Writes out what the [log](crate::Builder::log) has buffered, and returns its first failure.
    pub fn flush_log(&self) -> Result<(), Error> {
        self.inner.log.as_ref().map_or(Ok(()), |log| log.flush())
    }

    /// Frees a block, on any thread.
    ///
    /// # Errors
    ///
    /// A foreign, interior, wrong-manager or already freed pointer is
    /// [`InvalidPointer`](crate::ErrorKind::InvalidPointer), and changes nothing. After any other
    /// error the block is freed, but memory that should have gone back to the provider has not.
    ///
    /// # Safety
    ///
    /// If a live block starts at `ptr`, it is the caller's to free: no [`Block`] or collection owns
    /// it, and all work on it is done. (A stale pointer cannot be told from a good one once its
    /// address has been handed out again.)
    #[inline]
    pub unsafe fn free(&self, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free(ptr) }
    }

    /// Frees a block once the work now on `stream` is done. That stream can reuse it at once.
    ///
    /// # Errors
    ///
    /// As for [`free`](Self::free). [`Unsupported`](crate::ErrorKind::Unsupported) changes nothing
    /// either. If one of the stream's fences has failed, the block is freed into quarantine.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), except that work on the block may still be queued, as long as
    /// `stream` is ordered after all of it.
    pub unsafe fn free_async(&self, ptr: NonNull<u8>, stream: &StreamHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free_on(ptr, &stream.timeline) }
    }

    /// Frees a block once all of `fences` have completed: for out-of-order queues, and blocks that
    /// several streams use.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), except that work on the block may still be queued, as long as
    /// the fences cover all of it.
    pub unsafe fn free_after(
        &self,
        ptr: NonNull<u8>,
        fences: impl IntoIterator<Item = Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let fences = fences.into_iter().collect();
        // SAFETY: the caller's promise.
        unsafe { self.scope().claim(ptr) }?.free_after(fences)
    }

    /// Gives the block at `ptr` a name for the report of [`close`](Self::close). It does nothing unless the
    /// manager keeps [origins](crate::Builder::origins).
    ///
    /// # Errors
    ///
    /// It does keep them, and none of its live blocks starts at `ptr`.
    pub fn name_block(&self, ptr: *const u8, name: &str) -> Result<(), Error> {
        if self.inner.family.origins.as_ref().is_none_or(|origins| origins.name(ptr.addr(), name)) {
            return Ok(());
        }
        let message = format!("cannot name {ptr:p}: no live block of this manager starts there");
        Err(Error::new(ErrorKind::InvalidPointer, message))
    }

    /// The id that lookup reports for this manager's blocks.
    pub fn id(&self) -> ManagerId {
        ManagerId(self.inner.id)
    }

    /// The manager's registry, for [`lookup`](Registry::lookup).
    pub fn registry(&self) -> &Registry {
        &self.inner.registry
    }

    /// The counters over all keys, retired ones included.
    pub fn stats(&self) -> Stats {
        self.poll_users_fences();
        self.inner.family.stats()
    }

    /// Comes before any sub-pool is read, as one's fence can complete another's frees.
    fn poll_users_fences(&self) {
        self.pools().iter().for_each(|pool| pool.poll_users_fences());
    }

    /// Releases idle memory, in every thread's cache and under every key, as far as it can without
    /// leaving fewer than `keep` bytes reserved. It ignores the release threshold, and does not wait
    /// for pending frees.
    pub fn trim(&self, keep: usize) -> Result<(), Error> {
        let result = self.pools().iter().map(|pool| pool.trim(keep)).fold(Ok(()), Result::and);
        self.note("trim", keep);
        result
    }

    /// Does what a background thread would: takes back what idle threads have cached and what
    /// streams have finished with, and lets the strategy release memory that has been idle too long.
    /// It also releases what the device lacks of the [headroom](crate::Builder::headroom).
    pub fn maintain(&self) -> Result<(), Error> {
        crate::sync::run_errands();
        self.pools()
            .iter()
            .map(|pool| pool.maintain())
            .fold(Ok(()), Result::and)
            .and(self.flush_log())
    }

    /// The [release threshold](crate::Builder::release_threshold).
    pub fn release_threshold(&self) -> usize {
        self.inner.family.budget.threshold()
    }

    /// Raises the release threshold to `bytes`. A lower value does nothing.
    pub fn raise_release_threshold(&self, bytes: usize) {
        self.inner.family.budget.raise_threshold(bytes);
        self.note("set release threshold", self.release_threshold());
    }

    /// Sets the release threshold, also to a lower value. Nothing is released until the next occasion.
    pub fn set_release_threshold(&self, bytes: usize) {
        self.inner.family.budget.set_threshold(bytes);
        self.note("set release threshold", bytes);
    }

    /// The [maximum size](crate::Builder::max_size); `usize::MAX` if there is none.
    pub fn max_size(&self) -> usize {
        self.inner.family.budget.max_size()
    }

    /// Changes the maximum size, and releases idle memory if it has to.
    ///
    /// # Errors
    ///
    /// It is zero, or more than `bytes` would still be reserved. The maximum then stays as it was.
    pub fn set_max_size(&self, bytes: usize) -> Result<(), Error> {
        let budget = &self.inner.family.budget;
        Settings::check_max_size(bytes)?;
        [bytes, 0].into_iter().fold(budget.set_max_size(bytes), |set, keep| {
            set.or_else(|_| self.trim(keep).and_then(|()| budget.set_max_size(bytes)))
        })?;
        self.note("set max size", bytes);
        Ok(())
    }

    /// Changes the maximum size even if more than `bytes` must stay reserved for now. The manager then
    /// releases what is idle, and takes no more memory until it is below the maximum.
    ///
    /// # Errors
    ///
    /// It is zero, which changes nothing, or the provider has refused to take memory back.
    pub fn set_soft_max_size(&self, bytes: usize) -> Result<(), Error> {
        Settings::check_max_size(bytes)?;
        self.inner.family.budget.force_max_size(bytes);
        let is_over = |_: &usize| self.inner.family.budget.totals.reserved.now() as usize > bytes;
        let trimmed =
            [bytes, 0].into_iter().take_while(is_over).try_for_each(|keep| self.trim(keep));
        self.note("set max size", bytes);
        trimmed
    }

    /// Starts every peak afresh, the manager's and each key's, from what is held now.
    pub fn reset_peaks(&self) {
        for pool in self.pools() {
            pool.heaps.publish();
            pool.backing.account().own.reset_peaks();
        }
        self.inner.family.budget.totals.reset_peaks();
        self.note("reset peaks", 0);
    }

    /// The tag.
    pub fn tag(&self) -> Option<Tag> {
        self.inner.family.tag()
    }

    /// Replaces the [tag](crate::Builder::tag), and returns the old one. Earlier lookups keep the one that
    /// they saw.
    pub fn set_tag(&self, tag: impl Any + Send + Sync) -> Option<Tag> {
        self.inner.family.replace_tag(Some(into_tag(tag)))
    }

    /// Removes the tag, and returns it.
    pub fn take_tag(&self) -> Option<Tag> {
        self.inner.family.replace_tag(None)
    }

    /// Makes no provider or fence call ever again, for a driver that is already unloaded.
    ///
    /// It waits for the calls that other threads have begun. Blocks can still be freed. The providers are never dropped, and neither are the sub-pools
    /// that have frees pending. A [`StreamHandle`] calls its driver when dropped, so forget those.
    pub fn abandon(self) {
        self.inner.family.budget.abandon();
    }
}

impl<K, S, P> Clone for PoolManager<K, S, P> {
    fn clone(&self) -> Self {
        Self::from_inner(self.inner.clone())
    }
}

impl<K, S, P> fmt::Debug for PoolManager<K, S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolManager")
            .field("id", &self.id())
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}

// A panic in a user's code never leaves a manager's records half updated.
impl<K, S, P> UnwindSafe for PoolManager<K, S, P> {}
impl<K, S, P> RefUnwindSafe for PoolManager<K, S, P> {}

impl Lookup {
    /// The block's manager, if it has this type and has not been dropped.
    pub fn manager<K, S, P>(&self) -> Option<PoolManager<K, S, P>>
    where
        K: Send + Sync + 'static,
        S: 'static,
        P: 'static,
    {
        self.label.manager.upgrade()?.downcast().ok().map(PoolManager::from_inner)
    }
}
