//! Which thread has which cache, and draining them.

use std::ptr::{self, null_mut};
use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::bins::EmptySlabs;
use super::cache::{Cache, Shared};
use super::classes::Classes;
use super::free::Freer;
use crate::backing::Backing;
use crate::map::{BlockRef, Class, SpanRef};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::thread::{self, SLOTS, ThreadExit};

/// In how many caches of ended threads a refill looks.
const ENDED_THREADS_TRIED: usize = 2;
/// A drain follows a batch from its sender to its slab's owner, and on to whoever has adopted the slab.
const HOPS: usize = 3;

pub(crate) struct ThreadCaches {
    pub(crate) classes: Classes,
    /// The fast paths' view of `list`, by thread slot.
    by_slot: [AtomicPtr<Cache>; SLOTS],
    list: Mutex<List>,
    shared: Arc<Shared>,
    /// Told when a thread that has a cache ends.
    on_exit: Weak<dyn ThreadExit>,
}

#[derive(Default)]
struct List {
    /// None is ever removed.
    caches: Vec<Arc<Cache>>,
    /// The index of each thread slot's cache.
    attended: HashMap<usize, usize>,
    /// The indices of the caches whose threads have ended.
    unattended: Vec<usize>,
    /// Where among those the next refill looks first.
    cursor: usize,
}

impl ThreadCaches {
    pub(crate) fn new(
        classes: Classes,
        backing: Arc<Backing>,
        on_exit: Weak<dyn ThreadExit>,
    ) -> Self {
        Self {
            classes,
            by_slot: std::array::from_fn(|_| AtomicPtr::new(null_mut())),
            list: Mutex::default(),
            shared: Arc::new(Shared { backing, to_drain: Mutex::default() }),
            on_exit,
        }
    }

    /// This thread's cache, if it has one.
    #[inline]
    fn current(&self) -> Option<&Cache> {
        // SAFETY: null, or a cache of `list`, which keeps it as long as `self` lives.
        unsafe { self.by_slot[thread::slot()].load(Acquire).as_ref() }
    }

    /// The fast path: the first block of the first slab of the class, in this thread's cache.
    #[inline(always)]
    pub(crate) fn allocate_at_once(&self, size: usize, align: usize) -> Option<BlockRef> {
        let class = self.classes.guess(size, align)?;
        self.current()?.allocate_at_once(class, align)
    }

    /// The same under the cache's lock, whoever that is biased to.
    #[inline]
    pub(crate) fn allocate(&self, class: Class) -> Option<BlockRef> {
        self.current()?.lock().allocate_unless_due(class)
    }

