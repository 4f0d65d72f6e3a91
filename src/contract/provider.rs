//! Where memory comes from.

use std::any::Any;
use std::ptr::NonNull;
use std::sync::Arc;

use super::capabilities::Capabilities;
use super::copying::Copying;
use super::pages::PageHandles;
use super::sanitizer::Sanitizer;
#[cfg(target_os = "linux")]
use super::sharing::Sharing;
use crate::error::{Error, ErrorKind};

/// A provider's own value for a region. See [`Provider::attachment`].
pub type Attachment = Arc<dyn Any + Send + Sync>;

/// The region, or range of addresses, that a provider is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegionRequest {
    size: usize,
    align: usize,
}

impl RegionRequest {
    /// A request for `size` bytes that start on a multiple of `align`.
    pub const fn new(size: usize, align: usize) -> Self {
        Self { size, align }
    }

    /// The size. From a manager it is never zero, and is a multiple of the granularity or, for a
    /// range of addresses, of the page size. A provider may ask for
    /// [exact sizes](Capabilities::with_exact_sizes) instead.
    pub const fn size(self) -> usize {
        self.size
    }

    /// The alignment. From a manager it is a power of two up to the provider's largest
    /// or, for a range of addresses, the page size.
    pub const fn align(self) -> usize {
        self.align
    }
}

/// Gets regions from a driver and gives them back.
///
/// To put a pool on a driver, here one that has only `malloc` and `free`:
///
/// ```
/// use std::ptr::NonNull;
/// use subpool::{Capabilities, Error, ErrorKind, MemoryType, Provider, RegionRequest};
///
/// struct Driver;
///
/// // SAFETY: `malloc` gives distinct memory, at multiples of 8.
/// unsafe impl Provider for Driver {
///     fn capabilities(&self) -> Capabilities {
///         Capabilities::new(MemoryType::Device).with_max_align(8)
///     }
///
///     fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
///         let base = NonNull::new(unsafe { libc::malloc(request.size()) }.cast());
///         base.ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "the device is full"))
///     }
///
///     unsafe fn free(&self, base: NonNull<u8>, _: RegionRequest) -> Result<(), Error> {
///         Ok(unsafe { libc::free(base.as_ptr().cast()) })
///     }
/// }
/// # use subpool::{PoolManager, SubPool, strategies::Arena};
/// # let manager = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Driver))).build()?;
/// # assert_eq!(manager.allocate(&(), 100, 256)?.as_ptr().addr() % 256, 0);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// A manager calls it from any thread, with no lock held, and hands back exactly what it was
/// given, in the same units. Report a full device as [`ErrorKind::OutOfMemory`], so that the
/// manager reclaims idle memory and tries again.
///
/// # Safety
///
/// - A region has the requested size and alignment, overlaps nothing else in use, and stays
///   valid until it is freed or the provider is dropped. The same goes for reserved addresses,
///   and for pages while they are mapped.
/// - The [`Capabilities`] are true; above all, memory with CPU access can be read and written
///   through the returned pointer.
/// - A call that fails or panics changes nothing: a region that could not be freed is still held,
///   and the manager will offer it again.
pub unsafe trait Provider: Send + Sync + 'static {
    /// What this provider can do.
    fn capabilities(&self) -> Capabilities;

    /// Gets a region.
    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error>;

    /// Gives a region back.
    ///
    /// # Safety
    ///
    /// [`allocate`](Self::allocate) returned `base` for `request`, and nothing uses the region.
    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error>;

    /// A value for the region that [`allocate`](Self::allocate) has just given, which its
    /// [blocks](crate::Block::attachment) and [lookups](crate::Lookup::attachment) then have. The
    /// manager keeps it until the region is freed.
    fn attachment(&self, base: NonNull<u8>, request: RegionRequest) -> Option<Attachment> {
        let _ = (base, request);
        None
    }

    /// Zeroes `size` bytes at `start`, and returns once they are zero. By default the CPU does
    /// it, where it has access.
    ///
    /// # Safety
    ///
    /// The bytes lie in one region or mapping of this provider, and nothing else uses them.
    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        if !self.capabilities().cpu_access() {
            return Err(Error::new(ErrorKind::Unsupported, "the provider cannot zero its memory"));
        }
        // SAFETY: the CPU has access, and the caller vouches for the range.
        unsafe { start.write_bytes(0, size) };
        Ok(())
    }

    /// Reserves a range of addresses, with no memory behind it.
    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let _ = request;
        Err(no_virtual_memory())
    }

    /// Gives a range of addresses back.
    ///
    /// # Safety
    ///
    /// [`reserve`](Self::reserve) returned `base` for `request`, and no page of it is mapped.
    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        let _ = (base, request);
        Err(no_virtual_memory())
    }

    /// Puts memory behind `size` bytes of addresses at `start`.
    ///
    /// # Safety
    ///
    /// These are whole pages of one reserved range, and none of them is mapped.
    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let _ = (start, size);
        Err(no_virtual_memory())
    }

    /// Takes away the memory of one earlier [`map`](Self::map) call.
    ///
    /// # Safety
    ///
    /// `start` and `size` are those of that call or, if the provider
    /// [allows it](Self::unmaps_any_pages), any mapped pages. Nothing uses them.
    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let _ = (start, size);
        Err(no_virtual_memory())
    }

    /// Whether [`unmap`](Self::unmap) takes any mapped pages of a range, however they were mapped.
    /// If not, a manager maps one page in each call, so that each can go back by itself.
    fn unmaps_any_pages(&self) -> bool {
        false
    }

    /// The provider's pages apart from their addresses, which lets a manager move idle ones. It
    /// then uses those in place of [`map`](Self::map) and [`unmap`](Self::unmap). The answer never
    /// changes.
    fn page_handles(&self) -> Option<&dyn PageHandles> {
        None
    }

    /// How many bytes the device has free now, for any process, if the driver says. Only a manager with
    /// a [headroom](crate::Builder::headroom) asks.
    fn free_memory(&self) -> Option<usize> {
        None
    }

    /// The tool that checks a device's accesses to this memory, if the program runs under one. Of memory that
    /// the CPU may touch, a manager tells AddressSanitizer and Valgrind by itself.
    fn sanitizer(&self) -> Option<&'static dyn Sanitizer> {
        None
    }

    /// Copies to and from the host, for memory that the CPU may not touch.
    fn copying(&self) -> Option<&dyn Copying> {
        None
    }

    /// Passes memory to other processes.
    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn Sharing> {
        None
    }

    /// Whether the device can order allocations and frees on a stream. A sub-pool asks once, the
    /// first time that it needs to know.
    fn supports_streams(&self) -> bool {
        true
    }
}

