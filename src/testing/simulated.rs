//! A device that is only addresses.

use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::device::{Paging, SPACE, State};
use super::faults::{Call, CallKind, Faults, Pause};
use super::stream::SimulatedStream;
use crate::holes::Holes;
use crate::placement::PAGE;
#[cfg(target_os = "linux")]
use crate::sharing::Piece;
use crate::sync::lock_std as lock;
use crate::{
    Capabilities, Copying, Error, ErrorKind, PageHandle, PageHandles, Provider, RegionRequest,
    VirtualMemory,
};

const ADDRESS_RANGE: usize = 256 << 30;
#[cfg(target_os = "linux")]
const FORMAT: &[u8] = b"simulated";

/// A provider of addresses with no memory behind them, so that any touch crashes.
///
/// To see what an adapter does on a full device:
///
/// ```
/// use subpool::{ErrorKind, PoolManager, SubPool, strategies::Arena, testing::Simulated};
///
/// let device = Simulated::new().with_capacity(1 << 30);
/// let manager = PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(device.clone()))).build()?;
/// let _all = manager.allocate(&(), 1 << 30, 64)?;
/// assert_eq!(manager.allocate(&(), 1, 1).unwrap_err().kind(), ErrorKind::OutOfMemory);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// It reuses freed addresses at once, as drivers do, and can be made to fail or pause. Clones share
/// one device; separate devices get separate addresses. The `with_` methods change the device, so
/// call them before it is used.
///
/// # Panics
///
/// A call that breaks the [`Provider`] contract fails, and the last clone then panics when dropped.
#[derive(Clone)]
pub struct Simulated(Arc<Device>);

struct Device {
    state: Mutex<State>,
    faults: Faults,
}

impl Simulated {
    /// A device with no limit on its memory, a granularity of 64 KiB, and no virtual memory.
    pub fn new() -> Self {
        Self(Arc::new(Device { state: Mutex::new(State::new()), faults: Faults::default() }))
    }

    fn with(self, change: impl FnOnce(&mut State)) -> Self {
        change(&mut lock(&self.0.state));
        self
    }

    fn with_capabilities(self, change: impl FnOnce(Capabilities) -> Capabilities) -> Self {
        self.with(|state| state.capabilities = change(state.capabilities.clone()))
    }

    /// Sets how many bytes the device has. From then on it says how many are [free](Provider::free_memory).
    #[must_use]
    pub fn with_capacity(self, bytes: usize) -> Self {
        self.with(|state| state.capacity = bytes)
    }

    /// Sets the device's lowest address, which is rounded up to 4 KiB. Its first region starts
    /// there, unless that needs more alignment.
    #[must_use]
    pub fn with_base(self, address: usize) -> Self {
        let base = address.max(1).checked_next_multiple_of(PAGE).unwrap_or(0);
        self.with(|state| state.addresses = Holes::new(base, base.wrapping_neg().min(SPACE)))
    }

    /// Sets the step of region sizes, which is also the largest alignment that it honours.
    #[must_use]
    pub fn with_granularity(self, bytes: usize) -> Self {
        self.with_capabilities(|capabilities| {
            capabilities.with_granularity(bytes).with_max_align(bytes)
        })
    }

    /// Sets the largest alignment that it honours, after [`with_granularity`](Self::with_granularity).
    #[must_use]
    pub fn with_max_align(self, bytes: usize) -> Self {
        self.with_capabilities(|capabilities| capabilities.with_max_align(bytes))
    }

    /// Gives the device virtual memory, with pages of `page_size` bytes.
    #[must_use]
    pub fn with_virtual_memory(self, page_size: usize) -> Self {
        self.with_capabilities(|capabilities| {
            capabilities.with_virtual_memory(Some(VirtualMemory::new(page_size, ADDRESS_RANGE)))
        })
    }

    /// Sets what it can do with the pages of its virtual memory. By default it can map one twice.
    #[must_use]
    pub fn with_paging(self, paging: Paging) -> Self {
        self.with(|state| state.paging = paging)
    }

    /// Sets how many pages one [handle](PageHandles::most_pages) can have. By default, any number.
    #[must_use]
    pub fn with_most_pages(self, pages: usize) -> Self {
        self.with(|state| state.most_pages = pages.max(1))
    }

    /// Uses `size` bytes at `start`: in a new item of work on `stream`, or else at once.
    ///
    /// It breaks the contract if they have no memory, or if earlier work on that memory, through
    /// whichever address, is not sure to come first. So does releasing them before the work has run.
    pub fn touch(
        &self,
        start: NonNull<u8>,
        size: usize,
        stream: Option<&SimulatedStream>,
    ) -> Result<(), Error> {
        lock(&self.0.state).touch(start.addr().get(), size, stream)
    }

    /// The bytes in regions and pages now.
    pub fn bytes_held(&self) -> usize {
        lock(&self.0.state).held
    }

    /// The peak of [`bytes_held`](Self::bytes_held).
    pub fn peak_bytes_held(&self) -> usize {
        lock(&self.0.state).peak
    }

    /// How many calls so far have asked for memory, as a region or as pages. Failed ones count.
    pub fn allocations(&self) -> usize {
        lock(&self.0.state).allocations
    }

    /// How many regions and ranges of addresses are out now.
    pub fn regions(&self) -> usize {
        lock(&self.0.state).regions.len()
    }

