//! A provider that is the caller's own.

use std::ffi::c_void;
use std::mem::{MaybeUninit, offset_of};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use subpool::providers::{Pointerless, RegionFactory};
use subpool::{Copying, Error, ErrorKind, RegionRequest, VirtualMemory};

use crate::arguments::{Opaque, Owned, Versioned, check_flags, given, invalid, required};
use crate::key::Key;
use crate::status::{Status, check};

/// The CPU may read and write the memory at any time.
pub const SUBPOOL_CPU_ACCESS: u32 = 1;
/// New memory always reads as zero.
pub const SUBPOOL_FRESH_IS_ZERO: u32 = 2;
/// A region is a handle, such as a `VkDeviceMemory`, and no address. A block's pointer then only names
/// it: `subpool_lookup` gives the handle and the offset. Such memory has no pages, and is never zeroed.
pub const SUBPOOL_POINTERLESS: u32 = 4;
/// The CPU may use one part of a region of shared memory while a kernel uses another. Without this,
/// shared memory is not pooled by default.
pub const SUBPOOL_CONCURRENT_ACCESS: u32 = 8;

/// What a provider of the caller's can do for one key.
#[derive(Default)]
#[repr(C)]
pub struct Capabilities {
    struct_size: usize,
    /// `SUBPOOL_CPU_ACCESS`, `SUBPOOL_FRESH_IS_ZERO`, `SUBPOOL_POINTERLESS` and `SUBPOOL_CONCURRENT_ACCESS`.
    flags: u32,
    /// The step of region sizes: a power of two from 4096, the default.
    granularity: usize,
    /// The largest alignment that `allocate` honours, 4096 by default. The manager pads for more.
    max_align: usize,
    /// The size of the largest region.
    max_size: usize,
    /// The size of a page, if there is virtual memory: a power of two from 4096.
    page_size: usize,
    /// The most addresses to reserve at a time. Twice the device's memory is good.
    range_size: usize,
    /// No two blocks may share a unit of this many bytes: a power of two up to 4096.
    smallest_class: usize,
    /// The size of the largest region that blocks may share.
    largest_shared_region: usize,
}

/// A provider's callbacks. Only `allocate` and `free` are required. Each gets back exactly what it gave,
/// and changes nothing if it fails.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProviderOps {
    struct_size: usize,
    /// Fills in what differs from the defaults, on a key's first use.
    describe: Option<
        extern "C" fn(user: *mut c_void, key: Key, capabilities: &mut Capabilities) -> Status,
    >,
    allocate: Option<
        extern "C" fn(
            user: *mut c_void,
            key: Key,
            size: usize,
            align: usize,
            region: &mut *mut c_void,
        ) -> Status,
    >,
    free: Option<
        extern "C" fn(user: *mut c_void, key: Key, region: *mut c_void, size: usize) -> Status,
    >,
    /// Returns once the bytes are zero. Not needed with CPU access.
    zero: Option<
        extern "C" fn(user: *mut c_void, key: Key, start: *mut c_void, size: usize) -> Status,
    >,
    /// Returns once the bytes are copied, to or from the host's heap. For sleep without CPU access.
    copy: Option<
        extern "C" fn(
            user: *mut c_void,
            key: Key,
            to: *mut c_void,
            from: *const c_void,
            size: usize,
        ) -> Status,
    >,
    /// These four are virtual memory. `map` and `unmap` get one page at a time.
    reserve: Option<
        extern "C" fn(
            user: *mut c_void,
            key: Key,
            size: usize,
            align: usize,
            range: &mut *mut c_void,
        ) -> Status,
    >,
    unreserve: Option<
        extern "C" fn(user: *mut c_void, key: Key, range: *mut c_void, size: usize) -> Status,
    >,
    map: Option<
        extern "C" fn(user: *mut c_void, key: Key, start: *mut c_void, size: usize) -> Status,
    >,
    unmap: Option<
        extern "C" fn(user: *mut c_void, key: Key, start: *mut c_void, size: usize) -> Status,
    >,
    /// The last call, once the provider's handle and all its memory have gone.
    release: Option<extern "C" fn(user: *mut c_void)>,
    /// Says how many bytes the key's device has free, for a manager with a headroom.
    free_memory: Option<extern "C" fn(user: *mut c_void, key: Key, bytes: &mut usize) -> Status>,
}

impl Versioned for ProviderOps {
    fn least_size() -> usize {
        offset_of!(Self, free_memory)
    }
}

type Get = extern "C" fn(*mut c_void, Key, usize, usize, &mut *mut c_void) -> Status;
type Act = extern "C" fn(*mut c_void, Key, *mut c_void, usize) -> Status;

pub(crate) struct Callbacks {
    ops: ProviderOps,
    user: Owned,
}

impl Callbacks {
    pub(crate) fn new(ops: ProviderOps, user: *mut c_void) -> Result<Self, Error> {
        required(ops.allocate, "allocate")?;
        required(ops.free, "free")?;
        Ok(Self { ops, user: Owned::new(user, ops.release) })
    }

