//! A sub-pool's heaps, and the search for a span among them.
//!
//! Everyone starts in the first heap, which packs best. A thread, with its streams, moves to a heap of
//! its own when it meets another at a lock. A stream also moves when others' pending frees get in its way.

use std::sync::Arc;

use super::heap::{Heap, SharedHeap};
use super::homes::Homes;
use super::parking::Parking;
use super::place::{Need, Outcome};
use super::repetition::NEW_SHARE;
use super::slot::Slot;
use super::unpooled::{NO_HEAP, Unpooled};
use crate::backing::{Backing, HeldRegion, Release};
use crate::contract::span::{Effort, SpanRequest};
use crate::contract::strategy::{Placer, Plan};
use crate::contract::{PAGE, is_valid_align};
use crate::error::{Error, ErrorKind, contain};
use crate::map::{SpanOwner, SpanRef};
use crate::order::{Ticket, Timeline};
use crate::sync::{Guard, Mutex, OnceBox, Padded, scaled};

const MAX_HEAPS: usize = scaled(128, 3);
/// How often a quick search asks the strategy again to get past others' pending frees, and how
/// often any search asks the device about those.
const DETOURS: usize = 8;
/// Only a strategy that gives one span over and over gets this far.
const ENDLESS: usize = 1 << 20;

pub(crate) type NewStrategy = Arc<dyn Fn() -> Box<dyn Placer> + Send + Sync>;

/// A request for a span, and who makes it.
#[derive(Clone, Copy)]
pub(crate) struct Search<'a> {
    pub(crate) request: SpanRequest,
    /// Who will use the span: this stream, or the CPU and everyone.
    pub(crate) stream: Option<&'a Timeline>,
    /// The heap to try first.
    pub(crate) home: usize,
    /// Whether the stream may be made to wait for others, on the device.
    pub(crate) may_wait: bool,
}

pub(crate) enum Found {
    /// The span is open. If it is a single block, that is live.
    Span(SpanRef),
    /// The heap at this index can serve the request once it has more memory.
    Needs(usize, Need),
}

pub(crate) struct Heaps {
    /// Filled from the front.
    slots: [OnceBox<Padded<Slot>>; MAX_HEAPS],
    pub(crate) homes: Homes,
    /// What each heap's starts as.
    parking: Parking,
    /// `None` if no pages move.
    slack: Option<f64>,
    new_strategy: NewStrategy,
    pub(super) unpooled: Mutex<Unpooled>,
    owner: SpanOwner,
    pub(super) backing: Arc<Backing>,
}

