//! What could not go back yet: the provider has refused it, or a stream is still using it.

use std::collections::VecDeque;

use super::memory::Release;

/// The oldest first.
#[derive(Default)]
pub(super) struct Leftovers {
    queue: VecDeque<Release>,
    old_addresses: usize,
}

fn old_addresses(release: &Release) -> usize {
    match release {
        Release::Pages(run, Some(_)) => run.size,
        _ => 0,
    }
}

impl Leftovers {
    pub(super) fn push(&mut self, release: Release) {
        self.old_addresses += old_addresses(&release);
        self.queue.push_back(release);
    }

    pub(super) fn pop(&mut self) -> Option<Release> {
        self.queue.pop_front().inspect(|release| self.old_addresses -= old_addresses(release))
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Release> {
        self.queue.iter()
    }

    /// The bytes of addresses that pages have moved away from, and that wait for a fence.
    pub(super) fn old_addresses(&self) -> usize {
        self.old_addresses
    }
}