    pub(crate) fn provider(self: Arc<Self>, key: Key) -> Result<Arc<dyn subpool::Provider>, Error> {
        let (ops, mut said) = (
            self.ops,
            Capabilities { struct_size: size_of::<Capabilities>(), ..Default::default() },
        );
        ops.describe.map_or(Ok(()), |describe| {
            check("describe", describe(self.user.get(), key, &mut said))
        })?;
        check_flags(said.flags, 2 * SUBPOOL_CONCURRENT_ACCESS - 1)?;
        if said.page_size != 0
            && (ops.reserve.is_none()
                || [ops.unreserve, ops.map, ops.unmap].iter().any(Option::is_none))
        {
            return Err(invalid("a page size needs reserve, unreserve, map and unmap".into()));
        }
        let plain = subpool::Capabilities::new(key.memory_type()?);
        let pages = |size| VirtualMemory::new(size, given(said.range_size).unwrap_or(usize::MAX));
        let capabilities = key
            .device()
            .map_or(plain.clone(), |device| plain.clone().with_device(device))
            .with_granularity(given(said.granularity).unwrap_or(plain.granularity()))
            .with_max_align(given(said.max_align).unwrap_or(plain.max_align()))
            .with_max_size(given(said.max_size).unwrap_or(plain.max_size()))
            .with_smallest_class(given(said.smallest_class).unwrap_or(plain.smallest_class()))
            .with_largest_shared_region(given(said.largest_shared_region).unwrap_or(usize::MAX))
            .with_concurrent_access(said.flags & SUBPOOL_CONCURRENT_ACCESS != 0)
            // The program may unload its driver once it has ended a manager.
            .with_background_calls(false)
            .with_cpu_access(said.flags & SUBPOOL_CPU_ACCESS != 0)
            .with_fresh_is_zero(said.flags & SUBPOOL_FRESH_IS_ZERO != 0)
            .with_virtual_memory(given(said.page_size).map(pages));
        let keyed = Keyed { callbacks: self, key, capabilities };
        Ok(if said.flags & SUBPOOL_POINTERLESS == 0 {
            Arc::new(keyed)
        } else {
            Arc::new(Pointerless::new(keyed))
        })
    }
}

/// The callbacks, for one key.
struct Keyed {
    callbacks: Arc<Callbacks>,
    key: Key,
    capabilities: subpool::Capabilities,
}

fn offered<F>(name: &str, callback: Option<F>) -> Result<F, Error> {
    callback
        .ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("the provider has no {name}")))
}

impl Keyed {
    fn get(
        &self,
        name: &str,
        callback: Option<Get>,
        request: RegionRequest,
    ) -> Result<NonNull<u8>, Error> {
        let (user, mut region) = (self.callbacks.user.get(), null_mut());
        check(
            name,
            offered(name, callback)?(user, self.key, request.size(), request.align(), &mut region),
        )?;
        NonNull::new(region.cast()).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format!("the callback {name} gave null"))
        })
    }

    fn act(
        &self,
        name: &str,
        callback: Option<Act>,
        start: *mut u8,
        size: usize,
    ) -> Result<(), Error> {
        check(
            name,
            offered(name, callback)?(self.callbacks.user.get(), self.key, start.cast(), size),
        )
    }

    fn ask_for_free_memory(&self) -> Option<usize> {
        let (ask, mut bytes) = (self.callbacks.ops.free_memory?, 0);
        check("free_memory", ask(self.callbacks.user.get(), self.key, &mut bytes))
            .ok()
            .map(|()| bytes)
    }

    fn copy(&self, to: *mut c_void, from: *const c_void, size: usize) -> Result<(), Error> {
        check(
            "copy",
            offered("copy", self.callbacks.ops.copy)?(
                self.callbacks.user.get(),
                self.key,
                to,
                from,
                size,
            ),
        )
    }
}

// SAFETY: the header asks the same of the callbacks.
unsafe impl subpool::Provider for Keyed {
    fn capabilities(&self) -> subpool::Capabilities {
        self.capabilities.clone()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.get("allocate", self.callbacks.ops.allocate, request)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        self.act("free", self.callbacks.ops.free, base.as_ptr(), request.size())
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        if self.callbacks.ops.zero.is_some() || !self.capabilities.cpu_access() {
            return self.act("zero", self.callbacks.ops.zero, start.as_ptr(), size);
        }
        // SAFETY: the CPU has access, and the caller vouches for the range.
        unsafe { start.write_bytes(0, size) };
        Ok(())
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.get("reserve", self.callbacks.ops.reserve, request)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        self.act("unreserve", self.callbacks.ops.unreserve, base.as_ptr(), request.size())
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        self.act("map", self.callbacks.ops.map, start.as_ptr(), size)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        self.act("unmap", self.callbacks.ops.unmap, start.as_ptr(), size)
    }

    fn free_memory(&self) -> Option<usize> {
        self.ask_for_free_memory()
    }

    fn copying(&self) -> Option<&dyn Copying> {
        self.callbacks.ops.copy.map(|_| self as _)
    }
}

// SAFETY: as for the provider.
unsafe impl Copying for Keyed {
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error> {
        self.copy(host.as_mut_ptr().cast(), start.as_ptr().cast(), host.len())
    }

    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error> {
        self.copy(start.as_ptr().cast(), host.as_ptr().cast(), host.len())
    }
}

impl RegionFactory for Keyed {
    type Region = Opaque;

    fn capabilities(&self) -> subpool::Capabilities {
        self.capabilities.clone()
    }

    fn create(&self, size: usize) -> Result<Opaque, Error> {
        let region =
            self.get("allocate", self.callbacks.ops.allocate, RegionRequest::new(size, 1))?;
        Ok(Opaque(region.as_ptr().cast()))
    }

    fn destroy(&self, region: &Opaque, size: usize) -> Result<(), Error> {
        self.act("free", self.callbacks.ops.free, region.0.cast(), size)
    }

    fn free_memory(&self) -> Option<usize> {
        self.ask_for_free_memory()
    }
}
