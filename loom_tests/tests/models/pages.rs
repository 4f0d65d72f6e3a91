//! Pages that are mapped and moved, and large blocks that are parked or resized.

use std::alloc::Layout;

use allocator_api2::alloc::Allocator;
use subpool::providers::Buffer;
use subpool::strategies::{Arena, ArenaConfig};
use subpool::{PoolManager, SubPool};

use crate::rig::{BIG, PagedRig, Queue, Thread, check, check_long, pointer};

/// Both blocks need the second page. Neither may be used before that is mapped, nor map it again.
#[test]
fn two_blocks_on_one_new_page() {
    check_long(|| {
        let (rig, other) = (PagedRig::moving(), Thread::spawn());
        let allocate = || rig.allocate(BIG / 2, None);
        let first = rig.allocate(BIG, None);
        let (theirs, ours) = other.race(allocate, allocate);
        rig.finish([first, theirs, ours]);
    });
}

/// The free merges with the hole whose page is leaving, or with the addresses that it has left.
#[test]
fn move_against_free() {
    check_long(|| {
        let (rig, other) = (PagedRig::moving(), Thread::spawn());
        let [hole, freed, kept] = [(); 3].map(|()| rig.allocate(BIG, None));
        rig.free(hole, None);
        let ((), large) = other.race(|| rig.free(freed, None), || rig.allocate(3 * BIG, None));
        assert!(rig.manager.stats().pages_moved >= 1);
        rig.finish([kept, large]);
    });
}

/// The page is pending, so it stays at its old address too, whatever the trim does.
#[test]
fn move_against_trim() {
    check_long(|| {
        let (rig, queue, other) = (PagedRig::moving(), Queue::new(), Thread::spawn());
        queue.stall();
        let [hole, kept] = [(); 2].map(|()| rig.allocate(BIG, Some(&queue)));
        rig.free(hole, Some(&queue));
        let ((), large) =
            other.race(|| rig.manager.trim(0).unwrap(), || rig.allocate(2 * BIG, Some(&queue)));
        assert_eq!((rig.manager.stats().pages_moved, rig.device.bytes_held()), (1, 3 * BIG));
        queue.resume();
        rig.finish([kept, large]);
    });
}

/// The commit finds its old page still there, or waits until that has gone.
#[test]
fn commit_against_trim() {
    check(|| {
        let (rig, other) = (PagedRig::moving(), Thread::spawn());
        let mut block = rig.pool.growable(BIG).unwrap();
        block.commit(0..BIG, None).and_then(|()| block.decommit(0..BIG, None)).unwrap();
        other.race(|| rig.manager.trim(0).unwrap(), || block.commit(0..BIG, None).unwrap());
        rig.device.touch(block.as_non_null(), BIG, None).unwrap();
        drop(block);
        rig.finish([]);
    });
}

/// One trim unmaps the page's old address, and the other its new one. One of them must destroy it.
#[test]
fn two_addresses_of_one_page_go_at_once() {
    check_long(|| {
        let (rig, queue, other) = (PagedRig::moving(), Queue::new(), Thread::spawn());
        queue.stall();
        let [hole, kept] = [(); 2].map(|()| rig.allocate(BIG, Some(&queue)));
        rig.free(hole, Some(&queue));
        rig.free(rig.allocate(2 * BIG, Some(&queue)), None);
        queue.resume();
        let trim = || rig.manager.trim(0).unwrap();
        other.race(trim, trim);
        rig.finish([kept]);
    });
}

/// No block is ever found at the page's old address, nor at its new one before it is there.
#[test]
fn move_against_lookup() {
    check_long(|| {
        let (rig, other) = (PagedRig::moving(), Thread::spawn());
        let [old, kept] = [(); 2].map(|()| rig.allocate(BIG, None));
        rig.free(old, None);
        let new = kept.saturating_add(BIG);
        let look_up = || {
            let find = |address| rig.manager.registry().lookup(pointer(address).as_ptr());
            assert!(find(old).is_none());
            find(new).inspect(|found| rig.device.touch(found.base(), found.size(), None).unwrap());
        };
        let ((), large) = other.race(look_up, || rig.allocate(2 * BIG, None));
        assert_eq!((large, rig.manager.stats().pages_moved), (new, 1));
        rig.finish([kept, large]);
    });
}

/// The request gets the parked block whole, or new pages.
#[test]
fn parking_against_trim() {
    check(|| {
        let (rig, other) = (PagedRig::new(ArenaConfig::default()), Thread::spawn());
        let kept = [(); 5].map(|()| rig.allocate(BIG, None));
        rig.free(kept[0], None);
        // The second free at a steady level parks.
        rig.free(rig.allocate(BIG, None), None);
        let request = || rig.allocate(BIG - 4096, None);
        let ((), block) = other.race(|| rig.manager.trim(0).unwrap(), request);
        rig.free(block, None);
        rig.manager.trim(0).unwrap();
        assert_eq!(rig.device.bytes_held(), 4 * BIG);
        rig.finish(kept.into_iter().skip(1));
    });
}

/// A block that is found contains the address, whichever of its two sizes it has.
#[test]
fn shrink_against_lookup() {
    check(|| {
        let (buffer, other) = (Buffer::new(Box::new_uninit_slice(2 * BIG)), Thread::spawn());
        let mapping = move |(): &()| Ok(SubPool::new(buffer.clone()));
        let manager = PoolManager::<(), Arena, _>::builder(mapping).build().unwrap();
        let allocator = manager.allocator(&()).unwrap();
        let [old, new] = [40 << 10, 4 << 10].map(|size| Layout::array::<u8>(size).unwrap());
        let block = allocator.allocate(old).unwrap().cast::<u8>();
        let (registry, last) = (manager.registry(), block.addr().saturating_add(old.size() - 1));
        let (size, shrunk) = other.race(
            || registry.lookup(pointer(last).as_ptr()).map(|found| found.size()),
            // SAFETY: the block is ours, and has the old layout.
            || unsafe { allocator.shrink(block, old, new) }.unwrap().cast::<u8>(),
        );
        assert_eq!((shrunk, size.unwrap_or(old.size())), (block, old.size()));
        // SAFETY: as above, with the new one.
        unsafe { allocator.deallocate(block, new) };
    });
}
