//! A set of regions, and where in them a span goes.

use std::ops::Range;

use super::extents::{Extent, Extents, Id};
use crate::placement::{PAGE, Reclaim, Region, RegionId, Span, SpanRequest};
use crate::strategies::common::{LARGE_REGION, would_pin};

/// How many free extents are looked at for one to extend, unless it is the last try.
const LOOKS: usize = 64;
/// How many extents in a row may be of no use to a move before it gives up.
const FRUITLESS: usize = 256;

#[derive(Clone, Copy, Debug)]
struct Entry {
    region: Region,
    first: Id,
    /// Whether it is in [`Space::emptied`].
    is_listed: bool,
}

#[derive(Debug)]
pub(super) struct Space {
    extents: Extents,
    /// By region id.
    regions: Vec<Option<Entry>>,
    /// The regions that are not virtual and may be idle.
    emptied: Vec<RegionId>,
    virtual_regions: Vec<RegionId>,
    /// The size of the regions that are not virtual.
    pub(super) held: usize,
    /// The provider's.
    page: usize,
}

impl Space {
    pub(super) fn new(page: usize) -> Self {
        let (regions, emptied, virtual_regions) = Default::default();
        Self { extents: Extents::new(), regions, emptied, virtual_regions, held: 0, page }
    }

    pub(super) fn largest_hole(&self) -> usize {
        self.extents.largest().take(LOOKS).map(|id| self.extents[id].size).max().unwrap_or(0)
    }

    /// Where `request` goes in memory that the space has.
    #[inline(always)]
    pub(super) fn reuse(&mut self, request: SpanRequest) -> Option<(Id, Span)> {
        let id = match self.extents.best_fit(request.size()) {
            Some(id) if request.align() == PAGE && !request.is_thorough() => id,
            best => self.search(best, request)?,
        };
        if self.extents[id].size > LARGE_REGION && self.would_pin(id, request) {
            return None;
        }
        self.extents.unfile(id);
        Some(self.carve(id, request))
    }

    #[inline(never)]
    fn search(&mut self, best: Option<Id>, request: SpanRequest) -> Option<Id> {
        let (size, regions) = (request.size(), &self.regions);
        let fits = |extent: &Extent| padding(regions, extent, request) + size <= extent.size;
        let sure = size + request.align() - PAGE;
        let glanced =
            best.filter(|&id| fits(&self.extents[id])).or_else(|| self.extents.best_fit(sure));
        match glanced {
            Some(id) if !self.would_pin(id, request) => Some(id),
            _ if request.is_thorough() => self.extents.search(size..sure, fits).or(glanced),
            _ => glanced,
        }
    }

    #[cold]
    fn would_pin(&self, id: Id, request: SpanRequest) -> bool {
        let extent = &self.extents[id];
        extent.is_whole_region()
            && would_pin(extent.size, request)
            && !region_of(&self.regions, extent).is_virtual()
    }

    /// Serves `request` from an extent that is in use, and frees the rest of it.
    #[inline(always)]
    fn carve(&mut self, mut id: Id, request: SpanRequest) -> (Id, Span) {
        if request.align() > PAGE
            && let before @ 1.. = padding(&self.regions, &self.extents[id], request)
        {
            let rest = self.extents.split(id, before);
            self.extents.file(id);
            id = rest;
        }
        let Extent { region, offset, size, .. } = self.extents[id];
        if size > request.size() {
            let rest = self.extents.split(id, request.size());
            self.extents.file(rest);
        }
        (id, Span::new(region, offset, request.size()))
    }

    #[inline(always)]
    fn span(&self, id: Id) -> Span {
        let extent = &self.extents[id];
        Span::new(extent.region, extent.offset, extent.size)
    }

    /// Where `request` goes if it takes pages that are not mapped: over the free extent, of the largest
    /// few, that needs the fewest after it; or else at a new place.
    pub(super) fn extend(&mut self, request: SpanRequest) -> Option<(Id, Span)> {
        if self.virtual_regions.is_empty() {
            return None;
        }
        let (size, extents) = (request.size(), &self.extents);
        let needs = |id: Id| padding(&self.regions, &extents[id], request) + size;
        let with_room = |id: Id| Some((self.unmapped_within(id, needs(id))?, id));
        let free = extents.bins_from(0).into_iter().rev().flat_map(|bin| extents.bin(bin));
        let looks = if request.is_last_try() { usize::MAX } else { LOOKS };
        let extended = free.take(looks).filter_map(with_room).min();
        let fresh = || {
            let id = extents.unmapped_from(size).find(|&id| needs(id) <= extents[id].size)?;
            Some(extents[id].before().filter(|&before| extents[before].is_free()).unwrap_or(id))
        };
        let first = extended.map(|(_, id)| id).or_else(fresh)?;
        let start = extents[first].offset + padding(&self.regions, &extents[first], request);
        let id = self.take_range(first, start..start + size);
        Some((id, self.span(id)))
    }