impl Heaps {
    pub(crate) fn new(
        new_strategy: NewStrategy,
        plan: &Plan,
        owner: SpanOwner,
        backing: Arc<Backing>,
    ) -> Self {
        Self {
            slots: std::array::from_fn(|_| OnceBox::default()),
            homes: Homes::new(plan.instances.clamp(1, MAX_HEAPS)),
            // A cache limit must see memory become idle.
            parking: Parking::new(
                plan.may_park && backing.budget().settings.cache_limit.is_none(),
                plan.span_sizes_per_doubling.map(|sizes| sizes.ilog2()),
            ),
            slack: plan.slack.filter(|_| backing.has_page_handles()),
            new_strategy,
            unpooled: Mutex::default(),
            owner,
            backing,
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &SharedHeap> {
        self.slots.iter().map_while(|slot| slot.get()).map(|slot| &slot.heap)
    }

    /// The heap at `index`, which exists.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> &SharedHeap {
        &self.slot(index).heap
    }

    #[inline]
    pub(crate) fn slot(&self, index: usize) -> &Slot {
        self.slots[index].get().expect("the heap exists")
    }

    /// The heap at `index`, which is made if need be, with all before it.
    fn get_or_add(&self, index: usize) -> Result<&Slot, Error> {
        loop {
            if let Some(slot) = self.slots[index].get() {
                return Ok(slot);
            }
            let next = self.iter().count().min(index);
            let strategy = contain(ErrorKind::Strategy, &*self.new_strategy)?;
            let heap =
                Heap::new(strategy, self.parking.fresh(), next, self.owner, self.backing.clone());
            self.slots[next].set(Box::new(Padded(Slot::new(heap))));
        }
    }

    /// Makes the first heap.
    pub(crate) fn start(&self) -> Result<(), Error> {
        self.get_or_add(0).map(drop)
    }

    /// Notes that a stream, which has got as far as `ticket`, now tries the heap at `index` first.
    pub(crate) fn welcome(&self, index: usize, ticket: Ticket) {
        self.get(index).lock().newcomer = Some(ticket);
    }

    /// Serves a size of at most 4 TiB from this thread's heap, if that takes no search.
    #[inline(always)]
    pub(crate) fn place_for_thread(
        &self,
        size: usize,
        align: usize,
    ) -> Result<Option<SpanRef>, Error> {
        let moved = |index| self.homes.set_current(index);
        self.place_at_home(self.homes.current(), (size, align), None, moved)
    }

    /// The same from the heap at `home`. If the caller has to share that, it is `moved` to another,
    /// which only the slow path makes.
    #[inline(always)]
    pub(crate) fn place_at_home(
        &self,
        home: usize,
        (size, align): (usize, usize),
        stream: Option<&Timeline>,
        moved: impl FnOnce(usize),
    ) -> Result<Option<SpanRef>, Error> {
        let Some(slot) = self.slots.get(home).and_then(OnceBox::get) else { return Ok(None) };
        let Ok(mut heap) = self.enter(slot, stream).map_err(moved) else { return Ok(None) };
        match heap.reuse_parked(size, align) {
            None if is_valid_align(align) => heap.place_at_once(size, align, stream),
            parked => Ok(parked),
        }
    }

    /// Locks the caller's home as its tenant, or gives the heap that it should move to.
    #[inline(always)]
    fn enter<'a>(
        &self,
        home: &'a Slot,
        stream: Option<&Timeline>,
    ) -> Result<Guard<'a, Heap>, usize> {
        let stream = stream.map_or(0, |stream| stream.id);
        let mut heap = home.heap.try_lock().map_or_else(|| self.wait_for(home, stream), Ok)?;
        home.tenancy.renew();
        heap.last_stream = stream;
        Ok(heap)
    }

    /// Locks a heap that another thread has, unless that one allocates there too. One that only
    /// frees what it left behind soon stops, and a stream has only one home for all its threads.
    #[cold]
    fn wait_for<'a>(&self, home: &'a Slot, stream: u64) -> Result<Guard<'a, Heap>, usize> {
        let heap = home.heap.lock();
        let has_rival = home.has_other_tenant() && (stream == 0 || stream != heap.last_stream);
        let Some(refuge) = has_rival.then(|| self.homes.refuge_from(heap.index)).flatten() else {
            return Ok(heap);
        };
        home.note_parting(&heap);
        Err(refuge)
    }

    /// The heap that a search should start in, for a caller that was last served from `home`.
    pub(crate) fn settle(&self, home: usize, stream: Option<&Timeline>) -> Result<usize, Error> {
        Ok(self.enter(self.get_or_add(home)?, stream).err().unwrap_or(home))
    }

    /// Looks for a span in each heap. A search that may grow always finds something.
    pub(crate) fn find(&self, search: Search<'_>) -> Result<Option<Found>, Error> {
        let Search { request, home, .. } = search;
        let detours = match request.effort {
            Effort::LastTry => ENDLESS,
            // A search costs little beside a provider call, and less beside a large one.
            Effort::Thorough if !request.may_grow => (256 + request.size / PAGE).min(ENDLESS),
            _ => DETOURS,
        };
        self.get_or_add(home)?;
        // To grow, a new heap will do if all the others are blocked.
        let count = (self.iter().count() + usize::from(request.may_grow)).min(MAX_HEAPS);
        for index in std::iter::once(home).chain((0..count).filter(|&index| index != home)) {
            if let Some(found) = self.try_heap(index, search, detours)? {
                return Ok(Some(found));
            }
        }
        if request.may_grow { self.try_heap(home, search, ENDLESS) } else { Ok(None) }
    }

    fn try_heap(
        &self,
        index: usize,
        Search { request, stream, home, may_wait }: Search<'_>,
        most_detours: usize,
    ) -> Result<Option<Found>, Error> {
        // A visitor leaves a heap to the threads and streams that are busy in it.
        let is_visitor = index != home && !request.is_last_try();
        let slot @ Slot { heap, tenancy, .. } = self.get_or_add(index)?;
        let is_passing = is_visitor && !request.may_grow;
        let is_guest = is_passing && slot.has_other_tenant() && slot.has_vacated(request.size);
        if is_passing && !is_guest && tenancy.turns_away(request.size) {
            return Ok(None);
        }
        let waiter = stream.filter(|_| may_wait && !is_visitor);
        let pass = |ticket: &Ticket| self.backing.budget().pass(ticket, waiter);
        let (mut polls, mut detours) = (0..DETOURS, 0);
        loop {
            let locked = if is_passing && !is_guest { heap.try_lock() } else { Some(heap.lock()) };
            let Some(mut locked) = locked else { return Ok(None) };
            let residents = is_visitor.then(|| locked.residents(stream));
            let (outcome, is_turned_away) = match residents.filter(|tickets| !tickets.is_empty()) {
                Some(residents) => (Outcome::Blocked(residents), true),
                None => (locked.place(request, stream, detours)?, false),
            };
            drop(locked);
            let Outcome::Blocked(tickets) = outcome else { return Ok(found(index, outcome)) };
            let is_cleared = !tickets.is_empty()
                && polls.next().is_some()
                && match detours {
                    0 => tickets.iter().all(pass),
                    _ => tickets.iter().filter(|ticket| pass(ticket)).count() > 0,
                };
            if !is_cleared && (is_turned_away || std::mem::replace(&mut detours, most_detours) > 0)
            {
                return Ok(None);
            }
        }
    }

    /// Gives the heap at `index` the region that it needs. If its strategy misplaces the span, the
    /// region is named for release instead.
    pub(crate) fn add_region(
        &self,
        index: usize,
        held: HeldRegion,
        request: SpanRequest,
    ) -> Result<Found, (Error, Box<Release>)> {
        let outcome = self.get(index).lock().add_region(held, request)?;
        Ok(found(index, outcome).expect("nothing is in the way in a new region"))
    }

    /// How many of the `missing` bytes under a span in the heap at `index` should be pages that
    /// move. The rest may be new.
    pub(crate) fn bytes_to_move(
        &self,
        index: usize,
        request: SpanRequest,
        missing: usize,
    ) -> usize {
        let Some(slack) = self.slack else { return 0 };
        let (heap, backing) = (&mut *self.get(index).lock(), &self.backing);
        let beyond =
            |room: usize| missing.saturating_sub(room / backing.page_size() * backing.page_size());
        let used = &backing.account().own.used;
        let soon = (heap.used.unpublished() + request.size).saturating_add_signed(used.now());
        let allowed = (used.peak().max(soon) as f64 * (1.0 + slack)) as usize;
        let for_slack = beyond(allowed.saturating_sub(backing.account().reserved()));
        let for_limit = beyond(backing.budget().room());
        if request.is_last_try() {
            missing
        } else if for_slack <= for_limit
            // Use is steady with sizes that come at random, which would move pages for good.
            || heap.parking.is_active()
        {
            for_limit
        } else if heap.repetition.note(request.size, heap.in_use) {
            let new = (missing / NEW_SHARE).next_multiple_of(backing.page_size());
            beyond(new).clamp(for_limit, for_slack)
        } else {
            for_slack
        }
    }

    #[inline]
    pub(crate) fn is_unpooled(span: SpanRef) -> bool {
        span.heap() == NO_HEAP
    }

    /// Makes the first `size` bytes of `held` a live block that is in no heap.
    #[inline]
    pub(crate) fn open_unpooled(&self, held: HeldRegion, size: usize) -> SpanRef {
        self.unpooled.lock().open(held, size, self.owner, &self.backing)
    }

    /// Names the region of such a block, which no longer counts as used.
    #[inline]
    pub(crate) fn close_unpooled(&self, record: SpanRef) -> Release {
        self.unpooled.lock().close(record, &self.backing)
    }

    /// Gives the shared counters the used bytes that they do not have.
    pub(crate) fn publish(&self) {
        self.iter().for_each(|heap| heap.lock().used.publish(self.backing.account()));
    }

    /// For each heap, the latest ticket of each stream that has pending frees in it.
    pub(crate) fn tickets(&self) -> Vec<Ticket> {
        self.iter().flat_map(|heap| heap.lock().tickets().cloned().collect::<Vec<_>>()).collect()
    }

    /// From now on, places nothing, and names memory as soon as it is idle.
    pub(crate) fn retire(&self) {
        self.iter().for_each(|heap| heap.lock().retire());
    }
}

fn found(index: usize, outcome: Outcome) -> Option<Found> {
    match outcome {
        Outcome::Placed(span) => Some(Found::Span(span)),
        Outcome::Needs(need) => Some(Found::Needs(index, need)),
        Outcome::Full | Outcome::Blocked(_) => None,
    }
}
