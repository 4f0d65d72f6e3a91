//! Best fit over ranges of numbers, for private pools and for providers that hand out parts of one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// How many holes that are long enough, but misaligned, are tried before one that is sure to do.
const MISALIGNED_TRIED: usize = 16;

/// The free runs of a range. Neighbours are always merged.
#[derive(Debug, Default)]
pub(crate) struct Holes {
    /// The size of each, by its start.
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl Holes {
    pub(crate) fn new(start: usize, size: usize) -> Self {
        let mut holes = Self::default();
        holes.insert(start, size);
        holes
    }

    fn insert(&mut self, start: usize, size: usize) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    fn remove(&mut self, start: usize) -> Option<usize> {
        self.by_start.remove(&start).inspect(|&size| _ = self.by_size.remove(&(size, start)))
    }

    /// Where `size` numbers would start, on a multiple of `align`, in the smallest hole that has room.
    pub(crate) fn find(&self, size: usize, align: usize) -> Option<usize> {
        let start_in = |&(room, start): &(usize, usize)| {
            let padding = start.wrapping_neg() & align.wrapping_sub(1);
            (room.checked_sub(padding)? >= size).then(|| start + padding)
        };
        let (long_enough, sure) =
            (self.by_size.range((size, 0)..), (size.saturating_add(align), 0));
        let first = long_enough.clone().take(MISALIGNED_TRIED);
        first.chain(self.by_size.range(sure..).take(1)).chain(long_enough).find_map(start_in)
    }

    /// Takes what [`Self::find`] gives.
    pub(crate) fn take(&mut self, size: usize, align: usize) -> Option<usize> {
        self.find(size, align).filter(|&start| self.take_at(start, size))
    }

    /// The holes of `size` or more, the smallest first.
    pub(crate) fn at_least(&self, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
        self.by_size.range((size, 0)..).map(|&(size, start)| start..start + size)
    }

    /// The hole that `number` is in.
    pub(crate) fn around(&self, number: usize) -> Option<Range<usize>> {
        let (&start, &size) = self.by_start.range(..=number).next_back()?;
        (number - start < size).then(|| start..start.saturating_add(size))
    }

    /// Takes `size` numbers from `start` on, if they are all free.
    pub(crate) fn take_at(&mut self, start: usize, size: usize) -> bool {
        let Some((&first, &room)) = self.by_start.range(..=start).next_back() else { return false };
        let Some(rest) = room.checked_sub(start - first).and_then(|left| left.checked_sub(size))
        else {
            return false;
        };
        self.remove(first);
        self.insert(first, start - first);
        self.insert(start.wrapping_add(size), rest);
        true
    }

    pub(crate) fn put(&mut self, mut start: usize, mut size: usize) {
        size += start.checked_add(size).and_then(|end| self.remove(end)).unwrap_or(0);
        if let Some(before) = start.checked_sub(1).and_then(|last| self.around(last)) {
            self.remove(before.start);
            (start, size) = (before.start, size + before.len());
        }
        self.insert(start, size);
    }
}