    /// How many of the `size` bytes from the start of `first` are unmapped, unless some are in use.
    fn unmapped_within(&self, first: Id, mut size: usize) -> Option<usize> {
        let (mut id, mut unmapped) = (first, 0);
        loop {
            let extent = Some(&self.extents[id]).filter(|extent| !extent.is_in_use())?;
            unmapped += if extent.is_unmapped { extent.size.min(size) } else { 0 };
            if size <= extent.size {
                return Some(unmapped);
            }
            (id, size) = (extent.after()?, size - extent.size);
        }
    }

    /// Makes one extent in use of `range`, which lies in `id` or in those after it, and none of
    /// which is in use. The rest of each page that it touches becomes free.
    fn take_range(&mut self, mut id: Id, range: Range<usize>) -> Id {
        let next = |extents: &Extents, id: Id| extents[id].after().expect("the range has extents");
        while self.extents[id].range().end <= range.start {
            id = next(&self.extents, id);
        }
        let starts_unmapped = self.extents[id].is_unmapped;
        let mut ends_unmapped = starts_unmapped;
        self.extents.take(id);
        while self.extents[id].range().end < range.end {
            let after = next(&self.extents, id);
            ends_unmapped = self.extents[after].is_unmapped;
            self.extents.take(after);
            self.extents.join(id, after);
        }
        let pages = range.start / self.page * self.page..range.end.next_multiple_of(self.page);
        if ends_unmapped && let Some(rest) = self.cut_after(id, pages.end) {
            self.extents.unmap(rest);
        }
        if let Some(rest) = self.cut_after(id, range.end) {
            self.extents.free(rest);
        }
        if starts_unmapped && let Some(before) = self.cut_before(&mut id, pages.start) {
            self.extents.unmap(before);
        }
        if let Some(before) = self.cut_before(&mut id, range.start) {
            self.extents.free(before);
        }
        id
    }

    /// Cuts off and returns what an extent in use has from `offset` on.
    fn cut_after(&mut self, id: Id, offset: usize) -> Option<Id> {
        let range = self.extents[id].range();
        (offset < range.end).then(|| self.extents.split(id, offset - range.start))
    }

    /// Cuts off and returns what an extent in use has before `offset`.
    fn cut_before(&mut self, id: &mut Id, offset: usize) -> Option<Id> {
        let size = offset.checked_sub(self.extents[*id].offset).filter(|&size| size > 0)?;
        let rest = self.extents.split(*id, size);
        Some(std::mem::replace(id, rest))
    }

    pub(super) fn add_region(&mut self, region: Region, request: SpanRequest) -> (Id, Span) {
        let (index, first) = (region.id().index(), self.extents.add_region(region));
        self.regions.resize(self.regions.len().max(index + 1), None);
        self.regions[index] = Some(Entry { region, first, is_listed: false });
        if !region.is_virtual() {
            self.held += region.size();
            return self.carve(first, request);
        }
        self.virtual_regions.push(region.id());
        self.extents.unmap(first);
        let id = self.take_range(first, 0..request.size());
        (id, self.span(id))
    }

    #[inline(always)]
    pub(super) fn free(&mut self, id: Id) {
        let id = self.extents.free(id);
        if self.extents[id].is_whole_region() {
            self.note_emptied(self.extents[id].region);
        }
    }

    #[inline(never)]
    fn note_emptied(&mut self, region: RegionId) {
        if let Some(entry) = &mut self.regions[region.index()]
            && !entry.region.is_virtual()
            && !std::mem::replace(&mut entry.is_listed, true)
        {
            self.emptied.push(region);
        }
    }

