//! Putting blocks off, lending them out again, and finding out which are complete.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::access::LaneRef;
use super::held::{Held, HeldBlocks};
use super::lane::{Freed, Lane};
use super::lanes::{Lanes, LockedLane};
use crate::backing::{Backing, Budget};
use crate::error::{Error, ErrorKind};
use crate::map::{BlockRef, Claimed, Loan};
use crate::order::{Event, Listener, Ticket, Tickets, Timeline};
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::{Mutex, OnceBox};

/// How many lanes, and how many held blocks that are not ready, a request asks the device about before it
/// grows the sub-pool.
const NEARBY: usize = 8;
/// How many lanes a new stream looks at, so that those of retired streams go faster than they come.
const RETIRED_LANES_TRIED: usize = 3;

/// How much to ask the device about.
#[derive(Clone, Copy)]
pub(crate) enum Reach<'a> {
    /// The held blocks that are due.
    Due,
    /// Also a few lanes of streams that are retired.
    Retired,
    /// This stream's lane, and a few held blocks.
    Stream(&'a Timeline),
    /// A few lanes and held blocks. It records no fence on this stream for blocks that it can reuse.
    Nearby(Option<&'a Timeline>),
    All,
}

/// Invariants: no block here is live or counts as used. A lane with blocks is in the queue.
pub(crate) struct DeferredFrees {
    lanes: Lanes,
    held: Mutex<HeldBlocks>,
    /// The tickets that live blocks must wait for once they are freed. Each is marked as lent too.
    guards: Mutex<HashMap<usize, Tickets>>,
    /// Whether that has any.
    has_guards: AtomicBool,
    /// Whether there has ever been a lane or a held block.
    is_used: AtomicBool,
    is_supported: OnceBox<bool>,
    /// Told when a stream that has a lane is synchronised or retired.
    listener: Weak<dyn Listener>,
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
        let (held, guards, has_guards, is_used, is_supported) = Default::default();
        let lanes = Lanes::new(backing);
        Self { lanes, held, guards, has_guards, is_used, is_supported, listener }
    }

    fn budget(&self) -> &Budget {
        self.lanes.backing.budget()
    }

    pub(crate) fn is_used(&self) -> bool {
        self.is_used.load(Acquire)
    }

    pub(crate) fn supports_streams(&self) -> bool {
        *self.is_supported.get_or_set(|| self.lanes.backing.supports_streams().into())
    }

    #[inline(always)]
    pub(crate) fn lane_of(&self, stream: &Timeline) -> LaneRef<'_> {
        LaneRef::new(&self.lanes, stream.id)
    }

    /// Gives a stream a lane, unless it has one. Returns whether it is new here.
    pub(crate) fn admit(&self, stream: &Arc<Timeline>) -> Result<bool, Error> {
        if self.lanes.lock(stream.id).is_some() {
            return Ok(false);
        }
        if !self.supports_streams() {
            let message = "the device does not support stream-ordered memory";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.is_used.store(true, Release);
        drop(self.lane(stream));
        Ok(true)
    }

    /// The lane of a stream that has been admitted, even if that has ended since.
    fn lane(&self, stream: &Arc<Timeline>) -> LockedLane<'_> {
        let (lane, is_new) = self.lanes.lock_or_add(stream);
        if is_new {
            stream.add_listener(Event::Retired, self.listener.clone());
            // A stream may have used thousands of sub-pools that have nothing to release.
            let Backing { keeps_memory, state, .. } = &*self.lanes.backing;
            if !keeps_memory || state.is_observed() || state.is_retired() {
                stream.add_listener(Event::Synchronized, self.listener.clone());
            }
        }
        lane
    }

    /// Has a sub-pool that kept its memory, and is now retired, told when its streams are synchronised.
    pub(crate) fn listen_to_all(&self) {
        let listen =
            |lane: &Lane| lane.timeline.add_listener(Event::Synchronized, self.listener.clone());
        self.lanes.inspect(listen);
    }

    /// Leaves a block that no longer counts as used in the lane of `stream`. It is unpooled or of a slab.
    pub(crate) fn put_off(&self, stream: &Arc<Timeline>, freed: Freed) {
        self.lane(stream).push(freed);
    }

    /// The same for blocks that were there just now.
    pub(crate) fn put_back(&self, stream: &Arc<Timeline>, blocks: impl IntoIterator<Item = Freed>) {
        self.lane(stream).put_back(blocks);
    }

    /// Makes live a block of a new slab that may be pending on `stream`.
    pub(crate) fn hand_out(&self, stream: &Arc<Timeline>, freed: Freed) -> BlockRef {
        self.lane(stream).hand_out(freed)
    }

    /// Holds a block that no longer counts as used, until all of `tickets` are complete.
    pub(crate) fn hold(&self, block: BlockRef, tickets: Tickets) {
        self.is_used.store(true, Release);
        self.keep([Held::new(block, tickets)]);
    }

    fn keep(&self, blocks: impl IntoIterator<Item = Held>) {
        let mut held = self.held.lock();
        for block in blocks {
            held.push(block);
            self.lanes.backing.keep_candidate();
        }
    }

    /// Whether a block may have to wait for more than a free on `stream` covers.
    #[inline(always)]
    pub(crate) fn may_have_tickets(&self, claimed: Claimed, stream: &Timeline) -> bool {
        claimed.is_lent()
            && (self.has_guards.load(Relaxed)
                || claimed.loan().is_some_and(|loan| loan.stream != stream.id))
    }

    /// The ticket of the free that was pending when a block was handed out, unless that is complete.
    pub(crate) fn loan_of(&self, claimed: Claimed) -> Option<Ticket> {
        let Loan { stream, epoch } = claimed.loan()?;
        let timeline = self.lanes.lock(stream)?.lane().timeline.clone();
        Some(Ticket { timeline, epoch }).filter(|ticket| !ticket.is_complete())
    }

    /// Notes that a live block is not to be reused before `ticket`, unless it has been freed since
    /// it was seen.
    #[cfg(target_os = "linux")]
    pub(crate) fn guard(&self, view: &crate::map::BlockView, ticket: Ticket) -> bool {
        let mut guards = self.guards.lock();
        if !view.is_lent() {
            view.block.forget_loan();
        }
        self.has_guards.store(true, Relaxed);
        view.mark_lent() && {
            let tickets = guards.entry(view.base.addr().get()).or_default();
            tickets.retain(|ticket| !ticket.is_complete());
            tickets.push(ticket);
            true
        }
    }

    /// Whether a [guard](Self::guard) of the live block at `address` is not complete.
    pub(crate) fn is_guarded(&self, address: usize) -> bool {
        let guards = self.guards.lock();
        guards.get(&address).is_some_and(|tickets| !tickets.iter().all(Ticket::is_complete))
    }

    /// The tickets that [guard](Self::guard) a block, and are not complete.
    pub(crate) fn take_guards(&self, claimed: Claimed) -> Tickets {
        if !(claimed.is_lent() && self.has_guards.load(Relaxed)) {
            return Tickets::new();
        }
        let mut guards = self.guards.lock();
        let tickets = guards.remove(&claimed.block.ptr().addr().get());
        self.has_guards.store(!guards.is_empty(), Relaxed);
        tickets.into_iter().flatten().filter(|ticket| !ticket.is_complete()).collect()
    }

    /// Either a free that holds a block from now on sees what the caller has done, or the caller
    /// finds that block.
    #[cfg(target_os = "linux")]
    pub(crate) fn order_with_holds(&self) {
        drop(self.held.lock());
    }

    /// The next `count` lanes to look at, and the tickets of those that are `wanted`.
    fn next_tickets(
        &self,
        count: usize,
        wanted: impl Fn(&Lane) -> bool,
    ) -> (Vec<u64>, Vec<Ticket>) {
        let (mut ids, mut tickets) = (Vec::new(), Vec::new());
        self.lanes.rotate(count, |lane| {
            ids.push(lane.id);
            tickets.extend(wanted(lane).then(|| lane.ticket()).flatten());
        });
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
            Reach::Retired => {
                let is_retired = |lane: &Lane| lane.timeline.is_retired();
                let (_, tickets) = self.next_tickets(RETIRED_LANES_TRIED, is_retired);
                (tickets.iter().map(|ticket| ticket.timeline.id).collect(), tickets)
            }
            Reach::Stream(stream) => {
                let ticket = self.lanes.lock(stream.id).and_then(|mut locked| {
                    locked.enqueue();
                    locked.lane().ticket()
                });
                (vec![stream.id], ticket.filter(|_| stream.is_retired()).into_iter().collect())
            }
            Reach::Nearby(stream) => self.next_tickets(NEARBY, |lane| {
                lane.has_unpooled() || stream.is_none_or(|stream| stream.id != lane.id)
            }),
            Reach::All => self.next_tickets(usize::MAX, |_| true),
        };
        tickets.iter().for_each(|ticket| _ = self.budget().poll(ticket));

        let mut complete = Vec::new();
        for mut locked in ids.iter().filter_map(|&id| self.lanes.lock(id)) {
            let lane = locked.lane();
            lane.take_through(lane.timeline.completed(), &mut complete);
            locked.remove_if_spent();
        }
        let misses = match reach {
            Reach::Due | Reach::Retired => 0,
            Reach::Stream(_) | Reach::Nearby(_) => NEARBY,
            Reach::All => usize::MAX,
        };
        self.take_held(misses, None, &mut complete);
        (complete, ids)
    }

    /// Takes the held blocks that are complete, or that `waiter` now waits for. Beyond those that
    /// are due, it looks until `misses` were not.
    fn take_held(&self, misses: usize, waiter: Option<&Timeline>, taken: &mut Vec<BlockRef>) {
        let mut kept = Vec::new();
        self.held.lock().tick();
        loop {
            let Some(held) = self.held.lock().pop(kept.len() >= misses) else { break };
            // Fences are asked, and dropped, with no lock held.
            match held.tickets.iter().all(|ticket| self.budget().pass(ticket, waiter)) {
                true => taken.push(held.block),
                false => kept.push(held),
            }
        }
        if !kept.is_empty() {
            self.keep(kept);
        }
    }

    /// Makes `stream` wait on the device for every block that it can, and takes those.
    pub(crate) fn take_behind_waits(&self, stream: &Timeline) -> Vec<BlockRef> {
        let mut taken = Vec::new();
        for ticket in self.next_tickets(usize::MAX, |lane| lane.id != stream.id).1 {
            if self.budget().pass(&ticket, Some(stream))
                && let Some(mut locked) = self.lanes.lock(ticket.timeline.id)
            {
                locked.lane().take_through(ticket.epoch, &mut taken);
            }
        }
        self.take_held(usize::MAX, Some(stream), &mut taken);
        taken
    }

    /// Takes the blocks of slabs from the lane `id`, with its stream and its heap. Unless `always`,
    /// only if enough are new to pay for a search. [`Self::put_back`] takes them again.
    pub(crate) fn take_stacked(
        &self,
        id: u64,
        always: bool,
    ) -> Option<(Vec<Freed>, Arc<Timeline>, usize)> {
        let mut locked = self.lanes.lock(id)?;
        let lane = locked.lane();
        let blocks = Some(lane.take_stacked(always)).filter(|blocks| !blocks.is_empty())?;
        Some((blocks, lane.timeline.clone(), lane.home))
    }

    /// Asks about the fences that users have freed blocks with. No synchronize says when those complete.
    pub(crate) fn poll_users_fences(&self) {
        if self.is_used() {
            let held = self.held.lock();
            let tickets: Vec<_> =
                held.iter().flat_map(|held| held.tickets.iter().cloned()).collect();
            drop(held);
            let streamless = tickets.iter().filter(|ticket| ticket.timeline.is_retired());
            streamless.for_each(|ticket| _ = self.budget().poll(ticket));
        }
    }

    /// Tickets that cover every block.
    pub(crate) fn tickets(&self) -> Vec<Ticket> {
        let mut tickets = self.next_tickets(usize::MAX, |_| true).1;
        tickets.extend(self.held.lock().iter().flat_map(|held| held.tickets.iter().cloned()));
        tickets
    }

    pub(crate) fn bytes(&self) -> DeferredBytes {
        let (mut pending, mut complete) = (0, 0);
        let mut count = |block: BlockRef, is_complete| {
            *(if is_complete { &mut complete } else { &mut pending }) += block.span.block_size();
        };
        let unpublished = self.lanes.inspect(|lane| {
            lane.blocks()
                .for_each(|&(block, epoch)| count(block, lane.timeline.has_completed(epoch)));
        });
        self.held.lock().iter().for_each(|held| count(held.block, held.is_complete()));
        DeferredBytes { pending, complete, unpublished }
    }

    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        let (map, mut are_consistent) = (&self.lanes.backing.map, true);
        self.lanes.inspect(|lane| are_consistent &= lane.is_consistent());
        let is_lent = |&address: &usize| map.find(address).is_some_and(|view| view.is_lent());
        let faults = [
            (are_consistent, "a lane's counts are wrong"),
            (self.held.lock().iter().all(|held| !held.block.is_live()), "a held block is live"),
            (self.guards.lock().keys().all(is_lent), "a guard has no lent block"),
        ];
        faults.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, fault)| Err(fault.to_string()))
    }
}

impl Drop for DeferredFrees {
    fn drop(&mut self) {
        if self.budget().is_abandoned() {
            // Dropping a fence would call the driver.
            std::mem::forget(std::mem::take(&mut *self.held.lock()));
        }
    }
}
