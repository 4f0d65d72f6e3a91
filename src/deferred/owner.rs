//! Putting blocks off, lending them out again, and finding out which are complete.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::held::{Held, HeldBlocks};
use super::lanes::{Freed, Lane, Lanes, Wanted};
use crate::backing::{Backing, LocalCount};
use crate::error::{Error, ErrorKind};
use crate::map::{BlockRef, BlockView};
use crate::order::{Listener, Ticket, Tickets, Timeline};
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::{Guard, Lock, OnceBox, Padded, kind};

/// How many lanes, and how many held blocks that are not ready, a glance looks at.
const GLANCE: usize = 8;

/// How much to ask the device about.
#[derive(Clone, Copy)]
pub(crate) enum Reach<'a> {
    /// The held blocks that are due.
    Due,
    /// This stream's lane, and a few held blocks.
    Stream(&'a Timeline),
    /// A few lanes and held blocks. It records no fence on this stream for blocks that it can reuse.
    Glance(Option<&'a Timeline>),
    All,
}

pub(crate) struct DeferredFrees {
    state: Padded<Lock<State, { kind::LEAF }>>,
    /// Whether `state` has ever had a lane or a held block.
    is_used: AtomicBool,
    is_supported: OnceBox<bool>,
    /// Told when a stream that has a lane is synchronised or retired.
    listener: Weak<dyn Listener>,
    backing: Arc<Backing>,
}

/// Invariants: no block here is live or counts as used. Each lent block is in `loans`.
#[derive(Default)]
struct State {
    lanes: Lanes,
    /// The stream and epoch of each live block that was pending when it was handed out.
    loans: HashMap<usize, (u64, u64)>,
    /// The ticket of each live block that has been exported, which is marked as lent too.
    exported: HashMap<usize, Tickets>,
    held: HeldBlocks,
    used: LocalCount,
    is_retired: bool,
}

/// The lanes, locked. The caller's stream has one.
pub(crate) struct Locked<'a> {
    state: Guard<'a, State>,
    backing: &'a Backing,
}

/// Where the bytes of the blocks that are put off are.
#[derive(Default)]
pub(crate) struct DeferredBytes {
    pub(crate) pending: usize,
    /// Seen complete, and not yet put back.
    pub(crate) complete: usize,
    /// Used bytes that the shared counters do not have.
    pub(crate) unpublished: usize,
}

