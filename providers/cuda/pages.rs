//! A context's virtual memory.

use std::ptr::NonNull;

use super::context::{Context, Shared};
use super::driver::{ERROR_OUT_OF_MEMORY, output};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, PageHandle, PageHandles};

impl Shared {
    pub(super) fn create(&self, size: usize) -> Result<PageHandle, Error> {
        let properties = self.device.page_properties();
        self.enter(|driver| {
            // SAFETY: the pointers are to a handle and to properties.
            output(|memory| unsafe { driver.cuMemCreate(memory, size, &properties, 0) })
                .map(PageHandle::new)
        })
    }

    /// # Safety
    ///
    /// The handle is the caller's. The memory lasts for as long as it is mapped.
    pub(super) unsafe fn release(&self, memory: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.enter(|driver| unsafe { driver.cuMemRelease(memory.get()) })
    }

    /// Maps pieces of memory, each with its size, one after the other.
    ///
    /// # Safety
    ///
    /// Those are whole, unmapped pages of one reserved range.
    pub(super) unsafe fn map(
        &self,
        start: NonNull<u8>,
        pieces: impl IntoIterator<Item = (PageHandle, usize)>,
    ) -> Result<(), Error> {
        let at = |address: usize| start.as_ptr().with_addr(address);
        self.enter(|driver| {
            let (mut mapped, mut next) = (Vec::new(), start.addr().get());
            let result = pieces.into_iter().try_for_each(|(piece, size)| {
                // SAFETY: the caller's promise.
                unsafe { driver.cuMemMap(at(next), size, 0, piece.get(), 0) }?;
                mapped.push((next, size));
                next += size;
                Ok(())
            });
            // SAFETY: nothing uses these mappings yet.
            let undo = |&(address, size): &_| _ = unsafe { driver.cuMemUnmap(at(address), size) };
            let admitted = result.and_then(|()| lock(&self.peers).admit(driver, &mapped));
            admitted.inspect_err(|_| mapped.iter().for_each(undo))
        })
    }

    /// Maps `memory`, and gives up its handle, so that unmapping frees it.
    ///
    /// # Safety
    ///
    /// As for [`Self::map`], and the handle is the caller's.
    pub(super) unsafe fn map_for_good(
        &self,
        start: NonNull<u8>,
        size: usize,
        memory: PageHandle,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            let (mapped, released) = (self.map(start, [(memory, size)]), self.release(memory));
            mapped?;
            released.inspect_err(|_| _ = self.unmap(start, size))
        }
    }

    /// # Safety
    ///
    /// This is one piece that is mapped, and nothing uses it through these addresses.
    pub(super) unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let mut peers = lock(&self.peers);
        // SAFETY: the caller's promise.
        self.enter(|driver| unsafe { driver.cuMemUnmap(start.as_ptr(), size) })?;
        peers.forget(start.addr().get());
        Ok(())
    }
}

/// The pages of a context that has virtual memory.
#[derive(Clone, Debug)]
pub(super) struct Pages {
    pub(super) context: Context,
    pub(super) size: usize,
}

// SAFETY: each handle is memory of its own, whose mappings are coherent for work that is in order.
// A mapping that fails is undone.
unsafe impl PageHandles for Pages {
    fn maps_twice(&self) -> bool {
        true
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        let free = self.context.free_memory()?;
        if bytes <= free {
            return Ok(());
        }
        let message = format!("the CUDA device has {free} bytes free, not {bytes}");
        Err(Error::new(ErrorKind::OutOfMemory, message).with_code(ERROR_OUT_OF_MEMORY.into()))
    }

    fn most_pages(&self) -> usize {
        usize::MAX
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        self.create_pages(1)
    }

    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        Ok(self.context.0.create(count.saturating_mul(self.size))?.with_pages(count))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.context.0.release(page) }
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let pieces = pages.iter().map(|&page| (page, page.pages() * self.size));
        // SAFETY: the caller's promise.
        unsafe { self.context.0.map(start, pieces) }
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.context.0.unmap(start, page.pages() * self.size) }
    }
}
