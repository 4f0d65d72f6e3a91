//! Requests that fit, and that pools have refused or served at a great cost.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};
use std::thread;

use subpool::providers::Buffer;
use subpool::strategies::*;
use subpool::testing::{CallKind, Simulated};
use subpool::{Block, ErrorKind, PoolManager, SubPool};

use crate::common::*;

#[test]
fn room_that_a_request_reclaims_is_not_lost_to_other_threads() {
    for is_device_full in [false, true] {
        for rig in Rig::pooling() {
            let (capacity, max) = if is_device_full { (256 * MIB, GIB) } else { (GIB, 256 * MIB) };
            let rig = rig.with_capacity(capacity);
            let manager = rig.builder().max_size(max).build().unwrap();
            (0..256).for_each(|key| drop(manager.allocate(&key, MIB, 8).unwrap()));

            let (rival, keys, asker) =
                (manager.clone(), AtomicU32::new(1000), thread::current().id());
            rig.device.intercept(move |call| {
                if matches!(call.kind, CallKind::Free | CallKind::Destroy)
                    && thread::current().id() == asker
                {
                    let allocate = || drop(rival.allocate(&keys.fetch_add(1, Relaxed), 64, 8));
                    thread::scope(|scope| scope.spawn(allocate).join().unwrap());
                }
                Ok(())
            });
            let result = manager.allocate(&999, 8 * MIB, 8);
            rig.device.intercept(|_| Ok(()));
            drop(result.unwrap());
        }
    }
}

#[test]
fn threads_that_fit_together_never_fail_under_changing_keys() {
    for is_device_full in [false, true] {
        for rig in Rig::all() {
            let (capacity, max) = if is_device_full { (32 * MIB, GIB) } else { (GIB, 32 * MIB) };
            let manager = rig.with_capacity(capacity).builder().max_size(max).build().unwrap();
            let work = |thread: u32| {
                let mut random = fastrand::Rng::with_seed(thread.into());
                for _ in 0..1500 {
                    let (key, size) = (8 * thread + random.u32(..8), MIB << random.u32(1..=3));
                    drop(manager.allocate(&key, size, 8).unwrap());
                }
            };
            thread::scope(|scope| (0..4).for_each(|thread| _ = scope.spawn(move || work(thread))));
        }
    }
}

/// An arena that is at its maximum size, in one region or range, with blocks of `sizes` in order.
fn full_arenas(sizes: &[usize]) -> impl Iterator<Item = (Rig, Manager, Vec<Option<Block>>)> {
    let total = sizes.iter().sum::<usize>().next_multiple_of(64 * KIB);
    let paged = Rig {
        device: Simulated::new().with_virtual_memory(64 * KIB),
        config: AnyConfig::default(),
    };
    [Rig::new(ArenaConfig::default()), paged].into_iter().map(move |rig| {
        let manager = rig.builder().max_size(total).build().unwrap();
        drop(manager.allocate(&0, total, 8).unwrap());
        let blocks =
            sizes.iter().map(|&size| Some(manager.allocate(&0, size, 8).unwrap())).collect();
        assert_eq!(rig.device.regions(), 1);
        (rig, manager, blocks)
    })
}

#[test]
fn holes_that_fit_are_found_behind_many_that_do_not() {
    let sizes: Vec<_> = [[260 * KIB, 60 * KIB]; 100]
        .into_iter()
        .chain([[256 * KIB, 64 * KIB]; 100])
        .flatten()
        .collect();
    for (rig, manager, mut blocks) in full_arenas(&sizes) {
        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        let calls = rig.device.allocations();
        let _all: Vec<_> = (0..100).map(|_| manager.allocate(&0, 260 * KIB, 8).unwrap()).collect();
        assert_eq!(rig.device.allocations(), calls);
    }
}

#[test]
fn an_aligned_hole_is_found_behind_a_misaligned_one() {
    for (_rig, manager, mut blocks) in full_arenas(&[40, 68, 84, 72, 56].map(|size| size * KIB)) {
        let aligned = blocks[3].take().unwrap().as_ptr();
        blocks[1] = None;
        assert_eq!(manager.allocate(&0, 64 * KIB, 64 * KIB).unwrap().as_ptr(), aligned);
    }
}

