//! Private pools and graph capture.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::testing::{CallKind, Simulated, check_invariants};
use subpool::{ErrorKind, PrivateConfig};

use crate::common::*;

#[test]
fn a_route_takes_only_its_stream_or_thread() {
    for rig in Rig::all() {
        let (manager, [routed, other]) = (rig.manager(), [(); 2].map(|()| Queue::running()));
        // A warm cache must not serve a caller that has a route.
        routed.cycle(&manager, 64);
        drop(manager.allocate(&0, 64, 8));
        let private = manager.private_pool(&0).unwrap();
        let used = || private.sub_pool().stats().used;

        let route = private.route_stream(&routed.handle);
        let mut blocks =
            vec![other.allocate(&manager, 64).unwrap(), manager.allocate_raw(&0, 64, 8).unwrap()];
        assert_eq!(used(), 0);
        blocks.push(routed.allocate(&manager, 64).unwrap());
        assert_eq!(used(), 4 * KIB);
        drop(route);

        assert_eq!(kind(manager.remove(&0)), Some(ErrorKind::Unsupported));
        let route = private.route_thread();
        std::thread::scope(|scope| {
            scope
                .spawn(|| manager.allocate(&0, 64, 8).map(|_block| assert_eq!(used(), 4 * KIB)))
                .join()
        })
        .unwrap()
        .unwrap();
        blocks.extend([
            manager.allocate_raw(&0, 64, 8).unwrap(),
            manager.allocate_raw(&1, 64, 8).unwrap(),
        ]);
        assert_eq!(used(), 8 * KIB);
        drop(route);
        blocks.push(routed.allocate(&manager, 64).unwrap());
        assert_eq!(used(), 8 * KIB);

        blocks.into_iter().for_each(|ptr| free(&manager, ptr).unwrap());
        drop(private);
        assert!(manager.close().is_clean());
        rig.assert_all_returned();
    }
}

