//! Pages of a file in RAM, which can be mapped anywhere, and more than once.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use libc::{MAP_FAILED, MAP_FIXED, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};

use super::system::{failure, last_error, leave_addresses, mmap};
use crate::holes::Holes;
use crate::providers::numa::Node;
use crate::sync::lock_std as lock;
use crate::sync::process::Maker;
use crate::{Error, ErrorKind, PageHandle, PageHandles};

/// A page's handle is its offset in the file. Clones are the same file.
#[derive(Clone, Debug)]
pub(super) struct MemoryFile {
    page_size: usize,
    node: Node,
    state: Arc<Mutex<State>>,
}

#[derive(Debug)]
struct State {
    /// Made on first use, and then open for good.
    file: Option<(File, Maker)>,
    len: usize,
    holes: Holes,
    /// The size and the offset of each mapping, by address.
    places: BTreeMap<usize, (usize, usize)>,
}

impl MemoryFile {
    pub(super) fn new(page_size: usize) -> Self {
        let holes = Holes::new(0, 1 << 62);
        let state = State { file: None, len: 0, holes, places: BTreeMap::new() };
        Self { page_size, node: Node::Any, state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn with_node(self, node: Node) -> Self {
        Self { node, ..self }
    }

    /// Maps bytes of the file at `start`. A failure leaves the addresses reserved.
    ///
    /// # Safety
    ///
    /// The caller owns the addresses, and nothing uses them.
    unsafe fn map(&self, start: NonNull<u8>, size: usize, offset: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            map_file(start.as_ptr(), size, self.descriptor()?, offset)?;
            let undo = |_: &Error| _ = mmap(start.as_ptr(), size, PROT_NONE, MAP_FIXED);
            self.node.bind(start, size).inspect_err(undo)
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn size_of(&self, handle: &PageHandle) -> usize {
        handle.pages() * self.page_size
    }

    fn descriptor(&self) -> Result<RawFd, Error> {
        self.state().file().map(|file| file.as_raw_fd())
    }

    /// Takes `size` bytes of the file, which read as zero, and returns their offset.
    fn take(&self, size: usize) -> Result<usize, Error> {
        let mut state = self.state();
        state.file()?;
        let full = || Error::new(ErrorKind::OutOfMemory, "the memory file is full");
        let offset = state.holes.take(size, self.page_size).ok_or_else(full)?;
        state.reach(offset + size).inspect_err(|_| state.holes.put(offset, size))?;
        Ok(offset)
    }

    /// Gives the memory of bytes that were taken back to the system.
    fn put(&self, offset: usize, size: usize) -> Result<(), Error> {
        if self.state().is_parents() {
            return Ok(());
        }
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the file is open, and the call takes no pointer.
        if unsafe { libc::fallocate(self.descriptor()?, mode, offset as i64, size as i64) } != 0 {
            return Err(last_error("fallocate"));
        }
        self.state().holes.put(offset, size);
        Ok(())
    }

    /// Puts new bytes of the file at `start`.
    ///
    /// # Safety
    ///
    /// The caller owns the addresses, and nothing uses them.
    pub(super) unsafe fn attach(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let offset = self.take(size)?;
        // SAFETY: the caller's promise.
        unsafe { self.map(start, size, offset as u64) }
            .inspect_err(|_| self.state().holes.put(offset, size))?;
        self.state().places.insert(start.addr().get(), (size, offset));
        Ok(())
    }

    /// Gives back the bytes that were attached at `start`, and leaves their addresses reserved.
    ///
    /// # Safety
    ///
    /// Nothing uses them.
    pub(super) unsafe fn detach(&self, start: NonNull<u8>) -> Result<(), Error> {
        let place = self.state().places.get(&start.addr().get()).copied();
        let Some((size, offset)) = place else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { self.unmap(start, size) }?;
        self.put(offset, size)
    }

    /// # Safety
    ///
    /// This is one mapping of the file, which nothing uses.
    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise. Mapping over it leaves no gap for others to take.
        unsafe { mmap(start.as_ptr(), size, PROT_NONE, MAP_FIXED) }?;
        self.state().places.remove(&start.addr().get());
        Ok(())
    }

    /// The addresses and the offset of the mapping that has `address`, and the file.
    pub(super) fn locate(&self, address: usize) -> Result<(Range<usize>, usize, File), Error> {
        let mut state = self.state();
        let unmapped = || Error::new(ErrorKind::InvalidPointer, "the address is not mapped");
        let (&start, &(size, offset)) =
            state.places.range(..=address).next_back().ok_or_else(unmapped)?;
        let file = state.file()?.try_clone().map_err(|error| failure("dup", &error))?;
        Ok((start..start + size, offset, file))
    }
}

impl State {
    /// Whether this is a forked child, to which none of the file's bytes belong.
    fn is_parents(&self) -> bool {
        self.file.as_ref().is_some_and(|(_, maker)| maker.is_parent())
    }

    fn file(&mut self) -> Result<&File, Error> {
        if self.is_parents() {
            let message = "these shared pages are the parent process's: make a new `Host`";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if let Some((ref file, _)) = self.file {
            return Ok(file);
        }
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        // SAFETY: the name ends in a zero.
        let descriptor = unsafe { libc::memfd_create(c"subpool".as_ptr(), flags) };
        if descriptor < 0 {
            return Err(last_error("memfd_create"));
        }
        // SAFETY: the descriptor is new, and nobody else has it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        // An importer gets the descriptor. It must not cut the file short, nor seal it against us.
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL;
        // SAFETY: the file is open, and the call takes no pointer.
        if unsafe { libc::fcntl(descriptor, libc::F_ADD_SEALS, seals) } != 0 {
            return Err(last_error("fcntl"));
        }
        Ok(&self.file.insert((file, Maker::this_process())).0)
    }

    fn reach(&mut self, len: usize) -> Result<(), Error> {
        if len > self.len {
            let file = self.file()?;
            // An importer may have made it longer.
            if !file.metadata().is_ok_and(|now| now.len() >= len as u64) {
                file.set_len(len as u64).map_err(|error| failure("ftruncate", &error))?;
            }
            self.len = len;
        }
        Ok(())
    }
}

/// # Safety
///
/// The caller owns the addresses, and nothing uses them.
pub(super) unsafe fn map_file(
    start: *mut u8,
    size: usize,
    file: RawFd,
    offset: u64,
) -> Result<(), Error> {
    let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED);
    // SAFETY: the caller's promise.
    match unsafe { libc::mmap(start.cast(), size, protection, flags, file, offset as i64) } {
        MAP_FAILED => Err(last_error("mmap")),
        _ => Ok(()),
    }
}

// SAFETY: pages are distinct parts of the file, and shared mappings of one part are coherent.
unsafe impl PageHandles for MemoryFile {
    fn maps_twice(&self) -> bool {
        true
    }

    fn most_pages(&self) -> usize {
        usize::MAX
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        self.create_pages(1)
    }

    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        let size = count.saturating_mul(self.page_size);
        leave_addresses(size)?;
        self.take(size).map(|offset| PageHandle::new(offset as u64).with_pages(count))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        self.put(page.get() as usize, self.size_of(&page))
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let mut done = 0;
        for run in pages.chunk_by(|a, b| a.get() + self.size_of(a) as u64 == b.get()) {
            let size = run.iter().map(|page| self.size_of(page)).sum();
            // SAFETY: the caller vouches for the addresses, which nothing uses before this returns.
            unsafe {
                self.map(start.add(done), size, run[0].get())
                    .inspect_err(|_| _ = mmap(start.as_ptr(), done + size, PROT_NONE, MAP_FIXED))?;
            }
            done += size;
        }
        let (mut state, mut address) = (self.state(), start.addr().get());
        for page in pages {
            state.places.insert(address, (self.size_of(page), page.get() as usize));
            address += self.size_of(page);
        }
        Ok(())
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.unmap(start, self.size_of(&page)) }
    }
}
