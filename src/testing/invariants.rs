//! Expensive checks of a manager's records against each other.

use std::ptr::without_provenance;

use crate::{Extent, Key, PoolManager, Provider, Strategy};

/// Checks that a manager's counters, regions, free lists and address map all agree. No call on it
/// may be in flight. It takes time in proportion to the number of blocks.
///
/// # Panics
///
/// If they do not, which would be a bug in this library.
#[track_caller]
pub fn check_invariants<K: Key, S: Strategy, P: Provider>(manager: &PoolManager<K, S, P>) {
    let last = |extent: &Extent| extent.address + (extent.size - 1);
    let (mut used, mut pending, mut reserved) = (0, 0, 0);
    // A lookup leaves out a block's red zone, and the snapshot does not.
    let has_red_zones = manager.pools().iter().any(|pool| pool.blueprint.sanitizer.is_some());
    for sub_pool in manager.snapshot() {
        let (mut in_blocks, mut backed) = (0, 0);
        for region in &sub_pool.regions {
            assert!(
                region.blocks.is_sorted_by(|a, b| last(a) < b.address),
                "blocks overlap in {:x?}",
                region.extent
            );
            for block in &region.blocks {
                let is_backed = region
                    .backed
                    .iter()
                    .any(|run| run.address <= block.address && last(block) <= last(run));
                assert!(is_backed, "{block:x?} has no memory behind it");
                for address in [block.address, block.address + block.size / 2, last(block)] {
                    let found = manager.registry().lookup(without_provenance(address));
                    let is_right = found.as_ref().is_some_and(|found| {
                        let (base, size) = (found.base().addr().get(), found.size());
                        found.manager_id() == manager.id()
                            && match region.is_growable {
                                true => base == region.extent.address && last(block) - base < size,
                                false if has_red_zones => {
                                    base == block.address && size <= block.size
                                }
                                false => (base, size) == (block.address, block.size),
                            }
                    });
                    assert!(is_right, "lookup of {address:#x}, in {block:x?}, gives {found:?}");
                }
                in_blocks += block.size;
            }
            backed += region.backed.iter().map(|run| run.size).sum::<usize>();
        }
        let stats = sub_pool.stats;
        assert_eq!(stats.used, in_blocks, "`used` is not the sum of the live blocks");
        // What the provider has refused to take back is counted, but is in no region.
        assert!(
            stats.used + stats.pending <= backed && backed <= stats.reserved + stats.asleep,
            "{backed} bytes are backed, with {stats:?}"
        );
        assert_eq!(
            stats.used + stats.pending + stats.idle.total(),
            stats.reserved + stats.asleep,
            "{stats:?}"
        );
        (used, pending, reserved) =
            (used + stats.used, pending + stats.pending, reserved + stats.reserved);
    }
    let totals = manager.stats();
    assert!(
        (totals.used, totals.pending) == (used, pending) && totals.reserved >= reserved,
        "{totals:?} are not the sums over the keys: {used} used, {pending} pending, {reserved} reserved"
    );
    for pool in manager.pools() {
        assert_eq!(pool.check_invariants(), Ok(()));
    }
}

/// Holds a block as an export does, but with no socket or thread, for the library's own models.
///
/// # Safety
///
/// Nobody frees the block during the call.
#[cfg(all(loom, target_os = "linux"))]
#[doc(hidden)]
pub unsafe fn hold_as_export(
    registry: &crate::Registry,
    ptr: std::ptr::NonNull<u8>,
) -> Result<impl Send + use<>, crate::Error> {
    // SAFETY: the caller's promise.
    unsafe { crate::abilities::Exported::new(&registry.map, ptr) }
}
