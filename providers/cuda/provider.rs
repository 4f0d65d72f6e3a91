//! The provider: one type of memory in one context.

use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};

use super::context::Context;
use super::driver::{self, Driver, Handle, output};
#[cfg(target_os = "linux")]
use super::nvtx::ComputeSanitizer;
use super::pages::{Location, Pages};
use super::stream::CudaStream;
use crate::providers::free_memory;
use crate::providers::numa::{self, Node};
use crate::sync::lock_std as lock;
use crate::{
    Capabilities, Copying, Error, ErrorKind, MemoryType, PageHandles, Provider, RegionRequest,
    VirtualMemory,
};

/// The driver takes device memory in these steps, whatever is asked for.
const DEVICE_GRANULARITY: usize = 2 << 20;
const HOST_GRANULARITY: usize = 64 << 10;
const HOST_RANGE: usize = 256 << 30;

/// Provides one type of CUDA memory. [`Context::provider`] makes it.
///
/// The [module](crate::providers::cuda) shows how to pool device memory on a stream.
///
/// Device memory and pinned memory are virtual where the driver allows. Freeing memory that is not
/// may wait for the device, as `cuMemFree` does.
#[derive(Clone, Debug)]
pub struct Cuda {
    pub(super) context: Context,
    memory_type: MemoryType,
    node: Node,
    pages: Option<Pages>,
}

/// How a region is got.
enum Route<'a> {
    /// As the driver's pages of host memory, whose release waits for no kernel.
    HostPages(&'a Pages),
    #[cfg(target_os = "linux")]
    Registered,
    /// From the driver's own allocator. For host memory it is the slowest, and takes no node.
    Allocated,
}

impl Context {
    /// A provider of device memory, pinned host memory, or managed ([`MemoryType::Shared`]) memory.
    pub fn provider(&self, memory_type: MemoryType) -> Cuda {
        let (context, node) = (self.clone(), self.nearest_node());
        Cuda { context, memory_type, node, pages: None }.with_virtual_memory(true)
    }
}

impl Cuda {
    /// Says whether to offer virtual memory where it works, as is the default.
    #[must_use]
    pub fn with_virtual_memory(mut self, wanted: bool) -> Self {
        let device = &self.context.0.device;
        let pages = match self.memory_type {
            MemoryType::Device => device.page_size.map(|size| (size, Location::Device)),
            MemoryType::Host => device.host_page_size.map(|size| (size, Location::on(self.node))),
            MemoryType::Shared => None,
        };
        let context = self.context.clone();
        self.pages =
            pages.filter(|_| wanted).map(|(size, location)| Pages { context, size, location });
        self
    }

    /// Sets the NUMA node of pinned host memory. By default it prefers the [nearest](Context::nearest_node).
    #[must_use]
    pub fn with_node(self, node: Node) -> Self {
        let is_virtual = self.pages.is_some();
        Self { node, ..self }.with_virtual_memory(is_virtual)
    }

