//! [`Pages`] owns every page handle of a sub-pool, and every mapping of one.
//!
//! A handle belongs at an address from the moment that it is made, and until it is destroyed, whether or
//! not it is mapped there yet, or still. So whichever call fails, removing the addresses cleans up.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::credit::Credit;
use super::driver::Driver;
use super::handles::{Entry, Handles, addresses};
use super::paging::Paging;
use crate::error::Error;
use crate::sync::{Gate, Mutex};

/// A handle is at most this part of the highest live bytes, and of the room under the maximum size. A
/// driver's cost is by the handle, but a live block keeps all of each that it touches. With half as
/// many, a real job's first pass takes 40% less driver time, and its footprint can reach 1.06.
const HANDLES_PER_PEAK: usize = 256;

/// The ranges that it is given are whole handles, which no other call is using: a heap has marked
/// them as busy, or their region is in no heap.
pub(crate) struct Pages {
    pub(super) paging: Paging,
    pub(super) size: usize,
    pub(super) handles: Mutex<Handles>,
    /// The contents that a sleep has saved, in one piece. The host's allocator returns that to the
    /// system, but might keep many small ones.
    pub(super) saved: Mutex<Arc<Vec<MaybeUninit<u8>>>>,
    /// If the sub-pool may sleep. A removal passes it, so that none meets a handle that is half asleep.
    /// Nothing else needs to, as no sub-pool grows during a sleep or a wake.
    pub(super) gate: Option<Gate>,
    /// Neither a trim nor a reset of the peaks lowers it. Only sizes depend on it, so loom need not see it.
    highest_live: AtomicUsize,
    credit: Credit,
}

impl Pages {
    pub(super) fn new(paging: Paging, size: usize, may_sleep: bool) -> Self {
        let (handles, saved, highest_live, credit) = Default::default();
        Self { paging, size, handles, saved, gate: may_sleep.then(Gate::new), highest_live, credit }
    }

    /// The largest handle to make now, when `live` bytes are in use and there is `room` for more.
    pub(super) fn handle_size(&self, live: usize, room: usize) -> usize {
        match self.paging {
            Paging::OneByOne => self.size,
            Paging::Runs => usize::MAX,
            Paging::Handles { most_pages, .. } => {
                let highest = self.highest_live.fetch_max(live, Relaxed).max(live);
                let pages = highest.min(room) / HANDLES_PER_PEAK / self.size;
                self.size * pages.clamp(1, most_pages)
            }
        }
    }

    /// Whether a new handle may be any number of pages, if `reserved` bytes will then be held. Powers of two fit
    /// each other's gaps better, which saves a long job 1.5% of its memory. But a pool that is far below its peak
    /// has been trimmed, perhaps as at every step, and this spares it 40% of its driver calls.
    pub(super) fn takes_any_size(&self, reserved: usize) -> bool {
        self.paging == Paging::Runs || reserved < self.highest_live.load(Relaxed) / 4 * 3
    }

    /// Whether moving pages has taken less than its share of the time.
    pub(super) fn has_time_to_move(&self, driver: &Driver) -> bool {
        self.credit.is_left(&driver.budget.settings)
    }

    /// Makes one handle for `pages`, whose bytes are charged already.
    ///
    /// # Safety
    ///
    /// Those are whole pages of one reserved range, and no handle belongs there.
    pub(super) unsafe fn create(&self, driver: &Driver, pages: NonNull<[u8]>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        let memory = unsafe { self.paging.create(driver, pages, self.size) }?;
        self.handles.lock().add(pages, memory);
        driver.gained(pages.len());
        Ok(())
    }

    /// Makes the handles of `from` belong at `to` as well, where none does.
    pub(super) fn add_address(&self, from: NonNull<[u8]>, to: NonNull<u8>) {
        self.handles.lock().add_copies(addresses(from), to);
    }

