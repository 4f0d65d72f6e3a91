//! Virtual memory: ranges of addresses, and the physical memory mapped in them.

use std::collections::HashMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock};

use level_zero_sys::*;

use super::native::{Handle, Native, call, create};
use super::regions::check_request;
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, RegionRequest};

/// The driver's page grows with the size that it is asked about. That of a size this large suits
/// every run of pages.
pub(super) const LARGE_SIZE: usize = 1 << 30;

/// One device's virtual memory.
pub(super) struct Pages {
    native: Arc<Native>,
    device: Handle,
    page_size: OnceLock<Option<usize>>,
    /// What the driver reserved, by the aligned address that was handed out.
    ranges: Mutex<HashMap<Handle, (Handle, usize)>>,
    /// The physical memory of each mapping, by its start.
    mappings: Mutex<HashMap<Handle, Handle>>,
}

impl Pages {
    pub(super) fn new(native: Arc<Native>, device: Handle) -> Self {
        let (page_size, ranges, mappings) = Default::default();
        Self { native, device, page_size, ranges, mappings }
    }

    /// The page size, if virtual memory works.
    pub(super) fn page_size(&self) -> Option<usize> {
        *self.page_size.get_or_init(|| {
            let page = self.query_page_size()?;
            // A driver that gets as far as running out of memory has the feature.
            let tried = self.try_out(page).map_err(|error| error.kind());
            matches!(tried, Ok(()) | Err(ErrorKind::OutOfMemory)).then_some(page)
        })
    }

    fn query_page_size(&self) -> Option<usize> {
        let (loader, context, device) = (self.native.loader, self.native.context.0, self.device.0);
        let mut page = 0;
        // SAFETY: the handles are valid, and `page` is writable.
        unsafe { call!(loader, zeVirtualMemQueryPageSize(context, device, LARGE_SIZE, &mut page)) }
            .ok()?;
        (page.is_power_of_two() && (4096..=LARGE_SIZE).contains(&page)).then_some(page)
    }

    /// Maps a page inside a range: some drivers tell a page size and can do nothing more.
    fn try_out(&self, page: usize) -> Result<(), Error> {
        let base = self.reserve(RegionRequest::new(2 * page, page), page)?;
        let second = base.map_addr(|address| address.saturating_add(page));
        // SAFETY: the range is ours alone, and the page lies in it.
        unsafe {
            let mapped = self.map(second, page);
            if mapped.is_ok() {
                self.unmap(second, page)?;
            }
            mapped.and(self.unreserve(base))
        }
    }

    pub(super) fn reserve(
        &self,
        request: RegionRequest,
        page: usize,
    ) -> Result<NonNull<u8>, Error> {
        check_request(request, page)?;
        // The call takes no alignment, so a spare page makes room to align within the range.
        let size = request.size().next_multiple_of(page) + page;
        let (loader, context) = (self.native.loader, self.native.context.0);
        // SAFETY: the context is valid, and the size is whole pages.
        let start = create(|start| unsafe {
            call!(loader, zeVirtualMemReserve(context, ptr::null(), size, start))
        })?;
        let base = start.map_addr(|start| start.saturating_add(start.get().wrapping_neg() % page));
        lock(&self.ranges).insert(base.into(), (start.into(), size));
        Ok(base)
    }

    /// # Safety
    ///
    /// No page of the range is mapped.
    pub(super) unsafe fn unreserve(&self, base: NonNull<u8>) -> Result<(), Error> {
        let (start, size) = take(&self.ranges, base, "reserved range")?;
        // SAFETY: the driver reserved exactly this, and the caller vouches that it is empty.
        unsafe { call!(self.native.loader, zeVirtualMemFree(self.native.context.0, start.0, size)) }
            .inspect_err(|_| _ = lock(&self.ranges).insert(base.into(), (start, size)))
    }

    /// # Safety
    ///
    /// These are whole, unmapped pages of one reserved range.
    pub(super) unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let physical = self.create(size)?;
        // SAFETY: the caller vouches for the pages, and the memory is of their size.
        unsafe { self.attach(start, size, physical).inspect_err(|_| _ = self.destroy(physical)) }
    }

    /// # Safety
    ///
    /// `start` and `size` are those of one [`map`](Self::map), and nothing uses the pages.
    pub(super) unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise. The memory is then mapped nowhere, and the pages are vacant.
        unsafe {
            let physical = self.detach(start, size)?;
            match self.destroy(physical) {
                // A failed call must leave the pages mapped. If they cannot be, they are gone, and
                // only success is the truth about them.
                Err(error) if self.attach(start, size, physical).is_ok() => Err(error),
                _ => Ok(()),
            }
        }
    }

    pub(super) fn create(&self, size: usize) -> Result<Handle, Error> {
        let (loader, context) = (self.native.loader, self.native.context.0);
        let mut desc = ze_physical_mem_desc_t { size, ..Default::default() };
        // SAFETY: the handles are valid, and the size is whole pages.
        let physical = create(|physical| unsafe {
            call!(loader, zePhysicalMemCreate(context, self.device.0, &mut desc, physical))
        });
        physical.map(Handle::from)
    }

    /// # Safety
    ///
    /// The memory is this device's, and is mapped nowhere.
    pub(super) unsafe fn destroy(&self, physical: Handle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.native.loader, zePhysicalMemDestroy(self.native.context.0, physical.0))
        }
    }

    /// # Safety
    ///
    /// As for [`map`](Self::map), and `physical` is unmapped memory of that size.
    pub(super) unsafe fn attach(
        &self,
        start: NonNull<u8>,
        size: usize,
        physical: Handle,
    ) -> Result<(), Error> {
        let (loader, context) = (self.native.loader, self.native.context.0);
        let (address, access) = (start.as_ptr().cast(), ZE_MEMORY_ACCESS_ATTRIBUTE_READWRITE);
        // SAFETY: the caller's promise.
        let mapped = unsafe {
            call!(loader, zeVirtualMemMap(context, address, size, physical.0, 0, access))
        };
        // Intel's driver can fail once it has mapped the range, and crashes if that memory then goes.
        if mapped.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unsupported) {
            // SAFETY: the pages are ours, and nothing uses them.
            unsafe { loader.zeVirtualMemUnmap(context, address, size) };
        }
        mapped.map(|()| _ = lock(&self.mappings).insert(start.into(), physical))
    }

    /// # Safety
    ///
    /// `start` and `size` are those of one mapping, and nothing uses the pages.
    pub(super) unsafe fn detach(&self, start: NonNull<u8>, size: usize) -> Result<Handle, Error> {
        let (loader, context) = (self.native.loader, self.native.context.0);
        let physical = take(&self.mappings, start, "mapping")?;
        // SAFETY: the caller's promise.
        unsafe { call!(loader, zeVirtualMemUnmap(context, start.as_ptr().cast(), size)) }
            .inspect_err(|_| _ = lock(&self.mappings).insert(start.into(), physical))?;
        Ok(physical)
    }
}

fn take<T>(table: &Mutex<HashMap<Handle, T>>, start: NonNull<u8>, what: &str) -> Result<T, Error> {
    lock(table).remove(&start.into()).ok_or_else(|| {
        Error::new(ErrorKind::InvalidPointer, format!("no {what} starts at {start:p}"))
    })
}
