//! What could not go back yet: the provider has refused it, a stream is still using it, or a graph is
//! being captured.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use super::memory::{ProviderRegion, Release};

#[derive(Default)]
pub(super) struct Unreleased {
    /// The oldest first.
    queue: VecDeque<Release>,
    /// The addresses that a private pool's pages have moved away from, and that a graph may replay.
    pub(super) until_retired: Vec<Release>,
    old_addresses: usize,
    /// The regions that wait only for captures to end, and can serve again. By size and address.
    pub(super) kept: BTreeMap<(usize, usize), ProviderRegion>,
}

fn old_addresses(release: &Release) -> usize {
    match release {
        Release::Pages(run, _) if run.place.is_kept => run.pages.len(),
        _ => 0,
    }
}

impl Unreleased {
    pub(super) fn push(&mut self, release: Release) {
        self.old_addresses += old_addresses(&release);
        self.queue.push_back(release);
    }

    pub(super) fn push_until_retired(&mut self, release: Release) {
        self.old_addresses += old_addresses(&release);
        self.until_retired.push(release);
    }

    pub(super) fn note_retired(&mut self) {
        self.queue.extend(self.until_retired.drain(..));
    }

    pub(super) fn pop(&mut self) -> Option<Release> {
        self.queue.pop_front().inspect(|release| self.old_addresses -= old_addresses(release))
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Release> {
        self.queue.iter()
    }

    /// The bytes of addresses that pages have moved away from, and that are still mapped.
    pub(super) fn old_addresses(&self) -> usize {
        self.old_addresses
    }

    pub(super) fn keep(&mut self, region: ProviderRegion) {
        self.kept.insert((region.size(), region.base.addr().get()), region);
    }

    /// Takes the smallest kept region that has one of `sizes`, and starts at a multiple of `align`.
    pub(super) fn take_kept(
        &mut self,
        sizes: RangeInclusive<usize>,
        align: usize,
    ) -> Option<ProviderRegion> {
        let mut fitting = self.kept.range((*sizes.start(), 0)..=(*sizes.end(), usize::MAX));
        let (&key, _) = fitting.find(|((_, address), _)| address.is_multiple_of(align))?;
        self.kept.remove(&key)
    }
}