    fn route(&self) -> Route<'_> {
        match (self.memory_type, &self.pages) {
            (MemoryType::Host, Some(pages)) => Route::HostPages(pages),
            #[cfg(target_os = "linux")]
            (MemoryType::Host, None) if self.context.0.device.can_register => Route::Registered,
            _ => Route::Allocated,
        }
    }

    /// Runs what `queue` puts on a stream of its own, where it waits for no other work.
    fn run(&self, queue: impl FnOnce(&Driver, Handle) -> Result<(), Error>) -> Result<(), Error> {
        let stream = CudaStream::new(&self.context)?;
        self.context.0.enter(|driver| {
            queue(driver, stream.handle)?;
            // SAFETY: the stream is valid.
            unsafe { driver.cuStreamSynchronize(stream.handle) }
        })
    }

    fn get(&self, driver: &Driver, size: usize) -> Result<NonNull<u8>, Error> {
        // SAFETY: the pointer is to a pointer.
        let base = output(|base| unsafe {
            match self.memory_type {
                MemoryType::Host => driver.cuMemHostAlloc(base, size, driver::HOST_ALLOC_PORTABLE),
                MemoryType::Device => driver.cuMemAlloc_v2(base, size),
                MemoryType::Shared => driver.cuMemAllocManaged(base, size, driver::ATTACH_GLOBAL),
            }
        })?;
        #[cfg(target_os = "linux")]
        ComputeSanitizer::get().inspect(|tool| tool.add(base.addr(), size));
        non_null(base)
    }

    /// # Safety
    ///
    /// [`Self::get`] returned `base`, and nothing uses the memory.
    unsafe fn put(&self, driver: &Driver, base: *mut u8) -> Result<(), Error> {
        #[cfg(target_os = "linux")]
        ComputeSanitizer::get().inspect(|tool| tool.remove(base.addr()));
        // SAFETY: the caller's promise.
        unsafe {
            if self.memory_type == MemoryType::Host {
                driver.cuMemFreeHost(base)
            } else {
                driver.cuMemFree_v2(base)
            }
        }
    }

    fn get_aligned(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        if let (MemoryType::Host, Node::Required(node)) = (self.memory_type, self.node) {
            return Err(numa::refusal(node, "this driver places pinned memory itself"));
        }
        let (size, align) = (request.size(), request.align().max(1));
        self.context.0.enter(|driver| {
            let base = self.get(driver, size)?;
            if base.addr().get().is_multiple_of(align) {
                return Ok(base);
            }
            // The driver promises only 256 bytes of alignment, though it usually gives far more.
            // SAFETY: nobody has seen the memory.
            unsafe { self.put(driver, base.as_ptr()) }?;
            let base = self.get(driver, size.saturating_add(align))?;
            let padding = base.addr().get().wrapping_neg() % align;
            lock(&self.context.0.paddings).insert(base.addr().get() + padding, padding);
            non_null(base.as_ptr().wrapping_add(padding))
        })
    }

    /// # Safety
    ///
    /// [`Self::get_aligned`] returned `base`, and nothing uses the memory.
    unsafe fn put_aligned(&self, base: NonNull<u8>) -> Result<(), Error> {
        // The entry goes first: once the memory is freed, another thread may get the address.
        let (paddings, address) = (&self.context.0.paddings, base.addr().get());
        let padding = lock(paddings).remove(&address);
        let original = base.as_ptr().wrapping_sub(padding.unwrap_or(0));
        // SAFETY: the caller's promise.
        let freed = self.context.0.enter(|driver| unsafe { self.put(driver, original) });
        freed.inspect_err(|_| lock(paddings).extend(padding.map(|padding| (address, padding))))
    }
}

pub(super) fn non_null(base: *mut u8) -> Result<NonNull<u8>, Error> {
    NonNull::new(base).ok_or_else(|| {
        Error::new(ErrorKind::InvalidSize, "the CUDA driver returned a null pointer")
    })
}

