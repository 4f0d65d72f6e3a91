//! The four calls on a page handle, over whichever kind of virtual memory a provider has.
//!
//! A provider that has only `map` and `unmap` gets handles that never leave their first address:
//! creating one maps it, destroying it unmaps it, and the other two calls do nothing.

use std::ptr::NonNull;

use super::driver::Driver;
use crate::contract::pages::{PageHandle, PageHandles};
use crate::contract::provider::Provider;
use crate::error::{Error, ErrorKind};

/// How a provider puts memory behind addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Paging {
    /// A page goes back only if it was mapped by itself.
    OneByOne,
    /// A handle can have any size, and can be cut or joined at any page.
    Runs,
    /// The provider's own, which can move.
    Handles { maps_twice: bool, most_pages: usize },
}

fn handles_of(provider: &dyn Provider) -> Result<&dyn PageHandles, Error> {
    let gone = || Error::new(ErrorKind::Provider, "the provider no longer has page handles");
    provider.page_handles().ok_or_else(gone)
}

impl Paging {
    pub(super) fn of(provider: &dyn Provider) -> Self {
        match provider.page_handles() {
            Some(handles) => Self::Handles {
                maps_twice: handles.maps_twice(),
                most_pages: handles.most_pages().max(1),
            },
            None if provider.unmaps_any_pages() => Self::Runs,
            None => Self::OneByOne,
        }
    }

    pub(super) fn has_handles(self) -> bool {
        matches!(self, Self::Handles { .. })
    }

    /// Fails if the device is known to have fewer than `bytes` free.
    pub(super) fn check_room(self, driver: &Driver, bytes: usize) -> Result<(), Error> {
        match self.has_handles() {
            true => driver.call(|provider| handles_of(provider)?.check_room(bytes)),
            false => Ok(()),
        }
    }

    /// Gets the memory for `pages`, which are `page_size` bytes each.
    ///
    /// # Safety
    ///
    /// Those are whole, unmapped pages of one reserved range.
    pub(super) unsafe fn create(
        self,
        driver: &Driver,
        pages: NonNull<[u8]>,
        page_size: usize,
    ) -> Result<PageHandle, Error> {
        let count = pages.len() / page_size;
        let created = driver.call(|provider| match self.has_handles() {
            true => handles_of(provider)?.create_pages(count),
            false => {
                // SAFETY: the caller's promise.
                unsafe { provider.map(pages.cast(), pages.len()) }.map(|()| PageHandle::new(0))
            }
        });
        created.map(|handle| handle.with_pages(count))
    }

    /// # Safety
    ///
    /// As for [`PageHandles::map_pages`].
    pub(super) unsafe fn map(
        self,
        driver: &Driver,
        start: NonNull<u8>,
        handles: &[PageHandle],
    ) -> Result<(), Error> {
        if !self.has_handles() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        driver.call(|provider| unsafe { handles_of(provider)?.map_pages(start, handles) })
    }

    /// # Safety
    ///
    /// As for [`PageHandles::unmap_page`].
    pub(super) unsafe fn unmap(
        self,
        driver: &Driver,
        start: NonNull<u8>,
        handle: PageHandle,
    ) -> Result<(), Error> {
        if !self.has_handles() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        driver
            .call_to_release(|provider| unsafe { handles_of(provider)?.unmap_page(start, handle) })
    }

    /// # Safety
    ///
    /// `handle` belongs at `pages`, is mapped nowhere, and nothing uses its memory.
    pub(super) unsafe fn destroy(
        self,
        driver: &Driver,
        pages: NonNull<[u8]>,
        handle: PageHandle,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        driver.call_to_release(|provider| unsafe {
            match self.has_handles() {
                true => handles_of(provider)?.destroy_page(handle),
                false => provider.unmap(pages.cast(), pages.len()),
            }
        })
    }
}
