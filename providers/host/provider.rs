//! The provider of the host's memory.

use std::ptr::{NonNull, null_mut};

use libc::{PROT_NONE, PROT_READ, PROT_WRITE, c_int};

#[cfg(target_os = "linux")]
use super::file::MemoryFile;
use super::system::{discard, last_error, leave_addresses, mmap, munmap, system_page_size};
use crate::providers::free_memory;
use crate::providers::numa::Node;
use crate::{Capabilities, Error, ErrorKind, MemoryType, Provider, RegionRequest, VirtualMemory};

const HUGE_PAGE: usize = 2 << 20;
/// Mapping less at a time would only mean more system calls.
const MAP_STEP: usize = 64 << 10;
const ADDRESS_RANGE: usize = 32 << 30;

/// Memory from the operating system, as anonymous mappings. It has virtual memory.
///
/// To pool memory that the system may back with huge pages:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// let mapping = |(): &()| Ok(SubPool::new(Host::new().with_huge_pages(true)));
/// let block = PoolManager::<(), Arena, _>::builder(mapping).build()?.allocate(&(), 4 << 20, 64)?;
/// unsafe { block.as_ptr().write_bytes(0, block.size()) };
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Host {
    huge_pages: bool,
    node: Node,
    #[cfg(target_os = "linux")]
    pub(super) file: Option<MemoryFile>,
}

impl Host {
    /// A provider of ordinary pages.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to take memory in aligned steps of 2 MiB, and to ask Linux for transparent huge
    /// pages there. Where it has none, ordinary pages serve.
    #[must_use]
    pub fn with_huge_pages(mut self, enabled: bool) -> Self {
        self.huge_pages = enabled;
        self
    }

    /// Whether memory comes from a file in RAM, in pages of 2 MiB that have
    /// [handles](crate::PageHandles), so that idle ones can move and blocks can be
    /// [shared](crate::sharing). Off by default: such pages cost more to touch first, and a forked
    /// child shares them instead of getting a copy.
    #[cfg(target_os = "linux")]
    #[must_use]
    pub fn with_shared_pages(mut self, enabled: bool) -> Self {
        self.file = enabled.then(|| MemoryFile::new(HUGE_PAGE));
        self.with_node_of_file()
    }

    /// Sets the [NUMA node](crate::providers::numa) that pages come from. By default the system chooses.
    #[must_use]
    pub fn with_node(self, node: Node) -> Self {
        Self { node, ..self }.with_node_of_file()
    }

    fn with_node_of_file(self) -> Self {
        Self {
            #[cfg(target_os = "linux")]
            file: self.file.map(|file| file.with_node(self.node)),
            ..self
        }
    }

    fn page_size(&self) -> usize {
        if self.huge_pages { HUGE_PAGE } else { system_page_size() }
    }

    /// Maps more than is asked for, and unmaps what lies around the aligned part.
    fn map_aligned(&self, request: RegionRequest, protection: c_int) -> Result<NonNull<u8>, Error> {
        let (page, align) = (system_page_size(), request.align().max(self.page_size()));
        let size = request.size().checked_next_multiple_of(page).filter(|&size| size > 0);
        let Some((size, padded)) =
            size.and_then(|size| Some((size, size.checked_add(align - page)?)))
        else {
            return Err(Error::new(
                ErrorKind::InvalidSize,
                format!("cannot map {} bytes", request.size()),
            ));
        };
        if !align.is_power_of_two() {
            return Err(Error::new(
                ErrorKind::InvalidAlignment,
                format!("cannot align a mapping to {align}"),
            ));
        }
        // SAFETY: the kernel picks the address, so no other mapping is touched.
        let start = unsafe { mmap(null_mut(), padded, protection, 0) }?;
        // SAFETY: the mapping is new.
        leave_addresses(size).inspect_err(|_| _ = unsafe { munmap(start, padded) })?;
        let before = start.addr().get().wrapping_neg() % align;
        // SAFETY: both ends are whole pages of the new mapping. If one cannot be unmapped, only
        // addresses are lost.
        unsafe {
            let base = start.add(before);
            let _ = (munmap(start, before), munmap(base.add(size), padded - before - size));
            Ok(base)
        }
    }

