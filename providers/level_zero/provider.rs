//! The provider: one type of memory on one device, and its settings.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::context::{Context, DeviceIndex, invalid};
use super::device::Device;
use super::native::{Handle, is_device_lost};
use super::pages::{LARGE_SIZE, Pages};
use super::regions::{self, FreePolicy, MAX_ALIGN, Source};
use super::residency::{Extent, make_resident};
use crate::providers::{Residency, free_memory};
use crate::{
    Capabilities, Copying, DeviceId, Error, ErrorKind, MemoryType, PageHandle, PageHandles,
    Provider, RegionRequest, VirtualMemory,
};

const HOST_GRANULARITY: usize = 4 << 10;
const DEVICE_GRANULARITY: usize = 64 << 10;
/// The device compresses memory in these units, so two blocks in one would spoil each other.
const HOST_UNIT: usize = 256;
const DEVICE_UNIT: usize = 512;

/// Provides one type of Level Zero memory. [`Context::provider`] makes it.
///
/// The [module](crate::providers::level_zero) shows how to get one for a device.
///
/// Regions are aligned to at most 64 KiB, since drivers get more wrong; a manager serves larger
/// alignments from a longer region. Sizes may pass [`Device::max_allocation`], and such a block has
/// its region to itself. So has each shared block, unless the device has concurrent access to them.
#[derive(Clone, Debug)]
pub struct LevelZero {
    pub(super) context: Context,
    memory_type: MemoryType,
    home: Option<DeviceIndex>,
    residency: Residency,
    free_policy: FreePolicy,
    ordinal: u32,
    virtual_memory: bool,
}

impl Context {
    /// A provider of one type of memory.
    ///
    /// Device memory needs a `device`. Shared memory may have one, which it then prefers. Host
    /// memory has none, and ignores one that is given.
    pub fn provider(
        &self,
        memory_type: MemoryType,
        device: Option<DeviceId>,
    ) -> Result<LevelZero, Error> {
        let home = match (memory_type, device) {
            (MemoryType::Device, None) => return Err(invalid("device memory needs a device")),
            (MemoryType::Host, _) | (_, None) => None,
            (_, Some(device)) => Some(self.index_of(device)?),
        };
        Ok(LevelZero::new(self.clone(), memory_type, home))
    }
}

impl LevelZero {
    fn new(context: Context, memory_type: MemoryType, home: Option<DeviceIndex>) -> Self {
        Self {
            context,
            memory_type,
            home,
            residency: Residency::default_for(memory_type),
            free_policy: FreePolicy::default(),
            ordinal: 0,
            virtual_memory: false,
        }
    }

    /// Sets where new memory is made resident. The default is Unified Runtime's:
    /// [`Residency::Peers`] for device memory, and [`Residency::None`] for the rest.
    #[must_use]
    pub fn with_residency(mut self, residency: Residency) -> Self {
        self.residency = residency;
        self
    }

    /// Sets how regions are freed. On a driver that has no policies, any but the default makes
    /// allocation fail as [`ErrorKind::Unsupported`].
    #[must_use]
    pub fn with_free_policy(mut self, policy: FreePolicy) -> Self {
        self.free_policy = policy;
        self
    }

    /// Picks one of the device's memories, for device and shared memory. The default is 0. One that
    /// the device lacks makes allocation fail as [`ErrorKind::InvalidConfig`].
    #[must_use]
    pub fn with_ordinal(mut self, ordinal: u32) -> Self {
        self.ordinal = ordinal;
        self
    }

    /// Says whether to offer virtual memory where it works. Off by default.
    ///
    /// It is for device memory only. Pages have no ordinal and no free policy, so it is not offered
    /// once either is set.
    ///
    /// # Safety
    ///
    /// Intel's driver uses every page of a range for as long as work on any block in it runs. So if
    /// `wanted`, no work that uses a sub-pool of this provider is in flight whenever that may move or
    /// release pages: in any allocation, free, `trim`, `maintain` or `sleep` of its registry, which
    /// therefore has no [`release_when_idle`](crate::Registry::release_when_idle).
    #[must_use]
    pub unsafe fn with_virtual_memory(mut self, wanted: bool) -> Self {
        self.virtual_memory = wanted;
        self
    }

    fn device(&self) -> Option<&Device> {
        self.home.map(|home| self.context.device(home))
    }

    /// The memory's own device or, if it has none, all of them.
    pub(super) fn devices(&self) -> &[Device] {
        self.device().map_or(self.context.devices(), std::slice::from_ref)
    }

    /// The most that all of those devices allocate at once, unless the limit is lifted.
    fn usual_limit(&self) -> usize {
        self.devices().iter().map(Device::max_allocation).min().unwrap_or(0)
    }

