//! The four limits, trim, and recovery.

use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};

use subpool::strategies::BucketConfig;
use subpool::testing::CallKind;
use subpool::{CacheLimit, ErrorKind, Registry};

use crate::common::*;

fn churn(manager: &Manager, size: usize, count: usize) {
    let mut blocks: Vec<_> = (0..count).map(|_| manager.allocate(&0, size, 8).unwrap()).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut blocks);
}

#[test]
fn the_cache_limit_holds_for_blocks_in_thread_caches_too() {
    for (rig, limit) in
        [0, 4 * MIB].into_iter().flat_map(|limit| Rig::all().map(move |rig| (rig, limit)))
    {
        let manager = rig.builder().cache_limit(limit).release_threshold(GIB).build().unwrap();
        for size in [KIB, 20 * KIB, MIB] {
            churn(&manager, size, 1000);
            assert!(rig.device.bytes_held() <= limit, "blocks of {size}");
        }
        let blocks: Vec<_> = (0..1000).map(|_| manager.allocate(&0, 8 * KIB, 8).unwrap()).collect();
        std::thread::spawn(move || drop(blocks)).join().unwrap();
        assert!(rig.device.bytes_held() <= limit, "blocks freed by another thread");
    }
}

#[test]
fn managers_share_a_cache_limit_and_one_that_goes_gives_its_share_back() {
    let (rig, limit) = (Rig::new(BucketConfig::default()), CacheLimit::new(3 * MIB));
    let [first, second] =
        [(); 2].map(|()| rig.builder().cache_limit(limit.clone()).build().unwrap());
    churn(&first, MIB, 2);
    churn(&second, MIB, 4);
    assert_eq!([first.stats().reserved, second.stats().reserved], [2 * MIB, MIB]);
    drop(first);
    churn(&second, MIB, 4);
    assert_eq!(second.stats().reserved, 3 * MIB);
}

#[test]
fn the_threshold_stops_automatic_release_only_and_only_rises() {
    let manager = Rig::new(BucketConfig::default().capacity(0))
        .builder()
        .release_threshold(2 * MIB)
        .max_size(8 * MIB)
        .build()
        .unwrap();
    churn(&manager, MIB, 8);
    assert_eq!(manager.stats().reserved, 2 * MIB);
    manager.raise_release_threshold(8 * MIB);
    manager.raise_release_threshold(MIB);
    churn(&manager, MIB, 8);
    assert_eq!((manager.release_threshold(), manager.stats().reserved), (8 * MIB, 8 * MIB));
    // The maximum size comes first, and trim ignores it.
    drop(manager.allocate(&1, 4 * MIB, 8).unwrap());
    manager.trim(0).unwrap();
    assert_eq!(manager.stats().reserved, 0);
}

#[test]
fn above_the_largest_pooled_size_memory_goes_straight_back() {
    for rig in Rig::pooling() {
        let manager = rig.builder().largest_pooled(1000).release_threshold(GIB).build().unwrap();
        churn(&manager, 1001, 3);
        assert_eq!((rig.device.allocations(), rig.device.bytes_held()), (3, 0));
        churn(&manager, 1000, 3);
        assert!(rig.device.allocations() == 4 && rig.device.bytes_held() > 0);
    }
}

#[test]
fn trim_keeps_what_it_is_told_to() {
    for rig in Rig::pooling() {
        let manager = rig.manager();
        churn(&manager, 2 * MIB, 4);
        manager.trim(4 * MIB).unwrap();
        assert_eq!(manager.stats().reserved, 4 * MIB);
    }
}

#[test]
fn a_request_takes_back_what_a_sleeping_thread_has_cached() {
    for rig in Rig::all() {
        let manager = &rig.builder().max_size(2 * MIB).build().unwrap();
        let ((cached, has_cached), (wake, woken)) = (channel(), channel::<()>());
        std::thread::scope(|scope| {
            scope.spawn(move || {
                (0..1000).for_each(|_| churn(manager, 64, 1));
                cached.send(()).unwrap();
                woken.recv().unwrap_err();
            });
            has_cached.recv().unwrap();
            let all = manager.allocate(&1, 2 * MIB, 8);
            drop(wake);
            assert!(all.is_ok());
        });
    }
}

#[test]
fn at_the_limit_a_thread_takes_blocks_from_anothers_slab() {
    for rig in Rig::pooling() {
        let manager = rig.builder().max_size(64 * KIB).build().unwrap();
        let _first = manager.allocate(&0, 64, 8).unwrap();
        assert!(
            std::thread::scope(|scope| scope.spawn(|| manager.allocate(&0, 64, 8)).join().unwrap())
                .is_ok()
        );
    }
}

#[test]
fn a_full_device_takes_from_the_registrys_other_managers_on_it_and_no_others() {
    for rig in Rig::pooling().map(|rig| rig.with_capacity(6 * MIB)) {
        let (registry, elsewhere) = (Registry::new(), Rig::new(rig.config.clone()));
        let [first, second, third] =
            [&rig, &rig, &elsewhere].map(|rig| rig.builder().registry(&registry).build().unwrap());
        [&first, &third].into_iter().for_each(|manager| churn(manager, 4 * MIB, 1));
        assert_eq!(kind(rig.manager().allocate(&0, 4 * MIB, 8)), Some(ErrorKind::OutOfMemory));
        assert!(second.allocate(&0, 4 * MIB, 8).is_ok());
        assert_eq!(third.stats().reserved, 4 * MIB);
    }
}

#[test]
fn a_hopeless_request_makes_a_bounded_number_of_tries() {
    for rig in Rig::all().map(|rig| rig.with_capacity(0)) {
        assert_eq!(kind(rig.manager().allocate(&0, 100, 8)), Some(ErrorKind::OutOfMemory));
        assert!(rig.device.allocations() < 8, "{}", rig.device.allocations());
    }
}

#[test]
fn only_newly_reserved_memory_is_zeroed() {
    for rig in Rig::pooling() {
        let zeroed = Arc::new(Mutex::new(0));
        rig.device.intercept({
            let zeroed = zeroed.clone();
            move |call| {
                *zeroed.lock().unwrap() += if call.kind == CallKind::Zero { call.size } else { 0 };
                Ok(())
            }
        });
        let manager = rig.builder().zeroed(true).build().unwrap();
        (0..3).for_each(|_| churn(&manager, 2 * MIB, 2));
        assert_eq!(*zeroed.lock().unwrap(), 4 * MIB);
    }
}

#[test]
fn a_maximum_size_of_zero_is_refused() {
    assert_eq!(
        kind(Rig::virtual_arena().builder().max_size(0).build()),
        Some(ErrorKind::InvalidConfig)
    );
}

#[test]
fn a_soft_maximum_takes_effect_as_memory_is_freed() {
    for rig in Rig::all() {
        let manager = rig.manager();
        let [first, _second, idle] =
            [0, 1, 2].map(|key| manager.allocate(&key, 32 * MIB, 8).unwrap());
        drop(idle);
        assert_eq!(kind(manager.set_soft_max_size(0)), Some(ErrorKind::InvalidConfig));
        manager.set_soft_max_size(48 * MIB).unwrap();
        assert_eq!((manager.max_size(), manager.stats().reserved), (48 * MIB, 64 * MIB));
        assert_eq!(kind(manager.allocate(&2, 64, 8)), Some(ErrorKind::LimitExceeded));
        drop(first);
        let _fits = manager.allocate(&2, 16 * MIB, 8).unwrap();
        assert_eq!(manager.stats().reserved, 48 * MIB);
    }
}
