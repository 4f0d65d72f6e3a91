//! Getting regions and ranges of addresses, in sizes that follow use.

use super::mapping::PageMapping;
use super::memory::{ProviderRegion, Release};
use super::owner::Backing;
use super::queue::Waiter;
use super::release::Released;
use crate::contract::provider::RegionRequest;
use crate::contract::span::Growth;
use crate::contract::{MAX_SIZE, PAGE};
use crate::error::{Error, ErrorKind};
use crate::sync::atomic::Ordering::SeqCst;

/// The fewest pages in a range of addresses, unless addresses are short.
const SMALLEST_RANGE: usize = 1024;
/// A region is then too large by less than a quarter.
const SIZES_PER_DOUBLING_IN_A_CAPTURE: usize = 4;

impl Backing {
    /// The size of region to get: what the strategy prefers, less for a sub-pool that holds little
    /// or is near the maximum size, so that no key's unused tail takes what another needs.
    pub(crate) fn region_size(&self, growth: Growth) -> usize {
        let (budget, minimum) = (self.budget(), growth.minimum);
        let bounds = [2 * self.account().reserved(), budget.max_size() / 8, self.room() / 4];
        let bound = bounds.into_iter().fold(self.capabilities.max_size(), usize::min);
        let mut size = growth.preferred.clamp(minimum, MAX_SIZE);
        while size > minimum && (size > bound || !self.may_share(size, PAGE)) {
            size = (size / 2 / minimum).max(1) * minimum;
        }
        let step = self.capabilities.granularity();
        let largest = self.capabilities.max_size().min(MAX_SIZE) / PAGE * PAGE;
        let largest = largest.min(self.capabilities.largest_shared_region() / step * step);
        let smallest = if growth.fills_any_size { budget.settings.smallest_region } else { 0 };
        size.max(smallest.min(largest - largest.min(self.padding_for(PAGE))))
    }

    /// How far from its start a region may first be aligned to `align`, and to 4 KiB.
    #[inline]
    fn padding_for(&self, align: usize) -> usize {
        align.max(PAGE).saturating_sub(self.capabilities.max_align())
    }

    /// The region to ask for, so that `size` bytes at `align` fit in it.
    #[inline]
    pub(crate) fn request_for(&self, size: usize, align: usize) -> RegionRequest {
        let honoured = align.max(PAGE).min(self.capabilities.max_align());
        let padded = size + self.padding_for(align);
        RegionRequest::new(padded.next_multiple_of(self.capabilities.granularity()), honoured)
    }

    /// Whether other blocks may use the region that `size` bytes at `align` need.
    pub(crate) fn may_share(&self, size: usize, align: usize) -> bool {
        self.request_for(size, align).size() <= self.capabilities.largest_shared_region()
    }

    /// The size of a block that is not pooled, and the region to ask for.
    #[inline]
    pub(crate) fn request_alone(&self, size: usize, align: usize) -> (usize, RegionRequest) {
        let pages = size.next_multiple_of(PAGE);
        let rounded = self.request_for(pages, align);
        if self.capabilities.exact_sizes() {
            (size, RegionRequest::new(size + self.padding_for(align), rounded.align()))
        } else {
            (pages, rounded)
        }
    }

    /// Gets a region whose usable bytes start at `align`. With `may_be_larger`, any larger one will do.
    /// A failure says how many bytes were still missing.
    pub(crate) fn get_region(
        &self,
        mut request: RegionRequest,
        (align, may_be_larger): (usize, bool),
        waiter: Option<&Waiter<'_>>,
    ) -> Result<ProviderRegion, (Error, usize)> {
        let size = request.size();
        let all_missing = |error| (error, size);
        self.check_size(size).map_err(all_missing)?;
        if self.is_capturing() {
            let largest = if may_be_larger { self.largest_like(request) } else { size };
            if let Some(kept) = self.take_kept(request, align, largest, waiter.is_some()) {
                return self.admit(kept).map_err(all_missing);
            }
            if waiter.is_none() {
                request = self.rounded_for_capture(request, largest);
            }
        }
        let region = match self.may_sleep() {
            true => self
                .get_as_pages(request, align, waiter)
                .map_err(|(error, got)| (error, size.saturating_sub(got)))?,
            false => self.get_whole(request, align, waiter).map_err(all_missing)?,
        };
        self.admit(region).map_err(all_missing)
    }

    /// No region goes back during a capture, so a few sizes must serve all requests.
    fn rounded_for_capture(&self, request: RegionRequest, largest: usize) -> RegionRequest {
        let step = (1 << request.size().ilog2()) / SIZES_PER_DOUBLING_IN_A_CAPTURE;
        let size = request.size().next_multiple_of(step.max(self.capabilities.granularity()));
        if size <= largest { RegionRequest::new(size, request.align()) } else { request }
    }

    #[inline]
    fn get_whole(
        &self,
        request: RegionRequest,
        align: usize,
        waiter: Option<&Waiter<'_>>,
    ) -> Result<ProviderRegion, Error> {
        self.charge(request.size(), waiter)?;
        let base = self.driver.call(|provider| provider.allocate(request));
        let base = base.inspect_err(|_| self.budget().refund(request.size()))?;
        self.driver.gained(request.size());
        let attachment = self.driver.ask(|provider| provider.attachment(base, request)).flatten();
        Ok(ProviderRegion { attachment, ..ProviderRegion::new(base, request, align, false) })
    }

