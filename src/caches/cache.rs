//! One thread's cache.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::bins::{self, Bins, EmptySlabs};
use super::classes::is_aligned;
use super::remote::{Batch, Inbox};
use super::spares::Spares;
use crate::backing::{Backing, LocalCount};
use crate::map::{BlockRef, Class, END, SpanRef};
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{Guard, Lock, Mutex, Padded, kind, scaled};

/// A batch is sent when it has this many blocks, or when a block of another slab is freed.
const BATCH_BLOCKS: u16 = scaled(128, 2) as u16;
/// When slabs of this many bytes wait in an inbox, the sender collects them for the owner, which
/// may be asleep or gone.
const INBOX_BYTES: usize = 4 << 20;

/// What the caches of a sub-pool share.
pub(super) struct Shared {
    pub(super) backing: Arc<Backing>,
    /// The caches that may have empty slabs, or blocks on their way, each once.
    pub(super) to_drain: Mutex<Vec<usize>>,
}

/// Lives as long as its sub-pool, and passes from a thread that ends to one that starts.
///
/// Invariants: a slab is on its owner's list unless it is full or a spare, and an empty slab is
/// always a spare. A slab with blocks from other threads is in exactly one inbox.
#[repr(C)]
pub(crate) struct Cache {
    local: Lock<Local, { kind::CACHE }>,
    inbox: Padded<Inbox>,
    /// Where it is among the sub-pool's caches. Two are always locked in this order.
    pub(super) index: usize,
    /// Whether it is among those to drain.
    is_marked: AtomicBool,
    shared: Arc<Shared>,
}

/// On other cache lines than its lock's bias, which every thread that frees to the cache reads.
#[repr(C, align(128))]
pub(super) struct Local {
    pub(super) used: LocalCount,
    outbox: Option<Batch>,
    spares: Spares,
    bins: Bins,
}

/// A cache whose lock is held.
pub(super) struct LockedCache<'a> {
    /// No reference: a free may end the sub-pool in a function that was passed this.
    cache: NonNull<Cache>,
    pub(super) local: Guard<'a, Local>,
}

impl Cache {
    pub(super) fn new(index: usize, classes: usize, shared: Arc<Shared>) -> Self {
        let local = Lock::new(Local {
            used: LocalCount::default(),
            outbox: None,
            spares: Spares::new(classes, shared.backing.cache_limit().cloned()),
            bins: Bins::new(),
        });
        // The fast path of freeing, which needs the bias, would let frees pass unseen.
        let local = if shared.backing.state.is_observed() { local.never_biased() } else { local };
        Self { local, inbox: Padded::default(), index, is_marked: AtomicBool::new(false), shared }
    }

    /// Puts the cache among those to drain. The caller holds some cache's lock.
    fn mark(&self) {
        if !self.is_marked.swap(true, AcqRel) {
            self.shared.to_drain.lock().push(self.index);
            self.shared.backing.note_idle();
        }
    }

    /// Notes that the cache has been taken from those to drain, ahead of that.
    pub(super) fn unmark(&self) {
        self.is_marked.swap(false, AcqRel);
    }

    /// Takes a slab that is in no inbox into this one, and returns how many bytes are waiting.
    fn receive(&self, slab: SpanRef) -> usize {
        let (is_first, bytes) = self.inbox.push(slab);
        if is_first {
            self.mark();
        }
        bytes
    }

    /// Whether other threads have sent blocks.
    pub(super) fn has_mail(&self) -> bool {
        !self.inbox.is_empty()
    }

