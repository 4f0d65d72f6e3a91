//! A sub-pool's heaps, and the search for a span among them.
//!
//! There is one rule. Everyone starts in the first heap, which packs best. A thread that finds another
//! at that lock moves to a heap of its own, once. Before the sub-pool grows, a search tries the other
//! heaps that are not busy: those that it can lock at once, and in which no other stream has pending frees
//! or has just moved in.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::access::HeapRef;
use super::growable::Sweeper;
use super::heap::Heap;
use super::homes::Homes;
use super::parking::Parking;
use super::place::{Need, Outcome};
use super::unpooled::{NO_HEAP, Unpooled};
use crate::backing::{Backing, ProviderRegion, Release};
use crate::contract::span::{Effort, Growth, SpanRequest};
use crate::contract::strategy::{Placer, Plan};
use crate::contract::{PAGE, is_valid_align};
use crate::error::{Error, ErrorKind, contain};
use crate::map::{SpanOwner, SpanRef};
use crate::order::{Ticket, Timeline};
use crate::sync::{Guard, Mutex, OnceBox, Padded, SpinLock, scaled};

const MAX_HEAPS: usize = scaled(128, 3);
/// The index of the heap of growable blocks, which no search tries.
pub(crate) const GROWABLE: usize = MAX_HEAPS;
/// How many holes a quick search sets aside to get past others' pending frees.
const SET_ASIDE_QUICKLY: usize = 8;
/// How many a thorough one does, and one more for each 4 KiB: that costs little beside a provider call.
const SET_ASIDE_THOROUGHLY: usize = 256;
/// Only a strategy that gives one span over and over gets this far.
const ENDLESS: usize = 1 << 20;
/// How often a search of one heap asks the device about the pending frees in its way.
const POLLS: usize = 8;
/// A thread takes a slab from another heap only if this part of that is idle. Threads that trade each hole as it
/// appears hold 3% less, but take a sixth longer.
const IDLE_SHARE_FOR_SLABS: usize = 8;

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

struct Entry {
    heap: SpinLock<Heap>,
    /// Whether a thread is getting it a region. Only sizes depend on that, so loom need not see it.
    is_growing: AtomicBool,
}

