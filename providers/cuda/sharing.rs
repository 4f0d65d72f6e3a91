//! Passing device memory to another process: a page as a descriptor, a region as the driver's handle.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;

use super::context::Shared;
use super::driver::{Driver, HANDLE_POSIX_DESCRIPTOR, IPC_LAZY_PEER_ACCESS, IpcHandle, output};
use super::pages::Location;
use super::provider::{Cuda, non_null};
use crate::sharing::{Piece, Sharing};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, PageHandle, Provider, RegionRequest};

const PAGE_FORMAT: &[u8] = b"CUDA page 1";
/// The driver's handle follows.
const REGION_FORMAT: &[u8] = b"CUDA region 1";

impl Shared {
    fn mapping(&self, address: usize) -> Option<Range<usize>> {
        lock(&self.peers).mapping(address)
    }

    fn export_page(&self, address: NonNull<u8>, page: Range<usize>) -> Result<Piece, Error> {
        // SAFETY: the driver checks the address. The handle and the descriptor are new, and ours.
        let descriptor = self.enter(|driver| unsafe {
            let memory =
                output(|memory| driver.cuMemRetainAllocationHandle(memory, address.as_ptr()))?;
            let exported = output(|descriptor| {
                driver.cuMemExportToShareableHandle(descriptor, memory, HANDLE_POSIX_DESCRIPTOR, 0)
            });
            let descriptor = exported.map(|descriptor| OwnedFd::from_raw_fd(descriptor));
            driver.cuMemRelease(memory).and(descriptor)
        })?;
        Ok(Piece::new(page, PAGE_FORMAT.into(), Some(descriptor)))
    }

    fn export_region(&self, address: NonNull<u8>) -> Result<Piece, Error> {
        let (mut size, mut handle) = (0, IpcHandle([0; 64]));
        // SAFETY: the driver checks the address, and the other pointers are to outputs.
        let base = self.enter(|driver| unsafe {
            let base =
                output(|base| driver.cuMemGetAddressRange_v2(base, &mut size, address.as_ptr()))?;
            driver.cuIpcGetMemHandle(&mut handle, base).map(|()| base.addr())
        })?;
        Ok(Piece::new(base..base + size, [REGION_FORMAT, &handle.0].concat(), None))
    }

    fn import_page(&self, piece: &Piece) -> Result<PageHandle, Error> {
        let [] = piece.bytes_after(PAGE_FORMAT)?;
        let lacking = || Error::new(ErrorKind::InvalidHandle, "the page came with no descriptor");
        let descriptor = piece.descriptor.as_ref().ok_or_else(lacking)?.as_raw_fd() as usize;
        // SAFETY: the descriptor is open, and the pointer is to a handle.
        let import = |driver: &Driver| unsafe {
            output(|memory| {
                driver.cuMemImportFromShareableHandle(memory, descriptor, HANDLE_POSIX_DESCRIPTOR)
            })
        };
        self.enter(import).map(PageHandle::new)
    }

    /// Maps the pieces together, as opening addresses to the device costs by the call.
    ///
    /// # Safety
    ///
    /// As many addresses at `start` as the pieces have are reserved, and unmapped.
    unsafe fn import_pages(
        &self,
        start: NonNull<u8>,
        mut pieces: impl Iterator<Item = Result<Piece, Error>>,
    ) -> Result<(), Error> {
        let mut pages = Vec::new();
        let imported = pieces.try_for_each(|piece| {
            let piece = piece?;
            self.import_page(&piece).map(|page| pages.push((page, piece.addresses.len())))
        });
        // SAFETY: the caller's promise.
        let mapped = imported
            .and_then(|()| unsafe { self.map(start, pages.iter().copied(), &Location::Device) });
        // SAFETY: the handles are ours. Memory that is mapped lasts until it is unmapped.
        pages.iter().map(|&(page, _)| unsafe { self.release(page) }).fold(mapped, Result::and)
    }
}

impl Cuda {
    /// Unmaps the pages from `base` on, and gives up its addresses.
    ///
    /// # Safety
    ///
    /// Those are `size` reserved bytes that nothing uses.
    unsafe fn close_pages(&self, base: NonNull<u8>, size: usize) -> Result<(), Error> {
        let (context, mut done) = (&self.context.0, 0);
        // SAFETY: the caller's promise.
        unsafe {
            while let Some(page) = context.mapping(base.addr().get() + done).filter(|_| done < size)
            {
                context.unmap(base.map_addr(|base| base.saturating_add(done)), page.len())?;
                done += page.len();
            }
            self.unreserve(base, RegionRequest::new(size, 1))
        }
    }
}

// SAFETY: the driver maps the exported memory, and an import that fails is undone.
unsafe impl Sharing for Cuda {
    unsafe fn export(&self, address: NonNull<u8>, _: NonNull<[u8]>) -> Result<Piece, Error> {
        match self.context.0.mapping(address.addr().get()) {
            Some(page) => self.context.0.export_page(address, page),
            None => self.context.0.export_region(address),
        }
    }

    unsafe fn import(
        &self,
        size: usize,
        pieces: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error> {
        let (context, mut pieces) = (&self.context.0, pieces.peekable());
        if let Some(Ok(piece)) = pieces.peek()
            && let Ok(handle) = piece.bytes_after(REGION_FORMAT).map(IpcHandle)
        {
            return context.enter(|driver| {
                // SAFETY: the pointer is to a pointer, and the driver checks the handle.
                non_null(output(|base| unsafe {
                    driver.cuIpcOpenMemHandle_v2(base, handle, IPC_LAZY_PEER_ACCESS)
                })?)
            });
        }
        let base = self.reserve(RegionRequest::new(size, context.device.page_size.unwrap_or(1)))?;
        // SAFETY: the pieces fill these addresses, which nobody else has seen.
        unsafe {
            let mapped = context.import_pages(base, pieces);
            mapped.map(|()| base).inspect_err(|_| _ = self.close_pages(base, size))
        }
    }

    unsafe fn close(&self, base: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.context.0.mapping(base.addr().get()) {
                Some(_) => self.close_pages(base, size),
                None => self.context.0.enter(|driver| driver.cuIpcCloseMemHandle(base.as_ptr())),
            }
        }
    }
}
