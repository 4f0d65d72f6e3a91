//! Faults that other pools have had. Those of bad sizes, alignments and frees, and of the Rust
//! allocator, are in the conformance suite, which runs them on every provider.

use std::cell::RefCell;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use subpool::strategies::BuddyConfig;
use subpool::testing::{CallKind, check_invariants};
use subpool::{Block, ErrorKind};

use crate::common::*;

#[test]
fn a_pooled_block_can_be_larger_than_31_bits() {
    for rig in Rig::all() {
        let manager = rig.builder().largest_pooled(4 * GIB).build().unwrap();
        let block = manager.allocate(&0, 3 * GIB, 8).unwrap();
        assert!(block.size() >= 3 * GIB);
        check_invariants(&manager);
    }
}

#[test]
fn dropping_the_manager_gives_each_region_back_once_as_it_came() {
    for rig in Rig::all() {
        let manager = rig.builder().largest_pooled(MIB).build().unwrap();
        drop([64, 5 * MIB].map(|size| manager.allocate(&0, size, 8).unwrap()));
        drop(manager);
        // The device itself checks each address and size.
        rig.assert_all_returned();
    }
}

#[test]
fn failed_provider_calls_take_nothing_of_the_maximum_size() {
    for (rig, error) in Rig::all().zip([ErrorKind::Provider, ErrorKind::OutOfMemory].repeat(3)) {
        let manager = rig.builder().max_size(MIB).build().unwrap();
        rig.device.fail(CallKind::Allocate, usize::MAX, error);
        for _ in 0..16 {
            let failure = manager.allocate(&0, 64 * KIB, 8).unwrap_err();
            assert_eq!((failure.kind(), failure.code()), (error, Some(0xbad)));
            assert!(
                failure
                    .to_string()
                    .starts_with("cannot allocate 65536 bytes at alignment 8: the simulated"),
                "{failure}"
            );
        }
        rig.device.intercept(|_| Ok(()));
        let _blocks = [(); 16].map(|()| manager.allocate(&0, 64 * KIB, 8).unwrap());
        assert_eq!(kind(manager.allocate(&0, 64 * KIB, 8)), Some(ErrorKind::LimitExceeded));
    }
}

#[test]
fn a_failed_release_is_reported_and_stays_counted_until_it_succeeds() {
    for rig in Rig::all() {
        let manager = rig.manager();
        let ptr = manager.allocate_raw(&0, MIB, 8).unwrap();
        let held = rig.device.bytes_held();
        rig.device.fail(
            if rig.is_virtual() { CallKind::Unmap } else { CallKind::Free },
            1,
            ErrorKind::Provider,
        );
        assert_eq!(
            kind(free(&manager, ptr).and_then(|()| manager.trim(0))),
            Some(ErrorKind::Provider)
        );
        assert_eq!(
            (manager.stats().used, manager.stats().reserved, rig.device.bytes_held()),
            (0, held, held)
        );
        manager.trim(0).unwrap();
        assert_eq!(manager.stats().reserved, 0);
        rig.assert_all_returned();
    }
}

#[test]
fn a_full_device_takes_idle_memory_from_another_key() {
    for rig in Rig::all().map(|rig| rig.with_capacity(80 * MIB)) {
        let manager = rig.builder().largest_pooled(GIB).build().unwrap();
        drop(manager.allocate(&0, 60 * MIB, 8).unwrap());
        assert!(manager.allocate(&1, 70 * MIB, 8).unwrap().size() >= 70 * MIB);
    }
}

#[test]
fn racing_threads_never_pass_the_maximum_size() {
    for rig in Rig::all() {
        rig.device.intercept(|_| {
            thread::sleep(Duration::from_millis(2));
            Ok(())
        });
        let manager = rig
            .builder()
            .max_size(4 * MIB)
            .pending_timeout(Duration::from_secs(10))
            .build()
            .unwrap();
        let (manager, start) = (&manager, &Barrier::new(8));
        let blocks: Vec<_> = thread::scope(|scope| {
            let allocate = |key| {
                start.wait();
                manager.allocate(&key, MIB, 8)
            };
            [0, 1]
                .repeat(4)
                .into_iter()
                .map(|key| scope.spawn(move || allocate(key)))
                .collect::<Vec<_>>()
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        });
        assert!(rig.device.peak_bytes_held() <= 4 * MIB);
        assert_eq!(blocks.iter().flatten().count(), 4);
        assert!(blocks.into_iter().filter_map(kind).all(|kind| kind == ErrorKind::LimitExceeded));
    }
}

#[test]
fn pooling_works_after_a_trim_as_before_it() {
    for (rig, size) in
        Rig::pooling().flat_map(|rig| [(Rig::new(rig.config.clone()), 64), (rig, 300 * KIB)])
    {
        let manager = rig.manager();
        for round in 1..=2 {
            (0..1000).for_each(|_| drop(manager.allocate(&0, size, 8).unwrap()));
            assert_eq!(rig.device.allocations(), round);
            manager.trim(0).unwrap();
        }
    }
}