    /// A region that can sleep is pages in a range of addresses of its own. A failure says how many bytes it
    /// had got.
    fn get_as_pages(
        &self,
        request: RegionRequest,
        align: usize,
        waiter: Option<&Waiter<'_>>,
    ) -> Result<ProviderRegion, (Error, usize)> {
        let (size, range) = (request.size(), RegionRequest::new(request.size(), self.page_size()));
        let base = self.driver.call(|provider| provider.reserve(range));
        let region = ProviderRegion::new(base.map_err(|error| (error, 0))?, range, align, false);
        let mut mapping = PageMapping::new(region.base, std::iter::once(0..size).collect());
        match self.fill(&mut mapping, waiter).and_then(|()| self.map(&mut mapping)) {
            Ok(()) => Ok(region),
            Err(error) => {
                self.give_back_new(ProviderRegion { is_virtual: true, ..region }, mapping.held);
                Err((error, mapping.held))
            }
        }
    }

    /// Gives back a region that no heap has seen, and that has `bytes` of memory.
    fn give_back_new(&self, region: ProviderRegion, bytes: usize) {
        let mut released = Released::default();
        self.budget().let_go(bytes, 0);
        self.offer(Release::Region(region), &mut released);
        self.budget().note(released.error.map_or(Ok(()), Err));
    }

    /// The largest region that may stand in for `request`.
    fn largest_like(&self, request: RegionRequest) -> usize {
        let largest_shared = self.capabilities.largest_shared_region();
        let largest = if request.size() <= largest_shared { largest_shared } else { usize::MAX };
        largest.min(self.capabilities.max_size()).min(MAX_SIZE).max(request.size())
    }

    /// A region that could not go back during a capture. Unless memory `is_short`, it is at most twice
    /// as large as it need be.
    #[cold]
    fn take_kept(
        &self,
        request: RegionRequest,
        align: usize,
        largest: usize,
        is_short: bool,
    ) -> Option<ProviderRegion> {
        let largest = if is_short { largest } else { largest.min(2 * request.size()) };
        let kept = self.unreleased.lock().take_kept(request.size()..=largest, request.align())?;
        self.budget().keep(kept.size());
        let region = ProviderRegion::new(kept.base, kept.request, align, false);
        Some(ProviderRegion { attachment: kept.attachment, ..region })
    }

    #[inline]
    fn check_size(&self, bytes: usize) -> Result<(), Error> {
        let largest = self.capabilities.max_size();
        if bytes <= largest {
            return Ok(());
        }
        let message = format!("the provider's largest region is {largest} bytes");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// Reserves a range of addresses with room for `size` bytes at `align`, unless the provider
    /// cannot, or a region would waste less.
    pub(crate) fn get_addresses(&self, size: usize, align: usize) -> Option<ProviderRegion> {
        let pages = self.capabilities.virtual_memory()?;
        let (page, in_all) = (pages.page_size(), self.account().reserved() + size);
        let is_coarse = page > self.budget().max_size() / 4 || page / 8 > in_all;
        if is_coarse && page > self.capabilities.granularity() {
            return None;
        }
        let least = size + align.saturating_sub(page);
        let usual = (16 * in_all).max(SMALLEST_RANGE * page).min(pages.range_size()).min(MAX_SIZE);
        // Addresses run short under sanitizers and in sandboxes.
        let mut sizes = [usual, usual / 16, 0].map(|wanted| wanted.max(least)).to_vec();
        sizes.dedup();
        sizes.into_iter().find_map(|wanted| self.reserve(wanted, align).ok())
    }

    /// Reserves a range of just `size` bytes of addresses, in whole pages.
    pub(crate) fn get_range(&self, size: usize) -> Result<ProviderRegion, Error> {
        let none = || Error::new(ErrorKind::Unsupported, "the provider has no virtual memory");
        self.capabilities.virtual_memory().ok_or_else(none).and_then(|_| self.reserve(size, PAGE))
    }

    fn reserve(&self, size: usize, align: usize) -> Result<ProviderRegion, Error> {
        let request = RegionRequest::new(size.next_multiple_of(self.page_size()), self.page_size());
        let base = self.driver.call(|provider| provider.reserve(request))?;
        self.admit(ProviderRegion::new(base, request, align, true))
    }

    /// Checks a new region, enters it in the map and zeroes it, or else gives it back.
    #[inline]
    fn admit(&self, region: ProviderRegion) -> Result<ProviderRegion, Error> {
        let (address, align) = (region.base.addr().get(), region.request.align());
        let entered = if address & (align - 1) == 0 {
            self.map.add_region(address, region.size())
        } else {
            let message =
                format!("the provider's region at {address:#x} is not aligned to {align}");
            Err(Error::new(ErrorKind::Provider, message))
        };
        let zero = |()| {
            self.zero(region.base, region.bytes()).inspect_err(|_| self.map.remove_region(address))
        };
        if let Err(error) = entered.and_then(zero) {
            let bytes = region.bytes();
            self.give_back_new(region, bytes);
            return Err(error);
        }
        self.regions.fetch_add(1, SeqCst);
        Ok(region)
    }
}
