//! Putting memory behind addresses: new pages, and pages that move there.

use std::ops::Range;
use std::ptr::NonNull;

use super::memory::{PageRun, Ranges, offset_by};
use super::owner::Backing;
use super::queue::Waiter;
use crate::error::{Error, ErrorKind};

/// From this many handles on, it pays to find out first whether the device has room for them all.
pub(crate) const MANY_HANDLES: usize = 32;

/// The unmapped pages under a span, and how far filling them has got. Ranges are offsets.
pub(crate) struct PageMapping {
    /// The pointer to offset zero of the region.
    base: NonNull<u8>,
    pub(crate) gaps: Ranges,
    /// The part of each gap that is for new pages. Pages that move come before it.
    new: Ranges,
    /// The parts of those that have no memory yet, the last first.
    missing: Ranges,
    /// The bytes of the handles that are its own so far: new ones, and those whose heaps have let them go.
    pub(crate) held: usize,
    /// Once it is mapped: the handles that have several pages, and cannot be cut.
    pub(crate) large: Vec<Range<usize>>,
}

impl PageMapping {
    pub(crate) fn new(base: NonNull<u8>, gaps: Ranges) -> Self {
        let (new, missing) = (gaps.clone(), gaps.iter().rev().cloned().collect());
        Self { base, gaps, new, missing, held: 0, large: Vec::new() }
    }

    fn pages(&self, offsets: &Range<usize>) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(offset_by(self.base, offsets.start), offsets.len())
    }

    /// The bytes that have no memory yet.
    pub(crate) fn missing(&self) -> usize {
        self.missing.iter().map(Range::len).sum()
    }

    /// Before it is filled: keeps the next `size` bytes of a gap for pages that move. Returns their offset.
    pub(crate) fn keep_for_move(&mut self, gap: usize, size: usize) -> usize {
        self.new[gap].start += size;
        self.missing[self.gaps.len() - 1 - gap] = self.new[gap].clone();
        self.new[gap].start - size
    }

    /// The parts that are kept so.
    pub(crate) fn moved(&self) -> impl Iterator<Item = Range<usize>> {
        let parts = self.gaps.iter().zip(&self.new).map(|(gap, new)| gap.start..new.start);
        parts.filter(|part| !part.is_empty())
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
        let bytes = mapping.missing();
        if bytes == 0 {
            return Ok(());
        }
        self.charge(bytes, waiter)?;
        let used = &self.account().own.used;
        let live = used.peak().max(bytes.saturating_add_signed(used.now()));
        // A request that is short is near some limit.
        let largest = self.pages.handle_size(live, waiter.map_or(self.room(), |_| 0));
        let filled = self.check_device(bytes, largest).and_then(|()| self.create(mapping, largest));
        filled.inspect_err(|_| self.budget().refund(mapping.missing()))
    }

    /// Refuses to make many handles that would only have to be destroyed again.
    pub(super) fn check_device(&self, bytes: usize, handle_size: usize) -> Result<(), Error> {
        match bytes / handle_size < MANY_HANDLES {
            true => Ok(()),
            false => self.pages.paging.check_room(&self.driver, bytes),
        }
    }

    fn create(&self, mapping: &mut PageMapping, mut largest: usize) -> Result<(), Error> {
        let (page, paging) = (self.page_size(), self.pages.paging);
        let takes_any_size =
            self.pages.takes_any_size(self.account().reserved() + mapping.missing());
        while let Some(part) = mapping.missing.last().cloned() {
            if part.is_empty() {
                mapping.missing.pop();
                continue;
            }
            let size = largest.min(part.len());
            let size = if takes_any_size { size } else { 1 << size.ilog2() };
            let pages = mapping.pages(&(part.start..part.start + size));
            // SAFETY: the heap has marked these unmapped pages of its range as ours to map.
            match unsafe { self.pages.create(&self.driver, pages) } {
                Ok(()) => {
                    mapping.missing.last_mut().into_iter().for_each(|part| part.start += size);
                    mapping.held += size;
                }
                // The device is nearly full, and single pages find out just how full.
                Err(error)
                    if error.kind() == ErrorKind::OutOfMemory
                        && paging.has_handles()
                        && size > page =>
                {
                    largest = page
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Makes the pages of `run` belong at `offset` as well, which has been kept for them.
    pub(crate) fn add_address(&self, run: &PageRun, mapping: &PageMapping, offset: usize) {
        self.pages.add_address(run.pages, offset_by(mapping.base, offset));
    }

    /// Makes the pages of a mapping that misses nothing ready for use. Unless the provider maps
    /// twice, those that move have left their old addresses.
    pub(crate) fn map(&self, mapping: &mut PageMapping) -> Result<(), Error> {
        let (base, page) = (mapping.base.addr().get(), self.page_size());
        let new = || mapping.new.iter().filter(|part| !part.is_empty()).cloned();
        let mut large = Vec::new();
        for (part, has_moved) in
            mapping.moved().map(|part| (part, true)).chain(new().map(|part| (part, false)))
        {
            // SAFETY: as in `create`, and the caller vouches for the old addresses.
            let handles = unsafe { self.pages.map(&self.driver, mapping.pages(&part), has_moved) }?;
            let handles = handles.filter(|handle| handle.len() > page && self.has_page_handles());
            large.extend(handles.map(|handle| handle.start - base..handle.end - base));
        }
        new().try_for_each(|part| self.zero(mapping.pages(&part).cast(), part.len()))?;
        let moved: usize = mapping.moved().map(|part| part.len()).sum();
        self.account().count(moved / page, |counters| &counters.pages_moved);
        mapping.large = large;
        Ok(())
    }
}