#[test]
fn of_two_racing_frees_exactly_one_succeeds() {
    for (rig, size) in Rig::all().zip([64, 64, 64, MIB, 64]) {
        let (manager, start) = (rig.manager(), Barrier::new(2));
        let addresses: Vec<_> =
            (0..5000).map(|_| manager.allocate_raw(&0, size, 8).unwrap().addr()).collect();
        let free_all = || {
            start.wait();
            addresses.iter().filter(|&&address| free(&manager, pointer(address)).is_ok()).count()
        };
        let freed = thread::scope(|scope| {
            [scope.spawn(free_all), scope.spawn(free_all)].map(|thread| thread.join().unwrap())
        });
        assert_eq!((freed[0] + freed[1], manager.stats().used), (5000, 0));
        check_invariants(&manager);
    }
}

/// A thread frees to its own slabs with no atomic operation until it is first raced, so each round has a new one.
#[test]
fn of_an_owner_and_another_thread_exactly_one_frees_each_block() {
    let manager = Rig::pooling().next().unwrap().manager();
    let round = || {
        let addresses: Vec<_> =
            (0..3000).map(|_| manager.allocate_raw(&0, 64, 8).unwrap().addr()).collect();
        let (start, next) = (Barrier::new(2), AtomicUsize::new(0));
        let free_at = |index: usize| free(&manager, pointer(addresses[index])).is_ok();
        let chase = || {
            start.wait();
            let places = std::iter::repeat_with(|| next.load(Relaxed));
            places.take_while(|&index| index < 3000).filter(|&index| free_at(index)).count()
        };
        thread::scope(|scope| {
            let other = scope.spawn(chase);
            start.wait();
            let ours =
                (0..3000).filter(|&index| (free_at(index), next.store(index + 1, Relaxed)).0);
            ours.count() + other.join().unwrap()
        })
    };
    for _ in 0..100 {
        assert_eq!(thread::scope(|scope| scope.spawn(round).join().unwrap()), 3000);
    }
    assert_eq!(manager.stats().used, 0);
    check_invariants(&manager);
}

#[test]
fn an_address_that_is_reused_during_its_release_belongs_to_its_new_owner() {
    for rig in Rig::all() {
        let manager = rig.manager();
        let old = manager.allocate(&0, MIB, 8).unwrap();
        let address = old.as_non_null();
        let pause = rig.device.pause_after(if rig.is_virtual() {
            CallKind::Unreserve
        } else {
            CallKind::Free
        });
        let new = thread::scope(|scope| {
            scope.spawn(|| (drop(old), manager.trim(0).unwrap()));
            pause.wait_until_reached();
            let new = manager.allocate_raw(&1, MIB, 8);
            drop(pause);
            new.unwrap()
        });
        assert_eq!(new, address);
        assert_eq!(manager.registry().lookup(new.as_ptr()).unwrap().key(), Some(&1_u32));
        free(&manager, new).unwrap();
    }
}

#[test]
fn a_thread_local_that_outlives_the_pools_own_can_still_free_and_allocate() {
    struct Late(Block, subpool::SubPoolHandle);
    impl Drop for Late {
        fn drop(&mut self) {
            assert_ne!(self.1.allocate(64, 8).unwrap().as_ptr(), self.0.as_ptr());
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    for rig in Rig::all() {
        let manager = rig.manager();
        let body = move || {
            LATE.take();
            LATE.set(Some(Late(
                manager.allocate(&0, 64, 8).unwrap(),
                manager.sub_pool(&0).unwrap(),
            )));
        };
        thread::spawn(body).join().unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn the_peak_is_that_of_the_sum_over_the_keys() {
    for rig in Rig::all() {
        let manager = rig.manager();
        drop([0, 1].map(|key| manager.allocate(&key, 10 * MIB, 8).unwrap()));
        manager.trim(0).unwrap();
        let stats = manager.stats();
        assert!(
            stats.peak_reserved >= 20 * MIB
                && stats.peak_used >= 20 * MIB - 2 * stats.peak_reserved / 32
        );
        assert_eq!(stats.peak_reserved, rig.device.peak_bytes_held());
        assert_eq!(manager.key_stats(&0).unwrap().peak_reserved, stats.peak_reserved / 2);
    }
}

#[test]
fn regions_can_end_at_the_last_address() {
    for rig in Rig::all().filter(|rig| !rig.is_virtual()) {
        let rig = Rig { device: rig.device.with_base((4 * MIB).wrapping_neg()), ..rig };
        let manager = rig.manager();
        let blocks: Vec<_> =
            std::iter::from_fn(|| manager.allocate(&0, 16 * KIB, 8).ok()).collect();
        assert!(blocks.iter().any(|block| block.as_ptr().addr() >= (64 * KIB).wrapping_neg()));
        check_invariants(&manager);
    }
}

#[test]
fn of_two_threads_that_grow_one_heap_only_the_first_gets_room_to_spare() {
    let rig = Rig::new(BuddyConfig::default());
    let manager = rig.manager();
    let keep =
        |count| (0..count).map(|_| manager.allocate(&0, MIB, 8).unwrap()).collect::<Vec<_>>();
    let reserved_mib = || manager.stats().reserved / MIB;
    let _full = keep(63);
    assert_eq!(reserved_mib(), 63);

    let pause = rig.device.pause_after(CallKind::Allocate);
    let _raced = thread::scope(|scope| {
        let first = scope.spawn(|| keep(1));
        pause.wait_until_reached();
        let second = keep(1);
        drop(pause);
        (first.join().unwrap(), second)
    });
    assert_eq!(reserved_mib(), 63 + 64 + 1);

    let _later = keep(64);
    assert_eq!(reserved_mib(), 63 + 64 + 1 + 64, "a thread that grows alone gets a whole step");
}
