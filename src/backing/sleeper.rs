//! A provider in front of another, whose memory can go while its addresses stay.
//!
//! It gives only addresses, pages, and page handles of its own,
//! so whatever a sub-pool holds is pages in its table, and stays valid while they are away.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::memory::offset_by;
use crate::contract::capabilities::Capabilities;
use crate::contract::pages::{PageHandle, PageHandles};
use crate::contract::provider::{Provider, RegionRequest};
use crate::error::{Error, ErrorKind};
use crate::sync::{Gate, Mutex, unique_id};

/// What becomes of the contents of blocks while their sub-pool sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to the host's heap, and back on waking.
    Keep,
    /// They are lost: on waking, the memory is as if newly reserved.
    Discard,
}

/// The memory behind a page that is awake: a handle, if the provider has them.
pub(super) type Memory = Option<PageHandle>;

#[derive(Clone, Default)]
pub(super) struct Page {
    /// `None` while it is asleep.
    pub(super) memory: Option<Memory>,
    /// Each address that it belongs at, and whether it is mapped there.
    pub(super) places: SmallVec<[(NonNull<u8>, bool); 1]>,
    /// Where its contents are among those that are saved.
    pub(super) saved_at: Option<usize>,
}

// SAFETY: the pointers are only addresses with provenance.
unsafe impl Send for Page {}

#[derive(Default)]
pub(super) struct Table {
    /// By the number of the handle that the sub-pool has, or would have.
    pub(super) pages: BTreeMap<u64, Page>,
    numbers: HashMap<usize, u64>,
    /// In one piece. The host's allocator returns that to the system, but might keep many small ones.
    pub(super) saved: Arc<Vec<MaybeUninit<u8>>>,
    /// The bytes that were given back while asleep, and that the counters still have as such.
    dropped: usize,
}

pub(crate) struct Sleeper {
    pub(super) inner: Arc<dyn Provider>,
    pub(super) page_size: usize,
    pub(crate) capabilities: Capabilities,
    /// A provider call passes it, so that none meets a page that is half asleep.
    pub(super) gate: Gate,
    pub(super) table: Mutex<Table>,
}

impl Sleeper {
    /// What a provider can do behind a sleeper. `None` if it has no virtual memory.
    pub(crate) fn capabilities_of(inner: &Capabilities) -> Option<Capabilities> {
        let page_size = inner.virtual_memory()?.page_size();
        let in_pages = inner.clone().with_granularity(page_size).with_max_align(page_size);
        Some(in_pages.with_exact_sizes(false))
    }

    pub(crate) fn new(inner: Arc<dyn Provider>, capabilities: &Capabilities) -> Option<Self> {
        let capabilities = Self::capabilities_of(capabilities)?;
        let page_size = capabilities.granularity();
        Some(Self { inner, page_size, capabilities, gate: Gate::new(), table: Mutex::default() })
    }

    /// How many of `bytes` that have been given back had no memory behind them.
    pub(super) fn take_dropped(&self, bytes: usize) -> usize {
        let dropped = &mut self.table.lock().dropped;
        let taken = bytes.min(*dropped);
        *dropped -= taken;
        taken
    }

    pub(super) fn create(&self) -> Result<Memory, Error> {
        self.inner.page_handles().map(PageHandles::create_page).transpose()
    }

