//! A handle to one sub-pool.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

use super::block::Block;
use super::growable::Growable;
use crate::abilities::{GrowableBlock, Lease, sleep, wake};
use crate::backing::Contents;
use crate::contract::capabilities::Capabilities;
use crate::contract::stream::Fence;
use crate::error::Error;
use crate::map::{AddressMap, BlockRef};
use crate::order::StreamHandle;
use crate::pool::{Pool, Request, Scope, Stats};

/// One sub-pool of a manager, from [`PoolManager::sub_pool`](crate::PoolManager::sub_pool).
///
/// To look a key up once, as when a context is made:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// let pool = manager.sub_pool(&"device")?;
/// let ptr = pool.allocate_raw(100, 16)?;
/// assert!(pool.usable_size(ptr.as_ptr()) >= Some(100));
/// unsafe { pool.free(ptr)? };
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Its calls are the manager's, without the key lookup. It is cheap to clone, and keeps working
/// after its key is removed or its manager dropped.
#[derive(Clone)]
pub struct SubPoolHandle {
    pub(super) lease: Arc<Lease>,
    // What the lease leads to. The fast paths are chains of loads, and these make them shorter.
    pool: NonNull<Pool>,
    map: NonNull<AddressMap>,
}

// SAFETY: the pointers are shared references to values that are `Sync`.
unsafe impl Send for SubPoolHandle {}
// SAFETY: as for `Send`.
unsafe impl Sync for SubPoolHandle {}

impl SubPoolHandle {
    pub(super) fn new(pool: Arc<Pool>) -> Self {
        Self {
            pool: (&*pool).into(),
            map: (&*pool.backing.map).into(),
            lease: Arc::new(Lease::new(pool)),
        }
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Pool {
        // SAFETY: the lease keeps the sub-pool alive.
        unsafe { self.pool.as_ref() }
    }

    #[inline]
    pub(super) fn map(&self) -> &AddressMap {
        // SAFETY: the sub-pool keeps its map alive.
        unsafe { self.map.as_ref() }
    }

    #[inline]
    pub(super) fn scope(&self) -> Scope<'_> {
        Scope { map: self.map(), manager: Some(self.pool().manager_id) }
    }

    /// As [`PoolManager::allocate`](crate::PoolManager::allocate).
    #[inline]
    pub fn allocate(&self, size: usize, align: usize) -> Result<Block, Error> {
        match self.pool().allocate_cached(size, align) {
            Some(block) => Ok(Block(block)),
            None => self.allocate_uncached(size, align).map(Block),
        }
    }

    #[inline(never)]
    pub(super) fn allocate_uncached(&self, size: usize, align: usize) -> Result<BlockRef, Error> {
        let ready = self.pool().allocate_ready(size, align, None)?;
        ready.map_or_else(|| self.lease.allocate_slowly(Request { size, align, stream: None }), Ok)
    }

    /// As [`PoolManager::allocate_raw`](crate::PoolManager::allocate_raw).
    #[inline]
    pub fn allocate_raw(&self, size: usize, align: usize) -> Result<NonNull<u8>, Error> {
        self.allocate(size, align).map(Block::into_raw)
    }

    /// As [`PoolManager::allocate_async`](crate::PoolManager::allocate_async).
    pub fn allocate_async(
        &self,
        size: usize,
        align: usize,
        stream: &StreamHandle,
    ) -> Result<NonNull<u8>, Error> {
        let slowly =
            || self.lease.allocate_slowly(Request { size, align, stream: Some(&stream.timeline) });
        let ready = self.pool().allocate_ready(size, align, Some(&stream.timeline))?;
        ready.map_or_else(slowly, Ok).map(|block| block.ptr())
    }

    /// Allocates, on `stream` if there is one, only from memory that the sub-pool has ready. It gives
    /// `None` where it would have to grow or to move pages, so that the caller can free something first.
    pub fn reuse(
        &self,
        size: usize,
        align: usize,
        stream: Option<&StreamHandle>,
    ) -> Result<Option<NonNull<u8>>, Error> {
        let request = Request { size, align, stream: stream.map(|stream| &stream.timeline) };
        Ok(self.lease.reuse(request)?.map(|block| block.ptr()))
    }

