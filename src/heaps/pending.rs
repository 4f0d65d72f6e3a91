//! The offsets of a region that streams have freed, and may still be using.
//!
//! Such offsets go straight back to the strategy, to be split and merged like any other. An entry
//! stays when they are handed out again, so memory that comes back by a plain free is still guarded.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use crate::order::{Ticket, Timeline};

#[derive(Default)]
pub(super) struct Pending {
    /// Ranges that do not overlap: the start and the ticket of each, by its end.
    entries: BTreeMap<usize, (usize, Ticket)>,
    recent: Recent,
    /// How many entries were left when the complete ones were last dropped.
    survivors: usize,
}

/// The entries that were written last, which spare most frees the search: a stream that runs ahead
/// of the device soon has a few entries for all that it uses.
#[derive(Default)]
struct Recent {
    /// The timeline's id and the epoch that all of them have.
    ticket: (u64, u64),
    ranges: [Range<usize>; 4],
}

impl Pending {
    pub(super) fn overlapping(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, &Ticket)> {
        let from_start = self.entries.range(range.start + 1..);
        from_start
            .map(|(&end, (start, ticket))| (*start..end, ticket))
            .take_while(move |(entry, _)| entry.start < range.end)
    }

    /// Guards `range` with this epoch in place of whatever guarded it before.
    #[inline(always)]
    pub(super) fn cover(&mut self, range: Range<usize>, timeline: &Arc<Timeline>, epoch: u64) {
        let has = |entry: &Range<usize>| (entry.start <= range.start) & (range.end <= entry.end);
        if self.recent.ticket != (timeline.id, epoch) || !has(&self.recent.ranges[0]) {
            self.cover_elsewhere(range, timeline, epoch);
        }
    }

    #[inline(never)]
    fn cover_elsewhere(&mut self, range: Range<usize>, timeline: &Arc<Timeline>, epoch: u64) {
        let ticket = (timeline.id, epoch);
        if self.recent.ticket != ticket {
            self.recent = Recent { ticket, ..Recent::default() };
        }
        let has = |entry: &Range<usize>| (entry.start <= range.start) & (range.end <= entry.end);
        if !self.recent.ranges.iter().fold(false, |found, entry| found | has(entry)) {
            let [a, b, c, _] = self.recent.ranges.clone();
            self.recent.ranges = [self.write(range, timeline, epoch), a, b, c];
        }
    }

    /// Enters `range`, and returns the entry that it has become part of.
    #[inline(never)]
    fn write(
        &mut self,
        mut range: Range<usize>,
        timeline: &Arc<Timeline>,
        epoch: u64,
    ) -> Range<usize> {
        if self.entries.len() > 2 * self.survivors + 16 {
            self.entries.retain(|_, (_, ticket)| !ticket.is_complete());
            self.survivors = self.entries.len();
        }
        let is_same = |ticket: &Ticket| ticket.is_on(Some(timeline)) && ticket.epoch == epoch;
        let mut from = range.start;
        // Entries that touch the range merge with it if they have its ticket, and else make way.
        while let Some((&end, (start, ticket))) = self.entries.range_mut(from..).next()
            && *start <= range.end
        {
            from = end + 1;
            if is_same(ticket) {
                if end >= range.end {
                    *start = range.start.min(*start);
                    return *start..end;
                }
                range.start = range.start.min(*start);
                self.entries.remove(&end);
            } else if end > range.start && *start < range.end {
                let before = (*start < range.start).then(|| (*start, ticket.clone()));
                if end > range.end {
                    *start = range.end;
                } else {
                    self.entries.remove(&end);
                }
                self.entries.extend(before.map(|entry| (range.start, entry)));
            }
        }
        self.entries.insert(range.end, (range.start, Ticket { timeline: timeline.clone(), epoch }));
        range
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_an_epoch_for_each_offset() {
        let timeline = Arc::new(Timeline::new(None));
        let mut random = fastrand::Rng::with_seed(2);
        let (mut pending, mut expected) = (Pending::default(), [0; 64]);
        for _ in 0..5_000 {
            let start = random.usize(..63);
            let range = start..random.usize(start + 1..=64.min(start + 12));
            let epoch = random.u64(1..4);
            expected[range.clone()].fill(epoch);
            pending.cover(range, &timeline, epoch);

            let mut found = [0; 64];
            for (entry, ticket) in pending.overlapping(0..64) {
                assert!(found[entry.clone()].iter().all(|&epoch| epoch == 0), "entries overlap");
                found[entry].fill(ticket.epoch);
            }
            assert_eq!(found, expected);
        }
    }
}