    /// Maps the handles that fill `pages`, which `have_moved` there or are new. Returns the addresses of each.
    ///
    /// # Safety
    ///
    /// None is mapped there yet. Unless the provider maps twice, none is mapped anywhere.
    pub(super) unsafe fn map(
        &self,
        driver: &Driver,
        pages: NonNull<[u8]>,
        have_moved: bool,
    ) -> Result<impl Iterator<Item = Range<usize>> + use<>, Error> {
        let entries = self.handles.lock().within(addresses(pages));
        // SAFETY: the caller's promise.
        let map = || unsafe { self.map_entries(driver, &entries) };
        self.credit.spend(&driver.budget.settings, have_moved, map)?;
        Ok(entries.into_iter().map(|entry| entry.addresses()))
    }

    /// # Safety
    ///
    /// As for [`Self::map`]. There are some, and they follow each other in one reserved range.
    pub(super) unsafe fn map_entries(
        &self,
        driver: &Driver,
        entries: &[Entry],
    ) -> Result<(), Error> {
        let memory: Vec<_> = {
            let handles = self.handles.lock();
            entries.iter().filter_map(|entry| handles.handle(entry).memory).collect()
        };
        // SAFETY: the caller's promise.
        unsafe { self.paging.map(driver, entries[0].start(), &memory) }?;
        let mut handles = self.handles.lock();
        entries.iter().for_each(|entry| handles.set_mapped(entry, true));
        Ok(())
    }

    /// Takes away whatever is in `pages`, and destroys the handles that have no other address. It adds
    /// the reserved bytes that go to `released`. After a failure, another call goes on from there.
    ///
    /// # Safety
    ///
    /// Nothing uses these addresses any longer.
    pub(super) unsafe fn remove(
        &self,
        driver: &Driver,
        pages: NonNull<[u8]>,
        released: &mut usize,
    ) -> Result<(), Error> {
        let _passing = self.gate.as_ref().map(Gate::pass);
        let entries = {
            let mut handles = self.handles.lock();
            if self.paging == Paging::Runs {
                handles.fit_to(addresses(pages));
            }
            handles.within(addresses(pages))
        };
        // SAFETY: the caller's promise.
        let remove = |entry| unsafe { self.remove_entry(driver, entry) };
        entries.iter().rev().try_for_each(|entry| remove(entry).map(|bytes| *released += bytes))
    }

    /// # Safety
    ///
    /// As for [`Self::remove`].
    unsafe fn remove_entry(&self, driver: &Driver, entry: &Entry) -> Result<usize, Error> {
        let (handle, size) = (self.handles.lock().handle(entry), entry.pages.len());
        driver.unguard(entry.pages);
        if let Some(memory) = handle.memory.filter(|_| entry.is_mapped) {
            // SAFETY: the caller's promise.
            let unmap = || unsafe { self.paging.unmap(driver, entry.start(), memory) };
            self.credit.spend(&driver.budget.settings, handle.entries > 1, unmap)?;
        }
        // Another thread may be removing another of its addresses. The later of the two destroys it.
        let mut handles = self.handles.lock();
        if handles.handle(entry).entries > 1 {
            handles.remove(entry);
            return Ok(0);
        }
        handles.set_mapped(entry, false);
        drop(handles);
        match handle.memory {
            // SAFETY: that was its last address.
            Some(memory) => unsafe { self.paging.destroy(driver, entry.pages, memory) }
                .map(|()| driver.returned(size))?,
            None => driver.account.drop_asleep(size),
        }
        self.handles.lock().remove(entry);
        Ok(handle.memory.map_or(0, |_| size))
    }

    #[cfg(feature = "testing")]
    pub(super) fn bytes_in(&self, pages: NonNull<[u8]>) -> usize {
        self.handles.lock().within(addresses(pages)).iter().map(|entry| entry.pages.len()).sum()
    }

    /// The size of the largest handle that may exist.
    pub(crate) fn largest_handle(&self) -> Option<usize> {
        (self.paging != Paging::Runs).then(|| self.handle_size(0, usize::MAX))
    }
}