fn no_virtual_memory() -> Error {
    Error::new(ErrorKind::Unsupported, "the provider has no virtual memory")
}

// SAFETY: every call goes unchanged to a provider that keeps the contract.
unsafe impl<P: Provider + ?Sized> Provider for Arc<P> {
    fn capabilities(&self) -> Capabilities {
        P::capabilities(self)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        P::allocate(self, request)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise is the inner provider's requirement.
        unsafe { P::free(self, base, request) }
    }

    fn attachment(&self, base: NonNull<u8>, request: RegionRequest) -> Option<Attachment> {
        P::attachment(self, base, request)
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { P::zero(self, start, size) }
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        P::reserve(self, request)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { P::unreserve(self, base, request) }
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { P::map(self, start, size) }
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { P::unmap(self, start, size) }
    }

    fn unmaps_any_pages(&self) -> bool {
        P::unmaps_any_pages(self)
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        P::page_handles(self)
    }

    fn free_memory(&self) -> Option<usize> {
        P::free_memory(self)
    }

    fn sanitizer(&self) -> Option<&'static dyn Sanitizer> {
        P::sanitizer(self)
    }

    fn copying(&self) -> Option<&dyn Copying> {
        P::copying(self)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn Sharing> {
        P::sharing(self)
    }

    fn supports_streams(&self) -> bool {
        P::supports_streams(self)
    }
}