pub(crate) struct Heaps {
    /// Filled from the front, but for that of growable blocks.
    entries: [OnceBox<Padded<Entry>>; MAX_HEAPS + 1],
    pub(crate) homes: Homes,
    /// The settings of parking, which each new heap copies.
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
            entries: std::array::from_fn(|_| OnceBox::default()),
            homes: Homes::new(plan.instances.clamp(1, MAX_HEAPS)),
            // A cache limit must see memory become idle.
            parking: Parking::new(
                plan.may_park && backing.budget().settings.cache_limit.is_none(),
                plan.span_sizes_per_doubling.map(|sizes| sizes.ilog2()),
            ),
            slack: plan.slack.filter(|_| match plan.keeps_memory {
                true => backing.maps_twice(),
                false => backing.has_page_handles(),
            }),
            new_strategy,
            unpooled: Mutex::default(),
            owner,
            backing,
        }
    }

    /// How many heaps have a strategy.
    fn count(&self) -> usize {
        self.entries[..MAX_HEAPS].iter().map_while(OnceBox::get).count()
    }

    pub(crate) fn indices(&self) -> impl Iterator<Item = usize> {
        (0..self.count()).chain(self.entries[GROWABLE].get().map(|_| GROWABLE))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = HeapRef<'_>> {
        self.indices().map(|index| self.at(index))
    }

    /// The heap of growable blocks, which is made if need be.
    pub(crate) fn growable(&self) -> HeapRef<'_> {
        let new = || self.new_entry(Box::new(Sweeper), GROWABLE);
        HeapRef::new(&self.entries[GROWABLE].get_or_set(new).heap)
    }

    fn new_entry(&self, strategy: Box<dyn Placer>, index: usize) -> Box<Padded<Entry>> {
        let heap =
            Heap::new(strategy, self.parking.fresh(), index, self.owner, self.backing.clone());
        Box::new(Padded(Entry { heap: SpinLock::new(heap), is_growing: AtomicBool::new(false) }))
    }

    /// The heap at `index`, which exists.
    #[inline(always)]
    pub(crate) fn at(&self, index: usize) -> HeapRef<'_> {
        HeapRef::new(&self.entry(index).heap)
    }

    #[inline(always)]
    fn entry(&self, index: usize) -> &Entry {
        self.entries[index].get().expect("the heap exists")
    }

    /// The heap at `index`, which is made if need be, with all before it.
    fn get_or_add(&self, index: usize) -> Result<&SpinLock<Heap>, Error> {
        loop {
            if let Some(entry) = self.entries[index].get() {
                return Ok(&entry.heap);
            }
            let next = self.count().min(index);
            let strategy = contain(ErrorKind::Strategy, &*self.new_strategy)?;
            self.entries[next].set(self.new_entry(strategy, next));
        }
    }

    /// Makes the first heap.
    pub(crate) fn start(&self) -> Result<(), Error> {
        self.get_or_add(0).map(drop)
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
        let Some(entry) = self.entries.get(home).and_then(OnceBox::get) else { return Ok(None) };
        let Ok(mut heap) = self.enter(home, &entry.heap).map_err(moved) else { return Ok(None) };
        match heap.reuse_parked(size, align) {
            None if is_valid_align(align) => heap.place_at_once(size, align, stream),
            parked => Ok(parked),
        }
    }

    /// Locks the caller's home, or gives the heap that it should move to.
    #[inline(always)]
    fn enter<'a>(&self, home: usize, heap: &'a SpinLock<Heap>) -> Result<Guard<'a, Heap>, usize> {
        match heap.try_lock() {
            Some(heap) => Ok(heap),
            None => self.homes.own_instead_of(home).map_or_else(|| Ok(heap.lock()), Err),
        }
    }

    /// The heap that a search should start in, for a caller that was last served from `home`.
    pub(crate) fn settle(&self, home: usize) -> Result<usize, Error> {
        Ok(self.enter(home, self.get_or_add(home)?).err().unwrap_or(home))
    }

    /// Looks for a span in each heap. A search that may grow always finds something.
    pub(crate) fn find(&self, search: Search<'_>) -> Result<Option<Found>, Error> {
        let Search { request, home, .. } = search;
        let most_set_aside = match request.effort {
            Effort::LastTry => ENDLESS,
            Effort::Thorough if !request.may_grow => {
                (SET_ASIDE_THOROUGHLY + request.size / PAGE).min(ENDLESS)
            }
            _ => SET_ASIDE_QUICKLY,
        };
        self.get_or_add(home)?;
        // To grow, a new heap will do if all the others are blocked.
        let count = (self.count() + usize::from(request.may_grow)).min(MAX_HEAPS);
        for index in std::iter::once(home).chain((0..count).filter(|&index| index != home)) {
            let may_try = index == home || request.is_last_try() || self.is_free(index, search)?;
            if may_try && let Some(found) = self.try_heap(index, search, most_set_aside)? {
                return Ok(Some(found));
            }
        }
        if request.may_grow { self.try_heap(home, search, ENDLESS) } else { Ok(None) }
    }

    /// Whether no other thread or stream is busy in the heap at `index`, or is about to need its room.
    fn is_free(
        &self,
        index: usize,
        Search { request, stream, .. }: Search<'_>,
    ) -> Result<bool, Error> {
        let heap = self.get_or_add(index)?;
        let has_room = |heap: &Guard<'_, Heap>| {
            let is_choosy = request.block_size.is_some() && stream.is_none() && !request.may_grow;
            !is_choosy || heap.in_use <= heap.reserved - heap.reserved / IDLE_SHARE_FOR_SLABS
        };
        for _ in 0..POLLS {
            // One that is to grow waits for the lock, or else each such miss would add a heap.
            let locked = if request.may_grow { Some(heap.lock()) } else { heap.try_lock() };
            match locked.filter(has_room).map(|mut heap| heap.ticket_of_another(stream)) {
                Some(None) => return Ok(true),
                Some(Some(ticket)) if self.backing.budget().poll(&ticket) => {}
                _ => break,
            }
        }
        Ok(false)
    }

    /// Takes the strategy's first answer if the frees in its way have completed. If they have not, it
    /// sets holes aside to get past them.
    fn try_heap(
        &self,
        index: usize,
        Search { request, stream, home, may_wait }: Search<'_>,
        most_set_aside: usize,
    ) -> Result<Option<Found>, Error> {
        let heap = self.get_or_add(index)?;
        let waiter = stream.filter(|_| may_wait && (index == home || request.is_last_try()));
        let pass = |ticket: &Ticket| self.backing.budget().pass(ticket, waiter);
        let mut polls = 0..POLLS;
        for set_aside in [0, most_set_aside] {
            loop {
                let outcome = heap.lock().place(request, stream, set_aside)?;
                let Outcome::Blocked(tickets) = outcome else { return Ok(found(index, outcome)) };
                let has_cleared = || match set_aside {
                    0 => tickets.iter().all(pass),
                    _ => tickets.iter().filter(|ticket| pass(ticket)).count() > 0,
                };
                if tickets.is_empty() || polls.next().is_none() || !has_cleared() {
                    break;
                }
            }
        }
        Ok(None)
    }

    /// Runs `grow`. While another thread is getting the heap at `index` a region, with room to spare,
    /// `growth` is cut to its minimum.
    pub(crate) fn growing<T>(
        &self,
        index: usize,
        growth: Growth,
        grow: impl FnOnce(Growth) -> T,
    ) -> T {
        let is_growing = &self.entry(index).is_growing;
        if is_growing.swap(true, Relaxed) {
            return grow(growth.with_preferred(growth.minimum));
        }
        let grown = grow(growth);
        is_growing.store(false, Relaxed);
        grown
    }

    /// Gives the heap at `index` the region that it needs. If its strategy misplaces the span, the
    /// region is named for release instead.
    pub(crate) fn add_region(
        &self,
        index: usize,
        held: ProviderRegion,
        request: SpanRequest,
    ) -> Result<Found, (Error, Box<Release>)> {
        let outcome = self.at(index).lock().add_region(held, request)?;
        Ok(found(index, outcome).expect("nothing is in the way in a new region"))
    }

    pub(crate) fn pages_move(&self) -> bool {
        self.slack.is_some()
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
        let (backing, unpublished) = (&self.backing, self.at(index).lock().used.unpublished());
        let beyond =
            |room: usize| missing.saturating_sub(room / backing.page_size() * backing.page_size());
        let used = &backing.account().own.used;
        let soon = (unpublished + request.size).saturating_add_signed(used.now());
        let allowed = (used.peak().max(soon) as f64 * (1.0 + slack)) as usize;
        let for_slack = beyond(allowed.saturating_sub(backing.account().reserved()));
        let for_limit = beyond(backing.room());
        if request.is_last_try() {
            missing
        } else if for_slack > for_limit && backing.has_time_to_move() {
            for_slack
        } else {
            for_limit
        }
    }

    #[inline]
    pub(crate) fn is_unpooled(span: SpanRef) -> bool {
        span.heap() == NO_HEAP
    }

    /// Makes the first `size` bytes of `held` a span that is in no heap: a live block, or a slab.
    #[inline]
    pub(crate) fn open_unpooled(
        &self,
        held: ProviderRegion,
        size: usize,
        block_size: Option<usize>,
    ) -> SpanRef {
        self.unpooled.lock().open(held, (size, block_size), self.owner, &self.backing)
    }

    /// Names the region of such a span, which no longer counts as used.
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
}

fn found(index: usize, outcome: Outcome) -> Option<Found> {
    match outcome {
        Outcome::Placed(span) => Some(Found::Span(span)),
        Outcome::Needs(need) => Some(Found::Needs(index, need)),
        Outcome::Full | Outcome::Blocked(_) => None,
    }
}
