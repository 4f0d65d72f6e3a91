//! Faults where two abilities meet, or one meets a shortage.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use subpool::strategies::{AnyConfig, Arena, Bucket, Buddy};
use subpool::testing::{CallKind, Paging, Simulated};
use subpool::usm::{UsmContext, UsmKey, UsmStrategy};
use subpool::{Block, Contents, DeviceId, ErrorKind};

use crate::common::*;

/// Every strategy, on a device with virtual memory.
fn sleepers() -> impl Iterator<Item = Rig> {
    let on_pages = |rig: Rig| Rig { config: rig.config, ..Rig::virtual_arena() };
    Rig::all().map(move |rig| if rig.is_virtual() { rig } else { on_pages(rig) })
}

fn sleep(manager: &Manager, key: u32) {
    // SAFETY: simulated memory is never used.
    unsafe { manager.sub_pool(&key).unwrap().sleep(Contents::Keep) }.unwrap();
}

/// A block for a shortage callback to free.
type Spill = Arc<Mutex<Option<Block>>>;

#[test]
fn case_44_a_key_that_sleeps_is_not_removed() {
    for rig in sleepers() {
        let manager = rig.builder().may_sleep(true).build().unwrap();
        let block = manager.allocate(&0, 8 * MIB, 8).unwrap();
        sleep(&manager, 0);
        assert_eq!(kind(manager.remove(&0)), Some(ErrorKind::Asleep));
        manager.sub_pool(&0).unwrap().wake().unwrap();
        assert!(manager.remove(&0).unwrap());
        rig.device.touch(block.as_non_null(), 8 * MIB, None).unwrap();
    }
}

#[test]
fn case_44_a_close_leaves_a_private_pool_its_memory() {
    for rig in Rig::all() {
        let manager = rig.manager();
        let private = manager.private_pool(&0).unwrap();
        let replayed = private.sub_pool().allocate(8 * MIB, 8).unwrap().as_non_null();
        assert!(manager.close().is_clean());
        rig.device.touch(replayed, 8 * MIB, None).unwrap();
        assert_eq!(kind(private.sub_pool().allocate(64, 8)), Some(ErrorKind::Unsupported));
        drop(private);
        rig.assert_all_returned();
    }
}

#[test]
fn case_45_a_wake_asks_the_shortage_callback() {
    for rig in sleepers() {
        let spill = Spill::default();
        let theirs = spill.clone();
        let builder = rig.builder().may_sleep(true).max_size(64 * MIB);
        let callback = move |&key: &u32, shortage: &subpool::Shortage| {
            assert!(key == 0 && shortage.size >= 48 * MIB, "{shortage:?}");
            theirs.lock().unwrap().take().is_some()
        };
        let manager = builder.on_shortage(callback).build().unwrap();
        let block = manager.allocate(&0, 48 * MIB, 8).unwrap();
        sleep(&manager, 0);
        *spill.lock().unwrap() = Some(manager.allocate(&1, 48 * MIB, 8).unwrap());
        manager.sub_pool(&0).unwrap().wake().unwrap();
        rig.device.touch(block.as_non_null(), 48 * MIB, None).unwrap();
    }
}

#[test]
fn case_47_a_private_pool_uses_the_pages_that_it_has_before_new_ones() {
    for rig in Rig::all().map(|rig| rig.with_capacity(4 * GIB)) {
        let private = rig.manager().private_pool(&0).unwrap();
        let _kept = private.sub_pool().allocate(4 * MIB, 8).unwrap();
        drop(private.sub_pool().allocate(3 * GIB, 8).unwrap());
        let held = rig.device.bytes_held();
        let _served = private.sub_pool().allocate(3 * GIB / 2, 8).unwrap();
        assert_eq!(rig.device.bytes_held(), held);
    }
}

#[test]
fn case_48_a_stream_that_ends_during_its_capture_leaks_nothing() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::running());
        let private = manager.private_pool(&0).unwrap();
        let route = private.capture(&queue.handle).unwrap();
        queue.cycle(&manager, 512 * MIB);
        let (Queue { stream, handle }, fences) = (queue, 1);
        drop(handle);
        assert_eq!(stream.fences_recorded(), fences, "the stream was called in its capture");
        drop((route, private));
        rig.assert_all_returned();
        assert!(manager.close().is_clean());
    }
}

