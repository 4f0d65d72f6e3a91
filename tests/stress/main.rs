//! The library's own memory, and the soak.

#[allow(dead_code, reason = "shared with the main suite")]
#[path = "../suite/common.rs"]
mod common;
mod heap;
#[cfg(target_os = "linux")]
mod process;
mod soak;

use common::*;
use subpool::Registry;

#[test]
fn a_warm_pair_makes_no_heap_allocation_and_no_provider_call() {
    let _turn = heap::take_turn();
    for rig in Rig::pooling() {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        let handle = manager.sub_pool(&0).unwrap();
        let pairs = || {
            for _ in 0..1000 {
                drop(handle.allocate(64, 8).unwrap());
                let ptr = manager.allocate_raw(&0, 64, 8).unwrap();
                assert!(manager.registry().lookup(ptr.as_ptr()).is_some());
                free(&manager, ptr).unwrap();
                queue.cycle(&manager, 128);
            }
        };
        pairs();
        let before = (heap::calls(), rig.device.allocations());
        pairs();
        assert_eq!((heap::calls(), rig.device.allocations()), before);
        queue.stream.resume();
    }
}

#[test]
fn a_small_block_costs_under_four_bytes_of_metadata() {
    let _turn = heap::take_turn();
    for rig in Rig::pooling() {
        let mut blocks = Vec::with_capacity(100_000);
        let (before, manager) = (heap::bytes(), rig.manager());
        blocks.extend((0..100_000).map(|_| manager.allocate(&0, 64, 8).unwrap()));
        let bytes = heap::bytes() - before;
        assert!(bytes < 4 * 100_000, "{bytes}");
    }
}

#[test]
fn metadata_does_not_grow_with_churn_of_threads_streams_keys_or_managers() {
    let _turn = heap::take_turn();
    let registry = Registry::new();
    let (lasting, lasting_queue) =
        (Rig::virtual_arena().builder().registry(&registry).build().unwrap(), Queue::running());
    let churn = |rounds: std::ops::Range<u32>| {
        for round in rounds {
            // Each device has addresses of its own, so the map must recycle its nodes.
            let (passing, queue) = (
                Rig::virtual_arena().builder().registry(&registry).build().unwrap(),
                Queue::running(),
            );
            for size in [64, 100 * KIB, 5 * MIB] {
                queue.cycle(&lasting, size);
                lasting_queue.cycle(&passing, size);
                std::thread::scope(|scope| {
                    drop(scope.spawn(|| lasting.allocate(&round, size, 8)).join())
                });
            }
            lasting.set_tag(round);
            lasting.remove(&round).unwrap();
        }
        heap::bytes()
    };
    let (early, late) = (churn(1..300), churn(300..1500));
    assert!(late <= early + 16 * KIB, "{early} bytes grew to {late}");
}

#[test]
fn case_54_metadata_stays_flat_with_a_stream_for_each_request() {
    let _turn = heap::take_turn();
    let (manager, mut in_flight) =
        (Rig::virtual_arena().manager(), std::collections::VecDeque::new());
    let mut serve = |requests| {
        for _ in 0..requests {
            let queue = Queue::stalled();
            [64, 256 * KIB].into_iter().for_each(|size| _ = queue.cycle(&manager, size));
            in_flight.push_back(queue.stream);
            in_flight.drain(..in_flight.len().saturating_sub(4)).for_each(|stream| stream.resume());
        }
        heap::bytes()
    };
    let (early, late) = (serve(1000), serve(9000));
    assert!(late <= early + 256 * KIB, "{early} bytes grew to {late}");
    in_flight.into_iter().for_each(|stream| stream.resume());
}