    fn check_settings(&self) -> Result<(), Error> {
        if self.free_policy != FreePolicy::Immediate && !self.context.has_free_policies() {
            let message = format!("the driver cannot free with the {:?} policy", self.free_policy);
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let lacks_it = |device: &&Device| self.ordinal as usize >= device.memories.max(1);
        match self.devices().iter().find(lacks_it) {
            Some(device) if self.memory_type != MemoryType::Host => {
                Err(invalid(format!("{} has no memory {}", device.name(), self.ordinal)))
            }
            _ => Ok(()),
        }
    }

    /// The device's virtual memory and its page size, if this provider offers it.
    pub(super) fn pages(&self) -> Result<(&Pages, usize), Error> {
        let offered = self.virtual_memory
            && self.memory_type == MemoryType::Device
            && (self.ordinal, self.free_policy) == (0, FreePolicy::Immediate);
        let pages = self.home.filter(|_| offered).map(|home| self.context.pages(home));
        pages.and_then(|pages| Some((pages, pages.page_size()?))).ok_or_else(|| {
            Error::new(ErrorKind::Unsupported, "this Level Zero provider has no virtual memory")
        })
    }

    /// # Safety
    ///
    /// The extent is memory of this context. It is released through [`release`](Self::release) or,
    /// after an error, at once.
    unsafe fn make_resident(&self, extent: Extent) -> Result<(), Error> {
        match (self.residency, self.home) {
            (Residency::None, _) => Ok(()),
            // SAFETY: the caller's promise.
            (Residency::Peers, Some(home)) => unsafe { self.context.peers(home).admit(extent) },
            _ => self.devices().iter().try_for_each(|device| {
                // SAFETY: the caller's promise.
                unsafe { make_resident(self.context.native(), device.handle, extent) }.map(drop)
            }),
        }
    }

    /// # Safety
    ///
    /// The device can reach both ends, and nothing else uses them.
    unsafe fn copy(&self, from: *const u8, to: *mut u8, size: usize) -> Result<(), Error> {
        let home = self.home.ok_or_else(|| invalid("only a device can copy"))?;
        // SAFETY: the caller's promise, and this queue has no other work.
        unsafe { self.context.utility_queue(home)?.copy(from, to, size) }
    }

    fn release(
        &self,
        extent: Extent,
        release: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        match self.home {
            Some(home) => self.context.peers(home).forget(extent, release),
            None => release(),
        }
    }
}

// SAFETY: the driver's regions are disjoint, and their alignment is checked. The provider keeps the
// context alive, only host and shared memory claim CPU access, and each step that fails undoes the
// ones before it.
unsafe impl Provider for LevelZero {
    fn capabilities(&self) -> Capabilities {
        let is_host = self.memory_type == MemoryType::Host;
        let mut capabilities = Capabilities::new(self.memory_type)
            .with_granularity(if is_host { HOST_GRANULARITY } else { DEVICE_GRANULARITY })
            .with_max_align(MAX_ALIGN)
            // A borrowed context can go at any time, and pages may go only when their user says.
            .with_background_calls(self.context.native().owned && !self.virtual_memory)
            .with_fork_copies(false)
            .with_smallest_class(if is_host { HOST_UNIT } else { DEVICE_UNIT })
            // Older devices cut a pointer's offset in its allocation to 32 bits.
            .with_largest_shared_region(self.usual_limit())
            .with_concurrent_access(
                self.devices().iter().all(|device| device.has_concurrent_access),
            )
            .with_cpu_access(self.memory_type != MemoryType::Device);
        let Some(device) = self.device() else { return capabilities };

        let total = device.total_memory() / DEVICE_GRANULARITY * DEVICE_GRANULARITY;
        if self.memory_type == MemoryType::Device && total > 0 {
            capabilities = capabilities.with_max_size(total);
        }
        let virtual_memory = self.pages().ok().map(|(_, page)| {
            VirtualMemory::new(page, (total.saturating_mul(2) / page).max(1) * page)
        });
        capabilities.with_device(device.id()).with_virtual_memory(virtual_memory)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.check_settings()?;
        let source = Source {
            memory_type: self.memory_type,
            device: self.device().map(|device| device.handle),
            ordinal: self.ordinal,
            usual_limit: self.usual_limit(),
        };
        let base = regions::allocate(self.context.native(), &source, request)?;
        // SAFETY: the region is new, and nobody else has seen it.
        unsafe {
            self.make_resident(Extent::new(base, request.size())).inspect_err(|_| {
                let _ = regions::free(self.context.native(), base, FreePolicy::Immediate);
            })?;
        }
        Ok(base)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let free = || unsafe { regions::free(self.context.native(), base, self.free_policy) };
        self.release(Extent::new(base, request.size()), free)
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        if size == 0 {
            return Ok(());
        }
        // The device zeroes its shared memory too: a write by the CPU would migrate it.
        match self.home.map(|home| self.context.utility_queue(home)) {
            // SAFETY: the caller vouches for the bytes, and this queue has no other work.
            Some(Ok(queue)) => unsafe { queue.zero(start, size) },
            Some(Err(error))
                if self.memory_type == MemoryType::Device || is_device_lost(&error) =>
            {
                Err(error)
            }
            _ => {
                // SAFETY: this is host or shared memory, and the caller vouches for the bytes.
                unsafe { start.write_bytes(0, size) };
                Ok(())
            }
        }
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let (pages, page_size) = self.pages()?;
        pages.reserve(request, page_size)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, _: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.pages()?.0.unreserve(base) }
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let (pages, page_size) = self.pages()?;
        regions::check_request(RegionRequest::new(size, page_size), page_size)?;
        // SAFETY: the caller vouches for the pages, and nothing uses them before this returns.
        unsafe {
            pages.map(start, size)?;
            match self.make_resident(Extent::new(start, size)) {
                // Pages that cannot be unmapped again are usable, and must be reported as mapped.
                Err(error) if pages.unmap(start, size).is_ok() => Err(error),
                _ => Ok(()),
            }
        }
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let (pages, _) = self.pages()?;
        // SAFETY: the caller's promise.
        self.release(Extent::new(start, size), || unsafe { pages.unmap(start, size) })
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        self.pages().is_ok().then_some(self)
    }

