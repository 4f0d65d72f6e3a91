//! The blocks that one stream has freed.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::contract::span::SpanRequest;
use crate::map::{BlockRef, Class};
use crate::order::{Ticket, Timeline};

/// A lane with fewer blocks than this is left to a thread that is busy in it, as a cache is.
const SHORT: usize = 4096;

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
    pub(super) id: u64,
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
    /// Its turn among the lanes that need looking at, if it is one of them.
    pub(super) turn: Option<u64>,
}

impl Lane {
    pub(super) fn new(timeline: Arc<Timeline>) -> Self {
        Self {
            id: timeline.id,
            timeline,
            home: 0,
            stacks: Vec::new(),
            stacked: 0,
            unpooled: BTreeMap::new(),
            latest: 0,
            swept_to: 0,
            fresh: 0,
            turn: None,
        }
    }

    /// A block that `is_new` was not in the lane just now.
    #[inline(always)]
    pub(super) fn push(&mut self, (block, epoch): Freed, is_new: bool) {
        match self.stacks.get_mut(usize::from(block.span.class())) {
            Some(stack) if block.span.is_slab() => {
                stack.push((block, epoch));
                self.stacked += 1;
            }
            _ => self.push_unusual(block, epoch),
        }
        self.fresh += usize::from(is_new);
        self.latest = self.latest.max(epoch);
        self.swept_to = self.swept_to.min(epoch - 1);
    }

    #[inline(never)]
    fn push_unusual(&mut self, block: BlockRef, epoch: u64) {
        let freed = (block, epoch);
        if block.span.is_slab() {
            self.stacks.resize_with(block.span.class().into(), Vec::new);
            self.stacks.push(vec![freed]);
            self.stacked += 1;
        } else {
            self.unpooled.insert((block.span.block_size(), block.ptr().addr().get()), freed);
        }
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

    pub(super) fn has_any(&self, class: Class) -> bool {
        self.stacks.get(usize::from(class)).is_some_and(|stack| !stack.is_empty())
    }

    pub(super) fn has_unpooled(&self) -> bool {
        !self.unpooled.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_short(&self) -> bool {
        self.stacked < SHORT && self.unpooled.is_empty()
    }

    fn is_empty(&self) -> bool {
        self.stacked == 0 && self.unpooled.is_empty()
    }

    /// Whether it has no further use. That of a failed timeline stays: a loan from it must still
    /// end in quarantine.
    pub(super) fn is_spent(&self) -> bool {
        self.is_empty() && self.timeline.is_finished() && self.timeline.health().is_ok()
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
            && (self.turn.is_some() || self.is_empty())
    }
}
