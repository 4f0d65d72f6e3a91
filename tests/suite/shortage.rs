//! What a refusal says, and the callback before it.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use subpool::ErrorKind;

use crate::common::*;

#[test]
fn a_refusal_says_what_is_held_and_which_limit_it_met() {
    for max_size in [None, Some(64 * MIB)] {
        for rig in Rig::all().map(|rig| rig.with_capacity(max_size.map_or(64 * MIB, |_| GIB))) {
            let (manager, queue) = (
                rig.builder().max_size(max_size.unwrap_or(GIB)).build().unwrap(),
                Queue::stalled(),
            );
            let _live = manager.allocate(&0, 32 * MIB, 8).unwrap();
            queue.cycle(&manager, 16 * MIB);
            let error = manager.allocate(&0, 32 * MIB, 256).unwrap_err();
            let shortage = error.shortage().unwrap();
            assert_eq!(
                (shortage.size, shortage.align, shortage.max_size),
                (32 * MIB, 256, max_size)
            );
            assert_eq!((shortage.live, shortage.pending), (32 * MIB, 16 * MIB));
            assert_eq!(shortage.idle, manager.stats().reserved - 48 * MIB);
            assert!(error.to_string().contains(&shortage.to_string()), "{error}");
            queue.stream.resume();
        }
    }
}

#[test]
fn the_callback_comes_after_recovery_and_may_call_the_manager() {
    for rig in Rig::all() {
        let (slot, seen) =
            (Arc::<OnceLock<Weak<Manager>>>::default(), Arc::<Mutex<Vec<_>>>::default());
        let (own, log) = (slot.clone(), seen.clone());
        let builder = rig.builder().max_size(64 * MIB).on_shortage(move |&key, shortage| {
            let manager = own.get().unwrap().upgrade().unwrap();
            manager.trim(0).unwrap();
            let (small, large) =
                (kind(manager.allocate(&2, 64, 8)), kind(manager.allocate(&key, GIB, 8)));
            log.lock().unwrap().push((key, shortage.retries, small, large));
            shortage.retries == 0
        });
        let manager = Arc::new(builder.build().unwrap());
        slot.set(Arc::downgrade(&manager)).unwrap();

        drop(manager.allocate(&0, 64 * MIB, 8).unwrap());
        let _live = manager.allocate(&1, 32 * MIB, 8).unwrap();
        assert_eq!(kind(manager.allocate(&1, 0, 8)), Some(ErrorKind::InvalidSize));
        assert!(seen.lock().unwrap().is_empty());
        let refused = Some(ErrorKind::LimitExceeded);
        assert_eq!(kind(manager.allocate(&7, 64 * MIB, 8)), refused);
        assert_eq!(*seen.lock().unwrap(), [(7, 0, None, refused), (7, 1, None, refused)]);
    }
}

#[test]
fn a_callback_that_panics_leaves_the_pool_usable() {
    let rig = Rig::virtual_arena();
    let manager =
        rig.builder().max_size(8 * MIB).on_shortage(|_, _| panic!("injected")).build().unwrap();
    for _ in 0..2 {
        let request = std::panic::AssertUnwindSafe(|| manager.allocate(&0, 16 * MIB, 8));
        assert!(std::panic::catch_unwind(request).is_err());
        drop(manager.allocate(&0, 8 * MIB, 8).unwrap());
    }
}
