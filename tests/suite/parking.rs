//! Large blocks under steady use, when they are parked.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;

use subpool::strategies::{ArenaConfig, BucketConfig, BuddyConfig};
use subpool::testing::check_invariants;
use subpool::{Block, ErrorKind};

use crate::common::*;

/// A parked block of `MIB` serves this too, and only then is a block larger than its request.
const NEARLY: usize = MIB - 100 * KIB;

fn arenas() -> [Rig; 2] {
    [Rig::new(ArenaConfig::default()), Rig::virtual_arena()]
}

/// Keeps use steady for long enough, and then frees a block of `MIB`. Returns the live blocks, and
/// where that one was.
fn steady(manager: &Manager) -> (Vec<Block>, NonNull<u8>) {
    let allocate = || manager.allocate(&0, MIB, 8).unwrap();
    let first = allocate();
    let live = (0..20).map(|_| allocate()).collect();
    (0..5000).for_each(|_| drop(allocate()));
    (live, first.as_non_null())
}

fn size_for(manager: &Manager, size: usize) -> usize {
    manager.allocate(&0, size, 8).unwrap().size()
}

#[test]
fn a_parked_block_serves_nearly_its_size_and_no_other() {
    for rig in arenas() {
        let manager = rig.manager();
        let (_live, parked) = steady(&manager);
        let block = manager.allocate(&0, NEARLY, 8).unwrap();
        assert_eq!((block.as_non_null(), block.size()), (parked, MIB));
        assert_eq!(manager.stats().used, 21 * MIB);
        drop(block);

        let handle = manager.sub_pool(&0).unwrap();
        for align in [0, 3, 1 << 31] {
            assert_eq!(kind(handle.allocate(MIB, align)), Some(ErrorKind::InvalidAlignment));
        }
        for size in [MIB + 4 * KIB, 700 * KIB] {
            assert_eq!(size_for(&manager, size), size);
        }
    }
}

#[test]
fn a_parked_block_is_not_live() {
    for rig in arenas() {
        let manager = rig.manager();
        let (_live, parked) = steady(&manager);
        assert!(manager.registry().lookup(parked.as_ptr()).is_none());
        assert_eq!(kind(free(&manager, parked)), Some(ErrorKind::InvalidPointer));
        assert_eq!(manager.stats().used, 20 * MIB);
        check_invariants(&manager);
        assert_eq!(size_for(&manager, NEARLY), MIB);
    }
}

#[test]
fn nothing_is_parked_when_it_is_off_or_near_a_limit() {
    let rig = Rig::virtual_arena();
    for builder in [
        Rig::new(ArenaConfig::default().parking(false)).builder(),
        rig.builder().max_size(40 * MIB),
        rig.builder().cache_limit(GIB),
    ] {
        let manager = builder.build().unwrap();
        let _live = steady(&manager);
        assert_eq!(size_for(&manager, NEARLY), NEARLY);
    }
}

#[test]
fn a_fall_in_use_ends_parking() {
    for rig in arenas() {
        let manager = rig.manager();
        let (mut live, _) = steady(&manager);
        live.drain(..10);
        assert_eq!(size_for(&manager, NEARLY), NEARLY);
    }
}

#[test]
fn parked_blocks_merge_before_the_pool_grows() {
    let manager = Rig::virtual_arena().manager();
    let (mut live, parked) = steady(&manager);
    live.drain(..3);
    let reserved = manager.stats().reserved;
    assert_eq!(manager.allocate(&0, 4 * MIB, 8).unwrap().as_non_null(), parked);
    assert_eq!(manager.stats().peak_reserved, reserved);
}

#[test]
fn parked_blocks_go_with_a_trim_and_with_the_manager() {
    for rig in arenas() {
        let manager = rig.manager();
        let (mut live, _) = steady(&manager);
        drop(live.remove(0));
        manager.trim(0).unwrap();
        assert_eq!(manager.stats().reserved, 20 * MIB);

        live.drain(..2);
        drop(manager);
        assert_eq!(rig.device.bytes_held(), 18 * MIB);
        drop(live);
        rig.assert_all_returned();
    }
}

#[test]
fn memory_that_is_still_pending_is_not_parked() {
    let manager = Rig::virtual_arena().manager();
    let (_live, _) = steady(&manager);
    let queue = Queue::stalled();
    let pending = queue.cycle(&manager, MIB);
    assert_eq!(queue.allocate(&manager, MIB).unwrap(), pending);
    free(&manager, pending).unwrap();
    assert!(!overlap(manager.allocate(&0, MIB, 8).unwrap().as_non_null(), pending, MIB));
}

