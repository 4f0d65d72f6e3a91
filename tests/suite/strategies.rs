//! What each strategy does in its own way.

use std::time::Duration;

use subpool::ErrorKind;
use subpool::strategies::*;

use crate::common::*;

fn usable<const N: usize>(config: impl Into<AnyConfig>, sizes: [usize; N]) -> [usize; N] {
    let manager = Rig::new(config).manager();
    sizes.map(|size| manager.allocate(&0, size, 1).unwrap().size())
}

#[test]
fn sizes_round_up_to_each_strategys_classes() {
    let device = BucketConfig::default().smallest_class(512);
    assert_eq!(
        usable(device, [1, 513, 1025, 1537, 2049, 33 * KIB, 65 * KIB]),
        [512, 1024, 1536, 2048, 3072, 48 * KIB, 96 * KIB]
    );
    assert_eq!(
        usable(BuddyConfig::default(), [1, 9, 1025, 33 * KIB, 5 * MIB]),
        [8, 16, 2048, 64 * KIB, 8 * MIB]
    );
    assert_eq!(
        usable(ArenaConfig::default(), [1, 33, 65, 1025, 33 * KIB, 5 * MIB + 1]),
        [8, 40, 80, 1280, 36 * KIB, 5 * MIB + 4096]
    );
    assert_eq!(
        usable(ArenaConfig::default().classes_per_doubling(8).smallest_class(64), [1, 65, 1025]),
        [64, 128, 1152]
    );
}

