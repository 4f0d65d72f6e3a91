//! The queue of the requests that are short of memory, in each group.

use super::group::{Among, Group, Groups, announce};
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::unique_id;

impl Group {
    /// The bytes that requests ahead of `waiter` need; without one, that all of them need.
    #[inline]
    pub(crate) fn claimed_before(&self, waiter: Option<&Waiter<'_>>) -> usize {
        match waiter {
            None => self.claimed.load(SeqCst),
            Some(waiter) => self.claims.lock().range(..waiter.place).map(|(_, bytes)| bytes).sum(),
        }
    }

    fn set_claim(&self, place: u64, bytes: Option<usize>) {
        let mut claims = self.claims.lock();
        match bytes {
            Some(bytes) => claims.insert(place, bytes),
            None => claims.remove(&place),
        };
        self.claimed.store(claims.values().sum(), SeqCst);
    }
}

/// A request's place in the queues of both its groups.
pub(crate) struct Waiter<'a> {
    groups: Groups<'a>,
    place: u64,
    /// Each group's count of changes when the request last began to try.
    seen: [usize; 2],
}

impl<'a> Waiter<'a> {
    pub(crate) fn join(groups: Groups<'a>) -> Self {
        let place = unique_id().get();
        groups.iter().for_each(|group| group.set_claim(place, Some(0)));
        announce(groups);
        Self { groups, place, seen: [0; 2] }
    }

    /// Says how many bytes later requests must leave for this one.
    pub(crate) fn claim(&self, among: Among, bytes: usize) {
        self.groups[among as usize].set_claim(self.place, Some(bytes));
    }

    pub(crate) fn begin_try(&mut self) {
        self.seen = self.groups.map(|group| group.changes.load(SeqCst));
    }

    pub(crate) fn is_first(&self, among: Among) -> bool {
        self.groups[among as usize].claims.lock().range(..self.place).next().is_none()
    }

    /// Whether memory has changed hands since [`Self::begin_try`].
    pub(crate) fn has_changed(&self, among: Among) -> bool {
        self.groups[among as usize].changes.load(SeqCst) != self.seen[among as usize]
    }

    /// Whether no memory is on its way between owners.
    pub(crate) fn is_quiet(&self, among: Among) -> bool {
        self.groups[among as usize].transits.load(SeqCst) == 0
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        // First, so that whoever finds the way clear also finds the change.
        announce(self.groups);
        self.groups.iter().for_each(|group| group.set_claim(self.place, None));
    }
}
