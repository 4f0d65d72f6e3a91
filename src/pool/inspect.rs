//! Adding up the owners' counts.

use super::state::Pool;
use super::stats::{Idle, Stats};
use crate::backing::Counters;
use crate::sync::atomic::Ordering::Relaxed;

impl Stats {
    /// The statistics of `pools`, whose shared counts are in `counters`.
    pub(crate) fn of<'a>(
        counters: &Counters,
        pools: impl Iterator<Item = &'a Pool> + Clone,
    ) -> Self {
        let (before, stats) = (counters.used.now(), Self::read(counters, pools.clone()));
        // A count that is published meanwhile is seen twice, or not at all.
        if counters.used.now() == before { stats } else { Self::read(counters, pools) }
    }

    fn read<'a>(counters: &Counters, pools: impl Iterator<Item = &'a Pool>) -> Self {
        let (mut unpublished, mut pending, mut idle) = (0, 0, Idle::default());
        let (mut in_spans, mut in_heaps) = (0, 0);
        for pool in pools {
            let (deferred, heaps) = (pool.deferred.bytes(), pool.heaps.bytes());
            unpublished += pool.caches.unpublished() + deferred.unpublished + heaps.unpublished;
            pending += deferred.pending + heaps.pending;
            in_spans += heaps.in_spans.saturating_sub(deferred.pending + deferred.complete);
            in_heaps += heaps.in_spans + heaps.outside_spans;
            idle.deferred += deferred.complete;
            idle.heaps += heaps.outside_spans.saturating_sub(heaps.pending);
        }
        let reserved = counters.reserved.now().max(0) as usize;
        let asleep = counters.asleep.now().max(0) as usize;
        let used = unpublished.saturating_add_signed(counters.used.now()).min(reserved + asleep);
        idle.caches = in_spans.saturating_sub(used);
        idle.backing = (reserved + asleep).saturating_sub(in_heaps);
        Self {
            used,
            pending,
            reserved,
            asleep,
            peak_used: counters.used.peak().max(used),
            peak_reserved: counters.reserved.peak().max(reserved),
            released: counters.released.load(Relaxed),
            provider_allocations: counters.provider_allocations.load(Relaxed),
            provider_frees: counters.provider_frees.load(Relaxed),
            provider_calls: counters.provider_calls.load(Relaxed),
            pages_moved: counters.pages_moved.load(Relaxed),
            idle,
        }
    }
}

impl Pool {
    pub(crate) fn stats(&self) -> Stats {
        Stats::of(&self.backing.account().own, std::iter::once(self))
    }

    /// Has each owner check its own records.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        self.caches.check_invariants()?;
        self.deferred.check_invariants()?;
        self.heaps.check_invariants()?;
        self.backing.check_invariants(self.heaps.bytes().reserved())
    }
}