    fn advise(&self, start: NonNull<u8>, size: usize) {
        #[cfg(target_os = "linux")]
        if self.huge_pages {
            // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
            unsafe { libc::madvise(start.as_ptr().cast(), size, libc::MADV_HUGEPAGE) };
        }
        let _ = (start, size);
    }
}

// SAFETY: anonymous mappings and parts of the file are distinct, zeroed, readable and writable until unmapped.
unsafe impl Provider for Host {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Host)
            .with_granularity(self.page_size())
            .with_max_align(1 << 30)
            .with_cpu_access(true)
            .with_fresh_is_zero(true)
            .with_fork_copies(self.page_handles().is_none())
            .with_virtual_memory(Some(VirtualMemory::new(
                if self.page_handles().is_some() {
                    HUGE_PAGE
                } else {
                    self.page_size().max(MAP_STEP)
                },
                ADDRESS_RANGE,
            )))
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let base = self.map_aligned(request, PROT_READ | PROT_WRITE)?;
        #[cfg(target_os = "linux")]
        if let Some(file) = &self.file {
            let size = request.size().next_multiple_of(system_page_size());
            // SAFETY: the mapping is new, and nobody else has seen it.
            unsafe { file.attach(base, size).inspect_err(|_| _ = munmap(base, size)) }?;
        }
        self.advise(base, request.size());
        // SAFETY: nobody else has seen the region.
        let undo = |_: &Error| _ = unsafe { self.free(base, request) };
        self.node.bind(base, request.size()).inspect_err(undo).map(|()| base)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        #[cfg(target_os = "linux")]
        if let Some(file) = &self.file {
            // SAFETY: the caller gives back a region that nothing uses.
            unsafe { file.detach(base) }?;
        }
        // SAFETY: the caller gives back a mapping of ours that nothing uses.
        unsafe { munmap(base, request.size()) }
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let base = self.map_aligned(request, PROT_NONE)?;
        // Linux would otherwise fill the gaps that `unmap` leaves, to make huge pages of them.
        #[cfg(all(target_os = "linux", not(miri)))]
        if !self.huge_pages {
            // SAFETY: the advice changes no contents. A kernel without huge pages refuses it.
            unsafe { libc::madvise(base.as_ptr().cast(), request.size(), libc::MADV_NOHUGEPAGE) };
        }
        Ok(base)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { munmap(base, request.size()) }
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        leave_addresses(size)?;
        #[cfg(target_os = "linux")]
        if let Some(file) = &self.file {
            // SAFETY: the pages are in a range that we reserved.
            return unsafe { file.attach(start, size) };
        }
        self.node.bind(start, size)?;
        // SAFETY: the pages are in a range that we reserved.
        if unsafe { libc::mprotect(start.as_ptr().cast(), size, PROT_READ | PROT_WRITE) } != 0 {
            return Err(last_error("mprotect"));
        }
        self.advise(start, size);
        Ok(())
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        #[cfg(target_os = "linux")]
        if let Some(file) = &self.file {
            // SAFETY: this is one whole mapping, and is unused.
            return unsafe { file.detach(start) };
        }
        // SAFETY: the pages are ours and unused.
        unsafe { discard(start, size) }
    }

    fn free_memory(&self) -> Option<usize> {
        free_memory::of_host()
    }

    fn unmaps_any_pages(&self) -> bool {
        self.page_handles().is_none()
    }

    #[cfg(target_os = "linux")]
    fn page_handles(&self) -> Option<&dyn crate::PageHandles> {
        self.file.as_ref().map(|file| file as _)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::sharing::Sharing> {
        Some(self)
    }
}
