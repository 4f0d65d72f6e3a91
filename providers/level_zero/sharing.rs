//! Passing regions to another process.
//!
//! On Linux the driver's handle starts with a descriptor of the exporter's. The importer gets its
//! own over the socket, and writes that in its place. The handle holds the exporter's number a second
//! time, and if the two are equal the driver fetches that number from the exporter, who has closed it.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;

use level_zero_sys::ze_ipc_mem_handle_t;

use super::native::{call, create};
use super::provider::LevelZero;
use crate::sharing::{Piece, Sharing};
use crate::{Error, ErrorKind};

/// The driver's handle follows.
const FORMAT: &[u8] = b"Level Zero region 1";

fn descriptor_in(handle: &ze_ipc_mem_handle_t) -> RawFd {
    RawFd::from_ne_bytes(std::array::from_fn(|index| handle.data[index]))
}

fn cannot_copy(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Provider, format!("cannot copy the driver's descriptor: {error}"))
}

// SAFETY: the driver maps the exported region, in one call.
unsafe impl Sharing for LevelZero {
    unsafe fn export(&self, _: NonNull<u8>, region: NonNull<[u8]>) -> Result<Piece, Error> {
        if self.pages().is_ok() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a Level Zero provider with virtual memory cannot export",
            ));
        }
        let (loader, context) = (self.context.native().loader, self.context.as_raw());
        let (mut handle, start) = (ze_ipc_mem_handle_t::default(), region.addr().get());
        // SAFETY: the caller vouches for the region.
        unsafe { call!(loader, zeMemGetIpcHandle(context, region.as_ptr().cast(), &mut handle)) }?;
        let raw = descriptor_in(&handle);
        // SAFETY: the driver keeps its descriptor open until the handle is put back.
        let descriptor =
            (raw > 0).then(|| unsafe { BorrowedFd::borrow_raw(raw) }.try_clone_to_owned());
        // SAFETY: the handle is ours. A driver that lacks this call drops it with the region.
        let _ = unsafe { loader.zeMemPutIpcHandle(context, handle) };
        let none = || Error::new(ErrorKind::Unsupported, "the driver's handle has no descriptor");
        let descriptor = descriptor.ok_or_else(none)?.map_err(cannot_copy)?;
        Ok(Piece::new(
            start..start + region.len(),
            [FORMAT, &handle.data].concat(),
            Some(descriptor),
        ))
    }

    unsafe fn import(
        &self,
        _: usize,
        pieces: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error> {
        let lacking = || Error::new(ErrorKind::InvalidHandle, "the region came with no descriptor");
        let piece = pieces.next().ok_or_else(lacking)??;
        let mut handle = ze_ipc_mem_handle_t { data: piece.bytes_after(FORMAT)? };
        let mut descriptor = piece.descriptor.ok_or_else(lacking)?;
        if descriptor.as_raw_fd() == descriptor_in(&handle) {
            descriptor = descriptor.try_clone().map_err(cannot_copy)?;
        }
        handle.data[..size_of::<RawFd>()].copy_from_slice(&descriptor.as_raw_fd().to_ne_bytes());
        let (loader, context, device) =
            (self.context.native().loader, self.context.as_raw(), self.devices()[0].as_raw());
        // SAFETY: the handles are valid, and the descriptor is open during the call.
        create(|base| unsafe {
            call!(loader, zeMemOpenIpcHandle(context, device, handle, 0, base))
        })
    }

    unsafe fn close(&self, base: NonNull<u8>, _: usize) -> Result<(), Error> {
        let (loader, context) = (self.context.native().loader, self.context.as_raw());
        // SAFETY: the caller's promise.
        unsafe { call!(loader, zeMemCloseIpcHandle(context, base.as_ptr().cast())) }
    }
}
