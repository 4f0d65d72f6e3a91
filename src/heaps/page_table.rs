//! Which pages of a virtual region have memory.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backing::Ranges;

/// A page is *ready*, *busy* while it is being mapped or is to be unmapped, or else unmapped.
/// Ranges are offsets in the region; those that change a state are whole handles.
pub(super) struct PageTable {
    shift: u32,
    /// A bit for each page, as far as any has been ready.
    ready: Vec<u64>,
    /// All before this offset is ready.
    ready_until: usize,
    /// The start of each busy run, by its end.
    busy: BTreeMap<usize, usize>,
    /// The end of each handle that has several pages, by its start. Any other page can go by itself.
    large: BTreeMap<usize, usize>,
}

impl PageTable {
    pub(super) fn new(page_size: usize) -> Self {
        let (ready, busy, large) = Default::default();
        Self { shift: page_size.ilog2(), ready, ready_until: 0, busy, large }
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

    /// The page that has `offset`, or all of its handle.
    pub(super) fn handle_at(&self, offset: usize) -> Range<usize> {
        let start = offset >> self.shift << self.shift;
        let large = self.large.range(..=offset).next_back().filter(|(_, end)| **end > offset);
        large.map_or(start..start + self.page_size(), |(&start, &end)| start..end)
    }

    /// The pages that `range` touches, and the rest of their handles.
    pub(super) fn touched(&self, range: &Range<usize>) -> Range<usize> {
        self.handle_at(range.start).start..self.handle_at(range.end - 1).end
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

    /// The last run of whole, ready handles among the pages that `range` touches. It is cut down to
    /// those that make `enough`, and to at `most` that many bytes.
    pub(super) fn last_ready(
        &self,
        range: &Range<usize>,
        enough: usize,
        most: usize,
    ) -> Option<Range<usize>> {
        let (mut pages, most) = (self.numbers(range), most >> self.shift);
        let enough = enough.div_ceil(self.page_size()).min(most);
        // The boundaries between handles that are nearest to the start of a page, as page numbers.
        let down = |page: usize| self.handle_at(page << self.shift).start >> self.shift;
        let up = |page: usize| match down(page) == page {
            true => page,
            false => self.handle_at(page << self.shift).end >> self.shift,
        };
        while enough > 0 && !pages.is_empty() {
            let end = down(self.after_last(pages.clone(), true));
            let least = down(end.saturating_sub(enough)).max(end.saturating_sub(most));
            let start = up(self.after_last(least.max(pages.start).min(end)..end, false));
            if start < end {
                return Some(start << self.shift..end << self.shift);
            }
            // The handle before `end`, if there is one, is too large or reaches beyond the pages.
            pages.end = down(end.checked_sub(1)?);
        }
        None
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
        while let Some((&start, _)) = self.large.range(run.clone()).next() {
            self.large.remove(&start);
        }
    }

    /// Marks a busy run as ready.
    pub(super) fn add(&mut self, run: &Range<usize>) {
        let pages = self.numbers(run);
        self.busy.remove(&run.end);
        self.ready.resize(self.ready.len().max(pages.end.div_ceil(64)), 0);
        self.flip(pages);
    }

    /// Notes handles that have several pages.
    pub(super) fn add_large(&mut self, handles: &[Range<usize>]) {
        self.large.extend(handles.iter().map(|handle| (handle.start, handle.end)));
    }

    /// Marks ready pages as busy.
    pub(super) fn take(&mut self, run: &Range<usize>) {
        self.flip(self.numbers(run));
        self.begin(run);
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
                assert_eq!(table.last_ready(&range, 9, usize::MAX), last);
            }
            for run in runs.iter().take(2) {
                ready[run.start / 4..run.end / 4].fill(!wanted);
                if wanted {
                    table.take(run);
                    assert_eq!(table.busy_until(&range), Some(run.end));
                    table.end(run);
                } else {
                    table.add(run);
                }
            }
        }
    }

    #[test]
    fn a_run_is_whole_handles() {
        let mut table = PageTable::new(1);
        table.add(&(0..16));
        table.add_large(&[2..6, 6..14]);
        for (range, enough, most, expected) in [
            (0..20, 3, 99, Some(6..16)),
            (0..20, 3, 9, Some(14..16)),
            (0..14, 1, 7, Some(2..6)),
            (0..13, 99, 99, Some(0..6)),
            (3..14, 99, 99, Some(6..14)),
            (3..13, 99, 99, None),
            (0..14, 1, 3, Some(1..2)),
        ] {
            assert_eq!(table.last_ready(&range, enough, most), expected, "{range:?}");
        }
        assert_eq!(table.touched(&(5..15)), 2..15);
    }
}
