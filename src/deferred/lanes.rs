//! A lane for each stream, in shards, so that streams seldom share a lock.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use super::lane::{Freed, Lane, Wanted};
use crate::backing::{Backing, LocalCount};
use crate::map::{BlockRef, Loan};
use crate::order::Timeline;
use crate::sync::{Guard, Lock, Mutex, OnceBox, Padded, kind, scaled, thread};

const SHARDS: usize = scaled(64, 1);

/// A lane stays until its timeline is finished, so that no heap holds the last reference to one
/// whose drop would run the user's code.
pub(super) struct Lanes {
    shards: [OnceBox<Padded<SharedShard>>; SHARDS],
    queue: Mutex<Queue>,
    pub(super) backing: Arc<Backing>,
}

#[derive(Default)]
struct SharedShard {
    shard: Lock<Shard, { kind::LEAF }>,
    /// The slot of the thread that has reused a block of the shard's only lane, and keeps that lane short.
    /// Others read it without the lock, which would cost that thread its bias. Only speed depends on it,
    /// so loom need not see it.
    user: AtomicUsize,
}

#[derive(Default)]
struct Shard {
    /// The lane that was found last, which is usually the only one.
    front: Option<Lane>,
    others: HashMap<u64, Lane>,
    used: LocalCount,
}

/// The lanes that have blocks or whose streams are retired, and some others.
#[derive(Default)]
struct Queue {
    /// By turn.
    ids: BTreeMap<u64, u64>,
    turns: u64,
    /// The turn that is next.
    cursor: u64,
}

/// One lane, with its shard's lock.
pub(super) struct LockedLane<'a> {
    shard: Guard<'a, Shard>,
    /// No reference: a free may end the sub-pool in a function that was passed this.
    lanes: NonNull<Lanes>,
    user: NonNull<AtomicUsize>,
}

impl Lanes {
    pub(super) fn new(backing: Arc<Backing>) -> Self {
        Self {
            shards: std::array::from_fn(|_| OnceBox::default()),
            queue: Mutex::default(),
            backing,
        }
    }

    #[inline(always)]
    fn shard(&self, id: u64) -> &OnceBox<Padded<SharedShard>> {
        &self.shards[id as usize % self.shards.len()]
    }

    #[inline(always)]
    pub(super) fn lock(&self, id: u64) -> Option<LockedLane<'_>> {
        let mut locked = self.lock_shard(self.shard(id).get()?);
        locked.shard.find(id).then_some(locked)
    }

    #[inline(always)]
    fn lock_shard<'a>(&self, shared: &'a SharedShard) -> LockedLane<'a> {
        LockedLane { shard: shared.shard.lock(), lanes: self.into(), user: (&shared.user).into() }
    }

    /// The lane of `timeline`, and whether that is new.
    pub(super) fn lock_or_add(&self, timeline: &Arc<Timeline>) -> (LockedLane<'_>, bool) {
        let mut locked = self.lock_shard(self.shard(timeline.id).get_or_set(Box::default));
        let is_new = !locked.shard.find(timeline.id);
        if is_new {
            locked.shard.put_in_front(Lane::new(timeline.clone()));
            locked.enqueue();
        }
        (locked, is_new)
    }

    /// Visits the next `count` lanes of the queue. Those that need no more looking at leave it instead,
    /// and a finished stream's lane goes with that. Short of visiting all, it passes once over a lane
    /// that another thread has just used.
    pub(super) fn rotate(&self, count: usize, mut visit: impl FnMut(&Lane)) {
        let mut queue = self.queue.lock();
        let in_turn = queue.ids.range(queue.cursor..).chain(queue.ids.range(..queue.cursor));
        let next: Vec<_> = in_turn.take(count).map(|(&turn, &id)| (turn, id)).collect();
        queue.cursor = next.last().map_or(0, |(turn, _)| turn + 1);
        drop(queue);
        let is_in_use = |id| {
            let user = self.shard(id).get().map_or(0, |shared| shared.user.swap(0, Relaxed));
            user != 0 && user != thread::slot()
        };
        let ids =
            next.into_iter().map(|(_, id)| id).filter(|&id| count == usize::MAX || !is_in_use(id));
        for mut locked in ids.filter_map(|id| self.lock(id)) {
            if locked.lane().ticket().is_some() {
                visit(locked.lane());
            } else {
                locked.dequeue();
                locked.remove_if_spent();
            }
        }
    }

    /// Visits every lane. It also [settles](LocalCount::settle) their counts, and returns the sum.
    pub(super) fn inspect(&self, mut visit: impl FnMut(&Lane)) -> usize {
        let shards = self.shards.iter().filter_map(OnceBox::get).map(|shared| shared.shard.lock());
        let unpublished = |mut shard: Guard<'_, Shard>| {
            shard.front.iter().chain(shard.others.values()).for_each(&mut visit);
            shard.used.settle(self.backing.account())
        };
        shards.map(unpublished).sum()
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        for shared in self.shards.iter().filter_map(OnceBox::get) {
            let mut shard = std::mem::take(&mut *shared.shard.lock());
            // The manager's totals outlive this count.
            shard.used.publish(self.backing.account());
            if self.backing.budget().is_abandoned() {
                // Dropping a fence would call the driver.
                std::mem::forget(shard);
            }
        }
    }
}