impl DeferredFrees {
    pub(crate) fn new(backing: Arc<Backing>, listener: Weak<dyn Listener>) -> Self {
        let (state, is_used, is_supported) = Default::default();
        Self { state, is_used, is_supported, listener, backing }
    }

    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Acquire)
    }

    pub(crate) fn supports_streams(&self) -> bool {
        let known = self.is_supported.get();
        *known.unwrap_or_else(|| self.is_supported.set(self.backing.supports_streams().into()))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked { state: self.state.lock(), backing: &self.backing }
    }

    #[inline(always)]
    pub(crate) fn lock_if_known(&self, stream: &Timeline) -> Option<Locked<'_>> {
        let mut locked = self.lock();
        locked.state.lanes.get(stream.id).is_some().then_some(locked)
    }

    /// Locks the lanes, among which `stream` then has one.
    #[inline(always)]
    pub(crate) fn lock_with(&self, stream: &Arc<Timeline>) -> Result<Locked<'_>, Error> {
        self.lock_if_known(stream).map_or_else(|| self.add_lane(stream), Ok)
    }

    #[cold]
    fn add_lane(&self, stream: &Arc<Timeline>) -> Result<Locked<'_>, Error> {
        if !self.supports_streams() {
            let message = "the device does not support stream-ordered memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // Streams come and go; this keeps the lanes of those that have gone from piling up.
        let tickets = self.next_tickets(3, |_| true).1;
        for ticket in tickets.iter().filter(|ticket| ticket.timeline.is_retired()) {
            self.backing.budget().poll(ticket);
        }
        self.is_used.store(true, Release);
        let mut locked = self.lock();
        if locked.state.lanes.add(stream) {
            stream.add_listener(self.listener.clone());
        }
        Ok(locked)
    }

    /// Holds a block that no longer counts as used, until all of `tickets` are complete.
    pub(crate) fn hold(&self, block: BlockRef, tickets: Tickets) {
        self.is_used.store(true, Release);
        self.lock().hold(Held::new(block, tickets));
    }

    /// The next `count` lanes to look at, and the tickets of those that are `wanted`.
    fn next_tickets(
        &self,
        count: usize,
        wanted: impl Fn(&Lane) -> bool,
    ) -> (Vec<u64>, Vec<Ticket>) {
        let lanes = &mut self.state.lock().lanes;
        let ids = lanes.rotate(count);
        let ticket = |&id: &u64| lanes.get(id).filter(|lane| wanted(lane))?.ticket();
        let tickets = ids.iter().filter_map(ticket).collect();
        (ids, tickets)
    }

    /// Asks the device, and takes the blocks that are complete. Also returns the lanes that it has
    /// looked at.
    pub(crate) fn take_complete(&self, reach: Reach<'_>) -> (Vec<BlockRef>, Vec<u64>) {
        if !self.is_used() {
            return Default::default();
        }
        let (ids, tickets) = match reach {
            Reach::Due => Default::default(),
            Reach::Stream(stream) => {
                let lanes = &mut self.state.lock().lanes;
                lanes.enqueue(stream.id);
                let ticket = lanes.get(stream.id).and_then(|lane| lane.ticket());
                (vec![stream.id], ticket.filter(|_| stream.is_retired()).into_iter().collect())
            }
            Reach::Glance(stream) => self.next_tickets(GLANCE, |lane| {
                lane.has_unpooled() || stream.is_none_or(|stream| stream.id != lane.timeline.id)
            }),
            Reach::All => self.next_tickets(usize::MAX, |_| true),
        };
        tickets.iter().for_each(|ticket| _ = self.backing.budget().poll(ticket));

        let (mut complete, mut state) = (Vec::new(), self.state.lock());
        for &id in &ids {
            if let Some(lane) = state.lanes.get(id) {
                lane.take_through(lane.timeline.completed(), &mut complete);
                state.lanes.remove_if_spent(id);
            }
        }
        drop(state);
        let misses = match reach {
            Reach::Due => 0,
            Reach::Stream(_) | Reach::Glance(_) => GLANCE,
            Reach::All => usize::MAX,
        };
        self.take_held(misses, None, &mut complete);
        (complete, ids)
    }

    /// Takes the held blocks that are complete, or that `waiter` now waits for. Beyond those that
    /// are due, it looks until `misses` were not.
    fn take_held(&self, misses: usize, waiter: Option<&Timeline>, taken: &mut Vec<BlockRef>) {
        let mut kept = Vec::new();
        self.state.lock().held.tick();
        loop {
            let Some(held) = self.state.lock().held.pop(kept.len() >= misses) else { break };
            // Fences are asked, and dropped, with no lock held.
            match held.tickets.iter().all(|ticket| self.backing.budget().pass(ticket, waiter)) {
                true => taken.push(held.block),
                false => kept.push(held),
            }
        }
        if !kept.is_empty() {
            let mut locked = self.lock();
            kept.into_iter().for_each(|held| locked.hold(held));
        }
    }

    /// Makes `stream` wait on the device for every block that it can, and takes those.
    pub(crate) fn take_behind_waits(&self, stream: &Timeline) -> Vec<BlockRef> {
        let mut taken = Vec::new();
        for ticket in self.next_tickets(usize::MAX, |lane| lane.timeline.id != stream.id).1 {
            if self.backing.budget().pass(&ticket, Some(stream))
                && let Some(lane) = self.state.lock().lanes.get(ticket.timeline.id)
            {
                lane.take_through(ticket.epoch, &mut taken);
            }
        }
        self.take_held(usize::MAX, Some(stream), &mut taken);
        taken
    }

    /// Takes the blocks of slabs from the lane `id`, with its stream and its heap. Unless `always`,
    /// only if enough are new to pay for a search. [`Locked::put_back`] takes them again.
    pub(crate) fn take_stacked(
        &self,
        id: u64,
        always: bool,
    ) -> Option<(Vec<Freed>, Arc<Timeline>, usize)> {
        let mut state = self.state.lock();
        let lane = state.lanes.get(id)?;
        let blocks = Some(lane.take_stacked(always)).filter(|blocks| !blocks.is_empty())?;
        Some((blocks, lane.timeline.clone(), lane.home))
    }

    /// Tickets that cover every block.
    pub(crate) fn tickets(&self) -> Vec<Ticket> {
        let mut tickets = self.next_tickets(usize::MAX, |_| true).1;
        tickets.extend(self.state.lock().held.iter().flat_map(|held| held.tickets.iter().cloned()));
        tickets
    }

    /// From now on, lends nothing.
    pub(crate) fn retire(&self) {
        self.state.lock().is_retired = true;
    }

    pub(crate) fn bytes(&self) -> DeferredBytes {
        let state = self.state.lock();
        let in_lanes = state.lanes.iter().flat_map(|lane| {
            lane.blocks().map(|&(block, epoch)| (block, lane.timeline.has_completed(epoch)))
        });
        let held = state.held.iter().map(|held| (held.block, held.is_complete()));
        let mut bytes =
            DeferredBytes { unpublished: state.used.unpublished(), ..Default::default() };
        for (block, is_complete) in in_lanes.chain(held) {
            *(if is_complete { &mut bytes.complete } else { &mut bytes.pending }) +=
                block.span.block_size();
        }
        bytes
    }

    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let state = self.state.lock();
        let is_lent =
            |&address: &usize| self.backing.map.find(address).is_some_and(|view| view.is_lent());
        let faults = [
            (state.lanes.iter().all(|lane| lane.is_consistent()), "a lane's counts are wrong"),
            (state.held.iter().all(|held| !held.block.is_live()), "a held block is live"),
            (
                state.loans.keys().chain(state.exported.keys()).all(is_lent),
                "a loan has no lent block",
            ),
        ];
        faults.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, fault)| Err(fault.to_string()))
    }
}

