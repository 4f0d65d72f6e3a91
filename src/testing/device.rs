//! What a simulated device holds, and the rules that it checks.

use std::collections::BTreeMap;
use std::ptr::{NonNull, without_provenance_mut};

use hashbrown::HashMap;

use super::stream::SimulatedStream;
use super::usage::Usage;
use crate::holes::Holes;
use crate::sync::unique_id;
use crate::{
    Capabilities, DeviceId, Error, ErrorKind, MemoryType, PageHandle, RegionRequest, VirtualMemory,
};

/// The addresses of one device.
pub(super) const SPACE: usize = 1 << 46;

/// What a [`Simulated`](super::Simulated) device with virtual memory can do with its pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Paging {
    /// It has no [page handles](crate::PageHandles).
    Plain,
    /// A page has a handle, and one address at a time, as in Level Zero.
    MapsOnce,
    /// A page can have several addresses, as in CUDA.
    #[default]
    MapsTwice,
}

pub(super) struct State {
    pub(super) capabilities: Capabilities,
    pub(super) paging: Paging,
    pub(super) most_pages: usize,
    pub(super) capacity: usize,
    pub(super) addresses: Holes,
    /// By address, with whether each is a range of addresses.
    pub(super) regions: BTreeMap<usize, (RegionRequest, bool)>,
    /// How many addresses each page has.
    pages: HashMap<PageHandle, usize>,
    usage: Usage,
    pub(super) held: usize,
    pub(super) peak: usize,
    pub(super) allocations: usize,
    violations: Vec<String>,
}

impl State {
    pub(super) fn new() -> Self {
        let id = unique_id().get();
        let capabilities = Capabilities::new(MemoryType::Device).with_device(DeviceId::new(id));
        Self {
            capabilities: capabilities.with_granularity(64 << 10).with_max_align(64 << 10),
            paging: Paging::default(),
            most_pages: usize::MAX,
            capacity: usize::MAX,
            // No processor can reach these addresses.
            addresses: Holes::new((1 << 63) + id as usize % (1 << 16) * SPACE, SPACE),
            regions: BTreeMap::new(),
            pages: HashMap::new(),
            usage: Usage::default(),
            held: 0,
            peak: 0,
            allocations: 0,
            violations: Vec::new(),
        }
    }

    fn broken(&mut self, rule: &str, address: usize, size: usize) -> Error {
        self.violations.push(format!("{rule}: {size} bytes at {address:#x}"));
        Error::new(ErrorKind::Provider, format!("the provider contract is broken: {rule}"))
    }

    fn require(
        &mut self,
        holds: bool,
        rule: &str,
        address: usize,
        size: usize,
    ) -> Result<(), Error> {
        if holds { Ok(()) } else { Err(self.broken(rule, address, size)) }
    }

    pub(super) fn page_size(&self) -> Result<usize, Error> {
        let none =
            || Error::new(ErrorKind::Unsupported, "the simulated device has no virtual memory");
        self.capabilities.virtual_memory().map(VirtualMemory::page_size).ok_or_else(none)
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.capacity.saturating_sub(self.held)
    }

