//! The sub-pools that compete for memory: those of one manager, or those on one device.
//!
//! A request that is short of memory needs three things from its group. It must find the sub-pools
//! that have idle memory, with no walk over those that have none. It must not give up while another
//! thread is carrying memory from one owner to the next. And of two such requests, the earlier must
//! come first, or each could hold half of what both need.

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::SeqCst;
use crate::sync::{Deadline, Mutex, push_pruning, unique_id};

/// A sub-pool, whose type is a layer above this one.
pub(crate) type Member = Weak<dyn Any + Send + Sync>;

#[derive(Default)]
pub(crate) struct Group {
    /// The members that may have idle or pending memory, each once.
    candidates: Mutex<VecDeque<Member>>,
    /// How many threads are carrying memory.
    busy: AtomicUsize,
    /// Counts the events after which a request that has failed might not.
    news: AtomicUsize,
    /// The bytes that each request that is short needs, by its place in the queue.
    claims: Mutex<BTreeMap<u64, usize>>,
    /// Their sum.
    claimed: AtomicUsize,
    /// How many graphs are being captured.
    captures: AtomicUsize,
    /// The members that have put off a release until those end.
    put_off: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl Group {
    pub(super) fn add_candidate(&self, member: Member) {
        push_pruning(&mut self.candidates.lock(), member, |other| other.strong_count() > 0);
    }

    /// Takes the candidates in turn, but not those that are added meanwhile.
    pub(crate) fn take_candidates(&self) -> impl Iterator<Item = Member> {
        let count = self.candidates.lock().len();
        std::iter::from_fn(|| self.candidates.lock().pop_front()).take(count)
    }

    /// Has regions kept from their providers, and waits for those that are on their way.
    pub(crate) fn begin_capture(&self, deadline: &mut Deadline) {
        self.captures.fetch_add(1, SeqCst);
        deadline.wait_until(|| self.busy.fetch_add(0, SeqCst) == 0);
    }

    /// Returns the members that have leftovers to offer now.
    pub(crate) fn end_capture(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        let mut put_off = self.put_off.lock();
        if self.captures.fetch_sub(1, SeqCst) == 1 {
            std::mem::take(&mut put_off)
        } else {
            Vec::new()
        }
    }

    #[inline]
    pub(super) fn is_capturing(&self) -> bool {
        self.captures.load(SeqCst) > 0
    }

    /// Has `member` returned at the end of the captures, unless they have ended.
    pub(super) fn put_off(&self, member: &Member) -> bool {
        let mut put_off = self.put_off.lock();
        let is_new =
            !put_off.iter().any(|other| std::ptr::addr_eq(Arc::as_ptr(other), member.as_ptr()));
        put_off.extend(member.upgrade().filter(|_| is_new && self.is_capturing()));
        self.is_capturing()
    }

    /// The bytes that requests ahead of `turn` need; without one, that all of them need.
    #[inline]
    pub(super) fn claimed_before(&self, turn: Option<&Turn<'_>>) -> usize {
        match turn {
            None => self.claimed.load(SeqCst),
            Some(turn) => self.claims.lock().range(..turn.place).map(|(_, bytes)| bytes).sum(),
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

    fn is_first(&self, place: u64) -> bool {
        self.claims.lock().range(..place).next().is_none()
    }
}

/// The two groups that a sub-pool is in.
#[derive(Clone, Copy)]
pub(crate) enum Rivals {
    OfManager,
    OnDevice,
}

/// A sub-pool's groups, by [`Rivals`].
pub(super) type Groups<'a> = [&'a Group; 2];

pub(super) fn announce(groups: Groups<'_>) {
    groups.iter().for_each(|group| _ = group.news.fetch_add(1, SeqCst));
}

/// While this lives, its thread may hold memory that no owner has.
#[must_use]
pub(crate) struct Busy<'a>(Groups<'a>);

impl<'a> Busy<'a> {
    #[inline]
    pub(super) fn new(groups: Groups<'a>) -> Self {
        groups.iter().for_each(|group| _ = group.busy.fetch_add(1, SeqCst));
        Self(groups)
    }

    /// Says that memory has changed hands.
    #[inline]
    pub(crate) fn announce(&self) {
        announce(self.0);
    }
}

impl Drop for Busy<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|group| _ = group.busy.fetch_sub(1, SeqCst));
    }
}

/// A request's place among those that are short of memory.
pub(crate) struct Turn<'a> {
    groups: Groups<'a>,
    place: u64,
    /// Each group's news when the current round began.
    seen: [usize; 2],
}

impl<'a> Turn<'a> {
    pub(super) fn new(groups: Groups<'a>) -> Self {
        let place = unique_id().get();
        groups.iter().for_each(|group| group.set_claim(place, Some(0)));
        announce(groups);
        Self { groups, place, seen: [0; 2] }
    }

    /// Keeps later requests from taking the last `bytes` under the maximum size.
    pub(crate) fn claim(&self, bytes: usize) {
        self.groups[Rivals::OfManager as usize].set_claim(self.place, Some(bytes));
    }

    pub(crate) fn begin_round(&mut self) {
        self.seen = self.groups.map(|group| group.news.load(SeqCst));
    }

    /// After a round that has failed, waits until the request is the first among `rivals`,
    /// and either something has changed or no thread is busy. Returns whether something has.
    pub(crate) fn wait_for_news(&self, rivals: &[Rivals], deadline: &mut Deadline) -> bool {
        let groups = || rivals.iter().map(|&r| (self.groups[r as usize], self.seen[r as usize]));
        let is_first = || groups().all(|(group, _)| group.is_first(self.place));
        let has_news = || groups().any(|(group, seen)| group.news.load(SeqCst) != seen);
        let is_quiet = || groups().all(|(group, _)| group.busy.load(SeqCst) == 0);
        deadline.wait_until(|| is_first() && (is_quiet() || has_news())) && has_news()
    }

    /// Whether an earlier request may be in a round of its own.
    pub(crate) fn is_behind(&self) -> bool {
        !self.groups.iter().all(|group| group.is_first(self.place))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // First, so that whoever finds the way clear also finds the news.
        announce(self.groups);
        self.groups.iter().for_each(|group| group.set_claim(self.place, None));
    }
}
