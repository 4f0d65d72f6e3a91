//! Managers and threads that end while blocks are being freed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use loom::sync::atomic::AtomicUsize;

use crate::rig::{HALF, KEY, Rig, Thread, check};

#[test]
fn manager_drop_against_last_free() {
    check(|| {
        let (Rig { manager, device, .. }, other) = (Rig::new(), Thread::spawn());
        let block = manager.allocate(&KEY, HALF, 8).unwrap();
        other.race(|| drop(block), || drop(manager));
        assert_eq!(device.bytes_held(), 0, "each left the memory for the other to release");
    });
}

/// A slab joins the inbox that the ending thread is emptying. If it were lost, its sub-pool would
/// never go.
#[test]
fn thread_exit_against_remote_free() {
    check(|| {
        let (rig, owner) = (Rig::new(), Thread::spawn());
        let [first, second, third, fourth] = owner.run(|| rig.allocate_many(HALF));
        rig.attach_cache();
        // The first slab is then in the inbox, and a batch for the other is ready to be sent.
        rig.free_all([first, third]);
        owner.race_to_exit(|| rig.free_all([second, fourth]));
    });
}

/// The driver may be unloaded as soon as `abandon` returns.
#[test]
fn abandon_against_a_call_in_flight() {
    check(|| {
        let (device, other) =
            (subpool::testing::Simulated::new().with_base(1 << 40), Thread::spawn());
        let (calls, provider) = (Arc::new(AtomicUsize::new(0)), device.clone());
        let counter = calls.clone();
        device.intercept(move |_| Ok(_ = counter.fetch_add(1, SeqCst)));
        let mapping = move |(): &()| Ok(subpool::SubPool::new(provider.clone()));
        let manager =
            subpool::PoolManager::<(), crate::rig::Tiny, _>::builder(mapping).build().unwrap();
        let pool = manager.sub_pool(&()).unwrap();
        let abandon = || {
            manager.abandon();
            calls.fetch_add(0, SeqCst)
        };
        let (_block, before) = other.race(|| pool.allocate(1 << 16, 8), abandon);
        assert_eq!(calls.load(SeqCst), before, "the driver was called after `abandon`");
    });
}