#[test]
fn bad_settings_are_refused_by_name() {
    let cases: [(AnyConfig, _); 6] = [
        (BucketConfig::default().smallest_class(100).into(), "smallest class is 100"),
        (BucketConfig::default().slab_size(usize::MAX).into(), "slab size"),
        (BuddyConfig::default().region_size(3 * MIB).into(), "region size"),
        (ArenaConfig::default().classes_per_doubling(3).into(), "classes per doubling is 3"),
        (ArenaConfig::default().smallest_class(0).into(), "smallest class is 0"),
        (ArenaConfig::default().arenas(0).into(), "arenas is zero"),
    ];
    for (config, cause) in cases {
        let error = Rig::new(config).manager().allocate(&0, 8, 8).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidConfig && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn bucket_keeps_one_slab_of_a_small_class_and_its_capacity_of_a_large_one() {
    for (size, kept) in [
        (KIB, 64 * KIB),
        (32 * KIB, 64 * KIB),
        (40 * KIB, 3 * 64 * KIB),
        (MIB, 3 * MIB),
        (5 * MIB, 0),
    ] {
        let manager = Rig::new(BucketConfig::default().capacity(3)).manager();
        drop((0..500).map(|_| manager.allocate(&0, size, 8).unwrap()).collect::<Vec<_>>());
        assert_eq!(manager.stats().reserved, kept, "blocks of {size}");
        manager.maintain().unwrap();
        assert_eq!(manager.stats().reserved, kept, "blocks of {size}, once maintained");
    }
}

#[test]
fn a_busy_bucket_class_rides_out_a_dip_with_no_provider_call() {
    let manager = Rig::new(BucketConfig::default()).manager();
    let allocate = || manager.allocate(&0, 32 * KIB, 8).unwrap();
    let mut blocks: Vec<_> = (0..200).map(|_| allocate()).collect();
    blocks.truncate(160);
    blocks.resize_with(200, allocate);
    assert_eq!((manager.stats().provider_allocations, manager.stats().provider_frees), (100, 0));

    blocks.truncate(60);
    assert_eq!(manager.stats().reserved, (30 + 1 + 15) * 64 * KIB);
    manager.maintain().unwrap();
    assert_eq!(manager.stats().reserved, 30 * 64 * KIB);
}

#[test]
fn a_threads_empty_slabs_serve_other_sizes_before_an_arena_grows() {
    let manager = Rig::virtual_arena().manager();
    (3..=15).for_each(|bits| drop(manager.allocate(&0, 1 << bits, 8).unwrap()));
    drop(manager.allocate(&0, 2 * MIB, 8).unwrap());
    // The first slab has a region of its own, as a page is too much for so little.
    assert_eq!(manager.stats().peak_reserved, 2 * MIB + 64 * KIB);
}

#[test]
fn slabs_over_many_gibibytes_are_all_found() {
    let manager = Rig::new(BucketConfig::default()).manager();
    // Far enough apart, and enough of them, that they collide in the address map's shortcuts.
    let spaced = |_| [32 * KIB, 32 * KIB, 4 * MIB].map(|size| manager.allocate_raw(&0, size, 8));
    let blocks: Vec<_> = (0..6000).flat_map(spaced).map(Result::unwrap).collect();
    for ptr in blocks {
        assert_eq!(manager.registry().lookup(ptr.as_ptr().wrapping_add(9)).unwrap().base(), ptr);
        free(&manager, ptr).unwrap();
    }
    assert_eq!(manager.stats().used, 0);
}

#[test]
fn buddy_and_arena_merge_back_to_the_whole_region() {
    for rig in [Rig::new(BuddyConfig::default()), Rig::new(ArenaConfig::default())] {
        let (manager, mut random) = (rig.manager(), fastrand::Rng::with_seed(3));
        let whole = manager.allocate(&0, 64 * MIB, 8).unwrap().as_ptr();
        let mut blocks: Vec<_> = (0..100)
            .map(|_| manager.allocate(&0, random.usize(33 * KIB..256 * KIB), 8).unwrap())
            .collect();
        random.shuffle(&mut blocks);
        drop(blocks);
        assert_eq!(
            (manager.allocate(&0, 64 * MIB, 8).unwrap().as_ptr(), rig.device.allocations()),
            (whole, 1)
        );
    }
}

#[test]
fn arena_takes_the_hole_that_fits_best() {
    let manager = Rig::virtual_arena().manager();
    let pairs = [9, 3, 5, 7]
        .map(|size| [size * MIB, MIB].map(|size| manager.allocate(&0, size, 8).unwrap()));
    let holes = pairs.map(|[hole, fence]| (hole.as_ptr(), fence));
    assert_eq!(manager.allocate(&0, 4 * MIB, 8).unwrap().as_ptr(), holes[2].0);
}

#[test]
fn arena_grows_in_place_and_gives_pages_back_from_the_middle() {
    let rig = Rig::virtual_arena();
    let manager = rig.builder().max_size(200 * MIB).build().unwrap();
    let [first, middle, last] = [(); 3].map(|()| manager.allocate(&0, 64 * MIB, 8).unwrap());
    assert_eq!(
        (last.as_ptr().addr() - first.as_ptr().addr(), rig.device.regions()),
        (128 * MIB, 1)
    );
    drop(middle);
    // It fits in no hole, so the hole's pages must move.
    drop(manager.allocate(&0, 70 * MIB, 8).unwrap());
    manager.trim(0).unwrap();
    assert_eq!(rig.device.bytes_held(), 128 * MIB);
    assert_eq!(manager.snapshot()[0].regions[0].backed.len(), 2);
}

#[test]
fn arena_can_be_told_to_take_separate_regions() {
    let rig =
        Rig { config: ArenaConfig::default().virtual_memory(false).into(), ..Rig::virtual_arena() };
    let manager = rig.manager();
    let _blocks = [(); 3].map(|()| manager.allocate(&0, 8 * MIB, 8).unwrap());
    assert_eq!(rig.device.regions(), 3);
}

#[test]
fn arenas_idle_memory_decays_down_to_the_threshold() {
    for (decay, threshold, kept) in [
        (Duration::from_secs(3600), 0, 32),
        (Duration::from_millis(10), 0, 0),
        (Duration::from_millis(10), 8, 8),
    ] {
        for rig in [Rig::virtual_arena(), Rig::new(ArenaConfig::default())] {
            let rig = Rig { config: ArenaConfig::default().decay(decay).into(), ..rig };
            let manager = rig.builder().release_threshold(threshold * MIB).build().unwrap();
            drop([(); 8].map(|()| manager.allocate(&0, 4 * MIB, 8).unwrap()));
            std::thread::sleep(Duration::from_millis(20));
            manager.maintain().unwrap();
            assert_eq!(manager.stats().reserved, kept * MIB);
        }
    }
}

#[test]
fn a_new_thread_fills_the_slabs_that_an_ended_one_left() {
    for rig in Rig::pooling() {
        let manager = rig.manager();
        let allocate =
            || (0..4096).map(|_| manager.allocate(&0, KIB, 8).unwrap()).collect::<Vec<_>>();
        let _own = manager.allocate(&0, 8, 8).unwrap();
        let mut blocks = std::thread::scope(|scope| scope.spawn(allocate).join().unwrap());
        let reserved = manager.stats().reserved;
        blocks.retain(|block| block.as_ptr().addr().is_multiple_of(2 * KIB));
        blocks.extend((0..2000).map(|_| manager.allocate(&0, KIB, 8).unwrap()));
        assert_eq!(manager.stats().reserved, reserved);
    }
}