#[test]
fn case_49_regions_that_cannot_go_back_in_a_capture_serve_again() {
    let (rising, mut random) =
        (|step: usize| 8 * MIB + step * 2 * MIB / 300, fastrand::Rng::with_seed(49));
    let orders: [Vec<usize>; 2] = [
        (0..300).map(rising).collect(),
        (0..300).map(|_| random.usize(8 * MIB..=10 * MIB)).collect(),
    ];
    for (sizes, is_pooled) in orders.iter().flat_map(|sizes| [(sizes, false), (sizes, true)]) {
        for rig in Rig::all().map(|rig| rig.with_capacity(GIB)) {
            let builder = rig.builder();
            let builder =
                if is_pooled { builder.cache_limit(0) } else { builder.largest_pooled(4 * MIB) };
            let (manager, queue) = (builder.build().unwrap(), Queue::running());
            let route = manager.private_pool(&0).unwrap().capture(&queue.handle).unwrap();
            let pairs =
                || sizes.iter().for_each(|&size| drop(manager.allocate(&0, size, 8).unwrap()));
            std::thread::scope(|scope| scope.spawn(pairs).join().unwrap());
            assert!(rig.device.peak_bytes_held() <= 64 * MIB, "{:?}", manager.stats());
            drop(route);
            assert_eq!(rig.device.bytes_held(), 0);
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn case_50_a_few_pending_bytes_do_not_hold_up_the_callback() {
    let exporter = subpool::sharing::Exporter::new().unwrap();
    for (cause, is_limit) in ["stalled", "captured", "exported"]
        .into_iter()
        .flat_map(|cause| [(cause, false), (cause, true)])
    {
        for rig in Rig::all().map(|rig| rig.with_capacity(if is_limit { GIB } else { 160 * MIB })) {
            let spill = Spill::default();
            let theirs = spill.clone();
            // A request that waited would outlast any test run.
            let builder = rig.builder().pending_timeout(Duration::from_secs(86_400));
            let builder = builder.on_shortage(move |_, _| theirs.lock().unwrap().take().is_some());
            let manager = builder.max_size(if is_limit { 160 * MIB } else { GIB }).build().unwrap();
            let queue = Queue::stalled();
            let small = queue.allocate(&manager, 64).unwrap();
            *spill.lock().unwrap() = Some(manager.allocate(&0, 128 * MIB, 8).unwrap());
            let capture = || manager.private_pool(&0).unwrap().capture(&queue.handle).unwrap();
            let _route = (cause == "captured").then(capture);
            // SAFETY: the block is ours, and simulated memory is never used.
            let export = || unsafe { exporter.export(manager.registry(), small) }.unwrap();
            let _export = (cause == "exported").then(export);
            queue.free(&manager, small).unwrap();

            drop(manager.allocate(&0, 100 * MIB, 8).unwrap());
            assert!(spill.lock().unwrap().is_none());
            queue.stream.resume();
        }
    }
}

#[test]
fn case_50_nothing_waits_for_pending_frees_that_cannot_help() {
    for rig in Rig::all() {
        let builder = rig.builder().pending_timeout(Duration::from_secs(86_400));
        let (manager, queue) = (builder.max_size(160 * MIB).build().unwrap(), Queue::stalled());
        queue.cycle(&manager, 64);
        let private = manager.private_pool(&0).unwrap();
        drop(private.sub_pool().allocate(128 * MIB, 8).unwrap());
        assert_eq!(kind(manager.allocate(&0, 100 * MIB, 8)), Some(ErrorKind::LimitExceeded));

        drop(private);
        let (large, other) = (manager.allocate_raw(&1, 128 * MIB, 8).unwrap(), Queue::running());
        let _route = manager.private_pool(&2).unwrap().capture(&other.handle).unwrap();
        other.free(&manager, large).unwrap();
        assert_eq!(kind(manager.allocate(&0, 100 * MIB, 8)), Some(ErrorKind::LimitExceeded));
        queue.stream.resume();
    }
}

#[test]
fn case_51_small_requests_do_not_starve_a_large_one() {
    for rig in Rig::all().map(|rig| rig.with_capacity(256 * MIB)) {
        rig.device.intercept(|_| {
            std::thread::sleep(Duration::from_micros(20));
            Ok(())
        });
        let (manager, is_over, started) = (rig.manager(), AtomicBool::new(false), Barrier::new(8));
        let replace = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut next = || manager.allocate(&0, random.usize(MIB..=4 * MIB), 8);
            (0..20).for_each(|_| drop(next()));
            started.wait();
            while !is_over.load(Relaxed) {
                let _block = next()?;
                std::thread::yield_now();
            }
            Ok::<(), subpool::Error>(())
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = (0..7).map(|seed| scope.spawn(move || replace(seed))).collect();
            started.wait();
            let large =
                (0..5).try_for_each(|round| manager.allocate(&(round % 2), 200 * MIB, 8).map(drop));
            is_over.store(true, Relaxed);
            large.unwrap();
            threads.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
        });
    }
}

#[test]
fn case_52_a_hopeless_request_fills_the_device_once_at_most() {
    for may_sleep in [false, true] {
        let rig = Rig::paged(Paging::Plain).with_capacity(8 * GIB);
        let maps = Arc::<AtomicUsize>::default();
        let counter = maps.clone();
        rig.device.intercept(move |call| {
            counter.fetch_add((call.kind == CallKind::Map).into(), Relaxed);
            Ok(())
        });
        let manager = rig.builder().may_sleep(may_sleep).build().unwrap();
        drop(manager.allocate(&1, 64 * MIB, 8).unwrap());
        maps.store(0, Relaxed);
        assert_eq!(kind(manager.allocate(&0, 12 * GIB, 8)), Some(ErrorKind::OutOfMemory));
        assert!(maps.load(Relaxed) <= 8 * GIB / (2 * MIB) + 1, "{maps:?}");
        drop(manager.allocate(&0, 8 * GIB, 8).unwrap());
    }
}

#[test]
fn case_53_small_blocks_fill_a_small_maximum() {
    for (max_size, rig) in
        [8 * MIB, 33 * MIB].into_iter().flat_map(|max| Rig::pooling().map(move |rig| (max, rig)))
    {
        let manager = rig.builder().max_size(max_size).build().unwrap();
        let blocks: Vec<_> = std::iter::from_fn(|| manager.allocate(&0, KIB, 8).ok()).collect();
        assert_eq!(blocks.len(), max_size / KIB, "{:?}", manager.stats());
        subpool::testing::check_invariants(&manager);
        drop((blocks, manager));
        rig.assert_all_returned();
    }
}

#[test]
fn case_58_a_large_slab_size_is_not_multiplied_by_the_threads() {
    fn reserved<S: UsmStrategy>() -> usize {
        let (settings, device) = ("1;device:64M,4,256M".parse().unwrap(), Simulated::new());
        let theirs = device.clone();
        let context = UsmContext::<S, _>::new(settings, move |_| Ok(theirs.clone())).unwrap();
        let (key, all_have) = (UsmKey::on_device(DeviceId::new(1)), Barrier::new(8));
        let keep = || {
            let blocks = [2, 20].map(|size| context.default_pool().allocate(&key, size * MIB, 8));
            all_have.wait();
            assert!(blocks.iter().all(Result::is_ok));
        };
        std::thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(keep)));
        device.peak_bytes_held()
    }
    let peaks = [reserved::<Bucket>(), reserved::<Buddy>(), reserved::<Arena>()];
    assert!(peaks.iter().all(|&peak| peak <= GIB), "{peaks:?}");
}

#[test]
fn case_59_a_pool_in_light_use_decays() {
    for (size, on_stream) in [(256, false), (256, true), (256 * KIB, false), (256 * KIB, true)] {
        for rig in Rig::all() {
            let (start, millis) = (Instant::now(), Arc::<AtomicU64>::default());
            let clock = millis.clone();
            let builder =
                rig.builder().clock(move || start + Duration::from_millis(clock.load(Relaxed)));
            let (manager, queue) = (builder.build().unwrap(), Queue::running());
            let pair = || match on_stream {
                true => _ = queue.cycle(&manager, size),
                false => drop(manager.allocate(&0, size, 8).unwrap()),
            };
            pair();
            drop([(); 256].map(|()| manager.allocate(&0, MIB, 8).unwrap()));
            for _ in 0..6000 {
                millis.fetch_add(10, Relaxed);
                pair();
            }
            let left = manager.stats().reserved;
            // The pairs keep one region, and `Buddy` may have only large ones.
            let most = if matches!(rig.config, AnyConfig::Buddy(_)) { 64 * MIB } else { 16 * MIB };
            assert!(left <= most, "{left} bytes are left beside pairs of {size}, {on_stream}");
        }
    }
}