    /// # Safety
    ///
    /// The memory is ours, and is mapped nowhere.
    pub(super) unsafe fn destroy(&self, memory: Memory) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.inner
            .page_handles()
            .zip(memory)
            .map_or(Ok(()), |(pages, page)| unsafe { pages.destroy_page(page) })
    }

    /// # Safety
    ///
    /// As for [`PageHandles::map_pages`]. Without handles, this is one page.
    pub(super) unsafe fn attach(&self, start: NonNull<u8>, memory: &[Memory]) -> Result<(), Error> {
        let handles: Vec<_> = memory.iter().flatten().copied().collect();
        // SAFETY: the caller's promise.
        unsafe {
            match self.inner.page_handles() {
                Some(pages) => pages.map_pages(start, &handles),
                None => self.inner.map(start, self.page_size),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`PageHandles::unmap_page`].
    pub(super) unsafe fn detach(&self, start: NonNull<u8>, memory: Memory) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.inner.page_handles().zip(memory) {
                Some((pages, page)) => pages.unmap_page(start, page),
                None => self.inner.unmap(start, self.page_size),
            }
        }
    }

    pub(super) fn page(&self, number: u64) -> Page {
        self.table.lock().pages.get(&number).cloned().unwrap_or_default()
    }

    pub(super) fn update(&self, number: u64, change: impl FnOnce(&mut Page)) {
        self.table.lock().pages.entry(number).and_modify(change);
    }

    fn add_page(&self) -> Result<u64, Error> {
        let (number, page) =
            (unique_id().get(), Page { memory: Some(self.create()?), ..Page::default() });
        self.table.lock().pages.insert(number, page);
        Ok(number)
    }

    /// # Safety
    ///
    /// The page belongs at no address.
    unsafe fn remove_page(&self, number: u64) -> Result<(), Error> {
        let memory = self.page(number).memory;
        // SAFETY: the caller's promise.
        memory.map_or(Ok(()), |memory| unsafe { self.destroy(memory) })?;
        let mut table = self.table.lock();
        table.pages.remove(&number);
        table.dropped += if memory.is_none() { self.page_size } else { 0 };
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::attach`].
    unsafe fn place(&self, start: NonNull<u8>, numbers: &[u64]) -> Result<(), Error> {
        let memory: Vec<_> =
            numbers.iter().filter_map(|&number| self.page(number).memory).collect();
        // SAFETY: the caller's promise.
        unsafe { self.attach(start, &memory) }?;
        for (index, &number) in numbers.iter().enumerate() {
            let place = offset_by(start, index * self.page_size);
            self.update(number, |page| page.places.push((place, true)));
            self.table.lock().numbers.insert(place.addr().get(), number);
        }
        Ok(())
    }

    /// Takes away the page that belongs at `start`, if there is one, and returns its number.
    ///
    /// # Safety
    ///
    /// Nothing uses that address.
    unsafe fn displace(&self, start: NonNull<u8>) -> Result<Option<u64>, Error> {
        let Some(number) = self.table.lock().numbers.get(&start.addr().get()).copied() else {
            return Ok(None);
        };
        let page = self.page(number);
        if let Some(memory) = page.memory.filter(|_| page.places.contains(&(start, true))) {
            // SAFETY: the caller's promise.
            unsafe { self.detach(start, memory) }?;
        }
        self.update(number, |page| page.places.retain(|(place, _)| *place != start));
        self.table.lock().numbers.remove(&start.addr().get());
        Ok(Some(number))
    }
}

// SAFETY: all memory is the inner provider's. It is away only between `sleep` and `wake`, whose
// caller vouches that nothing uses it. A release that fails is of memory that nothing uses again.
unsafe impl Provider for Sleeper {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn allocate(&self, _: RegionRequest) -> Result<NonNull<u8>, Error> {
        Err(Error::new(ErrorKind::Unsupported, "memory that can sleep comes only as pages"))
    }

    unsafe fn free(&self, _: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        self.allocate(request).map(drop)
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        let _passing = self.gate.pass();
        // SAFETY: the caller's promise. The memory is there, as no sub-pool sleeps while it grows.
        unsafe { self.inner.zero(start, size) }
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.inner.reserve(request)
    }

    unsafe fn unreserve(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.unreserve(base, request) }
    }

    /// One page at a time, as it does not claim to unmap any.
    unsafe fn map(&self, start: NonNull<u8>, _: usize) -> Result<(), Error> {
        let _passing = self.gate.pass();
        let number = self.add_page()?;
        // SAFETY: the caller's promise; what is undone is new.
        unsafe { self.place(start, &[number]).inspect_err(|_| _ = self.remove_page(number)) }
    }

    /// After a failure, another call goes on from there.
    unsafe fn unmap(&self, start: NonNull<u8>, _: usize) -> Result<(), Error> {
        let _passing = self.gate.pass();
        // SAFETY: the caller's promise.
        let Some(number) = unsafe { self.displace(start) }? else { return Ok(()) };
        // SAFETY: that was its only address.
        unsafe { self.remove_page(number) }.inspect_err(|_| {
            self.table.lock().numbers.insert(start.addr().get(), number);
        })
    }

    fn page_handles(&self) -> Option<&dyn PageHandles> {
        self.inner.page_handles().map(|_| self as _)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&self) -> Option<&dyn crate::contract::sharing::Sharing> {
        self.inner.sharing()
    }

    fn supports_streams(&self) -> bool {
        self.inner.supports_streams()
    }
}

// SAFETY: as for the provider.
unsafe impl PageHandles for Sleeper {
    fn maps_twice(&self) -> bool {
        self.inner.page_handles().is_some_and(PageHandles::maps_twice)
    }

    fn check_room(&self, bytes: usize) -> Result<(), Error> {
        self.inner.page_handles().map_or(Ok(()), |pages| pages.check_room(bytes))
    }

    fn create_page(&self) -> Result<PageHandle, Error> {
        let _passing = self.gate.pass();
        self.add_page().map(PageHandle::new)
    }

    unsafe fn destroy_page(&self, page: PageHandle) -> Result<(), Error> {
        let _passing = self.gate.pass();
        // SAFETY: the caller's promise.
        unsafe { self.remove_page(page.get()) }
    }

    unsafe fn map_pages(&self, start: NonNull<u8>, pages: &[PageHandle]) -> Result<(), Error> {
        let _passing = self.gate.pass();
        // SAFETY: the caller's promise.
        unsafe { self.place(start, &pages.iter().map(|page| page.get()).collect::<Vec<_>>()) }
    }

    unsafe fn unmap_page(&self, start: NonNull<u8>, _: PageHandle) -> Result<(), Error> {
        let _passing = self.gate.pass();
        // SAFETY: the caller's promise.
        unsafe { self.displace(start) }.map(drop)
    }
}