    fn free_memory(&self) -> Option<usize> {
        self.device().map_or_else(free_memory::of_host, |device| self.context.free_memory(device))
    }

    fn copying(&self) -> Option<&dyn Copying> {
        (self.memory_type == MemoryType::Device).then_some(self)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        (self.memory_type != MemoryType::Shared).then_some(self)
    }

    fn supports_streams(&self) -> bool {
        // A device that is short of memory now has streams all the same.
        let runs_work = |index| {
            let probed = self.context.utility_queue(index).map_err(|error| error.kind());
            matches!(probed, Ok(_) | Err(ErrorKind::OutOfMemory))
        };
        self.home.map_or_else(|| self.context.indices().any(runs_work), runs_work)
    }
}

// SAFETY: each copy is waited for.
unsafe impl Copying for LevelZero {
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error> {
        // SAFETY: the caller vouches for the device's bytes.
        unsafe { self.copy(start.as_ptr(), host.as_mut_ptr().cast(), host.len()) }
    }

    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error> {
        // SAFETY: as above.
        unsafe { self.copy(host.as_ptr().cast(), start.as_ptr(), host.len()) }
    }
}

fn physical(page: PageHandle) -> Handle {
    Handle(std::ptr::with_exposed_provenance_mut(page.get() as usize))
}

// SAFETY: each handle is physical memory of its own, and a mapping that fails is undone.
unsafe impl PageHandles for LevelZero {
    fn maps_twice(&self) -> bool {
        false
    }

    fn most_pages(&self) -> usize {
        self.pages().map_or(1, |(_, size)| LARGE_SIZE.min(self.capabilities().max_size()) / size)
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        self.create_pages(1)
    }

    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        let (pages, size) = self.pages()?;
        let physical = pages.create(count.saturating_mul(size))?;
        Ok(PageHandle::new(physical.0.expose_provenance() as u64).with_pages(count))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.pages()?.0.destroy(physical(page)) }
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, handles: &[PageHandle]) -> Result<(), Error> {
        let ((pages, page_size), mut mapped, mut next) = (self.pages()?, Vec::new(), start);
        // SAFETY: the caller vouches for the pages, and nothing uses them before this returns.
        unsafe {
            let result = handles.iter().try_for_each(|&page| {
                let (start, size) = (next, page.pages() * page_size);
                pages.attach(start, size, physical(page))?;
                mapped.push((start, page));
                next = start.map_addr(|address| address.saturating_add(size));
                self.make_resident(Extent::new(start, size))
            });
            result.inspect_err(|_| {
                mapped.iter().for_each(|&(at, page)| _ = self.unmap_page(at, page))
            })
        }
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        let (pages, page_size) = self.pages()?;
        let size = page.pages() * page_size;
        // SAFETY: the caller's promise.
        self.release(Extent::new(start, size), || unsafe { pages.detach(start, size) }.map(drop))
    }
}