    #[inline]
    pub(super) fn lock(&self) -> LockedCache<'_> {
        LockedCache { cache: self.into(), local: self.local.lock() }
    }

    /// The fast path of allocation: makes a free block of `class` live, if the cache is this
    /// thread's alone and no shared counter is involved.
    #[inline(always)]
    pub(super) fn allocate_at_once(&self, class: Class, align: usize) -> Option<BlockRef> {
        // SAFETY: nothing below takes a lock.
        let mut local = unsafe { self.local.enter_briefly() }?;
        let slab = local.bins.first(class)?;
        let size = slab.block_size();
        // SAFETY: `Classes::new` has checked that. It spares a small alignment the test below.
        unsafe { std::hint::assert_unchecked(size.is_multiple_of(8)) };
        (is_aligned(size, align) && local.used.try_add(size)).then(|| local.bins.pop(class, slab))
    }

    /// The fast path of freeing: puts a block back, if its slab's cache is this thread's alone, no shared
    /// counter is involved, and the slab does not become empty or may stay so.
    ///
    /// # Safety
    ///
    /// The caller has claimed the block.
    #[inline(always)]
    pub(crate) unsafe fn free_at_once(block: BlockRef) -> bool {
        let slab = block.span;
        // SAFETY: the block keeps its sub-pool's caches alive.
        let Some(owner) = (unsafe { slab.owner.load(Acquire).cast::<Self>().as_ref() }) else {
            return false;
        };
        // Adopting the slab since would have ended the bias.
        // SAFETY: nothing below takes a lock.
        let Some(mut local) = (unsafe { owner.local.enter_briefly() }) else { return false };
        let is_simple = (bins::taken(slab) > 1 || local.spares.is_listed(slab))
            && local.used.try_subtract(slab.block_size());
        if is_simple {
            local.bins.push(Batch::of(block));
        }
        is_simple
    }

    #[inline]
    fn as_owner(&self) -> *mut () {
        ptr::from_ref(self).cast_mut().cast()
    }

    /// The cache that owned `slab` a moment ago.
    ///
    /// # Safety
    ///
    /// The slab has blocks out, and the result is used only while its sub-pool lives.
    unsafe fn of<'a>(slab: SpanRef) -> &'a Self {
        // SAFETY: such a slab has an owner, and caches live as long as their sub-pool.
        unsafe { &*slab.owner.load(Acquire).cast::<Self>() }
    }

    /// Locks the owner of `slab`. Retiring a sub-pool takes each cache's lock, so it lives meanwhile.
    ///
    /// # Safety
    ///
    /// The caller holds one of the slab's blocks.
    pub(super) unsafe fn lock_owner<'a>(slab: SpanRef) -> LockedCache<'a> {
        loop {
            // SAFETY: that block keeps the sub-pool alive until the lock is held.
            let owner = unsafe { Self::of(slab) }.lock();
            if owner.owns(slab) {
                return owner;
            }
        }
    }

    /// Moves a slab of `class` that has free blocks from `other` to this cache, if there is one,
    /// and makes one of those live: an empty slab that is no spare would never be noticed again.
    pub(super) fn adopt(
        &self,
        other: &Self,
        class: Class,
        empty: &mut EmptySlabs,
    ) -> Option<BlockRef> {
        let (mut ours, mut theirs) = if self.index < other.index {
            (self.lock(), other.lock())
        } else {
            let theirs = other.lock();
            (self.lock(), theirs)
        };
        theirs.collect(empty);
        let slab = theirs.open_slab(class)?;
        theirs.evict(slab, empty);
        slab.owner.store(self.as_owner(), Release);
        ours.local.spares.gain(slab);
        ours.local.bins.link(slab);
        ours.allocate(class)
    }
}

