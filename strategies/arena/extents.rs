//! Runs of pages that split and merge, and the index of the free ones.
//!
//! Every extent knows its neighbours, so a free merges without a search. Free extents are filed in
//! bins, 32 for each doubling of size, under two levels of bits, so a fit is found without a scan.
//!
//! An extent is in use, *free* with memory behind it, or *unmapped*. Only neighbours of one kind merge.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut, Range};

use crate::placement::{PAGE, Region, RegionId};

/// An index into [`Extents`].
pub(super) type Id = u32;

/// A record that stands for no extent. It is never free, and its links may be overwritten, which
/// spares the list operations their branches.
const NONE: Id = 0;
const BIN_BITS: u32 = 5;
const BINS: usize = 64 * 16;
/// How many extents of a bin are compared to find the best.
const HOLES_TRIED_QUICKLY: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) offset: usize,
    pub(super) size: usize,
    pub(super) region: RegionId,
    /// The neighbours in the region.
    before: Id,
    after: Id,
    /// The neighbours in the bin.
    previous: Id,
    next: Id,
    /// One more than the bin; zero unless it is free.
    filed: u16,
    /// It is free, and is known to have no whole page. So are all that follow it in its bin.
    is_bare: bool,
    pub(super) is_unmapped: bool,
}

impl Extent {
    pub(super) fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.size
    }

    pub(super) fn is_free(&self) -> bool {
        self.filed != 0
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.is_free() && !self.is_unmapped
    }

    pub(super) fn is_whole_region(&self) -> bool {
        self.before == NONE && self.after == NONE
    }

    pub(super) fn before(&self) -> Option<Id> {
        (self.before != NONE).then_some(self.before)
    }

    pub(super) fn after(&self) -> Option<Id> {
        (self.after != NONE).then_some(self.after)
    }
}

#[derive(Debug)]
pub(super) struct Extents {
    records: Vec<Extent>,
    /// The first of the records that stand for nothing now, which are linked by `next`.
    unused: Id,
    bins: Box<[Id; BINS]>,
    /// A bit for each bin that has extents, and one for each word of those that is not zero.
    bin_bits: [u64; BINS / 64],
    word_bits: u32,
    /// By size.
    unmapped: BTreeSet<(usize, Id)>,
}

/// The bin of `size`. Bins of up to 64 pages hold one size each.
#[inline(always)]
fn bin_of(size: usize) -> usize {
    let pages = size / PAGE;
    let shift = (pages | 1 << BIN_BITS).ilog2() - BIN_BITS;
    (((shift as usize) << BIN_BITS) + (pages >> shift)).min(BINS - 1)
}

impl Extents {
    pub(super) fn new() -> Self {
        Self {
            records: Vec::new(),
            unused: NONE,
            bins: Box::new([NONE; BINS]),
            bin_bits: [0; BINS / 64],
            word_bits: 0,
            unmapped: BTreeSet::new(),
        }
    }

    /// Adds a region as one extent that is in use. Whatever extent starts the region keeps that id.
    pub(super) fn add_region(&mut self, region: Region) -> Id {
        let whole = Extent {
            offset: 0,
            size: region.size(),
            region: region.id(),
            before: NONE,
            after: NONE,
            previous: NONE,
            next: NONE,
            filed: 0,
            is_bare: false,
            is_unmapped: false,
        };
        if self.records.is_empty() {
            self.records.push(whole);
        }
        self.record(whole)
    }

    /// Forgets the region that starts with `first`, none of whose extents is in use.
    pub(super) fn remove_region(&mut self, first: Id) {
        let mut next = Some(first);
        while let Some(id) = next {
            self.take(id);
            next = self[id].after();
            self.discard(id);
        }
    }

    /// The smallest free extent of at least `size`, to within a bin.
    #[inline(always)]
    pub(super) fn best_fit(&self, size: usize) -> Option<Id> {
        let bin = bin_of(size);
        match self.best_in(bin, size) {
            None => self.best_in(self.next_bin(bin + 1)?, size),
            best => best,
        }
    }

