//! The system calls behind the host's memory.

use std::io;
use std::ptr::NonNull;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, c_int};

use crate::placement::PAGE;
use crate::{Error, ErrorKind};

pub(super) fn system_page_size() -> usize {
    // SAFETY: it only reads a setting.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(PAGE).max(PAGE)
}

/// # Safety
///
/// With `MAP_FIXED`, the caller owns the pages at `address`, and nothing uses them.
pub(super) unsafe fn mmap(
    address: *mut u8,
    size: usize,
    protection: c_int,
    flags: c_int,
) -> Result<NonNull<u8>, Error> {
    // SAFETY: the caller vouches for a fixed address.
    let start = unsafe {
        libc::mmap(address.cast(), size, protection, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0)
    };
    NonNull::new(start.cast()).filter(|_| start != MAP_FAILED).ok_or_else(|| last_error("mmap"))
}

/// # Safety
///
/// The caller owns the pages, and nothing uses them.
pub(super) unsafe fn munmap(start: NonNull<u8>, size: usize) -> Result<(), Error> {
    // SAFETY: the caller vouches for the pages.
    if size == 0 || unsafe { libc::munmap(start.as_ptr().cast(), size) } == 0 {
        Ok(())
    } else {
        Err(last_error("munmap"))
    }
}

/// Under a limit on the process's addresses, refuses unless there is room for the records of `size` more
/// bytes of small blocks. Those come from Rust's allocator, which aborts when it runs out.
pub(super) fn leave_addresses(size: usize) -> Result<(), Error> {
    /// For the error, and for whatever the program does about it.
    const LEAST: usize = 4 << 20;
    /// No strategy cuts a larger region into small blocks all at once.
    const LARGEST_CUT: usize = 64 << 20;

    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a limit.
    let is_known = !cfg!(miri) && unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) } == 0;
    if !is_known || limit.rlim_cur == libc::RLIM_INFINITY {
        return Ok(());
    }
    // Blocks of 8 bytes have records of a little over 2.
    let needed = LEAST + size.min(LARGEST_CUT) / 2;
    // SAFETY: the kernel picks the address, and nothing else sees the mapping.
    unsafe { munmap(mmap(std::ptr::null_mut(), needed, libc::PROT_NONE, 0)?, needed) }
}

/// Gives back the memory of anonymous pages, which then read as zero. They keep their protection:
/// a change of it would split the mapping, and Linux allows a process only so many.
///
/// # Safety
///
/// The caller owns the pages, and nothing uses them.
pub(super) unsafe fn discard(start: NonNull<u8>, size: usize) -> Result<(), Error> {
    // SAFETY: the caller vouches for the pages.
    #[cfg(all(target_os = "linux", not(miri)))]
    if unsafe { libc::madvise(start.as_ptr().cast(), size, libc::MADV_DONTNEED) } == 0 {
        return Ok(());
    }
    // Elsewhere that advice keeps the contents, and Linux refuses it for locked pages.
    // SAFETY: as above. Mapping over them leaves no gap that another mapping could take.
    unsafe { mmap(start.as_ptr(), size, libc::PROT_NONE, libc::MAP_FIXED) }.map(drop)
}

pub(super) fn last_error(call: &str) -> Error {
    failure(call, &io::Error::last_os_error())
}

pub(super) fn failure(call: &str, error: &io::Error) -> Error {
    let kind = if error.kind() == io::ErrorKind::OutOfMemory {
        ErrorKind::OutOfMemory
    } else {
        ErrorKind::Provider
    };
    Error::new(kind, format!("{call} failed: {}", error.kind()))
        .with_code(error.raw_os_error().unwrap_or(0).into())
}
