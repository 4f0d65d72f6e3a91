//! Passing parts of the memory file to another process.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::{NonNull, null_mut};

use super::file::map_file;
use super::provider::Host;
use super::system::{failure, mmap, munmap};
use crate::sharing::{Piece, Sharing};
use crate::{Error, ErrorKind};

/// An offset in the file follows.
const FORMAT: &[u8] = b"host file 1";

/// # Safety
///
/// The caller owns as many addresses at `start` as the piece has, and nothing uses them.
unsafe fn map_piece(start: *mut u8, piece: Piece) -> Result<(), Error> {
    let (offset, size) = (u64::from_le_bytes(piece.bytes_after(FORMAT)?), piece.addresses.len());
    let lacking =
        || Error::new(ErrorKind::InvalidHandle, "the block is not in the exporter's file");
    let file = File::from(piece.descriptor.ok_or_else(lacking)?);
    // Touching a mapping past the end of its file would kill this process.
    if file.metadata().map_err(|error| failure("fstat", &error))?.len()
        < offset.saturating_add(size as u64)
    {
        return Err(lacking());
    }
    // SAFETY: the caller's promise.
    unsafe { map_file(start, size, file.as_raw_fd(), offset) }
}

// SAFETY: shared mappings of one part of a file are the same memory, in whichever process.
unsafe impl Sharing for Host {
    unsafe fn export(&self, address: NonNull<u8>, _: NonNull<[u8]>) -> Result<Piece, Error> {
        let private = || {
            Error::new(
                ErrorKind::Unsupported,
                "the host's memory is private without `with_shared_pages`",
            )
        };
        let (addresses, offset, file) =
            self.file.as_ref().ok_or_else(private)?.locate(address.addr().get())?;
        Ok(Piece::new(
            addresses,
            [FORMAT, &(offset as u64).to_le_bytes()].concat(),
            Some(file.into()),
        ))
    }

    unsafe fn import(
        &self,
        size: usize,
        mut pieces: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error> {
        // SAFETY: the kernel picks the addresses, which the pieces fill, and nobody else has seen.
        unsafe {
            let base = mmap(null_mut(), size, libc::PROT_NONE, 0)?;
            let mapped = (&mut pieces).try_fold(base.as_ptr(), |start, piece| {
                let piece = piece?;
                let end = start.wrapping_add(piece.addresses.len());
                map_piece(start, piece).map(|()| end)
            });
            mapped.map(|_| base).inspect_err(|_| _ = munmap(base, size))
        }
    }

    unsafe fn close(&self, base: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { munmap(base, size) }
    }
}