    /// Frees an extent, and marks the pages of `gaps` that are then wholly free as unmapped.
    pub(super) fn free_unmapped(&mut self, id: Id, gaps: &[Range<usize>]) {
        let id = self.extents.free(id);
        let pages = whole_pages(&self.extents[id], self.page);
        // From the end, so that what is left to look at keeps its id.
        for gap in gaps.iter().rev() {
            let gap = gap.start.max(pages.start)..gap.end.min(pages.end);
            if !gap.is_empty() {
                let unmapped = self.take_range(id, gap);
                self.extents.unmap(unmapped);
            }
        }
    }

    /// Makes an extent in use `size` bytes long, if there is room after it.
    pub(super) fn resize(&mut self, id: Id, size: usize) -> Option<Span> {
        let range = self.extents[id].range();
        if size > range.len() {
            let after = self.extents[id].after()?;
            self.unmapped_within(after, size - range.len())?;
            let added = self.take_range(after, range.end..range.start + size);
            self.extents.join(id, added);
        } else if let Some(rest) = self.cut_after(id, range.start + size) {
            self.extents.free(rest);
        }
        Some(self.span(id))
    }

    /// Gives back idle regions that are not virtual, the largest first, while it `wants` more.
    pub(super) fn release_regions(
        &mut self,
        reclaim: &mut Reclaim<'_>,
        wants: impl Fn(&Reclaim<'_>) -> bool,
    ) {
        let mut emptied = std::mem::take(&mut self.emptied);
        let size = |id: &RegionId| self.regions[id.index()].map(|entry| entry.region.size());
        emptied.sort_by_key(|id| std::cmp::Reverse(size(id)));
        emptied.retain(|&id| {
            let Some(entry) = &mut self.regions[id.index()] else { return false };
            let first = &self.extents[entry.first];
            entry.is_listed = first.is_free() && first.is_whole_region();
            entry.is_listed && !(wants(reclaim) && self.release_region(id, reclaim))
        });
        self.emptied = emptied;
    }

    /// Gives back the virtual regions that have no spans, with their pages.
    pub(super) fn release_addresses(&mut self, reclaim: &mut Reclaim<'_>) {
        let mut regions = std::mem::take(&mut self.virtual_regions);
        regions.retain(|&id| !self.release_region(id, reclaim));
        self.virtual_regions = regions;
    }

    fn release_region(&mut self, id: RegionId, reclaim: &mut Reclaim<'_>) -> bool {
        let released = self.regions[id.index()].take_if(|_| reclaim.release_region(id));
        released.is_some_and(|Entry { region, first, .. }| {
            self.extents.remove_region(first);
            self.held -= if region.is_virtual() { 0 } else { region.size() };
            true
        })
    }

    /// Gives up the pages of free extents until no more are `wanted`. Those to move come from the
    /// smallest, which are the least use; others from the largest, which best fit comes to last.
    pub(super) fn release_pages(
        &mut self,
        reclaim: &mut Reclaim<'_>,
        is_move: bool,
        wanted: impl Fn(&Reclaim<'_>) -> usize,
        token: impl Fn(Id) -> usize,
    ) {
        if self.virtual_regions.is_empty() {
            return;
        }
        let (page, mut bins) = (self.page, self.extents.bins_from(self.page));
        if !is_move {
            bins.reverse();
        }
        for bin in bins {
            let most = if is_move { wanted(reclaim) / page + FRUITLESS } else { usize::MAX };
            let has_pages = |extent: &Extent| {
                !whole_pages(extent, page).is_empty()
                    && region_of(&self.regions, extent).is_virtual()
            };
            for id in self.extents.with_pages(bin, most, has_pages) {
                let (region, mut offsets) =
                    (self.extents[id].region, whole_pages(&self.extents[id], page));
                while !offsets.is_empty()
                    && let Some(run) = reclaim.idle_pages(region, offsets.clone(), wanted(reclaim))
                {
                    offsets.end = run.start;
                    let leaving = self.take_range(id, run);
                    if !reclaim.take_pages(self.span(leaving).with_token(token(leaving))) {
                        self.extents.free(leaving);
                    }
                }
                if wanted(reclaim) == 0 {
                    return;
                }
            }
        }
    }
}

fn region_of(regions: &[Option<Entry>], extent: &Extent) -> Region {
    regions[extent.region.index()].expect("an extent's region exists").region
}

fn padding(regions: &[Option<Entry>], extent: &Extent, request: SpanRequest) -> usize {
    region_of(regions, extent).padding(extent.offset, request.align())
}

fn whole_pages(extent: &Extent, page: usize) -> Range<usize> {
    extent.offset.next_multiple_of(page)..extent.range().end / page * page
}
