//! Making and removing sub-pools.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::testing::Simulated;
use subpool::{Error, ErrorKind, PoolManager, SubPool};

use crate::rig::{HALF, KEY, Rig, Thread, Tiny, check};

/// A rig whose mapping refuses its first `refusals` calls, and the count of those calls.
fn counting_rig(refusals: usize) -> (Rig, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let on_mapping = move || match counter.fetch_add(1, Relaxed) < refusals {
        true => Err(Error::new(ErrorKind::Unsupported, "not yet")),
        false => Ok(()),
    };
    (Rig::with_mapping(|settings| settings, on_mapping), calls)
}

#[test]
fn first_use_of_a_key() {
    check(|| {
        let ((rig, mappings), other) = (counting_rig(0), Thread::spawn());
        let sub_pool = || rig.manager.sub_pool(&KEY).unwrap();
        let (theirs, ours) = other.race(sub_pool, sub_pool);
        assert_eq!(mappings.load(Relaxed), 1);
        let block = rig.allocate(HALF);
        assert_eq!((theirs.stats().used, ours.stats().used), (HALF, HALF));
        rig.finish([block]);
    });
}

/// Whoever waited for a mapping that refuses gets a turn of its own.
#[test]
fn first_use_against_a_refusal() {
    check(|| {
        let ((rig, mappings), other) = (counting_rig(1), Thread::spawn());
        let is_mapped = || rig.manager.sub_pool(&KEY).is_ok();
        let (theirs, ours) = other.race(is_mapped, is_mapped);
        assert_ne!(theirs, ours, "exactly one must be refused");
        assert_eq!(mappings.load(Relaxed), 2);
        rig.finish([]);
    });
}

/// The block comes from the old sub-pool or from a new one, and is valid either way.
#[test]
fn removal_against_keyed_allocation() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        rig.free(rig.allocate(HALF));
        let (existed, block) = other.race(|| rig.manager.remove(&KEY), || rig.allocate(HALF));
        assert!(existed.unwrap());
        assert_eq!(rig.manager.stats().used, HALF);
        rig.finish([block]);
    });
}

/// The table has room, so the entry is published in place. Whoever finds it sees all of it.
#[test]
fn a_new_key_against_a_reader() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        rig.manager.sub_pool(&KEY).unwrap();
        let (_, stats) = other.race(|| rig.manager.sub_pool(&'b'), || rig.manager.key_stats(&'b'));
        assert_eq!(stats.unwrap_or_default().reserved, 0);
        rig.finish([]);
    });
}

/// The key is what freed memory reads as here, so a hint that outlived its entry would match.
#[test]
fn removal_against_a_readers_hint() {
    const POISON: u32 = 0xdddd_dddd;
    check(|| {
        let mapping = |_: &u32| Ok(SubPool::new(Simulated::new().with_base(1 << 40)));
        let manager = PoolManager::<u32, Tiny, _>::builder(mapping).build().unwrap();
        let (other, is_there) = (Thread::spawn(), || manager.key_stats(&POISON).is_some());
        manager.sub_pool(&POISON).unwrap();
        other.race(|| manager.remove(&POISON).unwrap(), is_there);
        assert!(!is_there());
    });
}