    #[inline(always)]
    fn best_in(&self, bin: usize, size: usize) -> Option<Id> {
        let (mut best, mut least, mut id) = (NONE, (usize::MAX, 0), self.bins[bin]);
        for _ in 0..HOLES_TRIED_QUICKLY {
            if id == NONE {
                break;
            }
            let extent = &self[id];
            if extent.size >= size && (extent.size, extent.offset) < least {
                (best, least) = (id, (extent.size, extent.offset));
            }
            id = extent.next;
        }
        (best != NONE).then_some(best)
    }

    /// The free extents of the last bin that has any.
    pub(super) fn largest(&self) -> impl Iterator<Item = Id> {
        let word = self.word_bits.checked_ilog2().unwrap_or(0) as usize;
        self.bin(64 * word + self.bin_bits[word].checked_ilog2().unwrap_or(0) as usize)
    }

    /// The bins with extents that may be of `size` or more, from the smallest.
    pub(super) fn bins_from(&self, size: usize) -> Vec<usize> {
        std::iter::successors(self.next_bin(bin_of(size)), |bin| self.next_bin(bin + 1)).collect()
    }

    /// The smallest free extent that `fits`, among those that may be of `sizes`. The others of its
    /// bin that fit go to the front, where a quick search finds them.
    pub(super) fn search(
        &mut self,
        sizes: Range<usize>,
        fits: impl Fn(&Extent) -> bool,
    ) -> Option<Id> {
        let mut bin = self.next_bin(bin_of(sizes.start))?;
        while bin <= bin_of(sizes.end) {
            let fitting: Vec<_> = self.bin(bin).filter(|&id| fits(&self[id])).collect();
            fitting.iter().for_each(|&id| self.move_to_front(id));
            if let Some(best) = fitting.into_iter().min_by_key(|&id| self[id].size) {
                return Some(best);
            }
            bin = self.next_bin(bin + 1)?;
        }
        None
    }

    /// Up to `most` extents of `bin` that `have_pages`. One that has none is not looked at again
    /// until it changes.
    pub(super) fn with_pages(
        &mut self,
        bin: usize,
        most: usize,
        have_pages: impl Fn(&Extent) -> bool,
    ) -> Vec<Id> {
        let (mut found, mut bare) = (Vec::new(), Vec::new());
        for id in self.bin(bin).take_while(|&id| !self[id].is_bare) {
            if found.len() == most {
                return found;
            }
            if have_pages(&self[id]) { &mut found } else { &mut bare }.push(id);
        }
        if !bare.is_empty() {
            bare.into_iter().for_each(|id| self[id].is_bare = true);
            found.iter().rev().for_each(|&id| self.move_to_front(id));
        }
        found
    }

    fn move_to_front(&mut self, id: Id) {
        self.unfile(id);
        self.file(id);
    }

    /// The unmapped extents of at least `size`, from the smallest.
    pub(super) fn unmapped_from(&self, size: usize) -> impl Iterator<Item = Id> {
        self.unmapped.range((size, 0)..).map(|&(_, id)| id)
    }

    /// Takes a free or unmapped extent into use.
    pub(super) fn take(&mut self, id: Id) {
        if std::mem::take(&mut self[id].is_unmapped) {
            self.unmapped.remove(&(self[id].size, id));
        } else {
            self.unfile(id);
        }
    }

    /// Makes an extent that is in use an unmapped one, merged with its unmapped neighbours.
    pub(super) fn unmap(&mut self, mut id: Id) {
        let Extent { before, after, .. } = self[id];
        if self[after].is_unmapped {
            self.take(after);
            self.join(id, after);
        }
        if self[before].is_unmapped {
            self.take(before);
            self.join(before, id);
            id = before;
        }
        self[id].is_unmapped = true;
        self.unmapped.insert((self[id].size, id));
    }

