//! Sleep and wake, with a failure at each step.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::testing::{CallKind, Paging, check_invariants};
use subpool::{Contents, Error, ErrorKind, SubPoolHandle};

use crate::common::*;

fn rigs() -> impl Iterator<Item = Rig> {
    let configs = || Rig::all().filter(|rig| !rig.is_virtual()).map(|rig| rig.config);
    let pagings = [Paging::MapsTwice, Paging::MapsOnce, Paging::Plain].into_iter();
    pagings
        .flat_map(move |paging| configs().map(move |config| Rig { config, ..Rig::paged(paging) }))
}

fn sleep(pool: &SubPoolHandle, contents: Contents) -> Result<(), Error> {
    // SAFETY: simulated memory is never used.
    unsafe { pool.sleep(contents) }
}

#[test]
fn it_takes_the_setting_and_virtual_memory() {
    for (rig, may_sleep, cause) in [
        (Rig::virtual_arena(), false, "may_sleep"),
        (Rig::all().next().unwrap(), true, "virtual memory"),
    ] {
        let pool = rig.builder().may_sleep(may_sleep).build().unwrap().sub_pool(&0).unwrap();
        let error = sleep(&pool, Contents::Discard).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unsupported && error.to_string().contains(cause),
            "{error}"
        );
        assert!(pool.allocate(64, 8).is_ok());
    }
}

#[test]
fn a_wake_that_finds_the_device_full_can_be_tried_again() {
    for rig in rigs().map(|rig| rig.with_capacity(48 * MIB)) {
        let manager = rig.builder().may_sleep(true).build().unwrap();
        let private = manager.private_pool(&0).unwrap();
        for pool in [&manager.sub_pool(&0).unwrap(), private.sub_pool()] {
            manager.trim(0).unwrap();
            let (block, queue) = (pool.allocate(32 * MIB, 8).unwrap(), Queue::running());
            drop(pool.allocate(64, 8));
            sleep(pool, Contents::Keep).unwrap();
            assert!(rig.device.bytes_held() == 0 && manager.stats().asleep >= 32 * MIB);
            assert_eq!(kind(pool.allocate(64, 8)), Some(ErrorKind::Asleep));
            assert_eq!(kind(pool.allocate_async(64, 8, &queue.handle)), Some(ErrorKind::Asleep));

            let other = manager.allocate(&1, 32 * MIB, 8).unwrap();
            assert_eq!(kind(pool.wake()), Some(ErrorKind::OutOfMemory));
            assert!(pool.is_asleep() && rig.device.bytes_held() == 32 * MIB);
            drop(other);
            pool.wake().unwrap();
            rig.device.touch(block.as_non_null(), 32 * MIB, None).unwrap();
            check_invariants(&manager);
        }
    }
}

#[test]
fn it_does_not_sleep_under_queued_work() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::stalled());
    let manager = rig.builder().may_sleep(true).build().unwrap();
    let (pool, ptr) = (manager.sub_pool(&0).unwrap(), queue.allocate(&manager, 8 * MIB).unwrap());
    rig.device.touch(ptr, 8 * MIB, Some(&queue.stream)).unwrap();
    queue.free(&manager, ptr).unwrap();
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| sleep(&pool, Contents::Discard));
        while queue.stream.fences_recorded() == 0 {
            std::thread::yield_now();
        }
        assert_eq!(rig.device.bytes_held(), 8 * MIB);
        queue.stream.resume();
        sleeper.join().unwrap().unwrap();
    });
    assert_eq!(rig.device.bytes_held(), 0);
}

#[test]
fn a_failure_at_any_call_loses_nothing() {
    use CallKind::{Copy, Create, Destroy, Map, Unmap};
    for failing in 0..40 {
        for rig in rigs() {
            let manager = rig.builder().may_sleep(true).build().unwrap();
            let pool = manager.sub_pool(&0).unwrap();
            let blocks = [64, 5 * MIB].map(|size| pool.allocate(size, 8).unwrap());
            let calls = AtomicUsize::new(0);
            rig.device.intercept(move |call| {
                let counts = matches!(call.kind, Copy | Create | Destroy | Map | Unmap);
                let fails = counts && calls.fetch_add(1, Relaxed) == failing;
                if fails { Err(Error::new(ErrorKind::Provider, "injected")) } else { Ok(()) }
            });
            let check = || {
                assert_eq!(manager.stats().reserved, rig.device.bytes_held());
                check_invariants(&manager);
            };
            if sleep(&pool, Contents::Keep).is_err() && failing % 2 == 0 {
                check();
                sleep(&pool, Contents::Keep).unwrap();
                assert_eq!(rig.device.bytes_held(), 0);
            }
            check();
            pool.wake().inspect_err(|_| check()).or_else(|_| pool.wake()).unwrap();
            check();
            rig.device.intercept(|_| Ok(()));
            blocks.into_iter().for_each(|block| {
                rig.device.touch(block.as_non_null(), block.size(), None).unwrap()
            });
            drop(pool);
            assert!(manager.close().leaks.is_empty());
            rig.assert_all_returned();
        }
    }
}

#[test]
fn a_manager_can_end_in_its_sleep() {
    for rig in rigs() {
        let manager = rig.builder().may_sleep(true).build().unwrap();
        let block = manager.allocate(&0, 5 * MIB, 8).unwrap();
        sleep(&manager.sub_pool(&0).unwrap(), Contents::Keep).unwrap();
        drop((manager, block));
        rig.assert_all_returned();
    }
}

#[test]
fn case_43_a_wake_during_a_sleep_leaves_no_live_block_unmapped() {
    for rig in rigs() {
        let (manager, queue) = (rig.builder().may_sleep(true).build().unwrap(), Queue::stalled());
        let (pool, block) =
            (manager.sub_pool(&0).unwrap(), manager.allocate(&0, 8 * MIB, 8).unwrap());
        queue.cycle(&manager, 8 * MIB);
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| sleep(&pool, Contents::Keep));
            while queue.stream.fences_recorded() == 0 {
                std::thread::yield_now();
            }
            pool.wake().unwrap();
            queue.stream.resume();
            sleeper.join().unwrap().unwrap();
        });
        assert!(pool.is_asleep());
        pool.wake().unwrap();
        rig.device.touch(block.as_non_null(), 8 * MIB, None).unwrap();
        check_invariants(&manager);
    }
}