impl Shard {
    /// Brings the lane `id` to the front, if there is one.
    #[inline(always)]
    fn find(&mut self, id: u64) -> bool {
        self.front.as_ref().is_some_and(|lane| lane.id == id) || self.find_among_others(id)
    }

    #[cold]
    fn find_among_others(&mut self, id: u64) -> bool {
        self.others.remove(&id).map(|lane| self.put_in_front(lane)).is_some()
    }

    fn put_in_front(&mut self, lane: Lane) {
        self.others.extend(self.front.replace(lane).map(|other| (other.id, other)));
    }
}

impl<'a> LockedLane<'a> {
    #[inline(always)]
    fn lanes(&self) -> &'a Lanes {
        // SAFETY: they live while one of their locks is held, and no caller keeps this for longer.
        unsafe { self.lanes.as_ref() }
    }

    #[inline(always)]
    pub(super) fn lane(&mut self) -> &mut Lane {
        self.shard.front.as_mut().expect("the lane is in front")
    }

    #[inline(always)]
    pub(super) fn is_due(&self) -> bool {
        self.shard.used.is_due()
    }

    /// Hands out again a block that the stream has freed.
    #[inline(always)]
    pub(super) fn lend(&mut self, wanted: Wanted) -> Option<BlockRef> {
        let freed = self.lane().pop(wanted)?;
        // SAFETY: as in `lanes`.
        let user = unsafe { self.user.as_ref() };
        if user.load(Relaxed) != thread::slot()
            && self.lane().is_short()
            && self.shard.others.is_empty()
        {
            user.store(thread::slot(), Relaxed);
        }
        Some(self.hand_out(freed))
    }

    /// Makes live a block that is pending on the stream until an epoch, which may be complete.
    #[inline(always)]
    pub(super) fn hand_out(&mut self, (block, epoch): Freed) -> BlockRef {
        let Lane { id, timeline, .. } = self.lane();
        match timeline.has_completed(epoch) {
            true => block.make_live(),
            false => block.lend(Loan { stream: *id, epoch }),
        }
        let account = self.lanes().backing.account();
        self.shard.used.add(block.span.block_size(), LocalCount::BATCH, account);
        block
    }

    /// Stops counting a claimed block as used.
    #[inline(always)]
    pub(super) fn count_unused(&mut self, block: BlockRef) {
        let account = self.lanes().backing.account();
        self.shard.used.subtract(block.span.block_size(), LocalCount::BATCH, account);
    }

    /// Leaves a block, which is unpooled or of a slab, in the lane.
    #[inline(always)]
    pub(super) fn push(&mut self, freed: Freed) {
        self.lane().push(freed, true);
        self.enqueue();
        self.lanes().backing.note_idle();
    }

    /// The same for blocks that are not worth another search for whole slabs.
    pub(super) fn put_back(&mut self, blocks: impl IntoIterator<Item = Freed>) {
        blocks.into_iter().for_each(|freed| self.lane().push(freed, false));
        self.enqueue();
        self.lanes().backing.keep_candidate();
    }

    #[inline(always)]
    pub(super) fn enqueue(&mut self) {
        #[cold]
        fn add(lane: &mut Lane, queue: &Mutex<Queue>) {
            let Queue { ids, turns, .. } = &mut *queue.lock();
            *turns += 1;
            ids.insert(*lane.turn.insert(*turns), lane.id);
        }
        let queue = &self.lanes().queue;
        if self.lane().turn.is_none() {
            add(self.lane(), queue);
        }
    }

    fn dequeue(&mut self) {
        self.lane().turn.take().inspect(|turn| _ = self.lanes().queue.lock().ids.remove(turn));
    }

    pub(super) fn remove_if_spent(mut self) {
        if self.lane().is_spent() {
            self.dequeue();
            self.shard.front = None;
        }
    }
}
