//! A small device with real memory, which counts what it has given out and can fail a call.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ, PROT_WRITE};
use subpool::sharing::{Piece, Sharing};
use subpool::{
    Capabilities, Error, ErrorKind, MemoryType, PageHandle, PageHandles, Provider, RegionRequest,
    VirtualMemory,
};

pub const PAGE: usize = 64 << 10;
/// Short, so that a sub-pool soon has several.
const RANGE: usize = 12 * PAGE;
const WRITABLE: i32 = PROT_READ | PROT_WRITE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Paging {
    None,
    Plain,
    MapsOnce,
    MapsTwice,
}

#[derive(Clone)]
pub struct Device {
    paging: Paging,
    state: Arc<Mutex<State>>,
}

struct State {
    capacity: usize,
    held: usize,
    /// How many more calls succeed before one fails.
    until_failure: Option<usize>,
    failures: usize,
    /// Each page with a handle is a part of this, and no part is used twice.
    file: File,
    pages_made: u64,
}

/// # Safety
///
/// With a `start`, the caller owns those addresses.
unsafe fn map(
    start: Option<NonNull<u8>>,
    size: usize,
    protection: i32,
    page: Option<(&File, u64)>,
) -> NonNull<u8> {
    let (flags, file, offset) = page.map_or((MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), |(file, at)| {
        (MAP_SHARED, file.as_raw_fd(), at)
    });
    let (address, fixed) = start.map_or((null_mut(), 0), |start| (start.as_ptr(), MAP_FIXED));
    // SAFETY: the caller's promise.
    let mapped =
        unsafe { libc::mmap(address.cast(), size, protection, flags | fixed, file, offset as i64) };
    assert_ne!(mapped, libc::MAP_FAILED);
    NonNull::new(mapped.cast()).unwrap()
}

fn map_aligned(size: usize, protection: i32) -> NonNull<u8> {
    // SAFETY: the kernel picks the addresses, and the ends that are cut off are of this mapping.
    unsafe {
        let start = map(None, size + PAGE, protection, None);
        let before = start.align_offset(PAGE);
        libc::munmap(start.as_ptr().cast(), before);
        libc::munmap(start.as_ptr().add(before + size).cast(), PAGE - before);
        start.add(before)
    }
}

impl Device {
    pub fn new(paging: Paging, capacity: usize) -> Self {
        // SAFETY: the name is a string, and the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"pages".as_ptr(), 0)) };
        file.set_len(1 << 40).unwrap();
        let state =
            State { capacity, held: 0, until_failure: None, failures: 0, file, pages_made: 0 };
        Self { paging, state: Arc::new(Mutex::new(state)) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn held(&self) -> usize {
        self.state().held
    }

    /// How many calls have failed on purpose.
    pub fn failures(&self) -> usize {
        self.state().failures
    }

    pub fn fail_call(&self, number: usize) {
        self.state().until_failure = Some(number);
    }

    /// Returns whether the call that was to fail has been made.
    pub fn stop_failing(&self) -> bool {
        self.state().until_failure.take().is_none()
    }

    /// Starts a call that changes the bytes held by `change`.
    fn call(&self, change: isize) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.state();
        let before = state.until_failure;
        state.until_failure = before.and_then(|calls| calls.checked_sub(1));
        if before == Some(0) {
            state.failures += 1;
            return Err(Error::new(ErrorKind::Provider, "on purpose"));
        }
        let held = state.held.checked_add_signed(change).expect("more came back than went out");
        if held > state.capacity {
            return Err(Error::new(ErrorKind::OutOfMemory, "the device is full"));
        }
        state.held = held;
        Ok(state)
    }
}

// SAFETY: every region and page is a mapping of its own, readable and writable until it is given back.
unsafe impl Provider for Device {
    fn capabilities(&self) -> Capabilities {
        let pages = (self.paging != Paging::None).then(|| VirtualMemory::new(PAGE, RANGE));
        let plain = Capabilities::new(MemoryType::Host).with_cpu_access(true);
        plain.with_granularity(PAGE).with_max_align(PAGE).with_virtual_memory(pages)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.call(request.size() as isize).map(|_| map_aligned(request.size(), WRITABLE))
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        drop(self.call(-(request.size() as isize))?);
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(base.as_ptr().cast(), request.size()) };
        Ok(())
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.call(0).map(|_| map_aligned(request.size(), PROT_NONE))
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        drop(self.call(0)?);
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(base.as_ptr().cast(), request.size()) };
        Ok(())
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.call(size as isize).map(|_| _ = unsafe { map(Some(start), size, WRITABLE, None) })
    }

    /// The addresses then read as zero, so that a test fails with a message and not with a signal.
    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.call(-(size as isize)).map(|_| _ = unsafe { map(Some(start), size, PROT_READ, None) })
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        matches!(self.paging, Paging::MapsOnce | Paging::MapsTwice).then_some(self)
    }

    fn free_memory(&self) -> Option<usize> {
        let state = self.state();
        Some(state.capacity - state.held)
    }

    fn sharing(&self) -> Option<&dyn Sharing> {
        Some(self)
    }

    fn supports_streams(&self) -> bool {
        true
    }
}

// SAFETY: each page is a part of the file that no other has.
unsafe impl PageHandles for Device {
    fn maps_twice(&self) -> bool {
        self.paging == Paging::MapsTwice
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        let mut state = self.call(PAGE as isize)?;
        state.pages_made += 1;
        Ok(PageHandle::new(state.pages_made * PAGE as u64))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        let (state, mode) =
            (self.call(-(PAGE as isize))?, libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE);
        // SAFETY: the file is open.
        unsafe { libc::fallocate(state.file.as_raw_fd(), mode, page.get() as i64, PAGE as i64) };
        Ok(())
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let state = self.call(0)?;
        for (index, page) in pages.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                map(Some(start.add(index * PAGE)), PAGE, WRITABLE, Some((&state.file, page.get())))
            };
        }
        Ok(())
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, _: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.call(0).map(|_| _ = unsafe { map(Some(start), PAGE, PROT_READ, None) })
    }
}

// SAFETY: nothing is ever imported.
unsafe impl Sharing for Device {
    unsafe fn export(&self, _: NonNull<u8>, region: NonNull<[u8]>) -> Result<Piece, Error> {
        let start = region.addr().get();
        self.call(0).map(|_| Piece::new(start..start + region.len(), Vec::new(), None))
    }

    unsafe fn import(
        &self,
        _: usize,
        _: &mut dyn Iterator<Item = Result<Piece, Error>>,
    ) -> Result<NonNull<u8>, Error> {
        Err(Error::new(ErrorKind::Unsupported, "it only exports"))
    }

    unsafe fn close(&self, _: NonNull<u8>, _: usize) -> Result<(), Error> {
        Ok(())
    }
}
