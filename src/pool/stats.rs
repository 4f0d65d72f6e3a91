//! The counters, as users see them.

use crate::backing::Counters;
use crate::sync::atomic::Ordering::Relaxed;

/// The counters of a manager or of one sub-pool. They are exact whenever no call is in flight, and
/// `reserved` and `asleep` then add up to `used`, `pending` and `idle` together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The usable bytes of live blocks and, under a sanitizer, their red zones.
    pub used: usize,
    /// Bytes freed on a stream, or while exported, that have been neither seen complete nor handed out again.
    pub pending: usize,
    /// Bytes held from the provider; of virtual memory, those that are mapped.
    pub reserved: usize,
    /// Bytes that sleeping sub-pools have given back, and need again to wake.
    pub asleep: usize,
    /// The peak of `used`. It is never too high, and is too low by no more than the unshared counts:
    /// 512 KiB for each thread and each stream of each sub-pool, plus 1/32 of `peak_reserved`.
    pub peak_used: usize,
    /// The exact peak of `reserved`.
    pub peak_reserved: usize,
    /// All the bytes that have stopped being reserved so far.
    pub released: u64,
    /// How many blocks have been handed out.
    pub allocations: u64,
    /// The largest request that has been served, rounded up to its block's size.
    pub largest_request: usize,
    /// The largest run of idle or pending bytes outside slabs, which one block could have without growth.
    pub largest_hole: usize,
    /// Regions got, and page handles or runs of pages.
    pub provider_allocations: u64,
    /// Regions given back, and page handles or runs of pages.
    pub provider_frees: u64,
    /// Calls into the provider of any kind, failed ones too.
    pub provider_calls: u64,
    /// Idle pages that have moved to other addresses.
    pub pages_moved: u64,
    /// Where the reserved bytes are that are neither used nor pending.
    pub idle: Idle,
}

/// Idle bytes, by who holds them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Idle {
    /// In the slabs of threads' caches.
    pub caches: usize,
    /// In blocks whose frees on a stream have completed, and that have not been put back yet.
    pub deferred: usize,
    /// In holes between spans, in parked blocks, and in regions that have no blocks.
    pub heaps: usize,
    /// On their way back to the provider, which has refused them so far, or kept until a capture ends.
    pub backing: usize,
}

impl Idle {
    /// All the idle bytes.
    pub fn total(&self) -> usize {
        self.caches + self.deferred + self.heaps + self.backing
    }
}

/// What the owners of one or more sub-pools have counted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holdings {
    /// Used bytes that the shared counters do not have.
    pub(super) unpublished: usize,
    pub(super) pending: usize,
    /// The bytes of spans that are out, but for the blocks that are put off.
    pub(super) in_use_or_cached: usize,
    /// All that the heaps have.
    pub(super) in_heaps: usize,
    pub(super) largest_hole: usize,
    /// But for the caches and the backing, whose bytes are what is left over.
    pub(super) idle: Idle,
}

impl Holdings {
    pub(crate) fn and(self, other: Self) -> Self {
        let (deferred, heaps) =
            (self.idle.deferred + other.idle.deferred, self.idle.heaps + other.idle.heaps);
        Self {
            unpublished: self.unpublished + other.unpublished,
            pending: self.pending + other.pending,
            in_use_or_cached: self.in_use_or_cached + other.in_use_or_cached,
            in_heaps: self.in_heaps + other.in_heaps,
            largest_hole: self.largest_hole.max(other.largest_hole),
            idle: Idle { deferred, heaps, ..self.idle },
        }
    }
}

impl Stats {
    /// The statistics of the sub-pools that share `counters`, whose owners `count` asks.
    pub(crate) fn of(counters: &Counters, count: impl Fn() -> Holdings) -> Self {
        let (before, stats) = (counters.used.now(), Self::read(counters, count()));
        // A count that is published meanwhile is seen twice, or not at all.
        if counters.used.now() == before { stats } else { Self::read(counters, count()) }
    }

    fn read(counters: &Counters, holdings: Holdings) -> Self {
        let Holdings { unpublished, pending, in_use_or_cached, in_heaps, largest_hole, mut idle } =
            holdings;
        let reserved = counters.reserved.now().max(0) as usize;
        let asleep = counters.asleep.now().max(0) as usize;
        let used = unpublished.saturating_add_signed(counters.used.now()).min(reserved + asleep);
        idle.caches = in_use_or_cached.saturating_sub(used);
        idle.backing = (reserved + asleep).saturating_sub(in_heaps);
        Self {
            used,
            pending,
            reserved,
            asleep,
            peak_used: counters.used.peak().max(used),
            peak_reserved: counters.reserved.peak().max(reserved),
            released: counters.released.load(Relaxed),
            allocations: counters.allocations.load(Relaxed),
            largest_request: counters.largest_request.load(Relaxed) as usize,
            largest_hole,
            provider_allocations: counters.provider_allocations.load(Relaxed),
            provider_frees: counters.provider_frees.load(Relaxed),
            provider_calls: counters.provider_calls.load(Relaxed),
            pages_moved: counters.pages_moved.load(Relaxed),
            idle,
        }
    }
}
