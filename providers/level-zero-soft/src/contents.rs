//! The bytes in memory: real ones for host and shared memory, a sparse table for device memory.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// The step of device memory, and the largest alignment that is honoured.
pub(crate) const PAGE: usize = 64 << 10;
/// Device addresses lie above this, where no CPU can follow.
pub(crate) const DEVICE_ADDRESSES: usize = 0xff00_0000_0000_0000;
const UNWRITTEN: u8 = 0xcd;

/// Memory that the CPU can touch.
pub(crate) struct HostBuffer(NonNull<u8>, Layout);

// SAFETY: it owns its allocation.
unsafe impl Send for HostBuffer {}

impl HostBuffer {
    pub(crate) fn new(size: usize, align: usize) -> Option<Self> {
        let layout = Layout::from_size_align(size.max(1), align).ok()?;
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { alloc::alloc(layout) }).map(|start| Self(start, layout))
    }

    pub(crate) fn address(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) }
    }
}

enum Page {
    Uniform(u8),
    Mixed(Box<[u8]>),
    /// At this offset in a file, which other processes can have too.
    Shared(Arc<File>, u64),
}

/// Device pages that have been written, by address. Every range passed in is live memory.
#[derive(Default)]
pub(crate) struct Contents(BTreeMap<usize, Page>);

impl Contents {
    pub(crate) fn fill(&mut self, range: Range<usize>, pattern: &[u8]) {
        for piece in pieces(range.clone()) {
            match *pattern {
                [byte]
                    if piece.len() == PAGE
                        && piece.start >= DEVICE_ADDRESSES
                        && self.file(piece.start).is_none() =>
                {
                    self.0.insert(piece.start, Page::Uniform(byte));
                }
                [byte] => self.write(piece.start, &vec![byte; piece.len()]),
                _ => {
                    let byte_at = |address| pattern[(address - range.start) % pattern.len()];
                    self.write(piece.start, &piece.map(byte_at).collect::<Vec<_>>());
                }
            }
        }
    }

    pub(crate) fn copy(&mut self, from: Range<usize>, to: usize) {
        for source in pieces(from.clone()) {
            let (bytes, start) = (self.read(source.clone()), to + (source.start - from.start));
            for target in pieces(start..start + bytes.len()) {
                self.write(target.start, &bytes[target.start - start..][..target.len()]);
            }
        }
    }

    pub(crate) fn discard(&mut self, range: Range<usize>) {
        while let Some((&page, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&page);
        }
    }

    /// Moves an allocation's bytes to a file, if they are in none, and returns its descriptor.
    pub(crate) fn export(&mut self, range: Range<usize>) -> io::Result<RawFd> {
        if self.file(range.start).is_none() {
            let file = tempfile::tempfile()?;
            for piece in pieces(range.clone()) {
                file.write_all_at(&self.read(piece.clone()), (piece.start - range.start) as u64)?;
            }
            self.import(range.clone(), file);
        }
        Ok(self.file(range.start).ok_or(io::ErrorKind::NotFound)?.as_raw_fd())
    }

    pub(crate) fn import(&mut self, range: Range<usize>, file: File) {
        let (file, start) = (Arc::new(file), range.start);
        let page = |address| (address, Page::Shared(file.clone(), (address - start) as u64));
        self.0.extend(range.step_by(PAGE).map(page));
    }

    fn file(&self, page: usize) -> Option<&File> {
        match self.0.get(&page)? {
            Page::Shared(file, _) => Some(file),
            _ => None,
        }
    }

    fn read(&self, piece: Range<usize>) -> Vec<u8> {
        let (offset, mut bytes) = (piece.start % PAGE, vec![UNWRITTEN; piece.len()]);
        match self.0.get(&(piece.start - offset)) {
            Some(Page::Uniform(byte)) => bytes.fill(*byte),
            Some(Page::Mixed(page)) => bytes.copy_from_slice(&page[offset..][..piece.len()]),
            Some(Page::Shared(file, page)) => {
                file.read_exact_at(&mut bytes, page + offset as u64).expect("the file has the page")
            }
            None if piece.start >= DEVICE_ADDRESSES => {}
            // SAFETY: the piece lies in a live `HostBuffer`.
            None => unsafe {
                ptr::copy(
                    ptr::with_exposed_provenance(piece.start),
                    bytes.as_mut_ptr(),
                    piece.len(),
                );
            },
        }
        bytes
    }

    fn write(&mut self, address: usize, bytes: &[u8]) {
        if address < DEVICE_ADDRESSES {
            let target = ptr::with_exposed_provenance_mut(address);
            // SAFETY: the target lies in a live `HostBuffer`.
            return unsafe { ptr::copy(bytes.as_ptr(), target, bytes.len()) };
        }
        let offset = address % PAGE;
        let page = self.0.entry(address - offset).or_insert(Page::Uniform(UNWRITTEN));
        if let Page::Uniform(byte) = *page {
            *page = Page::Mixed(vec![byte; PAGE].into());
        }
        match page {
            Page::Shared(file, page) => {
                file.write_all_at(bytes, *page + offset as u64).expect("the file has the page")
            }
            Page::Mixed(page) => page[offset..][..bytes.len()].copy_from_slice(bytes),
            Page::Uniform(_) => {}
        }
    }
}

/// Cuts `range` at page boundaries.
fn pieces(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let pages = (range.start / PAGE * PAGE..range.end).step_by(PAGE);
    pages.map(move |page| page.max(range.start)..(page + PAGE).min(range.end))
}
