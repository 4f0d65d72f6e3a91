//! Which offsets of a region have spans in them: the core's own record, against which it checks a
//! strategy.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::contract::PAGE;

/// The spans of a region, as two bits a page: "a span starts here", and "a span ends here".
#[derive(Default)]
pub(super) struct Occupancy(BitTree);

impl Occupancy {
    #[inline(always)]
    fn edges(range: &Range<usize>) -> (usize, usize) {
        (2 * (range.start / PAGE), 2 * (range.end / PAGE) - 1)
    }

    /// Whether no span touches `range`, which is one or more whole pages.
    #[inline(always)]
    pub(super) fn is_vacant(&self, range: &Range<usize>) -> bool {
        let (first, last) = Self::edges(range);
        self.0.at_or_before(last).is_none_or(|edge| edge < first && edge % 2 == 1)
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, range: &Range<usize>) {
        let (first, last) = Self::edges(range);
        self.0.insert(last);
        self.0.insert(first);
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, range: &Range<usize>) {
        let (first, last) = Self::edges(range);
        self.0.remove(first);
        self.0.remove(last);
    }

    /// Makes two of a span that goes on past `offset`, and returns whether there is one.
    pub(super) fn cut_at(&mut self, offset: usize) -> bool {
        let edge = 2 * (offset / PAGE);
        let is_inside = edge > 0 && self.0.at_or_before(edge - 1).is_some_and(|last| last % 2 == 0);
        if is_inside {
            self.0.insert(edge - 1);
            self.0.insert(edge);
        }
        is_inside
    }

    /// Makes one of two spans that meet at `offset`, and returns whether there are such.
    pub(super) fn join_at(&mut self, offset: usize) -> bool {
        let (edge, has) = (2 * (offset / PAGE), |edge| self.0.at_or_before(edge) == Some(edge));
        let do_meet = edge > 0 && has(edge) && has(edge - 1);
        if do_meet {
            self.0.remove(edge - 1);
            self.0.remove(edge);
        }
        do_meet
    }

    /// The parts of `range` that spans cover, from the last to the first.
    pub(super) fn within(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let mut end = range.end;
        std::iter::from_fn(move || {
            if end <= range.start {
                return None;
            }
            let mut edge = self.0.at_or_before(2 * end.div_ceil(PAGE) - 1)?;
            if edge % 2 == 1 {
                end = end.min((edge / 2 + 1) * PAGE);
                edge = self.0.at_or_before(edge - 1)?;
            }
            let part = (edge / 2 * PAGE).max(range.start)..end;
            end = part.start;
            (!part.is_empty()).then_some(part)
        })
    }
}

/// The top level is word zero or word one: the bits before this position.
const TOP: usize = 128;
/// The words hold the numbers below this, which covers 256 GiB. A request for terabytes that no
/// device has must not cost gigabytes of them.
const DENSE: usize = 1 << 27;

/// A set of numbers as levels of words, in which each bit says whether a word below has any.
///
/// The words are laid out as a heap is: word `n` is bit `n % 64` of word `n / 64`. So that the
/// lowest level need not be a power of 64 long, there is a gap of unused numbers between levels.
struct BitTree {
    words: Box<[u64]>,
    /// Where the lowest level starts in `words`; it is as long as that, a power of two.
    leaves: usize,
    /// The numbers from [`DENSE`] on.
    sparse: BTreeSet<usize>,
}

impl Default for BitTree {
    fn default() -> Self {
        Self::with_leaves(1)
    }
}

impl BitTree {
    fn with_leaves(leaves: usize) -> Self {
        Self { words: vec![0; 2 * leaves].into(), leaves, sparse: BTreeSet::new() }
    }

    /// The position of `number` among all the bits.
    #[inline(always)]
    fn position(&self, number: usize) -> usize {
        64 * self.leaves + number
    }

    #[cold]
    fn grow_for(&mut self, number: usize) {
        let mut larger = Self::with_leaves((number / 64 + 1).next_power_of_two());
        larger.sparse = std::mem::take(&mut self.sparse);
        for (index, &word) in self.words[self.leaves..].iter().enumerate().filter(|it| *it.1 != 0) {
            larger.insert(64 * index);
            larger.words[larger.leaves + index] = word;
        }
        *self = larger;
    }

    #[inline(always)]
    fn insert(&mut self, number: usize) {
        if number >= 64 * self.leaves {
            if number >= DENSE {
                self.sparse.insert(number);
                return;
            }
            self.grow_for(number);
        }
        let mut position = self.position(number);
        loop {
            let word = &mut self.words[position / 64];
            if std::mem::replace(word, *word | 1 << (position % 64)) != 0 || position < TOP {
                return;
            }
            position /= 64;
        }
    }

    #[inline(always)]
    fn remove(&mut self, number: usize) {
        if number >= DENSE {
            self.sparse.remove(&number);
            return;
        }
        let mut position = self.position(number);
        loop {
            let word = &mut self.words[position / 64];
            *word &= !(1 << (position % 64));
            if *word != 0 || position < TOP {
                return;
            }
            position /= 64;
        }
    }

    #[inline(always)]
    fn at_or_before(&self, number: usize) -> Option<usize> {
        if number >= DENSE
            && let Some(&found) = self.sparse.range(..=number).next_back()
        {
            return Some(found);
        }
        let mut position = self.position(number.min(64 * self.leaves - 1));
        // Up to the first level with a bit at or before this place. The word before a level's first
        // is in the gap, and is empty.
        loop {
            let word = self.words[position / 64] << (63 - position % 64);
            if word != 0 {
                position -= word.leading_zeros() as usize;
                break;
            }
            position = (position / 64).checked_sub(1)?;
        }
        // And down along the last bits.
        while position < self.position(0) {
            position = 64 * position + self.words[position].ilog2() as usize;
        }
        Some(position - self.position(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_found_before_the_first_number_at_any_size() {
        for leaves in (0..14).map(|bits| 1 << bits) {
            let (mut tree, last) = (BitTree::with_leaves(leaves), 64 * leaves - 1);
            tree.insert(last);
            assert_eq!(
                [0, last - 1, last].map(|number| tree.at_or_before(number)),
                [None, None, Some(last)]
            );
        }
    }

    #[test]
    fn agrees_with_a_list_of_ranges() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut occupancy, mut spans) = (Occupancy::default(), Vec::<Range<usize>>::new());
        for step in 1..20_000 {
            let start = (random.usize(..step * 20) + step % 2 * (DENSE / 2 - 9000)) * PAGE;
            let pages = 1 << random.u32(..12);
            let range = start..start + random.usize(1..=pages) * PAGE;
            let clip = |span: &Range<usize>| span.start.max(range.start)..span.end.min(range.end);
            let mut expected: Vec<_> =
                spans.iter().map(clip).filter(|part| !part.is_empty()).collect();
            expected.sort_by_key(|part| std::cmp::Reverse(part.start));

            assert_eq!(occupancy.within(range.clone()).collect::<Vec<_>>(), expected);
            assert_eq!(occupancy.is_vacant(&range), expected.is_empty());
            if expected.is_empty() {
                occupancy.insert(&range);
                spans.push(range);
            } else if spans.len() > 300 {
                occupancy.remove(&spans.swap_remove(random.usize(..spans.len())));
            }
        }
    }
}
