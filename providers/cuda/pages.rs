//! A context's virtual memory: pages on its device, or pinned pages of the host's.

use std::ptr::NonNull;
use std::sync::Arc;

use super::context::{Context, Shared};
use super::driver::{Access, AllocationProperties, Driver, ERROR_OUT_OF_MEMORY, output};
use super::peers::set_access;
use crate::providers::numa::{self, Node};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, PageHandle, PageHandles};

/// Where pages are.
#[derive(Clone, Debug)]
pub(super) enum Location {
    Device,
    /// On the first of these nodes that will give them. There is at least one.
    Host(Arc<[u32]>),
}

impl Location {
    pub(super) fn on(node: Node) -> Self {
        let mut nodes = match node {
            Node::Required(only) => vec![only],
            _ => numa::nodes(),
        };
        nodes.sort_by_key(|&other| Some(other) != node.number());
        Self::Host(nodes.into())
    }
}

impl Shared {
    fn create(&self, size: usize, properties: &AllocationProperties) -> Result<PageHandle, Error> {
        self.enter(|driver| {
            // SAFETY: the pointers are to a handle and to properties.
            output(|memory| unsafe { driver.cuMemCreate(memory, size, properties, 0) })
        })
        .map(PageHandle::new)
    }

    /// Opens new mappings to those who may use them: the address and size of each, one after the other.
    fn admit(&self, driver: &Driver, new: &[(usize, usize)], at: &Location) -> Result<(), Error> {
        let Location::Host(nodes) = at else { return lock(&self.peers).admit(driver, new) };
        let Some(&(start, _)) = new.first() else { return Ok(()) };
        let devices = (0..self.device.count).map(|device| Access::new(device, true));
        let access: Vec<_> = devices.chain([Access::for_cpu(nodes[0])]).collect();
        set_access(driver, start, new.iter().map(|(_, size)| size).sum(), &access)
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
        location: &Location,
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
            let admitted = result.and_then(|()| self.admit(driver, &mapped, location));
            admitted.inspect_err(|_| mapped.iter().for_each(undo))
        })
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
    pub(super) location: Location,
}

impl Pages {
    fn create(&self, size: usize) -> Result<PageHandle, Error> {
        let context = &self.context.0;
        let Location::Host(nodes) = &self.location else {
            return context.create(size, &context.device.page_properties());
        };
        let on = |node| context.create(size, &AllocationProperties::on_node(node));
        on(nodes[0]).or_else(|error| {
            let elsewhere = nodes[1..].iter().find_map(|&node| on(node).ok());
            elsewhere.ok_or_else(|| match error.is_shortage() {
                true => error,
                false => numa::refusal(nodes[0], &error.to_string()),
            })
        })
    }

    /// Maps new memory, and gives up its handle, so that unmapping frees it.
    ///
    /// # Safety
    ///
    /// These are whole, unmapped pages of one reserved range.
    pub(super) unsafe fn map_new(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let (context, memory) = (&self.context.0, self.create(size)?);
        // SAFETY: the caller's promise, and the handle is ours.
        unsafe {
            let mapped = context.map(start, [(memory, size)], &self.location);
            let released = context.release(memory);
            mapped?;
            released.inspect_err(|_| _ = context.unmap(start, size))
        }
    }
}

// SAFETY: each handle is memory of its own, whose mappings are coherent for work that is in order.
// A mapping that fails is undone.
unsafe impl PageHandles for Pages {
    fn maps_twice(&self) -> bool {
        true
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        let Location::Device = self.location else { return Ok(()) };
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
        Ok(self.create(count.saturating_mul(self.size))?.with_pages(count))
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.context.0.release(page) }
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let pieces = pages.iter().map(|&page| (page, page.pages() * self.size));
        // SAFETY: the caller's promise.
        unsafe { self.context.0.map(start, pieces, &self.location) }
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.context.0.unmap(start, page.pages() * self.size) }
    }
}
