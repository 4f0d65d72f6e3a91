//! Putting memory behind addresses: new pages, and pages that move there.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::driver::handles_of;
use super::memory::{Page, PageRun, Ranges, offset_by};
use super::owner::{Backing, Paging};
use super::queue::Waiter;
use super::release::Released;
use crate::error::Error;

/// From this many pages on, it pays to find out first whether the device has room for them all.
pub(crate) const MANY_PAGES: usize = 32;

/// The unmapped pages under a span, and how far filling them has got.
pub(crate) struct PageMapping {
    /// The pointer to offset zero of the region.
    base: NonNull<u8>,
    pub(crate) gaps: Ranges,
    /// With handles, the pages so far, in the order of the gaps. Those that move come first.
    pub(crate) pages: Vec<Page>,
    /// The bytes of the pages that move.
    pub(crate) moved: usize,
    /// The bytes that have memory, from the first gap on.
    filled: usize,
    /// The bytes that are mapped, likewise.
    pub(crate) mapped: usize,
}

impl PageMapping {
    pub(crate) fn new(base: NonNull<u8>, gaps: Ranges) -> Self {
        Self { base, gaps, pages: Vec::new(), moved: 0, filled: 0, mapped: 0 }
    }

    fn size(&self) -> usize {
        self.gaps.iter().map(Range::len).sum()
    }

    /// The bytes that have no memory yet.
    pub(crate) fn missing(&self) -> usize {
        self.size() - self.filled
    }

    /// The offsets of these `bytes`, which count from the start of the first gap.
    pub(crate) fn offsets(&self, bytes: Range<usize>) -> Ranges {
        let mut passed = 0;
        let part = |gap: &Range<usize>| {
            let at = |byte: usize| gap.start + byte.saturating_sub(passed).min(gap.len());
            let part = at(bytes.start)..at(bytes.end);
            passed += gap.len();
            part
        };
        self.gaps.iter().map(part).filter(|part| !part.is_empty()).collect()
    }

    /// Uses the pages of `run`, which are no more than are missing, before any new ones.
    pub(crate) fn add_moving(&mut self, run: &PageRun) {
        self.pages.extend(run.pages.iter().cloned());
        self.moved += run.size;
        self.filled += run.size;
    }

    /// Leaves the pages that were to move where they are.
    pub(crate) fn cancel_move(&mut self, page_size: usize) {
        self.pages.drain(..self.moved / page_size);
        self.filled -= std::mem::take(&mut self.moved);
    }
}

impl Backing {
    /// Gets the memory that `mapping` is missing; none, unless all fits under the maximum size.
    /// After a failure it keeps what it has got, for another try.
    pub(crate) fn fill(
        &self,
        mapping: &mut PageMapping,
        waiter: Option<&Waiter<'_>>,
    ) -> Result<(), Error> {
        if mapping.missing() == 0 {
            return Ok(());
        }
        self.charge(mapping.missing(), waiter)?;
        let has_room = self.check_device(mapping.missing());
        has_room.inspect_err(|_| self.budget().refund(mapping.missing()))?;
        while mapping.missing() > 0 {
            let step = self.get_pages(mapping);
            let bytes = step.inspect_err(|_| self.budget().refund(mapping.missing()))?;
            self.driver.gained(bytes);
            mapping.filled += bytes;
        }
        Ok(())
    }

    /// Refuses to make many pages that would only have to be destroyed again.
    pub(super) fn check_device(&self, bytes: usize) -> Result<(), Error> {
        if bytes / self.page_size() < MANY_PAGES || !self.has_page_handles() {
            return Ok(());
        }
        self.driver.call(|provider| handles_of(provider)?.check_room(bytes))
    }

    /// Makes one call for memory, and returns how many bytes it gave.
    fn get_pages(&self, mapping: &mut PageMapping) -> Result<usize, Error> {
        if self.has_page_handles() {
            let page = self.driver.call(|provider| handles_of(provider)?.create_page())?;
            mapping.pages.push(Arc::new(page));
            return Ok(self.page_size());
        }
        let gap = mapping.offsets(mapping.filled..usize::MAX).swap_remove(0);
        let size = if self.paging == Paging::Runs { gap.len() } else { self.page_size() };
        let start = offset_by(mapping.base, gap.start);
        // SAFETY: the heap has marked these unmapped pages of its range as ours to map.
        self.driver.call(|provider| unsafe { provider.map(start, size) })?;
        mapping.mapped += size;
        Ok(size)
    }

    /// Makes the pages of a mapping that misses nothing ready for use. Unless the provider maps
    /// twice, those that move have left their old addresses.
    pub(crate) fn map(&self, mapping: &mut PageMapping) -> Result<(), Error> {
        let page_size = self.page_size();
        for gap in mapping.offsets(mapping.mapped..usize::MAX) {
            let pages = &mapping.pages[mapping.mapped / page_size..][..gap.len() / page_size];
            let pages: Vec<_> = pages.iter().map(|page| **page).collect();
            let start = offset_by(mapping.base, gap.start);
            self.driver.call(|provider| {
                // SAFETY: as in `get_pages`, and the caller vouches for the old addresses.
                unsafe { handles_of(provider)?.map_pages(start, &pages) }
            })?;
            mapping.mapped += gap.len();
        }
        for new in mapping.offsets(mapping.moved..usize::MAX) {
            self.zero(offset_by(mapping.base, new.start), new.len())?;
        }
        self.account().count(mapping.moved / page_size, |counters| &counters.pages_moved);
        Ok(())
    }

    /// Gives up the pages of a failed mapping that it did not get to map.
    pub(crate) fn discard_unmapped(&self, mapping: &mut PageMapping, released: &mut Released) {
        let mapped = mapping.pages.len().min(mapping.mapped / self.page_size());
        for page in mapping.pages.split_off(mapped) {
            self.budget().let_go(self.page_size(), 0);
            self.drop_page(page, released);
        }
    }
}
