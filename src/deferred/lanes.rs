//! A lane for each stream, with the blocks that it has freed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use hashbrown::HashMap;

use crate::contract::span::SpanRequest;
use crate::map::{BlockRef, Class};
use crate::order::{Ticket, Timeline};

/// A block, and the epoch of its free.
pub(crate) type Freed = (BlockRef, u64);

/// Which of a lane's blocks would serve a request.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    OfSlab(Class),
    /// One of this size or, on a last try, any larger one.
    Unpooled(SpanRequest),
}

pub(super) struct Lane {
    id: u64,
    pub(super) timeline: Arc<Timeline>,
    /// The heap that last served the stream.
    pub(super) home: usize,
    /// Slabs' blocks by class, the latest last.
    stacks: Vec<Vec<Freed>>,
    /// How many blocks those have.
    stacked: usize,
    /// Blocks with a region to themselves, by size and address.
    unpooled: BTreeMap<(usize, usize), Freed>,
    /// No block has a later epoch.
    latest: u64,
    /// No block has this epoch or an earlier one.
    swept_to: u64,
    /// Blocks pushed since the stacks were last searched for whole slabs.
    fresh: usize,
    /// Whether it is in [`Lanes::queue`].
    is_queued: bool,
}

impl Lane {
    #[inline]
    fn put_back(&mut self, (block, epoch): Freed) {
        if block.span.is_slab() {
            let class = usize::from(block.span.class());
            if class >= self.stacks.len() {
                self.stacks.resize_with(class + 1, Vec::new);
            }
            self.stacks[class].push((block, epoch));
            self.stacked += 1;
        } else {
            let key = (block.span.block_size(), block.ptr().addr().get());
            self.unpooled.insert(key, (block, epoch));
        }
        self.latest = self.latest.max(epoch);
        self.swept_to = self.swept_to.min(epoch - 1);
    }

    #[inline(always)]
    pub(super) fn pop(&mut self, wanted: Wanted) -> Option<Freed> {
        match wanted {
            Wanted::OfSlab(class) => {
                self.stacks.get_mut(usize::from(class))?.pop().inspect(|_| self.stacked -= 1)
            }
            Wanted::Unpooled(request) => self.pop_unpooled(request),
        }
    }

    fn pop_unpooled(&mut self, request: SpanRequest) -> Option<Freed> {
        let most = if request.is_last_try() { usize::MAX } else { request.size };
        let mut fitting = self.unpooled.range((request.size, 0)..=(most, usize::MAX));
        let (&key, _) = fitting.find(|((_, address), _)| address.is_multiple_of(request.align))?;
        self.unpooled.remove(&key)
    }

    pub(super) fn has_unpooled(&self) -> bool {
        !self.unpooled.is_empty()
    }

    fn is_empty(&self) -> bool {
        self.stacked == 0 && self.unpooled.is_empty()
    }

    /// The ticket that covers every block or, of a retired stream, all its work.
    pub(super) fn ticket(&self) -> Option<Ticket> {
        let epoch = self.timeline.last_epoch().or((!self.is_empty()).then_some(self.latest))?;
        Some(Ticket { timeline: self.timeline.clone(), epoch })
    }

    /// Moves the blocks that were freed by `epoch` to `taken`.
    pub(super) fn take_through(&mut self, epoch: u64, taken: &mut Vec<BlockRef>) {
        if self.is_empty() || self.swept_to >= epoch {
            return;
        }
        self.swept_to = epoch;
        let before = taken.len();
        for stack in &mut self.stacks {
            taken.extend(stack.extract_if(.., |freed| freed.1 <= epoch).map(|(block, _)| block));
        }
        self.stacked -= taken.len() - before;
        self.unpooled.retain(|_, freed| {
            taken.extend((freed.1 <= epoch).then_some(freed.0));
            freed.1 > epoch
        });
    }

