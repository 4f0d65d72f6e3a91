//! What a provider does so that another process can map its memory.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use crate::error::{Error, ErrorKind};

/// A region or a page, as it passes to another process.
#[derive(Debug)]
#[non_exhaustive]
pub struct Piece {
    /// Its addresses in the exporter.
    pub addresses: Range<usize>,
    /// Whatever the importer needs beside the descriptor: at most [`Self::MAX_BYTES`].
    pub bytes: Vec<u8>,
    /// A descriptor, of which the importer gets its own.
    pub descriptor: Option<OwnedFd>,
}

impl Piece {
    /// The most bytes that describe a piece.
    pub const MAX_BYTES: usize = 256;

    /// A piece with these parts. The bytes should start with a name for their format.
    pub fn new(addresses: Range<usize>, bytes: Vec<u8>, descriptor: Option<OwnedFd>) -> Self {
        Self { addresses, bytes, descriptor }
    }

    /// The `N` bytes after `name`, or an error if the piece has another format.
    pub fn bytes_after<const N: usize>(&self, name: &[u8]) -> Result<[u8; N], Error> {
        let foreign = || Error::new(ErrorKind::InvalidHandle, "the block is another provider's");
        self.bytes.strip_prefix(name).and_then(|rest| rest.try_into().ok()).ok_or_else(foreign)
    }
}

/// Passes a provider's memory to one of its kind in another process. From
/// [`Provider::sharing`](crate::Provider::sharing).
///
/// # Safety
///
/// What is imported is the exported memory, as this provider's capabilities describe it, until it
/// is closed. A call that fails changes nothing.
pub unsafe trait Sharing: Send + Sync {
    /// The page or other mapping that has `address`. Without virtual memory, it is the `region`.
    ///
    /// # Safety
    ///
    /// `region` is a region or range of this provider's, and has memory at `address`.
    unsafe fn export(&self, address: NonNull<u8>, region: NonNull<[u8]>) -> Result<Piece, Error>;

    /// Maps `pieces`, which make `size` bytes, one after the other. Drop each once it is mapped, as
    /// a process has few descriptors.
    ///
    /// # Safety
    ///
    /// They come from `export` in a process that keeps their memory until it is closed here.
    unsafe fn import(
        &self,
        size: usize,
        pieces: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error>;

    /// Unmaps what was imported.
    ///
    /// # Safety
    ///
    /// [`import`](Self::import) returned `base` for `size`, and nothing uses that memory.
    unsafe fn close(&self, base: NonNull<u8>, size: usize) -> Result<(), Error>;
}
