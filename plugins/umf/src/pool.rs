//! One pool, with the meanings that C gives to null pointers and zero sizes.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut, without_provenance};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Weak};

use subpool::strategies::{AnyConfig, AnyStrategy};
use subpool::{
    Builder, Error, ErrorKind, PoolManager, Provider, RegionRequest, Stats, SubPool, SubPoolHandle,
};

use crate::umf::{Code, INVALID_ARGUMENT, NOT_SUPPORTED, OUT_OF_HOST_MEMORY, UmfProvider, code_of};

/// `subpool_umf_params_t`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Params {
    struct_size: usize,
    cpu_accessible: usize,
    smallest_class: usize,
    max_size: usize,
    cache_limit: usize,
    largest_pooled: usize,
}

impl Params {
    /// The defaults, but for the smallest class.
    pub fn with_smallest_class(smallest_class: usize) -> Self {
        Self { smallest_class, ..Self::default() }
    }

    /// # Safety
    ///
    /// `params` is null, or points to as many bytes as its first word says.
    pub(crate) unsafe fn read(params: *const Self) -> Result<Self, Code> {
        if params.is_null() {
            return Ok(Self::default());
        }
        // Another size is a later version's, or another pool's parameters left in place.
        // SAFETY: the caller's promise.
        unsafe { (params.cast::<usize>().read() == size_of::<Self>()).then(|| params.read()) }
            .ok_or(INVALID_ARGUMENT)
    }
}

/// The manager of a pool.
pub type Manager = PoolManager<(), AnyStrategy, UmfProvider>;
type Settings = Builder<(), AnyStrategy, UmfProvider>;

/// The library refuses a larger block without asking the provider.
const LARGEST_BLOCK: usize = 4 << 40;

/// What UMF has a handle to.
#[derive(Debug)]
pub struct Pool {
    handle: SubPoolHandle,
    manager: Arc<Manager>,
    provider: UmfProvider,
    provider_gone: Receiver<()>,
}

impl Pool {
    /// A pool with the strategy that `config` gives for the smallest class, and what `set_up` adds.
    ///
    /// # Safety
    ///
    /// `provider` is valid until `finish` returns, and `params` is true of its memory.
    pub unsafe fn new(
        provider: *mut c_void,
        params: Params,
        config: impl FnOnce(usize) -> AnyConfig,
        set_up: impl FnOnce(Settings) -> Settings,
    ) -> Result<Self, Code> {
        let (in_use, provider_gone) = channel();
        // SAFETY: the caller's promise; `finish` waits for the last clone.
        let provider = unsafe { UmfProvider::new(provider, params.cpu_accessible != 0, in_use) }?;
        let given = |value: usize| (value != 0).then_some(value);
        let config = config(given(params.smallest_class).unwrap_or(8));
        let theirs = provider.clone();
        let mut builder =
            PoolManager::builder(move |()| Ok(SubPool::with(config.clone(), theirs.clone())));
        if let Some(bytes) = given(params.cache_limit) {
            builder = builder.cache_limit(bytes);
        }
        if let Some(bytes) = given(params.largest_pooled) {
            builder = builder.largest_pooled(bytes);
        }
        let manager = set_up(builder)
            .max_size(given(params.max_size).unwrap_or(usize::MAX))
            .build()
            .map_err(code_of)?;
        Ok(Self {
            handle: manager.sub_pool(&()).map_err(code_of)?,
            manager: Arc::new(manager),
            provider,
            provider_gone,
        })
    }

    /// The pool's manager.
    pub fn manager(&self) -> Weak<Manager> {
        Arc::downgrade(&self.manager)
    }

    /// Gives all memory back, blocks that are still live included, since the provider goes next.
    ///
    /// # Safety
    ///
    /// No block is used again.
    pub(crate) unsafe fn finish(self) -> Result<(), Code> {
        let regions = self.manager.snapshot().into_iter().flat_map(|sub_pool| sub_pool.regions);
        for block in regions.flat_map(|region| region.blocks) {
            // SAFETY: the caller's promise. A provider's error shows again in the report.
            let _ = unsafe { self.free(without_provenance::<u8>(block.address).cast_mut()) };
        }
        drop((self.handle, self.provider));
        let report = Arc::unwrap_or_clone(self.manager).close();
        // A thread that is ending may still be handing its cache back.
        let _ = self.provider_gone.recv();
        report.errors.into_iter().next().map_or(Ok(()), |error| Err(code_of(error)))
    }

    /// An alignment of zero is `malloc`'s.
    #[inline(always)]
    pub(crate) fn allocate(&self, size: usize, align: usize) -> Result<*mut u8, Code> {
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
        match was_not_asked.then(|| self.provider.allocate(request)) {
            Some(Err(theirs)) => return code_of(theirs),
            // SAFETY: the region is ours, and unused.
            Some(Ok(base)) => _ = unsafe { self.provider.free(base, request) },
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

    /// # Safety
    ///
    /// If a block starts at `ptr`, it is the caller's, and no work uses it.
    #[inline(always)]
    pub(crate) unsafe fn free(&self, ptr: *mut u8) -> Result<(), Code> {
        let Some(ptr) = NonNull::new(ptr) else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { self.handle.free(ptr) }.map_err(code_of)
    }

    pub(crate) fn usable_size(&self, ptr: *const u8) -> Result<usize, Code> {
        if ptr.is_null() {
            return Ok(0);
        }
        self.handle.usable_size(ptr).ok_or(INVALID_ARGUMENT)
    }

    pub(crate) fn trim(&self, keep: usize) -> Result<(), Code> {
        self.manager.trim(keep).map_err(code_of)
    }

    pub(crate) fn stats(&self) -> Stats {
        self.manager.stats()
    }

    fn require_cpu_access(&self) -> Result<(), Code> {
        self.handle.capabilities().cpu_access().then_some(()).ok_or(NOT_SUPPORTED)
    }
}