// SAFETY: the driver's allocations are disjoint, and their alignment is checked. The provider keeps
// the context alive, claims CPU access only where the driver allows it at any time, and undoes the
// steps before one that fails.
unsafe impl Provider for Cuda {
    fn capabilities(&self) -> Capabilities {
        let device = &self.context.0.device;
        let capabilities = Capabilities::new(self.memory_type).with_granularity(HOST_GRANULARITY);
        // A release at a moment of our choosing could spoil another library's capture.
        let capabilities = capabilities.with_background_calls(false).with_fork_copies(false);
        match self.memory_type {
            MemoryType::Host => match &self.pages {
                Some(pages) => capabilities
                    .with_cpu_access(true)
                    .with_granularity(pages.size)
                    .with_max_align(pages.size)
                    .with_virtual_memory(Some(VirtualMemory::new(pages.size, HOST_RANGE))),
                None => capabilities.with_cpu_access(true),
            },
            MemoryType::Shared => capabilities
                .with_device(self.context.device())
                .with_cpu_access(device.shares_managed)
                .with_concurrent_access(device.shares_managed),
            MemoryType::Device => {
                let pages = self.pages.as_ref().map(|pages| pages.size);
                capabilities
                    .with_device(self.context.device())
                    .with_granularity(DEVICE_GRANULARITY)
                    .with_max_align(DEVICE_GRANULARITY)
                    .with_max_size(device.total_memory)
                    .with_virtual_memory(
                        pages.map(|page| VirtualMemory::new(page, 2 * device.total_memory)),
                    )
            }
        }
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        match self.route() {
            Route::HostPages(pages) => {
                let base = self.reserve(request)?;
                // SAFETY: the range is new, and nobody else has seen it.
                unsafe {
                    let mapped = pages.map_new(base, request.size());
                    mapped.map(|()| base).inspect_err(|_| _ = self.unreserve(base, request))
                }
            }
            #[cfg(target_os = "linux")]
            Route::Registered => self.context.0.register(request, self.node),
            Route::Allocated => self.get_aligned(request),
        }
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise, and the route has not changed.
        unsafe {
            match self.route() {
                // Once the memory has gone, a failure loses only addresses.
                Route::HostPages(_) => {
                    self.unmap(base, request.size()).inspect(|()| _ = self.unreserve(base, request))
                }
                #[cfg(target_os = "linux")]
                Route::Registered => self.context.0.unregister(base, request),
                Route::Allocated => self.put_aligned(base),
            }
        }
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        if self.memory_type == MemoryType::Host {
            // SAFETY: this is host memory, and the caller vouches for the bytes.
            unsafe { start.write_bytes(0, size) };
            return Ok(());
        }
        // SAFETY: the caller vouches for the bytes.
        self.run(|driver, stream| unsafe {
            driver.cuMemsetD8Async(start.as_ptr(), 0, size, stream)
        })
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.context.0.enter(|driver| {
            // SAFETY: the pointer is to a pointer.
            non_null(output(|base| unsafe {
                driver.cuMemAddressReserve(base, request.size(), request.align(), null_mut(), 0)
            })?)
        })
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.context
            .0
            .enter(|driver| unsafe { driver.cuMemAddressFree(base.as_ptr(), request.size()) })
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let none =
            || Error::new(ErrorKind::Unsupported, "this CUDA provider has no virtual memory");
        // SAFETY: the caller's promise.
        unsafe { self.pages.as_ref().ok_or_else(none)?.map_new(start, size) }
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.context.0.unmap(start, size) }
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    fn free_memory(&self) -> Option<usize> {
        match self.memory_type {
            MemoryType::Host => free_memory::of_host(),
            _ => self.context.free_memory().ok(),
        }
    }

    #[cfg(target_os = "linux")]
    fn sanitizer(&self) -> Option<&'static dyn crate::Sanitizer> {
        let tool = (self.memory_type != MemoryType::Host).then(ComputeSanitizer::get)?;
        tool.map(|tool| tool as _)
    }

    fn copying(&self) -> Option<&dyn Copying> {
        (self.memory_type == MemoryType::Device).then_some(self)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        (self.memory_type == MemoryType::Device).then_some(self)
    }
}

// SAFETY: each copy is waited for.
unsafe impl Copying for Cuda {
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the device's bytes.
        self.run(|driver, stream| unsafe {
            driver.cuMemcpyDtoHAsync_v2(
                host.as_mut_ptr().cast(),
                start.as_ptr(),
                host.len(),
                stream,
            )
        })
    }

    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error> {
        // SAFETY: as above.
        self.run(|driver, stream| unsafe {
            driver.cuMemcpyHtoDAsync_v2(start.as_ptr(), host.as_ptr().cast(), host.len(), stream)
        })
    }
}
