//! Getting regions and ranges of addresses, in sizes that follow use.

use super::group::Turn;
use super::memory::{HeldRegion, Release};
use super::owner::Backing;
use super::release::Released;
use crate::contract::provider::RegionRequest;
use crate::contract::span::Growth;
use crate::contract::{MAX_SIZE, PAGE};
use crate::error::{Error, ErrorKind};
use crate::sync::atomic::Ordering::SeqCst;

/// The fewest pages in a range of addresses, unless addresses are short.
const SMALLEST_RANGE: usize = 1024;

impl Backing {
    /// The size of region to get: what the strategy prefers, less for a sub-pool that holds little
    /// or is near the maximum size, so that no key's unused tail takes what another needs.
    pub(crate) fn region_size(&self, growth: Growth) -> usize {
        let (budget, minimum) = (self.budget(), growth.minimum);
        let bounds = [2 * self.account().reserved(), budget.max_size() / 8, budget.room() / 4];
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

    /// Gets a region whose usable bytes start at `align`.
    pub(crate) fn get_region(
        &self,
        request: RegionRequest,
        align: usize,
        turn: Option<&Turn<'_>>,
    ) -> Result<HeldRegion, Error> {
        self.check_size(request.size())?;
        self.budget().charge(request.size(), turn)?;
        let base = self.driver.call(|provider| provider.allocate(request));
        let base = base.inspect_err(|_| self.budget().refund(request.size()))?;
        self.driver.gained(request.size());
        let attachment = self.driver.ask(|provider| provider.attachment(base, request)).flatten();
        self.admit(HeldRegion { attachment, ..HeldRegion::new(base, request, align, false) })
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
    pub(crate) fn get_addresses(&self, size: usize, align: usize) -> Option<HeldRegion> {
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
        sizes.into_iter().find_map(|wanted| {
            let request = RegionRequest::new(wanted.next_multiple_of(page), page);
            let base = self.driver.call(|provider| provider.reserve(request)).ok()?;
            self.admit(HeldRegion::new(base, request, align, true)).ok()
        })
    }

    /// Checks a new region, enters it in the map and zeroes it, or else gives it back.
    #[inline]
    fn admit(&self, region: HeldRegion) -> Result<HeldRegion, Error> {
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
            let mut released = Released::default();
            self.budget().let_go(region.bytes(), 0);
            self.offer(Release::Region(region, Vec::new()), &mut released);
            self.budget().note(released.error.map_or(Ok(()), Err));
            return Err(error);
        }
        self.regions.fetch_add(1, SeqCst);
        Ok(region)
    }
}
