//! A provider that checks both sides of the contract, and the order of streams.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use crate::sync::lock_std as lock;
use crate::testing::usage::Usage;
use crate::{Capabilities, Error, PageHandle, PageHandles, Provider, RegionRequest};

/// What the providers of one manager hold, and the device work that is still using it.
#[derive(Default)]
pub(super) struct Watch {
    pub(super) usage: Usage,
    pub(super) bytes: usize,
    pub(super) peak: usize,
    pub(super) ranges: usize,
    /// A manager would turn a panic in a provider into an error, so they are kept for later.
    pub(super) violations: Vec<String>,
}

impl Watch {
    fn gain(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.peak = self.peak.max(self.bytes);
    }

    fn add(&mut self, address: usize, size: usize, page: Option<PageHandle>) {
        if self.usage.touches(address, size) {
            self.violations.push(format!("the provider gave memory that is out: {address:#x}"));
        }
        self.usage.add(address, size, page);
        self.gain(if page.is_none() { size } else { 0 });
    }

    fn remove(&mut self, address: usize, size: usize, page: Option<PageHandle>) {
        let fault = self.usage.remove(address, size, page).err();
        self.violations.extend(fault.map(|fault| format!("{fault}: {address:#x}")));
        self.bytes = self.bytes.saturating_sub(if page.is_none() { size } else { 0 });
    }
}

pub(super) struct Watched {
    pub(super) inner: Arc<dyn Provider>,
    pub(super) watch: Arc<Mutex<Watch>>,
    pub(super) page_size: usize,
}

impl Watched {
    /// The record goes first, as the address may be given out again at once.
    fn release(
        &self,
        forget: impl FnOnce(&mut Watch),
        call: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        forget(&mut lock(&self.watch));
        let complain = |error: &Error| format!("the provider cannot release memory: {error}");
        call().inspect_err(|error| lock(&self.watch).violations.push(complain(error)))
    }

    /// The address and size of each part of a mapping that can be unmapped by itself.
    fn parts(&self, start: NonNull<u8>, size: usize) -> impl Iterator<Item = (usize, usize)> {
        let step = if self.unmaps_any_pages() { self.page_size } else { size };
        (0..size).step_by(step).map(move |offset| (start.addr().get() + offset, step))
    }

    fn handles(&self) -> &dyn PageHandles {
        self.inner.page_handles().expect("the provider keeps its page handles")
    }
}

// SAFETY: every call goes unchanged to a provider that keeps the contract.
unsafe impl Provider for Watched {
    fn capabilities(&self) -> Capabilities {
        self.inner.capabilities()
    }

    fn attachment(&self, base: NonNull<u8>, request: RegionRequest) -> Option<crate::Attachment> {
        self.inner.attachment(base, request)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let add =
            |base: &NonNull<u8>| lock(&self.watch).add(base.addr().get(), request.size(), None);
        self.inner.allocate(request).inspect(add)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        let forget = |watch: &mut Watch| watch.remove(base.addr().get(), request.size(), None);
        // SAFETY: the caller's promise is the inner provider's requirement.
        self.release(forget, || unsafe { self.inner.free(base, request) })
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { self.inner.zero(start, size) }
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.inner.reserve(request).inspect(|_| lock(&self.watch).ranges += 1)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { self.inner.unreserve(base, request) }.inspect(|()| lock(&self.watch).ranges -= 1)
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { self.inner.map(start, size) }?;
        self.parts(start, size)
            .for_each(|(address, size)| lock(&self.watch).add(address, size, None));
        Ok(())
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let parts = self.parts(start, size);
        let forget =
            |watch: &mut Watch| parts.for_each(|(address, size)| watch.remove(address, size, None));
        // SAFETY: as for `free`.
        self.release(forget, || unsafe { self.inner.unmap(start, size) })
    }

    fn unmaps_any_pages(&self) -> bool {
        self.inner.unmaps_any_pages()
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        self.inner.page_handles().map(|_| self as _)
    }

    fn free_memory(&self) -> Option<usize> {
        self.inner.free_memory()
    }

    fn copying(&self) -> Option<&dyn crate::Copying> {
        self.inner.copying()
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        self.inner.sharing()
    }

    // The suite's streams are simulated, so any provider will do.
    fn supports_streams(&self) -> bool {
        true
    }
}

// SAFETY: as for the provider.
unsafe impl PageHandles for Watched {
    fn maps_twice(&self) -> bool {
        self.handles().maps_twice()
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        self.handles().check_room(bytes)
    }

    fn most_pages(&self) -> usize {
        self.handles().most_pages()
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        self.create_pages(1)
    }

    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        self.handles()
            .create_pages(count)
            .inspect(|_| lock(&self.watch).gain(count * self.page_size))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise is the inner provider's requirement.
        self.release(
            |watch| watch.bytes -= page.pages() * self.page_size,
            || unsafe { self.handles().destroy_page(page) },
        )
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        // SAFETY: as for `destroy_page`.
        unsafe { self.handles().map_pages(start, pages) }?;
        let mut address = start.addr().get();
        for &page in pages {
            lock(&self.watch).add(address, page.pages() * self.page_size, Some(page));
            address = address.wrapping_add(page.pages() * self.page_size);
        }
        Ok(())
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        let forget = |watch: &mut Watch| {
            watch.remove(start.addr().get(), page.pages() * self.page_size, Some(page))
        };
        // SAFETY: as for `destroy_page`.
        self.release(forget, || unsafe { self.handles().unmap_page(start, page) })
    }
}
