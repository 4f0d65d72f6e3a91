//! The managers that share one address map.

use std::fmt;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::family::{Family, Roster};
use super::lookup::Lookup;
use crate::backing::{Commons, Group};
use crate::contract::capabilities::DeviceId;
use crate::contract::stream::Fence;
use crate::error::Error;
use crate::map::{AddressMap, Identity};
use crate::order::StreamHandle;
use crate::pool::{Blueprint, Observer, Pool, Scope};
use crate::sync::Mutex;

/// Finds the block, key and manager of any pointer, across the managers that were built with it.
///
/// To serve a `free` that comes with nothing but a pointer:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// let registry = subpool::Registry::new();
/// let context = || PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())));
/// let (first, second) = (context().registry(&registry).build()?, context().registry(&registry).build()?);
///
/// let ptr = second.allocate_raw(&(), 100, 8)?;
/// assert!(unsafe { first.free(ptr) }.is_err());
/// unsafe { registry.free(ptr)? };
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// When a device is full, those managers also give up their idle memory on it for each other.
/// Their regions must never overlap, so a pool nested in another needs a registry of its own,
/// which is what a manager has by default. Clones are the same registry.
#[derive(Clone)]
pub struct Registry {
    pub(crate) map: Arc<AddressMap>,
    members: Arc<Members>,
}

#[derive(Default)]
struct Members {
    pools: Roster,
    devices: Mutex<HashMap<Option<DeviceId>, Weak<Group>>>,
}

impl Registry {
    /// A registry with no managers.
    pub fn new() -> Self {
        Self { map: AddressMap::new(), members: Arc::default() }
    }

    pub(super) fn add_pool(
        &self,
        blueprint: Blueprint,
        observers: Vec<Arc<dyn Observer>>,
        identity: Identity,
        family: &Family,
    ) -> Result<Arc<Pool>, Error> {
        let groups = [family.group.clone(), self.group_of(identity.device)];
        let commons = Commons { map: self.map.clone(), budget: family.budget.clone(), groups };
        let pool = Pool::new(blueprint, observers, identity, commons)?;
        self.members.pools.add(&pool);
        Ok(pool)
    }

    fn group_of(&self, device: Option<DeviceId>) -> Arc<Group> {
        let mut devices = self.members.devices.lock();
        devices.get(&device).and_then(Weak::upgrade).unwrap_or_else(|| {
            if devices.len() == devices.capacity() {
                devices.retain(|_, group| group.strong_count() > 0);
            }
            let group = Arc::default();
            devices.insert(device, Arc::downgrade(&group));
            group
        })
    }

    /// The live block that contains `ptr`, if there is one.
    ///
    /// Any address may be asked about at any time. It calls no driver, and never waits for an
    /// allocation or a free. It may take a brief lock that only lookups and tags use.
    #[inline(always)]
    pub fn lookup(&self, ptr: *const u8) -> Option<Lookup> {
        Some(match self.map.identify_at_once(ptr.addr()).and_then(Lookup::plain) {
            Some(found) => found,
            None => self.lookup_slowly(ptr)?,
        })
    }

    #[inline(never)]
    fn lookup_slowly(&self, ptr: *const u8) -> Option<Lookup> {
        let spanless = || self.map.identify_spanless(ptr.addr()).map(Lookup::spanless);
        self.map.identify(ptr.addr()).map(Lookup::new).or_else(spanless)
    }

    /// Frees a block of any of the registry's managers, even one that has been dropped.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free`](crate::PoolManager::free).
    #[inline]
    pub unsafe fn free(&self, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free(ptr) }
    }

    /// Frees a block of any of the registry's managers in stream order.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free_async`](crate::PoolManager::free_async).
    pub unsafe fn free_async(&self, ptr: NonNull<u8>, stream: &StreamHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free_on(ptr, &stream.timeline) }
    }

    /// Frees a block of any of the registry's managers once all of `fences` have completed.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free_after`](crate::PoolManager::free_after).
    pub unsafe fn free_after(
        &self,
        ptr: NonNull<u8>,
        fences: impl IntoIterator<Item = Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let fences = fences.into_iter().collect();
        // SAFETY: the caller's promise.
        unsafe { self.scope().claim(ptr) }?.free_after(fences)
    }

    /// Frees a block of any of the registry's managers once the work now on each of `streams` is done.
    ///
    /// # Safety
    ///
    /// As for [`SubPoolHandle::free_after_streams`](crate::SubPoolHandle::free_after_streams).
    pub unsafe fn free_after_streams<'a>(
        &self,
        ptr: NonNull<u8>,
        streams: impl IntoIterator<Item = &'a StreamHandle>,
    ) -> Result<(), Error> {
        let streams: Vec<_> = streams.into_iter().map(|stream| &stream.timeline).collect();
        // SAFETY: the caller's promise.
        unsafe { self.scope().claim(ptr) }?.free_after_streams(&streams)
    }

    /// [Maintains](crate::PoolManager::maintain) every manager. That includes those which were
    /// dropped with frees still pending, whose memory goes back once the frees are seen complete.
    pub fn maintain(&self) -> Result<(), Error> {
        self.pools().iter().map(|pool| pool.maintain()).fold(Ok(()), Result::and)
    }

    pub(super) fn pools(&self) -> Vec<Arc<Pool>> {
        self.members.pools.members()
    }

    #[inline]
    fn scope(&self) -> Scope<'_> {
        Scope { map: &self.map, manager: None }
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
