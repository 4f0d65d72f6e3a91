//! One pool, with the meanings that C gives to null pointers and zero sizes.

use std::ptr::{NonNull, null_mut, without_provenance};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use subpool::strategies::{AnyConfig, AnyStrategy};
use subpool::{
    Builder, Error, ErrorKind, IdleRelease, PoolManager, RegionRequest, SubPool, SubPoolHandle,
};

use crate::codes::{
    Code, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED, OUT_OF_HOST_MEMORY, code_of,
};
use crate::provider::{Backend, Memory, UmfProvider};
use crate::query::Query;

/// The manager of a pool.
pub type Manager = PoolManager<(), AnyStrategy, UmfProvider>;
type Settings = Builder<(), AnyStrategy, UmfProvider>;

/// The library refuses a larger block without asking the provider.
const LARGEST_BLOCK: usize = 4 << 40;
/// Memory that has been idle for this long goes back.
const IDLE_TIME: Duration = Duration::from_secs(8);

/// One pool over one provider.
#[derive(Debug)]
pub struct Pool {
    handle: SubPoolHandle,
    /// UMF's programs never ask a pool to give memory back.
    idle_release: IdleRelease,
    manager: Manager,
    backend: Backend,
    provider_gone: Receiver<()>,
}

impl Pool {
    /// A pool with the strategy of `config`, and the settings that `set_up` adds.
    ///
    /// # Safety
    ///
    /// `memory` is true of the CPU's access.
    pub unsafe fn new(
        backend: Backend,
        memory: Memory,
        config: AnyConfig,
        set_up: impl FnOnce(Settings) -> Settings,
    ) -> Result<Self, Code> {
        let (in_use, provider_gone) = channel();
        // SAFETY: the caller's promise; `finish` waits for the last clone.
        let provider = unsafe { UmfProvider::new(backend, memory, in_use) };
        let mapping = move |(): &()| {
            let sub_pool = SubPool::with(config.clone(), provider.clone());
            Ok(memory.largest_pooled.into_iter().fold(sub_pool, SubPool::largest_pooled))
        };
        let manager = set_up(PoolManager::builder(mapping)).build().map_err(code_of)?;
        let handle = manager.sub_pool(&()).map_err(code_of)?;
        Ok(Self {
            handle,
            idle_release: manager.registry().release_when_idle(IDLE_TIME),
            manager,
            backend,
            provider_gone,
        })
    }

    /// The pool's manager. A clone must be gone before the pool is finished.
    pub fn manager(&self) -> &Manager {
        &self.manager
    }

    /// Gives all memory back, blocks that are still live included, since the provider goes next.
    ///
    /// # Safety
    ///
    /// No block is used again.
    pub unsafe fn finish(self) -> Result<(), Code> {
        let regions = self.manager.snapshot().into_iter().flat_map(|sub_pool| sub_pool.regions);
        for block in regions.flat_map(|region| region.blocks) {
            // SAFETY: the caller's promise. A provider's error shows again in the report.
            let _ = unsafe { self.free(without_provenance::<u8>(block.address).cast_mut()) };
        }
        drop((self.idle_release, self.handle));
        let report = self.manager.close();
        // A thread that is ending may still be handing its cache back.
        let _ = self.provider_gone.recv();
        report.errors.into_iter().next().map_or(Ok(()), |error| Err(code_of(error)))
    }

    /// An alignment of zero is `malloc`'s.
    #[inline(always)]
    pub fn allocate(&self, size: usize, align: usize) -> Result<*mut u8, Code> {
        if size == 0 {
            return Ok(null_mut());
        }
        let natural = if size <= 8 { 8 } else { 16 };
        self.handle
            .allocate_raw(size, if align == 0 { natural } else { align })
            .map(NonNull::as_ptr)
            .map_err(|error| self.code_of_refusal(error, size))
    }

    /// Of a size that no device has, the provider's own word counts: a runtime makes an invalid size of it.
    #[cold]
    fn code_of_refusal(&self, error: Error, size: usize) -> Code {
        let request = RegionRequest::new(size, 0);
        let was_not_asked = size > LARGEST_BLOCK && error.kind() == ErrorKind::OutOfMemory;
        match was_not_asked.then(|| self.backend.allocate(request)) {
            Some(Err(theirs)) => return code_of(theirs),
            // SAFETY: the region is ours, and unused.
            Some(Ok(base)) => _ = unsafe { self.backend.free(base, request) },
            None => {}
        }
        code_of(error)
    }

    pub(crate) fn calloc(&self, count: usize, size: usize) -> Result<*mut u8, Code> {
        self.require_cpu_access()?;
        let size = count.checked_mul(size).ok_or(OUT_OF_HOST_MEMORY)?;
        // SAFETY: the CPU has access, and the block is new and this long.
        self.allocate(size, 0).inspect(|ptr| unsafe { ptr.write_bytes(0, size) })
    }

    /// # Safety
    ///
    /// As for [`Self::free`].
    pub(crate) unsafe fn realloc(&self, ptr: *mut u8, size: usize) -> Result<*mut u8, Code> {
        self.require_cpu_access()?;
        let old_size = self.usable_size(ptr)?;
        if size != 0 && (old_size / 2..=old_size).contains(&size) {
            return Ok(ptr);
        }
        let new = self.allocate(size, 0)?;
        // SAFETY: the CPU has access, and the blocks are distinct and at least this long. The old
        // one is freed even if the provider then fails.
        unsafe {
            new.copy_from_nonoverlapping(ptr, old_size.min(size));
            let _ = self.free(ptr);
        }
        Ok(new)
    }

    /// Frees a block.
    ///
    /// # Safety
    ///
    /// If a block starts at `ptr`, it is the caller's, and no work uses it.
    #[inline(always)]
    pub unsafe fn free(&self, ptr: *mut u8) -> Result<(), Code> {
        let Some(ptr) = NonNull::new(ptr) else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { self.handle.free(ptr) }.map_err(code_of)
    }

    /// The size of the block at `ptr`.
    pub fn usable_size(&self, ptr: *const u8) -> Result<usize, Code> {
        if ptr.is_null() {
            return Ok(0);
        }
        self.handle.usable_size(ptr).ok_or(INVALID_ARGUMENT)
    }

    pub(crate) fn trim(&self, keep: usize) -> Result<(), Code> {
        self.manager.trim(keep).map_err(code_of)
    }

    /// Answers for the two counters that every pool has.
    pub fn control(&self, query: &Query<'_>) -> Result<(), Code> {
        match query.path {
            "stats.used_memory" => query.answer(self.manager.stats().used),
            "stats.reserved_memory" => query.answer(self.manager.stats().reserved),
            _ => Err(INVALID_CTL_PATH),
        }
    }

    fn require_cpu_access(&self) -> Result<(), Code> {
        self.handle.capabilities().cpu_access().then_some(()).ok_or(NOT_SUPPORTED)
    }
}