impl LockedCache<'_> {
    #[inline]
    pub(super) fn backing(&self) -> &Backing {
        &self.cache().shared.backing
    }

    #[inline]
    fn cache(&self) -> &Cache {
        // SAFETY: a cache lives while its lock is held.
        unsafe { self.cache.as_ref() }
    }

    #[inline]
    pub(super) fn owns(&self, slab: SpanRef) -> bool {
        slab.owner.load(Relaxed) == self.cache().as_owner()
    }

    /// Like [`Cache::mark`]; the lock orders it with a drain, so it seldom needs to write.
    #[inline]
    fn mark(&self) {
        if !self.cache().is_marked.load(Relaxed) {
            self.cache().mark();
        }
    }

    /// The first slab of `class` that has free blocks.
    #[inline]
    fn open_slab(&mut self, class: Class) -> Option<SpanRef> {
        let Local { spares, bins, .. } = &mut *self.local;
        bins.first(class).or_else(|| spares.take_unlisted(class).inspect(|&slab| bins.link(slab)))
    }

    /// Makes a free block of `class` live.
    #[inline]
    pub(super) fn allocate(&mut self, class: Class) -> Option<BlockRef> {
        let slab = self.open_slab(class)?;
        // SAFETY: as in `cache`.
        let account = unsafe { self.cache.as_ref() }.shared.backing.account();
        self.local.used.add(slab.block_size(), LocalCount::BATCH, account);
        Some(self.local.bins.pop(class, slab))
    }

    /// The same, but it declines a request now and then. That takes the slow path, where memory decays.
    #[inline]
    pub(super) fn allocate_unless_due(&mut self, class: Class) -> Option<BlockRef> {
        if self.local.used.is_due() { None } else { self.allocate(class) }
    }

    /// Stops counting a block of `slab` as used.
    #[inline]
    pub(super) fn count_unused(&mut self, slab: SpanRef) {
        // SAFETY: as in `cache`.
        let account = unsafe { self.cache.as_ref() }.shared.backing.account();
        self.local.used.subtract(slab.block_size(), LocalCount::BATCH, account);
    }

    /// Puts back a block of one of this cache's slabs. If that empties the slab, the caller goes on
    /// to [`Self::on_empty`].
    #[inline]
    #[must_use]
    pub(super) fn push(&mut self, block: BlockRef) -> bool {
        self.local.bins.push(Batch::of(block))
    }

    /// Keeps an empty slab, or else evicts it.
    #[inline]
    pub(super) fn on_empty(&mut self, slab: SpanRef, empty: &mut EmptySlabs) {
        let may_add = !self.backing().state.is_retired();
        let Local { spares, bins, .. } = &mut *self.local;
        if spares.keep(slab, bins, may_add) {
            self.mark();
        } else {
            empty.push(slab);
            self.evict(slab, empty);
        }
    }

    fn evict(&mut self, slab: SpanRef, empty: &mut EmptySlabs) {
        let Local { spares, bins, .. } = &mut *self.local;
        bins.unlink(slab);
        spares.lose(slab, bins, empty);
    }

    /// Evicts `slab` if the caller holds all `count` of its blocks that are out.
    pub(super) fn evict_if_only(
        &mut self,
        slab: SpanRef,
        count: usize,
        empty: &mut EmptySlabs,
    ) -> bool {
        let is_all = bins::taken(slab) == count;
        if is_all {
            self.evict(slab, empty);
        }
        is_all
    }

    /// Takes over a new slab. The blocks that are not `free` stay the caller's.
    pub(super) fn install(&mut self, slab: SpanRef, class: Class, free: impl Fn(BlockRef) -> bool) {
        let (mut first_free, mut taken) = (END, 0);
        for block in slab.blocks().rev() {
            if free(block) {
                block.set_next(first_free);
                first_free = block.index();
            } else {
                taken += 1;
            }
        }
        slab.slab.first_free.store(first_free, Relaxed);
        slab.slab.taken.store(taken, Relaxed);
        slab.slab.class.store(class.into(), Relaxed);
        slab.owner.store(self.cache().as_owner(), Release);
        self.local.spares.gain(slab);
        if first_free != END {
            self.local.bins.link(slab);
        }
    }

    /// Sends a block of another cache's slab on its way. Returns the index of a cache whose inbox is overfull.
    #[inline]
    pub(super) fn send(&mut self, block: BlockRef) -> Option<usize> {
        match &mut self.local.outbox {
            Some(batch) if batch.slab == block.span && batch.count < BATCH_BLOCKS => {
                batch.add(block);
                None
            }
            outbox => {
                let full = outbox.replace(Batch::of(block));
                self.mark();
                full.and_then(deliver)
            }
        }
    }

    pub(super) fn flush_outbox(&mut self) {
        self.local.outbox.take().and_then(deliver);
    }

    /// Puts the blocks that other threads have freed back on their slabs' free lists.
    pub(super) fn collect(&mut self, empty: &mut EmptySlabs) {
        for slab in self.cache().inbox.take() {
            if !self.owns(slab) {
                // It was adopted while it waited here.
                // SAFETY: the batch that it waits for is out, and this cache is of the same sub-pool.
                unsafe { Cache::of(slab) }.receive(slab);
            } else if Batch::take(slab).is_some_and(|batch| self.local.bins.push(batch)) {
                self.on_empty(slab, empty);
            }
        }
    }

    /// Gives up the empty slabs that it was keeping: `all`, or those whose memory could serve
    /// another size.
    pub(super) fn drop_spares(&mut self, all: bool, empty: &mut EmptySlabs) {
        let Local { spares, bins, .. } = &mut *self.local;
        spares.drain(bins, empty, |slab| all || !slab.is_whole_region());
    }

    /// Checks that each listed slab is this cache's, has a whole free list, and is not empty unseen.
    #[cfg(feature = "testing")]
    pub(super) fn check_invariants(&self) -> Result<(), String> {
        for class in 0..=Class::MAX {
            for slab in
                std::iter::successors(self.local.bins.first(class), |slab| slab.slab.next.get())
            {
                let all: Vec<_> = slab.blocks().collect();
                let link = |index| all.get(index as usize).copied().filter(|_| index != END);
                let list =
                    std::iter::successors(link(slab.slab.first_free.load(Relaxed)), |block| {
                        link(block.next())
                    });
                let blocks = all.len();
                let free = list.take(blocks + 1).take_while(|block| !block.is_live()).count();
                if !self.owns(slab)
                    || slab.class() != class
                    || free == 0
                    || (free == blocks && !self.local.spares.is_listed(slab))
                    || free + bins::taken(slab) != blocks
                {
                    let base = slab.first_block().ptr();
                    return Err(format!(
                        "the slab at {base:p} is misfiled, or its free list is broken"
                    ));
                }
            }
        }
        Ok(())
    }
}

/// Hands a batch to its slab's owner, and returns the owner's index if its inbox is overfull.
#[inline(never)]
fn deliver(batch: Batch) -> Option<usize> {
    // If the list was empty, the slab is in no inbox: nobody can take the batch, so it stays open.
    // SAFETY: so it has blocks out, and the caller holds the lock of a cache of the same sub-pool.
    let owner = batch.push().then(|| unsafe { Cache::of(batch.slab) })?;
    (owner.receive(batch.slab) > INBOX_BYTES).then_some(owner.index)
}