impl Locked<'_> {
    /// The heap that last served `stream`.
    #[inline(always)]
    pub(crate) fn home(&mut self, stream: &Timeline) -> &mut usize {
        &mut self.state.lanes.get(stream.id).expect("the stream has a lane").home
    }

    /// Hands out again a block that `stream` has freed.
    #[inline(always)]
    pub(crate) fn lend(&mut self, stream: &Timeline, wanted: Wanted) -> Option<BlockRef> {
        let is_open = !self.state.is_retired;
        let freed = self.state.lanes.get(stream.id).filter(|_| is_open)?.pop(wanted)?;
        Some(self.hand_out(freed, stream))
    }

    /// Makes live a block that is pending on `stream` until an epoch, which may be complete.
    #[inline(always)]
    pub(crate) fn hand_out(&mut self, (block, epoch): Freed, stream: &Timeline) -> BlockRef {
        self.state.used.add(block.span.block_size(), LocalCount::BATCH, self.backing.account());
        if stream.has_completed(epoch) {
            block.make_live();
        } else {
            self.state.loans.insert(block.ptr().addr().get(), (stream.id, epoch));
            block.make_lent();
        }
        block
    }

    /// Stops counting a claimed block as used. If it was lent, returns the ticket of its earlier
    /// free, unless that is complete or on `stream`.
    #[inline(always)]
    pub(crate) fn count_unused(
        &mut self,
        view: &BlockView,
        stream: Option<&Timeline>,
    ) -> Option<Ticket> {
        self.state.used.subtract(view.size, LocalCount::BATCH, self.backing.account());
        let loan = view.is_lent().then(|| self.state.loans.remove(&view.base.addr().get()))?;
        let (id, epoch) = loan.filter(|&(id, _)| stream.is_none_or(|stream| stream.id != id))?;
        let timeline = self.state.lanes.get(id)?.timeline.clone();
        Some(Ticket { timeline, epoch }).filter(|ticket| !ticket.is_complete())
    }

    /// Notes that a live block is not to be reused before `ticket`, unless it has been freed since
    /// it was seen.
    #[cfg(target_os = "linux")]
    pub(crate) fn export(&mut self, view: &BlockView, ticket: Ticket) -> bool {
        view.mark_lent() && {
            let tickets = self.state.exported.entry(view.base.addr().get()).or_default();
            tickets.retain(|ticket| !ticket.is_complete());
            tickets.push(ticket);
            true
        }
    }

    /// The tickets of a claimed block, if it has been exported.
    #[inline(always)]
    pub(crate) fn take_exported(&mut self, view: &BlockView) -> Option<Tickets> {
        let may_be = view.is_lent() && !self.state.exported.is_empty();
        may_be.then(|| self.state.exported.remove(&view.base.addr().get()))?
    }

    /// Leaves a block, which is unpooled or of a slab, in the lane of `stream`.
    #[inline(always)]
    pub(crate) fn push(&mut self, stream: &Timeline, freed: Freed) {
        self.state.lanes.push(stream.id, freed, true);
        self.backing.note_idle();
    }

    /// The same for blocks that are not worth another search for whole slabs. The stream may have
    /// lost its lane.
    pub(crate) fn put_back(
        &mut self,
        stream: &Arc<Timeline>,
        blocks: impl IntoIterator<Item = Freed>,
    ) {
        self.state.lanes.add(stream);
        blocks.into_iter().for_each(|freed| self.state.lanes.push(stream.id, freed, false));
        self.backing.keep_candidate();
    }

    fn hold(&mut self, held: Held) {
        self.state.held.push(held);
        self.backing.keep_candidate();
    }
}

impl Drop for DeferredFrees {
    fn drop(&mut self) {
        let mut state = std::mem::take(&mut *self.state.lock());
        // The manager's totals outlive this count.
        state.used.publish(self.backing.account());
        if self.backing.budget().is_abandoned() {
            // Dropping a fence would call the driver.
            std::mem::forget(state);
        }
    }
}