#[test]
fn its_memory_counts_and_stays_until_the_last_clone_and_the_last_block() {
    for rig in Rig::all() {
        let manager = rig.builder().max_size(64 * MIB).cache_limit(0).build().unwrap();
        let first = manager.private_pool(&0).unwrap();
        let (second, [kept, freed]) = (
            first.clone(),
            [8, 40].map(|size| first.sub_pool().allocate_raw(size * MIB, 8).unwrap()),
        );
        free(&manager, freed).unwrap();
        drop(first);

        let refusal = manager.allocate(&0, 32 * MIB, 8).unwrap_err();
        assert_eq!(refusal.shortage().map(|shortage| shortage.idle), Some(40 * MIB), "{refusal}");
        rig.device.touch(freed, 40 * MIB, None).unwrap();
        assert_eq!((manager.stats().used, manager.stats().reserved), (8 * MIB, 48 * MIB));
        assert_eq!(second.sub_pool().allocate(40 * MIB, 8).unwrap().as_non_null(), freed);
        assert_eq!(kind(second.sub_pool().allocate(60 * MIB, 8)), Some(ErrorKind::LimitExceeded));
        rig.device.touch(freed, 40 * MIB, None).unwrap();

        drop(second);
        drop(manager.allocate(&0, 32 * MIB, 8).unwrap());
        rig.device.touch(kept, 8 * MIB, None).unwrap();
        free(&manager, kept).unwrap();
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn nothing_calls_a_stream_that_captures_nor_frees_a_region() {
    for rig in Rig::all() {
        let manager = rig.builder().max_size(64 * MIB).cache_limit(0).build().unwrap();
        let (queue, other, illegal) =
            (Queue::running(), Queue::running(), Arc::<AtomicUsize>::default());
        let [before, shared] = [(); 2].map(|()| queue.allocate(&manager, 8 * MIB).unwrap());
        let plain = manager.allocate(&1, 8 * MIB, 8).unwrap();
        let private = manager.private_pool(&0).unwrap();
        let capture = private.capture(&queue.handle).unwrap();
        assert!(private.capture(&queue.handle).is_err());
        let count = |kinds: &'static [CallKind]| {
            let illegal = illegal.clone();
            move |call: subpool::testing::Call| {
                illegal.fetch_add(kinds.contains(&call.kind).into(), Relaxed);
                Ok(())
            }
        };
        queue.stream.intercept(count(&[CallKind::Record, CallKind::Wait]));
        rig.device.intercept(count(&[CallKind::Free]));

        assert_eq!(queue.cycle(&manager, 8 * MIB), queue.cycle(&manager, 8 * MIB));
        queue.free(&manager, before).unwrap();
        // SAFETY: the block is ours, and has work on these streams only.
        unsafe { private.sub_pool().free_after_streams(shared, [&queue.handle, &other.handle]) }
            .unwrap();
        drop(plain);
        manager.maintain().unwrap();
        manager.trim(0).unwrap();
        assert!(other.allocate(&manager, 60 * MIB).is_err());
        assert!(queue.handle.synchronize().is_err());
        assert_eq!(illegal.load(Relaxed), 0);
        rig.device.touch(before, 8 * MIB, None).unwrap();
        rig.device.touch(shared, 8 * MIB, None).unwrap();
        check_invariants(&manager);

        drop((capture, private));
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn a_layout_is_restored_over_other_blocks_but_not_over_pending_ones() {
    let rig = Rig::virtual_arena();
    let manager = rig.manager();
    let (private, other) = (manager.private_pool(&0).unwrap(), manager.private_pool(&0).unwrap());
    let allocate = |size| private.sub_pool().allocate_raw(size, 8).unwrap();
    let [kept, gone] = [MIB, 3 * MIB].map(allocate);
    let checkpoint = private.checkpoint();
    free(&manager, gone).unwrap();
    let [pending, later] = [MIB, MIB].map(allocate);
    let queue = Queue::stalled();
    // SAFETY: the blocks are ours, and their only work is this.
    unsafe {
        manager.free_after(pending, [Box::new(queue.stream.submit()) as _]).unwrap();
        assert_eq!(kind(other.restore(&checkpoint)), Some(ErrorKind::InvalidConfig));
        assert_eq!(kind(private.restore(&checkpoint)), Some(ErrorKind::Unsupported));
        queue.stream.resume();
        let restored = private.restore(&checkpoint).unwrap();
        assert_eq!((restored.freed, restored.allocated), (vec![later], vec![gone]));
    }
    assert_eq!((private.checkpoint(), manager.stats().used), (checkpoint, 4 * MIB));
    check_invariants(&manager);
    [kept, gone].into_iter().for_each(|ptr| free(&manager, ptr).unwrap());
}

#[test]
fn a_private_pool_can_have_its_own_provider_and_separate_regions() {
    let (rig, own) = (Rig::virtual_arena(), Simulated::new().with_virtual_memory(2 * MIB));
    let manager = rig.builder().max_size(16 * MIB).build().unwrap();
    for (is_virtual, regions) in [(true, 1), (false, 3)] {
        let config = PrivateConfig::default().provider(own.clone()).virtual_memory(is_virtual);
        let private = manager.private_pool_with(&0, config).unwrap();
        let _route = private.route_thread();
        let _blocks = [(); 3].map(|()| manager.allocate(&0, 4 * MIB, 8).unwrap());
        assert_eq!(
            (own.regions(), own.bytes_held(), rig.device.bytes_held()),
            (regions, 12 * MIB, 0)
        );
        assert_eq!(kind(manager.allocate(&0, 8 * MIB, 8)), Some(ErrorKind::LimitExceeded));
    }
    assert_eq!(own.bytes_held(), 0);
}

#[test]
fn padding_that_has_no_memory_is_not_taken_for_a_hole() {
    let manager = Rig::virtual_arena().builder().max_size(10 * MIB).build().unwrap();
    let private = manager.private_pool(&0).unwrap();
    let _first = private.sub_pool().allocate(2 * MIB, 4 * MIB).unwrap();
    drop(private.sub_pool().allocate(8 * MIB, 4 * MIB).unwrap());
    let _reused = private.sub_pool().allocate(2 * MIB, 8).unwrap();
    assert_eq!(manager.stats().reserved, 10 * MIB);
}

#[test]
fn no_route_takes_collections_to_memory_that_the_cpu_may_not_use() {
    let mapping = |(): &()| Ok(subpool::SubPool::new(subpool::providers::Host::new()));
    let manager = subpool::PoolManager::<(), subpool::strategies::Arena, _>::builder(mapping);
    let on_device = PrivateConfig::default().provider(Simulated::new());
    let refusal = manager.build().unwrap().private_pool_with(&(), on_device);
    assert_eq!(kind(refusal), Some(ErrorKind::InvalidConfig));
}

#[test]
fn idle_memory_is_still_found_after_a_capture_has_kept_some_from_a_request() {
    for rig in Rig::pooling() {
        let (manager, queue) =
            (rig.builder().max_size(64 * MIB).build().unwrap(), Queue::running());
        drop([(); 16].map(|()| manager.allocate(&0, 4 * MIB, 8).unwrap()));
        let route = manager.private_pool(&1).unwrap().capture(&queue.handle).unwrap();
        drop((manager.allocate(&2, 4 * MIB, 8), manager.allocate(&2, 60 * MIB, 8), route));
        drop(manager.allocate(&3, 64 * MIB, 8).unwrap());
    }
}

#[test]
fn a_region_that_was_refused_goes_back_after_a_capture_that_outlasts_its_pool() {
    let rig = Rig::all().last().unwrap();
    let (manager, queue) = (rig.manager(), Queue::running());
    let block = manager.allocate(&0, MIB, 8).unwrap();
    rig.device.fail(CallKind::Free, 1, ErrorKind::Provider);
    drop(block);
    let route = manager.private_pool(&1).unwrap().capture(&queue.handle).unwrap();
    manager.remove(&0).unwrap();
    drop(route);
    rig.assert_all_returned();
}