#[test]
fn random_replacement_keeps_every_invariant_in_a_modest_footprint() {
    for rig in arenas() {
        let (manager, mut random) = (rig.manager(), fastrand::Rng::with_seed(7));
        let mut live: Vec<Option<(Block, usize)>> = (0..1000).map(|_| None).collect();
        let (mut bytes, mut peak, mut reused) = (0, 0, 0);
        for step in 0..100_000 {
            let slot = &mut live[random.usize(..1000)];
            bytes -= slot.take().map_or(0, |(_, size)| size);
            let size = (16.0 + 10.0 * random.f64()).exp2() as usize;
            let align = if step % 50 == 0 { 64 * KIB } else { 8 };
            let block = manager.allocate(&0, size, align).unwrap();
            assert!((size..size / 3 * 4 + 4 * KIB).contains(&block.size()));
            assert_eq!(block.as_ptr().addr() % align, 0);
            reused += usize::from(block.size() >= size + 4 * KIB);
            *slot = Some((block, size));
            bytes += size;
            peak = bytes.max(peak);
            if step % 10_000 == 0 {
                check_invariants(&manager);
            }
        }
        assert!(reused > 40_000, "only {reused} blocks were parked ones");
        assert!(manager.stats().peak_reserved < peak / 10 * 13);
        drop(live);
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn threads_that_free_each_others_blocks_never_share_one() {
    for rig in arenas() {
        let rig = Rig { config: ArenaConfig::default().arenas(1).into(), ..rig };
        let manager = rig.manager();
        // By address, so that a new block's neighbours are at hand.
        let live = Mutex::new(BTreeMap::<usize, Block>::new());
        let churn = |seed| {
            let (mut random, mut reused) = (fastrand::Rng::with_seed(seed), 0);
            for step in 0..20_000 {
                let size = random.usize(10..200) * 4 * KIB;
                let block = manager.allocate(&0, size, 8).unwrap();
                let start = block.as_ptr().addr();
                reused += usize::from(block.size() > size);

                let mut live = live.lock().unwrap();
                let before = live.range(..start + block.size()).next_back();
                assert!(before.is_none_or(|(other, block)| other + block.size() <= start));
                live.insert(start, block);
                let victim = live.keys().nth(random.usize(..300)).filter(|_| live.len() > 300);
                let victim = victim.copied().and_then(|address| live.remove(&address));
                drop(live);
                victim.into_iter().for_each(|block| free(&manager, block.into_raw()).unwrap());
                if step % 3000 == 0 {
                    manager.trim(0).unwrap();
                }
            }
            reused
        };
        let reused = std::thread::scope(|scope| {
            let other = scope.spawn(|| churn(1));
            churn(2) + other.join().unwrap()
        });
        assert!(reused > 0, "nothing was parked");
        check_invariants(&manager);
        drop((live, manager));
        rig.assert_all_returned();
    }
}

#[test]
fn a_strategy_that_rounds_gets_its_own_sizes_from_parked_blocks() {
    let buddy = (Rig::new(BuddyConfig::default()), [MIB, MIB, 2 * MIB]);
    let bucket = (Rig::new(BucketConfig::default().capacity(1024)), [768 * KIB, MIB, 1536 * KIB]);
    for (rig, sizes) in [buddy, bucket] {
        let manager = rig.manager();
        let (live, parked) = steady(&manager);
        assert_eq!(manager.allocate(&0, 800 * KIB, 8).unwrap().as_non_null(), parked);
        for _ in 0..2 {
            assert_eq!([513 * KIB, MIB, MIB + 1].map(|size| size_for(&manager, size)), sizes);
        }
        check_invariants(&manager);
        drop(live);
        manager.trim(0).unwrap();
        assert_eq!(manager.stats().reserved, 0);
    }
}

/// One free may give back all that are parked, so their number must not follow that of the live blocks.
#[test]
fn few_blocks_are_parked_however_many_are_live() {
    let parked_of = |count: usize| {
        let manager = Rig::virtual_arena().manager();
        let allocate = |size| manager.allocate(&0, size, 8).unwrap();
        let mut live: Vec<_> = (0..count).map(|_| allocate(128 * KIB)).collect();
        (0..5000).for_each(|_| drop(allocate(128 * KIB)));
        live.drain(..count / 5);
        live.extend((0..count / 5).map(|_| allocate(120 * KIB)));
        live.iter().rev().take(count / 5).filter(|block| block.size() == 128 * KIB).count()
    };
    assert_eq!([10_000, 100_000].map(parked_of), [1024; 2]);
}
