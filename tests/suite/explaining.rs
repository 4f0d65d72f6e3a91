//! What the counters, a refusal and a leak report say.

use std::ptr::NonNull;

use subpool::strategies::{ArenaConfig, DirectConfig};
use subpool::testing::CallKind;
use subpool::{Error, ErrorKind, ShortageCause};

use crate::common::*;

#[test]
fn every_way_to_a_block_is_counted_once() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        for size in [64, 100 * KIB, 5 * MIB] {
            (0..5000).for_each(|_| drop(manager.allocate(&0, size, 8).unwrap()));
            (0..1500).for_each(|_| _ = queue.cycle(&manager, size));
        }
        std::thread::scope(|scope| _ = scope.spawn(|| manager.allocate(&1, 8, 8).unwrap()));
        assert!(manager.allocate(&0, 0, 8).is_err());
        queue.stream.resume();
        manager.remove(&1).unwrap();
        let stats = manager.stats();
        assert_eq!(
            (stats.allocations, manager.key_stats(&0).unwrap().allocations),
            (19_501, 19_500)
        );
        assert!((5 * MIB..=8 * MIB).contains(&stats.largest_request), "{stats:?}");
    }
}

#[test]
fn the_largest_hole_is_what_a_block_could_have() {
    for rig in Rig::pooling() {
        let manager = rig.manager();
        let [_first, hole, _last] = [4 * MIB; 3].map(|size| manager.allocate(&0, size, 8).unwrap());
        drop(hole);
        let before = manager.stats();
        assert!(before.largest_hole >= 4 * MIB);
        let _fits = manager.allocate(&0, before.largest_hole, 8).unwrap();
        assert_eq!(manager.stats().provider_allocations, before.provider_allocations);
    }
}

#[track_caller]
fn assert_cause<T>(result: Result<T, Error>, cause: ShortageCause, advice: &str) -> usize {
    let error = result.err().expect("it does not fit");
    assert!(
        error.shortage().unwrap().cause == cause && error.to_string().contains(advice),
        "{error}"
    );
    error.shortage().unwrap().largest_hole
}

#[test]
fn a_refusal_names_its_cause() {
    for is_device in [false, true] {
        let rig = Rig::new(ArenaConfig::default());
        let rig = rig.with_capacity(if is_device { 16 * MIB } else { usize::MAX });
        let manager = rig.builder().max_size(if is_device { usize::MAX } else { 16 * MIB });
        let manager = manager.build().unwrap();
        let (allocate, queue) = (|size| manager.allocate(&0, size, 8), Queue::stalled());
        drop(allocate(16 * MIB));
        let mut blocks: Vec<_> = (0..16).map(|_| allocate(MIB).ok()).collect();
        match is_device {
            true => assert_cause(allocate(MIB), ShortageCause::Device, "memory that others hold"),
            false => assert_cause(allocate(MIB), ShortageCause::Limit, "raise the maximum size"),
        };

        blocks.iter_mut().step_by(2).for_each(|block| *block = None);
        assert_eq!(
            assert_cause(allocate(2 * MIB), ShortageCause::Fragmentation, "pages that move"),
            MIB
        );

        blocks.clear();
        queue.cycle(&manager, 16 * MIB);
        assert_cause(allocate(2 * MIB), ShortageCause::Pending, "synchronise");
        queue.stream.resume();
    }
}

#[test]
fn a_providers_error_is_not_taken_for_the_managers_own() {
    let rig = Rig::new(DirectConfig::default());
    let manager = rig.manager();
    rig.device.fail(CallKind::Allocate, usize::MAX, ErrorKind::LimitExceeded);
    assert_cause(manager.allocate(&0, MIB, 8), ShortageCause::Device, "the provider has no more");

    rig.device.fail(CallKind::Free, 1, ErrorKind::InvalidPointer);
    let ptr: NonNull<u8> = manager.allocate_raw(&0, MIB, 8).unwrap();
    assert_eq!(kind(free(&manager, ptr)), Some(ErrorKind::Provider));
}

#[test]
#[cfg(not(miri))]
fn a_leak_has_its_name_and_its_backtrace_on_request() {
    for wanted in [false, true] {
        let (manager, queue) =
            (Rig::virtual_arena().builder().origins(wanted).build().unwrap(), Queue::running());
        let freed = queue.cycle(&manager, 64);
        let leaked = manager.allocate(&0, MIB, 8).unwrap();
        manager.name_block(leaked.as_ptr(), "two\nlines").unwrap();
        assert_eq!(manager.name_block(freed.as_ptr(), "gone").is_err(), wanted);
        let report = manager.close().to_string();
        assert_eq!(report.contains(r#"named "two\nlines""#), wanted, "{report}");
        assert_eq!(report.contains("a_leak_has_its_name"), wanted, "{report}");
    }
}