    /// Takes a free extent into use.
    #[inline(always)]
    pub(super) fn unfile(&mut self, id: Id) {
        let Extent { previous, next, filed, .. } = self[id];
        let bin = (filed as usize - 1) % BINS;
        self[id].filed = 0;
        self[next].previous = previous;
        self[previous].next = next;
        let first = if previous == NONE { next } else { self.bins[bin] };
        self.bins[bin] = first;
        self.bin_bits[bin / 64] &= !(u64::from(first == NONE) << (bin % 64));
        self.word_bits &= !(u32::from(self.bin_bits[bin / 64] == 0) << (bin / 64));
    }

    /// Frees an extent that has no free neighbour.
    #[inline(always)]
    pub(super) fn file(&mut self, id: Id) {
        let bin = bin_of(self[id].size);
        let next = std::mem::replace(&mut self.bins[bin], id);
        self[next].previous = id;
        let extent = &mut self[id];
        (extent.previous, extent.next) = (NONE, next);
        (extent.filed, extent.is_bare) = (bin as u16 + 1, false);
        self.bin_bits[bin / 64] |= 1 << (bin % 64);
        self.word_bits |= 1 << (bin / 64);
    }

    /// Cuts an extent that is in use after `size` bytes, and returns the rest, also in use.
    #[inline(always)]
    pub(super) fn split(&mut self, id: Id, size: usize) -> Id {
        let whole = self[id];
        let rest = self.record(Extent {
            offset: whole.offset + size,
            size: whole.size - size,
            before: id,
            ..whole
        });
        self[whole.after].before = rest;
        (self[id].size, self[id].after) = (size, rest);
        rest
    }

    /// Frees an extent, merged with its free neighbours, and returns the result.
    #[inline(always)]
    pub(super) fn free(&mut self, mut id: Id) -> Id {
        self.absorb_next(id);
        let before = self[id].before;
        if self[before].filed != 0 {
            self.unfile(before);
            self.join(before, id);
            id = before;
        }
        self.file(id);
        id
    }

    /// Extends an extent that is in use over the free one that follows it, if there is one.
    #[inline(always)]
    fn absorb_next(&mut self, id: Id) {
        let after = self[id].after;
        if self[after].filed != 0 {
            self.unfile(after);
            self.join(id, after);
        }
    }

    /// Makes one of two neighbours that are in use.
    #[inline(always)]
    pub(super) fn join(&mut self, first: Id, second: Id) {
        let Extent { size, after, .. } = self[second];
        self[after].before = first;
        let first = &mut self[first];
        (first.size, first.after) = (first.size + size, after);
        self.discard(second);
    }

    #[inline(always)]
    fn discard(&mut self, id: Id) {
        self[id].next = std::mem::replace(&mut self.unused, id);
    }

    #[inline(always)]
    fn record(&mut self, extent: Extent) -> Id {
        let id = self.unused;
        if id == NONE {
            self.records.push(extent);
            return (self.records.len() - 1) as Id;
        }
        self.unused = std::mem::replace(&mut self[id], extent).next;
        id
    }

    #[inline(always)]
    pub(super) fn bin(&self, bin: usize) -> impl Iterator<Item = Id> {
        let link = |id| (id != NONE).then_some(id);
        std::iter::successors(link(self.bins[bin]), move |&id| link(self[id].next))
    }

    /// The first bin from `bin` on that has extents.
    #[inline(always)]
    fn next_bin(&self, bin: usize) -> Option<usize> {
        let here = self.bin_bits.get(bin / 64)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let word = bin / 64 + 1 + (self.word_bits >> (bin / 64 + 1)).trailing_zeros() as usize;
        Some(64 * word + self.bin_bits.get(word)?.trailing_zeros() as usize)
    }
}

impl Index<Id> for Extents {
    type Output = Extent;

    #[inline(always)]
    fn index(&self, id: Id) -> &Extent {
        &self.records[id as usize]
    }
}

impl IndexMut<Id> for Extents {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Extent {
        &mut self.records[id as usize]
    }
}
