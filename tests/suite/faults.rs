//! Failing the Nth call into the provider or a stream, for every N of a mixed script.

use std::sync::{Arc, Mutex};

use subpool::testing::{Call, CallKind, check_invariants};
use subpool::{Error, ErrorKind};

use crate::common::*;

#[derive(Clone, Copy, Debug)]
enum Fault {
    Error(ErrorKind),
    Panic,
}

/// Returns the call that failed, if the script got that far.
fn run(rig: &Rig, nth: usize, fault: Fault) -> Option<CallKind> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let interceptor = || {
        let calls = calls.clone();
        move |call: Call| {
            let mut calls = calls.lock().unwrap();
            // How often a fence is polled in a row depends on the clock, so a run counts as one.
            let is_new = call.kind != CallKind::Query || calls.last() != Some(&CallKind::Query);
            calls.extend(is_new.then_some(call.kind));
            let is_nth = is_new && calls.len() == nth + 1;
            drop(calls);
            match fault {
                _ if !is_nth => Ok(()),
                Fault::Error(kind) => Err(Error::new(kind, "on purpose")),
                Fault::Panic => std::panic::resume_unwind(Box::new("on purpose")),
            }
        }
    };
    let manager = rig.builder().max_size(24 * MIB).zeroed(true).build().unwrap();
    let queues = [Queue::stalled(), Queue::running()];
    let check = |result: Result<(), Error>| {
        let is_explained = |error: Error| {
            error.kind() == ErrorKind::LimitExceeded || error.to_string().contains("on purpose")
        };
        assert!(result.clone().err().is_none_or(is_explained), "{result:?}");
        assert_eq!(manager.stats().reserved, rig.device.bytes_held());
    };
    rig.device.intercept(interceptor());
    queues.iter().for_each(|queue| queue.stream.intercept(interceptor()));

    let (mut random, mut live) = (fastrand::Rng::with_seed(5), Vec::new());
    for step in 0..70 {
        let (queue, size) = (
            &queues[random.usize(..2)],
            [64, 3000, 300 * KIB, 3 * MIB, 7 * MIB][random.usize(..5)],
        );
        let result = match (random.u8(..10), live.len() > 3) {
            (0, _) => manager.trim(0),
            // Once it waits for the stalled stream, this would never return.
            (1, _) if step % 2 == 0 && queues[1].stream.waits() == 0 => {
                queues[1].handle.synchronize()
            }
            (1, _) => {
                queues[0].stream.step();
                manager.maintain()
            }
            (2..5, false) => manager.allocate_raw(&1, size, 8).map(|ptr| live.push(ptr)),
            (_, false) => queue.allocate(&manager, size).map(|ptr| live.push(ptr)),
            (2..5, true) => free(&manager, live.remove(0)),
            (_, true) => queue.free(&manager, live.remove(0)),
        };
        check(result);
    }
    check_invariants(&manager);
    let can_move = subpool::Provider::page_handles(&rig.device).is_some();
    assert!(nth < calls.lock().unwrap().len() || can_move == (manager.stats().pages_moved > 0));
    assert_eq!(
        manager
            .snapshot()
            .iter()
            .flat_map(|pool| &pool.regions)
            .map(|region| region.blocks.len())
            .sum::<usize>(),
        live.len()
    );

    live.into_iter().for_each(|ptr| check(free(&manager, ptr)));
    queues[0].stream.resume();
    check(manager.trim(0));

    // Only a wait on the device can make room for the second of these.
    queues[0].stream.stall();
    for queue in &queues {
        check(queue.allocate(&manager, 16 * MIB).and_then(|ptr| queue.free(&manager, ptr)));
    }
    queues[0].stream.resume();
    check(manager.trim(0));

    let failed = std::mem::replace(&mut *calls.lock().unwrap(), vec![CallKind::Free; nth + 1])
        .get(nth)
        .copied();
    manager.trim(0).unwrap();
    // Only a fence that fails keeps memory, in quarantine.
    if failed != Some(CallKind::Query) {
        rig.assert_all_returned();
        assert!(manager.allocate(&0, 16 * MIB, 8).is_ok());
    }
    assert!(rig.device.peak_bytes_held() <= 24 * MIB && manager.stats().used == 0);
    failed
}

#[test]
fn any_one_failed_call_leaks_nothing_and_leaves_the_pool_usable() {
    let mut kinds = std::collections::HashSet::new();
    for index in 0..Rig::all().count() {
        let fresh = || Rig::all().nth(index).unwrap();
        for fault in
            [Fault::Error(ErrorKind::Provider), Fault::Error(ErrorKind::OutOfMemory), Fault::Panic]
        {
            let mut failed = Vec::new();
            while let Some(kind) = run(&fresh(), failed.len(), fault) {
                failed.push(kind);
            }
            println!("{fault:?}: {} calls", failed.len());
            kinds.extend(failed);
        }
    }
    assert_eq!(kinds.len(), 12, "the script misses a kind of call: {kinds:?}");
}