    /// Takes every block of a slab. Unless `always`, only if enough are new to pay for a search.
    pub(super) fn take_stacked(&mut self, always: bool) -> Vec<Freed> {
        if self.stacked == 0 || !(always || 2 * self.fresh >= self.stacked) {
            return Vec::new();
        }
        (self.stacked, self.fresh) = (0, 0);
        self.stacks.iter_mut().flat_map(|stack| stack.drain(..)).collect()
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = &Freed> {
        self.stacks.iter().flatten().chain(self.unpooled.values())
    }

    #[cfg(feature = "testing")]
    pub(super) fn is_consistent(&self) -> bool {
        let is_sound = |(block, epoch): &Freed| {
            !block.is_live() && (self.swept_to + 1..=self.latest).contains(epoch)
        };
        self.blocks().all(is_sound)
            && self.blocks().count() == self.stacked + self.unpooled.len()
            && (self.is_queued || self.is_empty())
    }
}

/// A lane stays until its timeline is finished, so that no heap holds the last reference to one
/// whose drop would run the user's code.
#[derive(Default)]
pub(super) struct Lanes {
    lanes: Vec<Lane>,
    positions: HashMap<u64, usize>,
    /// Calls come in runs on one stream, so the last lane found is tried first.
    last: usize,
    /// The ids of the lanes that have blocks or whose streams are retired, and of some others.
    queue: VecDeque<u64>,
}

impl Lanes {
    #[inline(always)]
    pub(super) fn get(&mut self, id: u64) -> Option<&mut Lane> {
        if self.lanes.get(self.last).is_none_or(|lane| lane.id != id) {
            self.last = *self.positions.get(&id)?;
        }
        self.lanes.get_mut(self.last)
    }

    /// Makes a lane for `timeline`, and returns whether it had none.
    pub(super) fn add(&mut self, timeline: &Arc<Timeline>) -> bool {
        if self.positions.contains_key(&timeline.id) {
            return false;
        }
        self.positions.insert(timeline.id, self.lanes.len());
        self.lanes.push(Lane {
            id: timeline.id,
            timeline: timeline.clone(),
            home: 0,
            stacks: Vec::new(),
            stacked: 0,
            unpooled: BTreeMap::new(),
            latest: 0,
            swept_to: 0,
            fresh: 0,
            is_queued: false,
        });
        self.enqueue(timeline.id);
        true
    }

    /// Adds a block to the lane `id`, which exists. One that `is_new` was not in it just now.
    #[inline(always)]
    pub(super) fn push(&mut self, id: u64, freed: Freed, is_new: bool) {
        let lane = self.get(id).expect("the stream has a lane");
        lane.put_back(freed);
        lane.fresh += usize::from(is_new);
        if !lane.is_queued {
            self.enqueue(id);
        }
    }

    #[cold]
    pub(super) fn enqueue(&mut self, id: u64) {
        if self.get(id).is_some_and(|lane| !std::mem::replace(&mut lane.is_queued, true)) {
            self.queue.push_back(id);
        }
    }

    /// The ids of the next `count` lanes in the queue, which then go to its back. Those that need
    /// no more looking at leave it, and a finished stream's lane goes with that.
    pub(super) fn rotate(&mut self, count: usize) -> Vec<u64> {
        let mut ids = Vec::new();
        for _ in 0..count.min(self.queue.len()) {
            let id = self.queue.pop_front().expect("the queue is that long");
            let Some(lane) = self.get(id) else { continue };
            lane.is_queued = lane.ticket().is_some();
            if lane.is_queued {
                self.queue.push_back(id);
                ids.push(id);
            } else {
                self.remove_if_spent(id);
            }
        }
        ids
    }

    pub(super) fn remove_if_spent(&mut self, id: u64) {
        // A failed timeline stays: a loan from it must still end in quarantine.
        let is_spent = |lane: &mut Lane| {
            lane.is_empty() && lane.timeline.is_finished() && lane.timeline.health().is_ok()
        };
        if self.get(id).is_some_and(is_spent) {
            self.lanes.swap_remove(self.last);
            self.positions.remove(&id);
            self.positions.extend(self.lanes.get(self.last).map(|moved| (moved.id, self.last)));
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.iter()
    }
}
