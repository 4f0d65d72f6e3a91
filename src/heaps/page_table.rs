//! Which pages of a virtual region have memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backing::{Page, Ranges};

/// A page is *ready*, *busy* while it is being mapped or is to be unmapped, or else unmapped.
/// Ranges are offsets in the region; those that change a state are whole pages.
pub(super) struct PageTable {
    shift: u32,
    /// A bit for each page, as far as any has been ready.
    ready: Vec<u64>,
    /// All before this offset is ready.
    ready_until: usize,
    /// The start of each busy run, by its end.
    busy: BTreeMap<usize, usize>,
    /// By offset, for each ready page, if the provider has handles.
    handles: BTreeMap<usize, Page>,
}

impl PageTable {
    pub(super) fn new(page_size: usize) -> Self {
        let (ready, busy, handles) = Default::default();
        Self { shift: page_size.ilog2(), ready, ready_until: 0, busy, handles }
    }

    #[inline]
    pub(super) fn page_size(&self) -> usize {
        1 << self.shift
    }

    /// The numbers of the pages that `range` touches.
    #[inline]
    fn numbers(&self, range: &Range<usize>) -> Range<usize> {
        range.start >> self.shift..(range.end + self.page_size() - 1) >> self.shift
    }

    /// The pages that `range` touches.
    pub(super) fn touched(&self, range: &Range<usize>) -> Range<usize> {
        let pages = self.numbers(range);
        pages.start << self.shift..pages.end << self.shift
    }

    /// The word with page `number`, in which a bit is set if that page's readiness is `wanted`.
    #[inline]
    fn word(&self, number: usize, wanted: bool) -> u64 {
        let word = self.ready.get(number / 64).copied().unwrap_or(0);
        if wanted { word } else { !word }
    }

    /// The first of `pages` whose readiness is `wanted`, or their end.
    #[inline]
    fn first(&self, pages: Range<usize>, wanted: bool) -> usize {
        let mut number = pages.start;
        while number < pages.end && (!wanted || number < 64 * self.ready.len()) {
            let bits = self.word(number, wanted) >> (number % 64);
            if bits != 0 {
                return pages.end.min(number + bits.trailing_zeros() as usize);
            }
            number = (number | 63) + 1;
        }
        pages.end
    }

    /// One past the last of `pages` whose readiness is `wanted`, or their start.
    fn after_last(&self, pages: Range<usize>, wanted: bool) -> usize {
        let mut end = if wanted { pages.end.min(64 * self.ready.len()) } else { pages.end };
        while end > pages.start {
            let bits = self.word(end - 1, wanted) << (63 - (end - 1) % 64);
            if bits != 0 {
                return pages.start.max(end - bits.leading_zeros() as usize);
            }
            end = (end - 1) & !63;
        }
        pages.start
    }

    /// Whether every page that `range` touches is ready.
    #[inline(always)]
    pub(super) fn is_ready(&self, range: &Range<usize>) -> bool {
        range.end <= self.ready_until || {
            let pages = self.numbers(range);
            self.first(pages.clone(), false) == pages.end
        }
    }

    /// The runs of pages that `range` touches whose readiness is `wanted`.
    pub(super) fn runs(&self, range: &Range<usize>, wanted: bool) -> Ranges {
        let (mut pages, mut runs) = (self.numbers(range), Ranges::new());
        loop {
            let start = self.first(pages.clone(), wanted);
            pages.start = self.first(start..pages.end, !wanted);
            if start >= pages.start {
                return runs;
            }
            runs.push(start << self.shift..pages.start << self.shift);
        }
    }

    /// The last run of ready pages that `range` touches, cut down to those that make `enough`.
    pub(super) fn last_ready(&self, range: &Range<usize>, enough: usize) -> Option<Range<usize>> {
        let pages = self.numbers(range);
        let end = self.after_last(pages.clone(), true);
        let least = pages.start.max(end.saturating_sub(enough.div_ceil(self.page_size())));
        let start = self.after_last(least..end, false);
        (start < end).then(|| start << self.shift..end << self.shift)
    }

    /// The end of the last busy run that `range` touches.
    pub(super) fn busy_until(&self, range: &Range<usize>) -> Option<usize> {
        let touching =
            self.busy.range(range.start + 1..).take_while(|(_, start)| **start < range.end);
        touching.last().map(|(&end, _)| end)
    }

    pub(super) fn has_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Marks unmapped pages as busy.
    pub(super) fn begin(&mut self, run: &Range<usize>) {
        self.busy.insert(run.end, run.start);
    }

    /// Marks a busy run as unmapped.
    pub(super) fn end(&mut self, run: &Range<usize>) {
        self.busy.remove(&run.end);
    }

    /// Marks unmapped pages as ready. `handles` has none, or starts with one for each.
    pub(super) fn add(&mut self, run: &Range<usize>, handles: impl Iterator<Item = Page>) {
        let pages = self.numbers(run);
        self.ready.resize(self.ready.len().max(pages.end.div_ceil(64)), 0);
        self.flip(pages);
        self.handles.extend(run.clone().step_by(self.page_size()).zip(handles));
    }

    /// Marks ready pages as busy, and returns their handles.
    pub(super) fn take(&mut self, run: &Range<usize>) -> Vec<Page> {
        self.flip(self.numbers(run));
        self.begin(run);
        run.clone().step_by(self.page_size()).map_while(|page| self.handles.remove(&page)).collect()
    }

    fn flip(&mut self, pages: Range<usize>) {
        for word in pages.start / 64..pages.end.div_ceil(64) {
            let below = |number: usize| (1_u128 << number.saturating_sub(64 * word).min(64)) - 1;
            self.ready[word] ^= (below(pages.end) - below(pages.start)) as u64;
        }
        let sure = pages.start.min(self.ready_until >> self.shift);
        self.ready_until = self.first(sure..64 * self.ready.len(), false) << self.shift;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_flag_for_each_page() {
        let (mut table, mut ready) = (PageTable::new(4), [false; 400]);
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..5000 {
            let start = random.usize(..1590);
            let range = start..random.usize(start + 1..=1600.min(start + 600));
            let pages = range.start / 4..range.end.div_ceil(4);
            assert_eq!(table.is_ready(&range), pages.clone().all(|page| ready[page]));

            let wanted = random.bool();
            let runs = table.runs(&range, wanted);
            let expected = pages.filter(|&page| ready[page] == wanted);
            assert!(runs.iter().flat_map(|run| run.start / 4..run.end / 4).eq(expected));
            if wanted {
                let last =
                    runs.last().map(|run| run.start.max(run.end.saturating_sub(12))..run.end);
                assert_eq!(table.last_ready(&range, 9), last);
            }
            for run in runs.iter().take(2) {
                ready[run.start / 4..run.end / 4].fill(!wanted);
                if wanted {
                    table.take(run);
                    assert_eq!(table.busy_until(&range), Some(run.end));
                    table.end(run);
                } else {
                    table.add(run, std::iter::empty());
                }
            }
        }
    }
}