    pub(super) fn has_room(&self, size: usize) -> Result<(), Error> {
        if size <= self.free_bytes() {
            return Ok(());
        }
        let message =
            format!("the simulated device has {} bytes free, not {size}", self.free_bytes());
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    fn hold(&mut self, size: usize) {
        self.held += size;
        self.peak = self.peak.max(self.held);
    }

    pub(super) fn get_region(
        &mut self,
        request: RegionRequest,
        is_range: bool,
    ) -> Result<NonNull<u8>, Error> {
        let (size, align) = (request.size(), request.align());
        let (step, max_align, bytes) = match is_range {
            true => (self.page_size()?, self.page_size()?, 0),
            false => (self.capabilities.granularity(), self.capabilities.max_align(), size),
        };
        self.has_room(bytes)?;
        let is_valid =
            size > 0 && size.is_multiple_of(step) && align.is_power_of_two() && align <= max_align;
        self.require(is_valid, "a size or an alignment that the device does not offer", 0, size)?;
        let address = self.addresses.take(size, align).map(without_provenance_mut);
        let full =
            || Error::new(ErrorKind::OutOfMemory, "the simulated device is out of addresses");
        let base = address.and_then(NonNull::new).ok_or_else(full)?;
        self.regions.insert(base.addr().get(), (request, is_range));
        if !is_range {
            self.usage.add(base.addr().get(), size, None);
            self.hold(size);
        }
        Ok(base)
    }

    pub(super) fn put_region(
        &mut self,
        address: usize,
        request: RegionRequest,
        is_range: bool,
    ) -> Result<(), Error> {
        let (size, is_out) =
            (request.size(), self.regions.get(&address) == Some(&(request, is_range)));
        self.require(
            is_out,
            "something came back that is not out, or not as it went",
            address,
            size,
        )?;
        if !is_range {
            self.unmap(address, size, None)?;
        }
        let is_empty = !self.usage.touches(address, size);
        self.require(is_empty, "addresses came back with pages in them", address, size)?;
        self.regions.remove(&address);
        self.addresses.put(address, size);
        Ok(())
    }

    fn require_unmapped(&mut self, address: usize, size: usize) -> Result<(), Error> {
        let before = self.regions.range(..=address).next_back();
        let is_reserved = before.is_some_and(|(base, &(request, is_range))| {
            is_range && (address - base).saturating_add(size) <= request.size()
        });
        let is_whole = size > 0 && (address | size).is_multiple_of(self.page_size()?);
        let is_valid = is_reserved && is_whole && !self.usage.touches(address, size);
        self.require(
            is_valid,
            "a mapping that is not of whole, reserved, unmapped pages",
            address,
            size,
        )
    }

    pub(super) fn map(&mut self, address: usize, size: usize) -> Result<(), Error> {
        self.require_unmapped(address, size)?;
        self.has_room(size)?;
        self.hold(size);
        self.usage.add(address, size, None);
        Ok(())
    }

    pub(super) fn size_of(&self, handles: &[PageHandle]) -> Result<usize, Error> {
        Ok(handles.iter().map(|handle| handle.pages()).sum::<usize>() * self.page_size()?)
    }

    pub(super) fn map_pages(
        &mut self,
        mut address: usize,
        pages: &[PageHandle],
    ) -> Result<(), Error> {
        let page_size = self.page_size()?;
        self.require_unmapped(address, self.size_of(pages)?)?;
        for &page in pages {
            let (size, mapped) = (page.pages() * page_size, self.pages.get(&page));
            let may_map =
                mapped.is_some_and(|&count| count == 0 || self.paging == Paging::MapsTwice);
            self.require(
                may_map,
                "a page that does not exist, or is mapped already",
                address,
                size,
            )?;
            self.pages.entry(page).and_modify(|count| *count += 1);
            self.usage.add(address, size, Some(page));
            address = address.wrapping_add(size);
        }
        Ok(())
    }

    pub(super) fn unmap(
        &mut self,
        address: usize,
        size: usize,
        page: Option<PageHandle>,
    ) -> Result<(), Error> {
        self.usage.remove(address, size, page).map_err(|rule| self.broken(rule, address, size))?;
        match page {
            Some(page) => _ = self.pages.entry(page).and_modify(|count| *count -= 1),
            None => self.held -= size,
        }
        Ok(())
    }

    pub(super) fn create_pages(&mut self, count: usize) -> Result<PageHandle, Error> {
        let page = PageHandle::new(unique_id().get()).with_pages(count);
        let (size, is_offered) = (self.size_of(&[page])?, (1..=self.most_pages).contains(&count));
        self.require(is_offered, "a size of handle that the device does not offer", 0, size)?;
        self.has_room(size)?;
        self.hold(size);
        self.pages.insert(page, 0);
        Ok(page)
    }

    pub(super) fn destroy_page(&mut self, page: PageHandle) -> Result<(), Error> {
        let (size, is_loose) = (self.size_of(&[page])?, self.pages.get(&page) == Some(&0));
        self.require(is_loose, "a page was destroyed that is mapped, or does not exist", 0, size)?;
        self.pages.remove(&page);
        self.held -= size;
        Ok(())
    }

    pub(super) fn touch(
        &mut self,
        address: usize,
        size: usize,
        stream: Option<&SimulatedStream>,
    ) -> Result<(), Error> {
        self.require(
            self.usage.holds(address, size),
            "use of memory that is not held",
            address,
            size,
        )?;
        let is_safe = self.usage.is_safe(address, size, stream);
        self.require(is_safe, "memory is used twice with no order between the two", address, size)?;
        stream.inspect(|stream| self.usage.add_work(address, size, &stream.submit()));
        Ok(())
    }
}

impl Drop for State {
    fn drop(&mut self) {
        assert!(
            self.violations.is_empty() || std::thread::panicking(),
            "the provider contract was broken: {:#?}",
            self.violations
        );
    }
}
