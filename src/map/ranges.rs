//! A set of ranges of addresses that do not overlap.
//!
//! A `BTreeMap` would do, but its searches by range cost a third of an unpooled allocation.

use std::ops::RangeInclusive;

const LONGEST_RUN: usize = 64;

/// The first and last address of each, in order, in runs that are never empty.
#[derive(Default)]
pub(super) struct RangeSet(Vec<Vec<(usize, usize)>>);

impl RangeSet {
    /// The run and the index of the last range that starts at or before `address`.
    #[inline]
    fn find(&self, address: usize) -> Option<(usize, usize)> {
        let run = self.0.partition_point(|run| run[0].0 <= address).checked_sub(1)?;
        Some((run, self.0[run].partition_point(|&(first, _)| first <= address) - 1))
    }

    pub(super) fn overlaps(&self, range: RangeInclusive<usize>) -> bool {
        self.find(*range.end()).is_some_and(|(run, index)| self.0[run][index].1 >= *range.start())
    }

    /// Adds a range, unless it overlaps one that is here.
    pub(super) fn insert(&mut self, first: usize, last: usize) -> bool {
        let (run, index) = match self.find(last) {
            Some((run, index)) if self.0[run][index].1 >= first => return false,
            Some((run, index)) => (run, index + 1),
            None => (0, 0),
        };
        if self.0.is_empty() {
            self.0.push(Vec::new());
        }
        self.0[run].insert(index, (first, last));
        if self.0[run].len() > LONGEST_RUN {
            let upper = self.0[run].split_off(LONGEST_RUN / 2);
            self.0.insert(run + 1, upper);
        }
        true
    }

    /// Removes the range that starts at `first`, and returns its last address.
    pub(super) fn remove(&mut self, first: usize) -> Option<usize> {
        let (run, index) =
            self.find(first).filter(|&(run, index)| self.0[run][index].0 == first)?;
        let (_, last) = self.0[run].remove(index);
        if self.0[run].is_empty() {
            self.0.remove(run);
        }
        Some(last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_list() {
        let (mut set, mut list) = (RangeSet::default(), Vec::<(usize, usize)>::new());
        let mut random = fastrand::Rng::with_seed(1);
        for step in 0..20_000 {
            if !list.is_empty() && random.usize(..20_000) < step {
                let (first, last) = list.swap_remove(random.usize(..list.len()));
                assert_eq!((set.remove(first), set.remove(first)), (Some(last), None));
                continue;
            }
            let first = random.usize(..50_000);
            let last = first + random.usize(..30);
            let overlaps = list.iter().any(|other| other.0 <= last && other.1 >= first);
            assert_eq!(
                (set.overlaps(first..=last), set.insert(first, last)),
                (overlaps, !overlaps)
            );
            list.extend((!overlaps).then_some((first, last)));
        }
    }
}