    /// Shows each later call to `interceptor` first, which may fail it, block or panic. It replaces
    /// any earlier one.
    pub fn intercept(
        &self,
        interceptor: impl Fn(Call) -> Result<(), Error> + Send + Sync + 'static,
    ) {
        self.0.faults.intercept(interceptor);
    }

    /// [Intercepts](Self::intercept) the next `times` calls of `kind`, and fails them with `error`.
    pub fn fail(&self, kind: CallKind, times: usize, error: ErrorKind) {
        self.0.faults.fail(kind, times, error);
    }

    /// Holds the next call of `kind`, once it has taken effect.
    pub fn pause_after(&self, kind: CallKind) -> Pause {
        self.0.faults.pause_after(kind)
    }

    fn count_allocation(&self) -> &Self {
        lock(&self.0.state).allocations += 1;
        self
    }

    fn size_of(&self, handles: &[PageHandle]) -> Result<usize, Error> {
        lock(&self.0.state).size_of(handles)
    }

    fn call<T>(
        &self,
        kind: CallKind,
        address: usize,
        size: usize,
        call: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.0.faults.around(Call::new(kind, address, size), || call(&mut lock(&self.0.state)))
    }
}

// SAFETY: addresses are handed out once until they come back, and no CPU access is claimed.
unsafe impl Provider for Simulated {
    fn capabilities(&self) -> Capabilities {
        lock(&self.0.state).capabilities.clone()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let get = |state: &mut State| state.get_region(request, false);
        self.count_allocation().call(CallKind::Allocate, 0, request.size(), get)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        let address = base.addr().get();
        self.call(CallKind::Free, address, request.size(), |state| {
            state.put_region(address, request, false)
        })
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let address = start.addr().get();
        self.call(CallKind::Zero, address, size, |state| state.touch(address, size, None))
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.call(CallKind::Reserve, 0, request.size(), |state| state.get_region(request, true))
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        let address = base.addr().get();
        self.call(CallKind::Unreserve, address, request.size(), |state| {
            state.put_region(address, request, true)
        })
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let address = start.addr().get();
        self.count_allocation().call(CallKind::Map, address, size, |state| state.map(address, size))
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let address = start.addr().get();
        self.call(CallKind::Unmap, address, size, |state| state.unmap(address, size, None))
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        let state = lock(&self.0.state);
        (state.paging != Paging::Plain && state.capabilities.virtual_memory().is_some())
            .then_some(self)
    }

    fn free_memory(&self) -> Option<usize> {
        let state = lock(&self.0.state);
        (state.capacity < usize::MAX).then(|| state.free_bytes())
    }

    fn copying(&self) -> Option<&dyn Copying> {
        Some(self)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        Some(self)
    }
}

// SAFETY: no byte is touched.
unsafe impl Copying for Simulated {
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.copy_in(start, host) }
    }

    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error> {
        let (address, size) = (start.addr().get(), host.len());
        self.call(CallKind::Copy, address, size, |state| state.touch(address, size, None))
    }
}

// SAFETY: an import is addresses of its own, and no CPU access is claimed.
#[cfg(target_os = "linux")]
unsafe impl crate::sharing::Sharing for Simulated {
    unsafe fn export(&self, _: NonNull<u8>, region: NonNull<[u8]>) -> Result<Piece, Error> {
        let (start, size) = (region.addr().get(), region.len());
        self.call(CallKind::Export, start, size, |_| {
            Ok(Piece::new(start..start + size, FORMAT.into(), None))
        })
    }

    unsafe fn import(
        &self,
        size: usize,
        pieces: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error> {
        for piece in pieces {
            let [] = piece?.bytes_after(FORMAT)?;
        }
        self.call(CallKind::Reserve, 0, size, |state| {
            let address = state.addresses.take(size, PAGE).and_then(std::num::NonZero::new);
            let full =
                || Error::new(ErrorKind::OutOfMemory, "the simulated device has no addresses left");
            address.map(|address| NonNull::dangling().with_addr(address)).ok_or_else(full)
        })
    }

    unsafe fn close(&self, base: NonNull<u8>, size: usize) -> Result<(), Error> {
        let address = base.addr().get();
        self.call(CallKind::Unreserve, address, size, |state| {
            state.addresses.put(address, size);
            Ok(())
        })
    }
}

// SAFETY: as for the provider.
unsafe impl PageHandles for Simulated {
    fn maps_twice(&self) -> bool {
        lock(&self.0.state).paging == Paging::MapsTwice
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        lock(&self.0.state).has_room(bytes)
    }

    fn most_pages(&self) -> usize {
        lock(&self.0.state).most_pages
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        self.create_pages(1)
    }

    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        let size = self.size_of(&[PageHandle::new(0).with_pages(count)])?;
        self.count_allocation().call(CallKind::Create, 0, size, |state| state.create_pages(count))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        self.call(CallKind::Destroy, 0, self.size_of(&[page])?, |state| state.destroy_page(page))
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let call = Call::new(CallKind::Map, start.addr().get(), self.size_of(pages)?);
        let call = Call { cost: call.cost * pages.len() as u32, ..call };
        self.0.faults.around(call, || lock(&self.0.state).map_pages(call.address, pages))
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        let (address, size) = (start.addr().get(), self.size_of(&[page])?);
        self.call(CallKind::Unmap, address, size, |state| state.unmap(address, size, Some(page)))
    }
}

impl Default for Simulated {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Simulated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulated").field("bytes_held", &self.bytes_held()).finish_non_exhaustive()
    }
}