#[test]
fn a_large_aligned_block_is_reused() {
    for rig in Rig::pooling() {
        let manager = rig.manager();
        let pair = || drop(manager.allocate(&0, 2 * MIB, 2 * MIB).unwrap());
        pair();
        let calls = rig.device.allocations();
        (0..100).for_each(|_| pair());
        assert_eq!(rig.device.allocations(), calls);
    }
}

#[test]
fn the_one_usable_hole_is_found_behind_pending_ones() {
    const SIZE: usize = 2 * MIB;
    for is_plain in [false, true] {
        for rig in Rig::pooling() {
            let config = match rig.config {
                AnyConfig::Bucket(config) => config.capacity(32).into(),
                config => config,
            };
            let rig = Rig { config, ..rig };
            let (manager, [a, b]) = (
                rig.builder().release_threshold(usize::MAX).build().unwrap(),
                [(); 2].map(|()| Queue::stalled()),
            );
            let blocks: Vec<NonNull<u8>> =
                (0..42).map(|_| manager.allocate_raw(&0, SIZE, 8).unwrap()).collect();
            if is_plain { free(&manager, blocks[40]) } else { a.free(&manager, blocks[40]) }
                .unwrap();
            blocks[..40].iter().step_by(2).for_each(|&ptr| b.free(&manager, ptr).unwrap());

            let calls = rig.device.allocations();
            let ptr = if is_plain {
                manager.allocate_raw(&0, SIZE, 8)
            } else {
                a.allocate(&manager, SIZE)
            }
            .unwrap();
            assert!(!blocks[..40].contains(&ptr));
            assert_eq!((rig.device.allocations(), a.stream.waits()), (calls, 0));
        }
    }
}

#[test]
fn frees_on_a_stalled_queue_do_not_hide_those_on_a_running_one() {
    for rig in Rig::all() {
        let (manager, stalled, running) = (rig.manager(), Queue::stalled(), Queue::running());
        let pair = |size, queue: &Queue| {
            let ptr = manager.allocate_raw(&0, size, 8).unwrap();
            // SAFETY: the block is ours, and has no work.
            unsafe { manager.free_after(ptr, [queue.handle.record().unwrap()]) }.unwrap();
        };
        (0..1000).for_each(|_| pair(64, &stalled));
        let before = manager.stats().reserved;
        (0..3000).for_each(|_| pair(4 * MIB, &running));
        assert!(manager.stats().peak_reserved <= before + 24 * MIB, "{:?}", manager.stats());
    }
}

#[test]
fn a_small_block_does_not_pin_a_huge_idle_region() {
    for threshold in [0, usize::MAX] {
        for rig in Rig::all().map(|rig| rig.with_capacity(6 * GIB)) {
            let manager = rig.builder().release_threshold(threshold).build().unwrap();
            drop(manager.allocate(&0, 4 * GIB, 8).unwrap());
            let _small = manager.allocate(&0, 10_000, 8).unwrap();
            drop(manager.allocate(&0, 4 * GIB, 8).unwrap());
        }
    }
}

#[test]
fn the_tails_of_regions_do_not_eat_the_maximum_size() {
    for rig in Rig::all() {
        let manager = rig.builder().max_size(GIB).build().unwrap();
        drop(manager.allocate(&0, 1_000_000, 8).unwrap());
        let _all: Vec<_> = (0..128).map(|_| manager.allocate(&0, 8 * MIB, 8).unwrap()).collect();
    }
}

#[test]
fn a_key_that_holds_little_costs_little() {
    for rig in Rig::all() {
        let manager = rig.builder().max_size(256 * MIB).build().unwrap();
        let _all: Vec<_> = (0..1000).map(|key| manager.allocate(&key, 64, 8).unwrap()).collect();
    }
    let manager = Rig::virtual_arena().manager();
    let blocks: Vec<_> =
        (0..10_000).map(|key| manager.allocate(&key, 2 * MIB, 8).unwrap()).collect();
    let range_of = |block: &Block| manager.registry().lookup(block.as_ptr()).unwrap().region_size();
    assert!(blocks.iter().all(|block| range_of(block) >= GIB), "the addresses ran out");
}