    /// As [`PoolManager::growable`](crate::PoolManager::growable).
    pub fn growable(&self, capacity: usize) -> Result<Growable, Error> {
        GrowableBlock::new(&self.lease, capacity).map(Growable).map_err(|error| {
            error.context(format_args!("cannot reserve a growable block of {capacity} bytes"))
        })
    }

    /// The usable size of the live block that starts at `ptr`, in any sub-pool of the same manager. It
    /// costs less than a [lookup](crate::Registry::lookup).
    #[inline]
    pub fn usable_size(&self, ptr: *const u8) -> Option<usize> {
        let found = self.map().find(ptr.addr())?;
        let is_ours =
            found.base.addr().get() == ptr.addr() && found.belongs_to(Some(self.pool().manager_id));
        Some(found.usable_size()).filter(|_| is_ours && found.is_current())
    }

    /// Frees a block of any sub-pool of the same manager.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free`](crate::PoolManager::free).
    #[inline(always)]
    pub unsafe fn free(&self, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free(ptr) }
    }

    /// Frees a block of any sub-pool of the same manager, in stream order.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free_async`](crate::PoolManager::free_async).
    pub unsafe fn free_async(&self, ptr: NonNull<u8>, stream: &StreamHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.scope().free_on(ptr, &stream.timeline) }
    }

    /// Frees a block of any sub-pool of the same manager, once all of `fences` have completed.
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

    /// Frees a block of any sub-pool of the same manager, once the work now on each of `streams` is
    /// done. Unlike fences for [`free_after`](Self::free_after), this records nothing until the
    /// memory is wanted, so it also works while a stream is being captured.
    ///
    /// # Safety
    ///
    /// As for [`PoolManager::free`](crate::PoolManager::free), except that work on the block may
    /// still be queued on those streams.
    pub unsafe fn free_after_streams<'a>(
        &self,
        ptr: NonNull<u8>,
        streams: impl IntoIterator<Item = &'a StreamHandle>,
    ) -> Result<(), Error> {
        let streams: Vec<_> = streams.into_iter().map(|stream| &stream.timeline).collect();
        // SAFETY: the caller's promise.
        unsafe { self.scope().claim(ptr) }?.free_after_streams(&streams)
    }

    /// Gives back all the sub-pool's memory, while its blocks stay live at their addresses. It first
    /// waits for pending frees. Until it [wakes](Self::wake), allocating fails and freeing works.
    ///
    /// # Errors
    ///
    /// Nothing changes if the manager [may not sleep](crate::Builder::may_sleep), a block is exported,
    /// a graph is being captured, or the contents cannot be kept. If the provider refuses to take a page, the sub-pool
    /// [is asleep](Self::is_asleep) with some memory, and either call can follow.
    ///
    /// # Safety
    ///
    /// From now until it has woken, neither the CPU nor a device uses a block of this sub-pool. That
    /// includes the collections that live in it. Contents that are discarded are uninitialised then.
    pub unsafe fn sleep(&self, contents: Contents) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { sleep(self.pool(), contents) }
    }

    /// Puts memory behind the blocks of a sleeping sub-pool again, with the contents that were kept.
    ///
    /// # Errors
    ///
    /// No room, even after other sub-pools' idle memory has gone and the
    /// [shortage callback](crate::Builder::on_shortage) has been asked. It then sleeps on, with its
    /// contents, and can be woken later.
    pub fn wake(&self) -> Result<(), Error> {
        wake(self.pool())
    }

    /// Whether it is [asleep](Self::sleep).
    pub fn is_asleep(&self) -> bool {
        !self.pool().state.is_awake()
    }

    /// Whether the device supports stream-ordered calls. Without that, they fail as
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn supports_streams(&self) -> bool {
        self.pool().deferred.supports_streams()
    }

    /// What the sub-pool's provider can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.pool().backing.capabilities
    }

    /// The sub-pool's counters.
    pub fn stats(&self) -> Stats {
        self.pool().poll_users_fences();
        self.pool().stats()
    }
}

impl fmt::Debug for SubPoolHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubPoolHandle")
            .field("capabilities", self.capabilities())
            .finish_non_exhaustive()
    }
}

impl UnwindSafe for SubPoolHandle {}
impl RefUnwindSafe for SubPoolHandle {}
