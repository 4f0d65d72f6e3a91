//! Pages that exist apart from their addresses.

use std::ptr::NonNull;

use crate::error::{Error, ErrorKind};

/// Names one or more pages of a provider's memory, by a number of the provider's choice. They are
/// mapped, moved and given back together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageHandle {
    number: u64,
    pages: usize,
}

impl PageHandle {
    /// The handle with this number, for one page.
    pub const fn new(number: u64) -> Self {
        Self { number, pages: 1 }
    }

    /// The same handle, for this many pages.
    #[must_use]
    pub const fn with_pages(self, pages: usize) -> Self {
        Self { pages, ..self }
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.number
    }

    /// How many pages it has.
    pub const fn pages(self) -> usize {
        self.pages
    }
}

/// A provider's pages, made and mapped in separate steps, so that a manager can move an idle page
/// to where a block needs it. From [`Provider::page_handles`](crate::Provider::page_handles).
///
/// A page has the size of the provider's [virtual memory](crate::VirtualMemory), and is mapped in
/// ranges from [`reserve`](crate::Provider::reserve).
///
/// # Safety
///
/// - Each page is distinct memory, as the provider's capabilities describe it, until it is destroyed.
/// - If a page [can be mapped twice](Self::maps_twice), its addresses show the same memory to work
///   that is in order.
/// - A call that fails or panics changes nothing.
pub unsafe trait PageHandles: Send + Sync {
    /// Whether a page can be at several addresses at once. If so, it can move while a stream is
    /// still using it.
    fn maps_twice(&self) -> bool;

    /// Fails as [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device is known to have fewer
    /// than `bytes` free. A manager asks before it makes many pages, so that a request that cannot
    /// fit fails at once.
    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        let _ = bytes;
        Ok(())
    }

    /// Gets a page, with no address.
    fn create_page(&self) -> Result<PageHandle, Error>;

    /// The most pages that one handle can have. A driver's cost is mostly by the handle, so a manager
    /// that holds much memory asks for larger ones. One by default.
    fn most_pages(&self) -> usize {
        1
    }

    /// Gets one handle for `count` pages, up to [`most_pages`](Self::most_pages).
    fn create_pages(&self, count: usize) -> Result<PageHandle, Error> {
        match count {
            1 => self.create_page(),
            _ => Err(Error::new(ErrorKind::Unsupported, "the provider's handles have one page")),
        }
    }

    /// Gives a handle's pages back.
    ///
    /// # Safety
    ///
    /// It is one of this provider's, and is mapped nowhere.
    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error>;

    /// Maps the handles in `pages` one after the other from `start`, each [whole](PageHandle::pages), ready for use.
    ///
    /// # Safety
    ///
    /// Those are whole, unmapped pages of one reserved range. The handles are this provider's and,
    /// unless it maps twice, are mapped nowhere.
    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error>;

    /// Takes one handle away from an address, and keeps it.
    ///
    /// # Safety
    ///
    /// `page` is mapped at `start`, and nothing uses it through that address.
    unsafe fn unmap_page(&self, start: NonNull<u8>, page: PageHandle) -> Result<(), Error>;
}