#[test]
fn a_buffer_smaller_than_a_slab_holds_small_blocks() {
    for rig in Rig::pooling() {
        let buffer = Buffer::new(Box::new_uninit_slice(36 * KIB));
        let mapping = move |(): &()| Ok(SubPool::with(rig.config.clone(), buffer.clone()));
        let manager = PoolManager::<(), AnyStrategy, _>::builder(mapping).build().unwrap();
        let blocks: Vec<_> = std::iter::from_fn(|| manager.allocate(&(), 64, 8).ok()).collect();
        assert!(blocks.len() >= 512, "{}", blocks.len());
    }
}

#[test]
fn a_high_threshold_does_not_hoard_regions_that_serve_no_request() {
    for rig in Rig::all() {
        let manager = rig.builder().release_threshold(usize::MAX).build().unwrap();
        (1..=64).for_each(|size| drop(manager.allocate(&0, size * MIB, 8).unwrap()));
        assert!(manager.stats().peak_reserved <= 192 * MIB, "{:?}", manager.stats());
    }
}

#[test]
fn sizes_a_little_above_the_granularity_waste_little() {
    let rig =
        Rig { device: Simulated::new().with_granularity(2 * MIB), config: AnyConfig::default() };
    for size in [MIB + 4096, 2 * MIB + 4096] {
        let manager = rig.manager();
        let _all: Vec<_> = (0..300).map(|_| manager.allocate(&0, size, 8).unwrap()).collect();
        assert!(manager.stats().reserved < 300 * size * 115 / 100, "{:?}", manager.stats());
    }
}

#[test]
fn a_stalled_stream_reuses_its_own_unpooled_blocks() {
    use subpool::usm::{UsmContext, UsmKey, UsmSettings};

    let (device, queue) = (Simulated::new(), Queue::stalled());
    let context =
        UsmContext::<Bucket, _>::new(UsmSettings::default(), move |_| Ok(device.clone())).unwrap();
    let pool = context.pool_builder().max_size(64 * MIB).build().unwrap();
    for _ in 0..100 {
        let ptr = pool
            .allocate_async(
                &UsmKey::on_device(subpool::DeviceId::new(1)),
                8 * MIB,
                8,
                &queue.handle,
            )
            .unwrap();
        // SAFETY: the block is ours, and has no work.
        unsafe { pool.free_async(ptr, &queue.handle) }.unwrap();
    }
    assert_eq!(pool.stats().peak_reserved, 8 * MIB);
}

#[test]
fn a_request_for_terabytes_is_refused_before_any_page_is_made() {
    for rig in Rig::all().map(|rig| rig.with_capacity(GIB)) {
        assert_eq!(kind(rig.manager().allocate(&0, 4096 * GIB, 8)), Some(ErrorKind::OutOfMemory));
        let has_handles = subpool::Provider::page_handles(&rig.device).is_some();
        assert!(!has_handles || rig.device.peak_bytes_held() == 0);
        rig.assert_all_returned();
    }
}

#[test]
fn an_adopted_empty_slab_is_not_lost() {
    for rig in Rig::pooling() {
        let manager = rig.manager();
        for _ in 0..100 {
            let allocate = || manager.allocate(&0, 32 * KIB, 8).unwrap();
            let left = thread::scope(|scope| scope.spawn(allocate).join().unwrap());
            let (own, is_done) =
                (Arc::new(Mutex::new(vec![allocate(), allocate()])), AtomicBool::new(false));
            thread::scope(|scope| {
                scope.spawn(|| {
                    drop(left);
                    while !is_done.load(Relaxed) {
                        own.lock().unwrap().pop();
                    }
                });
                let blocks: Vec<_> = (0..8).map(|_| allocate()).collect();
                own.lock().unwrap().extend(blocks);
                is_done.store(true, Relaxed);
            });
        }
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}
