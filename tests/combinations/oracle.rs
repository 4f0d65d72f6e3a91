//! What must hold after each operation, and whether a refusal was right.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::LazyLock;

use subpool::providers::Host;
use subpool::strategies::Arena;
use subpool::testing::check_invariants;
use subpool::{Error, ErrorKind, PoolManager, SubPool};

use crate::device::PAGE;
use crate::world::{Home, LIMIT, Limit, World};

/// A small block keeps its whole slab, which lies within this distance of it.
const SLAB: usize = 2 * PAGE;
const LARGEST_CLASS: usize = 32 << 10;

/// Whether the test runs under a sanitizer, where a block keeps more bytes than a lookup shows.
static HAS_RED_ZONES: LazyLock<bool> = LazyLock::new(|| {
    let builder = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())));
    builder.build().unwrap().allocate(&(), 1, 1).unwrap().size() == 1
});

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl World {
    pub fn check(&mut self) {
        for home in [Home::Key, Home::Private] {
            let says = self.pool(home).is_some_and(|pool| pool.is_asleep());
            assert_eq!(says, self.is_asleep(home), "whether {home:?} sleeps");
        }
        let mut used = self.spill.lock().unwrap().as_ref().map_or(0, |block| block.size());
        for block in &self.live {
            let found = self.manager.registry().lookup(block.ptr.as_ptr()).expect("it is live");
            assert!(found.base() == block.ptr && found.size() >= block.size);
            used += found.size();
            // SAFETY: the block is ours and awake, and these bytes were written.
            let is_intact = || block.probes().all(|byte| unsafe { *byte } == block.mark);
            assert!(
                self.is_asleep(block.home) || is_intact(),
                "{:x?} has lost its contents",
                block.range()
            );
        }
        if let Some(grown) = &self.grown {
            assert_eq!(grown.block.committed(), grown.runs().iter().map(Range::len).sum());
            used += grown.block.committed();
            // SAFETY: it is awake.
            assert!(self.is_asleep(grown.home) || unsafe { grown.is_intact() });
        }
        let stats = self.manager.stats();
        assert!(stats.used == used || (*HAS_RED_ZONES && stats.used > used), "{used}: {stats:?}");
        assert_eq!(stats.reserved, self.device.held(), "{stats:?}");
        assert!(stats.peak_reserved <= LIMIT);

        if let Some(pool) = self.pool(Home::Private) {
            let stats = pool.stats();
            let kept = stats.reserved + stats.asleep - stats.idle.backing;
            assert!(
                kept >= std::mem::replace(&mut self.private_bytes, kept),
                "a private pool has shrunk"
            );
        }
    }

    /// Checks that a new block is in nobody's way.
    pub fn check_new(&self, range: &Range<usize>, is_on_stream: bool) {
        assert!(
            !self.live.iter().any(|other| overlap(&other.range(), range)),
            "it overlaps a live one"
        );
        let is_busy =
            |(other, is_done): &(_, bool)| overlap(other, range) && !is_done && !is_on_stream;
        assert!(!self.pending.iter().any(is_busy), "it overlaps a pending one");
        assert!(
            !self.export.as_ref().is_some_and(|export| overlap(&export.1, range)),
            "it is exported"
        );
    }

    /// The sizes of the private pool's holes that have memory, and that nothing keeps anyone from.
    pub fn private_holes(&self) -> Vec<usize> {
        let Some(stats) = self.pool(Home::Private).map(|pool| pool.stats()) else {
            return Vec::new();
        };
        let snapshot = self.manager.snapshot();
        let mut alike = snapshot.iter().filter(|pool| pool.stats == stats);
        let (Some(pool), None) = (alike.next(), alike.next()) else { return Vec::new() };
        // A hole may end in the middle of a page, and the rest of that page is not counted.
        let holes =
            pool.regions.iter().filter(|region| region.blocks.is_empty() && stats.pending == 0);
        holes.flat_map(|region| &region.backed).map(|run| run.size.saturating_sub(PAGE)).collect()
    }

    /// Checks that a request for `size` more bytes was refused for a reason. `failures` is the device's
    /// count before it.
    pub fn judge(&mut self, error: &Error, size: usize, failures: usize) {
        let has_failed = self.device.failures() > failures;
        if error.kind() == ErrorKind::Provider {
            return assert!(has_failed, "{error}");
        }
        let expected = match self.setup.limit {
            Limit::MaxSize => ErrorKind::LimitExceeded,
            Limit::Device | Limit::Headroom => ErrorKind::OutOfMemory,
        };
        assert_eq!(error.kind(), expected, "{error}");
        assert!(self.spill.lock().unwrap().is_none(), "the callback was not asked: {error}");
        self.shortages += 1;
        let fits = !*HAS_RED_ZONES && self.kept_bytes() + size.next_multiple_of(PAGE) <= LIMIT;
        assert!(has_failed || !fits, "{size} bytes fit beside {}: {error}", self.kept_bytes());
    }

    /// At least as many bytes as cannot be released now.
    fn kept_bytes(&self) -> usize {
        let live = self
            .live
            .iter()
            .filter(|block| block.home != Home::Private && !self.is_asleep(block.home));
        let exported = self.export.iter().map(|export| export.1.clone());
        let pending = self.pending.iter().map(|(range, _)| range.clone());
        let usable = |range: Range<usize>| {
            let found = self.manager.registry().lookup(std::ptr::without_provenance(range.start));
            range.start..range.end.max(range.start + found.map_or(0, |found| found.size()))
        };
        let widen = |range: Range<usize>| match range.len() <= LARGEST_CLASS {
            true => range.start - SLAB..range.end + SLAB,
            false => range,
        };
        let committed = self.grown.iter().filter(|grown| !self.is_asleep(grown.home));
        let held = live.map(|block| block.range()).chain(exported).chain(pending).map(usable);
        let held: Vec<_> = held.chain(committed.flat_map(|grown| grown.runs())).collect();

        let mut pages = BTreeSet::new();
        for region in self.manager.snapshot().iter().flat_map(|pool| &pool.regions) {
            let extent = region.extent.address..region.extent.address + region.extent.size;
            // A region that is all memory may be one that can only go back whole.
            let is_whole = region.backed.iter().map(|run| run.size).sum::<usize>() == extent.len();
            for range in held.iter().filter(|range| overlap(range, &extent)) {
                let kept = if is_whole { extent.clone() } else { widen(range.clone()) };
                pages.extend(
                    kept.start.max(extent.start) / PAGE..kept.end.min(extent.end).div_ceil(PAGE),
                );
            }
        }
        let private = self.pool(Home::Private).map_or(0, |pool| pool.stats().reserved);
        // A sleep that has failed half way leaves some.
        let asleep = self.pool(Home::Key).filter(|pool| pool.is_asleep());
        let left = asleep.map_or(0, |pool| pool.stats().reserved);
        // The pages of a pending block that has moved are counted at its old addresses.
        let pending: usize = self.pending.iter().map(|(range, _)| range.len() + 2 * PAGE).sum();
        let moved = if self.manager.stats().pages_moved > 0 { pending } else { 0 };
        pages.len() * PAGE + private + left + moved + self.manager.stats().idle.backing
    }

    /// Ends everything, and checks that the device has all its memory back.
    pub fn finish(mut self) {
        use crate::operations::Op::*;

        check_invariants(&self.manager);
        self.spill.lock().unwrap().take();
        [EndExport, EndRoutes, Synchronize].into_iter().for_each(|op| self.apply(op));
        for home in [Home::Key, Home::Private] {
            self.wake(home);
            self.check();
        }
        while !self.live.is_empty() {
            self.apply(FreeNewest);
        }
        let (device, registry) = (self.device.clone(), self.manager.registry().clone());
        let history = (self.setup, std::mem::take(&mut self.history));
        drop(self);
        registry.maintain().unwrap();
        assert_eq!(device.held(), 0, "a leak after {history:?}");
    }
}
