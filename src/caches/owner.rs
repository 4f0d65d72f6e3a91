//! Which thread has which cache, and draining them.

use std::ptr::{self, null_mut};
use std::sync::{Arc, Weak};

use hashbrown::HashMap;

use super::bins::EmptySlabs;
use super::cache::{Cache, Shared};
use super::classes::Classes;
use crate::backing::Backing;
use crate::map::{BlockRef, Class};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::thread::{self, SLOTS, ThreadExit};

/// In how many caches of ended threads a refill looks.
const GLANCE: usize = 2;

pub(crate) struct ThreadCaches {
    pub(crate) classes: Classes,
    /// The fast paths' view of `list`, by thread slot.
    by_slot: [AtomicPtr<Cache>; SLOTS],
    list: Mutex<List>,
    shared: Arc<Shared>,
    has_fast_paths: bool,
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
    /// How many reasons there are to keep every allocation off the fast path.
    pauses: usize,
    is_retired: bool,
}

impl ThreadCaches {
    pub(crate) fn new(
        classes: Classes,
        backing: Arc<Backing>,
        has_fast_paths: bool,
        on_exit: Weak<dyn ThreadExit>,
    ) -> Self {
        Self {
            classes,
            by_slot: std::array::from_fn(|_| AtomicPtr::new(null_mut())),
            list: Mutex::default(),
            shared: Arc::new(Shared { backing, to_drain: Mutex::default() }),
            has_fast_paths,
            on_exit,
        }
    }

    /// This thread's cache, if the fast paths may use it.
    #[inline]
    pub(crate) fn current(&self) -> Option<&Cache> {
        // SAFETY: null, or a cache of `list`, which keeps it as long as `self` lives.
        unsafe { self.by_slot[thread::slot()].load(Acquire).as_ref() }
    }

    /// The fast path: the first block of the first slab of the class, in this thread's cache.
    #[inline(always)]
    pub(crate) fn allocate_at_once(&self, size: usize, align: usize) -> Option<BlockRef> {
        let class = self.classes.guess(size, align)?;
        self.current()?.allocate_at_once(class, align)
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
    pub(crate) fn attach(&self) -> Option<&Cache> {
        if let Some(cache) = self.current() {
            return Some(cache);
        }
        let (slot, mut list) = (thread::claim_slot(), self.list.lock());
        if list.is_retired {
            return None;
        }
        if let Some(&index) = list.attended.get(&slot) {
            self.publish(&list, slot, index);
            return Some(self.get(&list, index));
        }
        let index = list.unattended.pop().unwrap_or_else(|| {
            let (index, shared) = (list.caches.len(), self.shared.clone());
            let cache = Cache::new(index, self.classes.len(), shared, self.has_fast_paths);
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
        self.publish(&list, slot, index);
        Some(cache)
    }

    fn publish(&self, list: &List, slot: usize, index: usize) {
        if self.has_fast_paths && list.pauses == 0 {
            self.by_slot[slot].store(ptr::from_ref(self.get(list, index)).cast_mut(), Release);
        }
    }

    /// Keeps every allocation off the fast path, until [`Self::resume`].
    pub(crate) fn pause(&self) {
        let mut list = self.list.lock();
        list.pauses += 1;
        list.attended.keys().for_each(|&slot| self.by_slot[slot].store(null_mut(), Release));
    }

    pub(crate) fn resume(&self) {
        self.list.lock().pauses -= 1;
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
        (0..GLANCE).map_while(|step| self.next_unattended(step > 0)).find_map(&mut adopt)
    }

    fn next_unattended(&self, advance: bool) -> Option<&Cache> {
        let mut list = self.list.lock();
        list.cursor = (list.cursor + usize::from(advance)).checked_rem(list.unattended.len())?;
        Some(self.get(&list, list.unattended[list.cursor]))
    }

    /// Takes this thread's empty slabs that could serve another size.
    pub(crate) fn drain_own(&self) -> EmptySlabs {
        let mut empty = EmptySlabs::new();
        let unpublished = || {
            let list = self.list.lock();
            list.attended.get(&thread::slot()).map(|&index| self.get(&list, index))
        };
        let own = self.current().or_else(unpublished);
        own.inspect(|cache| cache.lock().drop_spares(false, &mut empty));
        empty
    }

    /// Puts back every block that is on its way, and takes every empty slab.
    pub(crate) fn drain(&self) -> EmptySlabs {
        let mut empty = EmptySlabs::new();
        // A batch that is sent marks its slab's owner, and one that is forwarded the next owner.
        for _ in 0..3 {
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

    /// Ends allocation, and makes every free go straight to its slab, so that the last one is
    /// noticed. A drain must follow.
    pub(crate) fn retire(&self) {
        self.list.lock().is_retired = true;
        self.pause();
        self.all().into_iter().for_each(|cache| cache.lock().retire());
    }

    /// The used bytes that the shared counters do not have.
    pub(crate) fn unpublished(&self) -> usize {
        self.all().iter().map(|cache| cache.lock().local.used.unpublished()).sum()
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