    /// This thread's cache, for a free. A thread that has none gets one for its later frees.
    #[inline(always)]
    pub(crate) fn freer(&self) -> Freer<'_> {
        let cache = self.current();
        if cache.is_none() {
            self.attach_new();
        }
        Freer::new(cache)
    }

    /// Puts back the blocks that have been sent to the cache at `index`.
    pub(crate) fn collect(&self, index: usize, empty: &mut EmptySlabs) {
        let cache = self.get(&self.list.lock(), index);
        cache.lock().collect(empty);
    }

    fn get(&self, list: &List, index: usize) -> &Cache {
        // SAFETY: as in `current`.
        unsafe { &*Arc::as_ptr(&list.caches[index]) }
    }

    fn all(&self) -> Vec<&Cache> {
        let list = self.list.lock();
        (0..list.caches.len()).map(|index| self.get(&list, index)).collect()
    }

    /// This thread's cache; one that is unattended, or a new one, if it has none yet. `None` once
    /// the sub-pool is retired.
    #[inline(always)]
    pub(crate) fn attach(&self) -> Option<&Cache> {
        self.current().or_else(|| self.attach_new())
    }

    #[cold]
    fn attach_new(&self) -> Option<&Cache> {
        let (slot, mut list) = (thread::claim_slot(), self.list.lock());
        if self.shared.backing.state.is_retired() {
            return None;
        }
        if let Some(&index) = list.attended.get(&slot) {
            return Some(self.get(&list, index));
        }
        let index = list.unattended.pop().unwrap_or_else(|| {
            let (index, shared) = (list.caches.len(), self.shared.clone());
            let cache = Cache::new(index, self.classes.len(), shared);
            list.caches.push(Arc::new(cache));
            index
        });
        let cache = self.get(&list, index);
        if slot == 0 {
            // A thread that is ending has no slot, and leaves the cache unattended.
            list.unattended.push(index);
            return Some(cache);
        }
        list.attended.insert(slot, index);
        thread::on_exit(self.on_exit.clone());
        self.by_slot[slot].store(ptr::from_ref(cache).cast_mut(), Release);
        Some(cache)
    }

    /// Leaves the cache of a thread that is ending to others, and returns its empty slabs.
    pub(crate) fn detach(&self, slot: usize) -> EmptySlabs {
        let mut list = self.list.lock();
        let Some(index) = list.attended.remove(&slot) else { return EmptySlabs::new() };
        list.unattended.push(index);
        self.by_slot[slot].store(null_mut(), Release);
        let cache = self.get(&list, index);
        drop(list);

        let mut empty = EmptySlabs::new();
        Self::drain_cache(cache, &mut empty);
        empty
    }

    /// Whether [`Self::refill`] might find empty slabs on its way.
    pub(crate) fn may_find_empty_slabs(&self, cache: &Cache) -> bool {
        cache.has_mail() || !self.list.lock().unattended.is_empty()
    }

    /// Takes a block from the slabs of `cache`, from what other threads have sent back to them, or
    /// from a slab of a thread that has ended (or, if `from_anyone`, that has not).
    pub(crate) fn refill(
        &self,
        cache: &Cache,
        class: Class,
        from_anyone: bool,
        empty: &mut EmptySlabs,
    ) -> Option<BlockRef> {
        let mut locked = cache.lock();
        locked.collect(empty);
        if let Some(block) = locked.allocate(class) {
            return Some(block);
        }
        drop(locked);
        let mut adopt = |other: &Cache| {
            (other.index != cache.index).then(|| cache.adopt(other, class, empty))?
        };
        if from_anyone {
            return self.all().into_iter().find_map(adopt);
        }
        // The cursor stays at a cache for as long as that has something.
        (0..ENDED_THREADS_TRIED)
            .map_while(|step| self.next_unattended(step > 0))
            .find_map(&mut adopt)
    }

    /// Gives `cache` a new slab, and makes one of its blocks live.
    pub(crate) fn install(&self, cache: &Cache, slab: SpanRef, class: Class) -> Option<BlockRef> {
        let mut cache = cache.lock();
        cache.install(slab, class, |_| true);
        cache.allocate(class)
    }

    /// Gives `cache` a new slab, of which the blocks that are not `free` stay the caller's.
    pub(crate) fn install_part(
        &self,
        cache: &Cache,
        (slab, class): (SpanRef, Class),
        free: impl Fn(BlockRef) -> bool,
    ) {
        cache.lock().install(slab, class, free);
    }

    fn next_unattended(&self, advance: bool) -> Option<&Cache> {
        let mut list = self.list.lock();
        list.cursor = (list.cursor + usize::from(advance)).checked_rem(list.unattended.len())?;
        Some(self.get(&list, list.unattended[list.cursor]))
    }

    /// Takes this thread's empty slabs that could serve another size.
    pub(crate) fn drain_own(&self) -> EmptySlabs {
        let mut empty = EmptySlabs::new();
        self.current().inspect(|cache| cache.lock().drop_spares(false, &mut empty));
        empty
    }

    /// Puts back every block that is on its way, and takes every empty slab.
    pub(crate) fn drain(&self) -> EmptySlabs {
        let mut empty = EmptySlabs::new();
        for _ in 0..HOPS {
            let marked = std::mem::take(&mut *self.shared.to_drain.lock());
            for index in marked {
                let cache = self.get(&self.list.lock(), index);
                cache.unmark();
                Self::drain_cache(cache, &mut empty);
            }
        }
        empty
    }

    fn drain_cache(cache: &Cache, empty: &mut EmptySlabs) {
        let mut locked = cache.lock();
        locked.flush_outbox();
        locked.collect(empty);
        locked.drop_spares(true, empty);
    }

    /// Waits for the frees that may not have seen that the sub-pool is retired.
    pub(crate) fn wait_for_frees(&self) {
        self.all().into_iter().for_each(|cache| drop(cache.lock()));
    }

    /// [Settles](crate::backing::LocalCount::settle) each cache's count, and returns the sum.
    pub(crate) fn settle(&self) -> usize {
        let account = self.shared.backing.account();
        self.all().iter().map(|cache| cache.lock().local.used.settle(account)).sum()
    }

    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        self.all().iter().try_for_each(|cache| cache.lock().check_invariants())
    }
}

impl Drop for ThreadCaches {
    fn drop(&mut self) {
        // The manager's totals outlive these counts.
        for cache in self.all() {
            cache.lock().local.used.publish(self.shared.backing.account());
        }
    }
}
