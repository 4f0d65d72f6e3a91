//! A manager under test, beside a shadow model of its live blocks.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::watched::{Watch, Watched};
use crate::sync::lock_std as lock;
use crate::testing::invariants::check_invariants;
use crate::{Capabilities, Error, PoolManager, Strategy};

pub(super) type Manager<S> = PoolManager<u8, S, Watched>;

fn addresses(start: NonNull<u8>, size: usize) -> RangeInclusive<usize> {
    start.addr().get()..=start.addr().get() + (size - 1)
}

/// A live block, as the model knows it.
#[derive(Clone, Copy)]
pub(super) struct Live {
    pub(super) ptr: NonNull<u8>,
    pub(super) size: usize,
    stamp: u8,
}

// SAFETY: a block may be used and freed on any thread.
unsafe impl Send for Live {}

pub(super) struct Subject<S> {
    pub(super) manager: Manager<S>,
    pub(super) capabilities: Capabilities,
    pub(super) watch: Arc<Mutex<Watch>>,
    /// The usable size of each live block, by address.
    pub(super) live: Mutex<BTreeMap<usize, usize>>,
}

impl<S: Strategy> Subject<S> {
    pub(super) fn allocate(&self, key: u8, size: usize, align: usize) -> Result<Live, Error> {
        let block = self.admit(self.manager.allocate_raw(&key, size, align)?, key, size, align);
        assert!(
            lock(&self.watch).usage.is_safe(block.ptr.addr().get(), block.size, None),
            "a stream is still using a new block"
        );
        Ok(block)
    }

    /// Checks a new block against the model, and adds it.
    pub(super) fn admit(&self, ptr: NonNull<u8>, key: u8, size: usize, align: usize) -> Live {
        let (address, what) =
            (ptr.addr().get(), format!("the block of {size} bytes at alignment {align}"));
        let found = self.manager.registry().lookup(ptr.as_ptr().wrapping_add(size - 1));
        let found = found.unwrap_or_else(|| panic!("lookup does not find the end of {what}"));
        assert_eq!(
            (found.base(), found.key::<u8>()),
            (ptr, Some(&key)),
            "lookup is wrong about {what}"
        );
        assert_eq!(
            (found.memory_type(), found.device()),
            (self.capabilities.memory_type(), self.capabilities.device())
        );
        assert!(address.is_multiple_of(align), "{what} is misaligned");
        let (bytes, region) =
            (addresses(ptr, found.size()), addresses(found.region_base(), found.region_size()));
        assert!(
            region.contains(bytes.start()) && region.contains(bytes.end()),
            "{what} is not inside its region"
        );
        self.enter(ptr, found.size(), (address >> 3 ^ size) as u8)
    }

    /// Adds bytes that have become live to the model, and stamps them.
    pub(super) fn enter(&self, ptr: NonNull<u8>, size: usize, stamp: u8) -> Live {
        let (address, mut live) = (ptr.addr().get(), lock(&self.live));
        let what = format!("the block of {size} bytes at {ptr:p}");
        assert!(lock(&self.watch).usage.holds(address, size), "{what} has no memory behind it");
        let before = live.range(..=addresses(ptr, size).end()).next_back();
        assert!(
            before.is_none_or(|(start, size)| start + (size - 1) < address),
            "{what} overlaps a live one"
        );
        live.insert(address, size);
        let block = Live { ptr, size, stamp };
        self.stamp(block);
        block
    }

    pub(super) fn stamp(&self, block: Live) {
        // SAFETY: the CPU has access to these bytes of a block that is ours.
        self.probes(block).for_each(|byte| unsafe { byte.write(block.stamp) });
    }

    /// Checks that nothing has harmed a block.
    pub(super) fn check(&self, block: Live) {
        assert!(
            lock(&self.watch).usage.holds(block.ptr.addr().get(), block.size),
            "a live block has lost its memory"
        );
        assert!(
            // SAFETY: `stamp` wrote these bytes of a block that is ours.
            self.probes(block).all(|byte| unsafe { byte.read() } == block.stamp),
            "a live block was overwritten"
        );
    }

    /// Checks a block, and takes it out of the model.
    pub(super) fn dismiss(&self, block: Live) -> NonNull<u8> {
        self.check(block);
        lock(&self.live).remove(&block.ptr.addr().get());
        block.ptr
    }

    pub(super) fn free(&self, block: Live) {
        // SAFETY: the block is ours, and no work uses it.
        unsafe { self.manager.free(self.dismiss(block)) }.expect("a live block can be freed");
    }

    /// A few bytes of a block, if the CPU has access.
    fn probes(&self, block: Live) -> impl Iterator<Item = *mut u8> {
        let offsets = [0, block.size / 2, block.size - 1]
            .into_iter()
            .filter(|_| self.capabilities.cpu_access());
        offsets.map(move |offset| block.ptr.as_ptr().wrapping_add(offset))
    }

    /// Checks the manager's counters against the model and the provider, when no call is in flight.
    pub(super) fn verify(&self) {
        let (stats, watch) = (self.manager.stats(), lock(&self.watch));
        assert_eq!(watch.violations, [""; 0]);
        assert_eq!(
            stats.used,
            lock(&self.live).values().sum::<usize>(),
            "`used` is not the sum of the live blocks"
        );
        assert_eq!(stats.reserved, watch.bytes, "`reserved` is not what the provider holds");
        assert!(stats.peak_reserved >= stats.peak_used, "more was used than was reserved");
        drop(watch);
        check_invariants(&self.manager);
    }

    /// Checks that, with no block left, everything goes back.
    pub(super) fn finish(self) {
        self.verify();
        self.manager.trim(0).expect("trim succeeds");
        self.verify();
        assert_eq!(self.manager.stats().reserved, 0, "a trim to zero left memory reserved");
        let report = self.manager.close();
        assert!(report.is_clean(), "{report}");
        assert_eq!(lock(&self.watch).ranges, 0, "addresses are still reserved");
    }
}
