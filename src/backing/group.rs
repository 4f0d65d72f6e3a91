//! The sub-pools that compete for memory: those of one manager, or those on one device.
//!
//! A request that is short of memory needs three things from its group. It must find the sub-pools
//! that have idle memory, with no walk over those that have none. It must not give up while another
//! thread is carrying memory from one owner to the next. And it must know which requests came before
//! it, or each could hold half of what both need.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use super::budget::Budget;
use crate::order::Ticket;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::atomic::{AtomicIsize, AtomicU64, AtomicUsize};
use crate::sync::{Mutex, push_pruning, wait_until};

/// Which of a sub-pool's two groups is meant.
#[derive(Clone, Copy)]
pub(crate) enum Among {
    Manager,
    Device,
}

/// A sub-pool's groups, by [`Among`].
pub(crate) type Groups<'a> = [&'a Group; 2];

/// A sub-pool, as its groups see it.
pub(crate) trait Member: Send + Sync {
    fn groups(&self) -> Groups<'_>;

    fn budget(&self) -> &Budget;

    /// Releases `wanted` idle bytes if it can. `taken_from` is the group among whose candidates it
    /// has just been, if any. Returns about how many went, and the pending frees that might add to that.
    fn give_up(&self, wanted: usize, taken_from: Option<Among>) -> (usize, Vec<Ticket>);

    fn usage(&self) -> Usage;

    /// Releases what it has kept for as long as graphs were being captured.
    fn after_captures(&self);
}

/// What a sub-pool's reserved bytes are doing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Live bytes that the manager's totals do not have yet.
    pub(crate) unpublished: usize,
    pub(crate) pending: usize,
    /// Pending and idle bytes together.
    pub(crate) not_live: usize,
    pub(crate) largest_hole: usize,
}

/// In [`Group::releases`], one capture. The bits below it count the releases under way.
const CAPTURE: u64 = 1 << 32;

#[derive(Default)]
pub(crate) struct Group {
    /// The members that may have idle or pending memory, each once.
    candidates: Mutex<VecDeque<Weak<dyn Member>>>,
    /// How many [`Transit`]s there are.
    pub(super) transits: AtomicUsize,
    /// Counts the events after which a request that has failed might not.
    pub(super) changes: AtomicUsize,
    /// The bytes that each request that is short needs, by its place in the queue.
    pub(super) claims: Mutex<BTreeMap<u64, usize>>,
    /// Their sum.
    pub(super) claimed: AtomicUsize,
    /// Of a device's group: the bytes that its members have reserved.
    pub(super) reserved: Arc<AtomicIsize>,
    /// The captures and the releases under way, in one word so that each sees the other.
    releases: AtomicU64,
    /// The members that have kept a region until the captures end.
    keepers: Mutex<Vec<Arc<dyn Member>>>,
}

impl Group {
    pub(super) fn add_candidate(&self, member: Weak<dyn Member>) {
        push_pruning(&mut self.candidates.lock(), member, |other| other.strong_count() > 0);
    }

    /// Takes the candidates in turn, but not those that are added meanwhile.
    pub(crate) fn take_candidates(&self) -> impl Iterator<Item = Arc<dyn Member>> {
        let count = self.candidates.lock().len();
        let taken = std::iter::from_fn(|| self.candidates.lock().pop_front()).take(count);
        taken.filter_map(|member| member.upgrade())
    }

    pub(crate) fn reserved(&self) -> usize {
        self.reserved.load(SeqCst).max(0) as usize
    }

    /// Lets no release begin until [`Self::end_capture`], and waits for those that have.
    pub(crate) fn begin_capture(&self) {
        self.releases.fetch_add(CAPTURE, SeqCst);
        wait_until(|| self.releases.load(SeqCst).is_multiple_of(CAPTURE));
    }

    pub(crate) fn end_capture(&self) {
        let mut keepers = self.keepers.lock();
        let is_last = self.releases.fetch_sub(CAPTURE, SeqCst) < 2 * CAPTURE;
        let released = if is_last { std::mem::take(&mut *keepers) } else { Vec::new() };
        drop(keepers);
        released.iter().for_each(|member| member.after_captures());
    }

    #[inline]
    pub(super) fn is_capturing(&self) -> bool {
        self.releases.load(SeqCst) >= CAPTURE
    }

    /// Admits a call that would end a graph's capture, unless there is one.
    #[inline]
    pub(super) fn begin_release(&self) -> Option<Releasing<'_>> {
        let admit = |word| (word < CAPTURE).then_some(word + 1);
        self.releases.fetch_update(SeqCst, SeqCst, admit).ok().map(|_| Releasing(self))
    }

    /// Has `member` told at the end of the captures, unless they have ended.
    pub(super) fn add_keeper(&self, member: &Weak<dyn Member>) -> bool {
        let mut keepers = self.keepers.lock();
        let is_new =
            !keepers.iter().any(|other| std::ptr::addr_eq(Arc::as_ptr(other), member.as_ptr()));
        let is_capturing = self.is_capturing();
        keepers.extend((is_new && is_capturing).then(|| member.upgrade()).flatten());
        is_capturing
    }
}

/// While this lives, no capture begins in the group.
pub(crate) struct Releasing<'a>(&'a Group);

impl Drop for Releasing<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.releases.fetch_sub(1, SeqCst);
    }
}

/// Tells the requests that are short to try again.
pub(super) fn announce(groups: Groups<'_>) {
    groups.iter().for_each(|group| _ = group.changes.fetch_add(1, SeqCst));
}

/// Goes with memory that is on its way from one owner to the next. No request gives up while there is
/// one, and its drop has them try again. It keeps its sub-pool alive.
#[must_use]
pub(crate) struct Transit {
    /// `None` while the sub-pool is being dropped.
    member: Option<Arc<dyn Member>>,
    /// With no memory, there is no reason to try again.
    pub(crate) is_empty: bool,
}

impl Transit {
    #[inline]
    pub(super) fn new(member: &Weak<dyn Member>) -> Self {
        let member = member.upgrade();
        let groups = member.iter().flat_map(|member| member.groups());
        groups.for_each(|group| _ = group.transits.fetch_add(1, SeqCst));
        Self { member, is_empty: false }
    }
}

impl Drop for Transit {
    #[inline]
    fn drop(&mut self) {
        let Some(member) = self.member.as_ref().filter(|_| !crate::sync::model_is_failing()) else {
            return;
        };
        if !self.is_empty {
            announce(member.groups());
        }
        member.groups().iter().for_each(|group| _ = group.transits.fetch_sub(1, SeqCst));
    }
}
