//! Getting memory from the provider, and giving it back.

use subpool::ErrorKind;
use subpool::placement::PAGE;

use crate::rig::{HALF, KEY, Rig, Thread, check, check_long};

/// The allocation gets the idle slab, or a new region, perhaps at the address just released.
#[test]
fn trim_against_allocate() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        rig.free(rig.allocate(HALF));
        let ((), block) = other.race(|| rig.manager.trim(0).unwrap(), || rig.allocate(HALF));
        assert_eq!(rig.manager.stats().reserved, rig.device.bytes_held());
        rig.finish([block]);
    });
}

/// Two keys want the only page that the maximum size allows.
#[test]
fn two_requests_at_the_limit() {
    check(|| {
        let (rig, other) = (Rig::with(|settings| settings.max_size(PAGE)), Thread::spawn());
        for key in ['a', 'b'] {
            rig.manager.sub_pool(&key).unwrap();
        }
        let results = other.race(|| rig.try_allocate('a', PAGE), || rig.try_allocate('b', PAGE));
        assert_eq!(rig.device.peak_bytes_held(), PAGE);
        let ((Ok(block), Err(error)) | (Err(error), Ok(block))) = results else {
            panic!("exactly one must succeed: {results:?}");
        };
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        rig.finish([block]);
    });
}

/// Both fit once the idle pages have gone, whoever of them takes those from their heap.
#[test]
fn two_requests_that_need_the_same_idle_memory() {
    check_long(|| {
        let (rig, other) = (Rig::with(|settings| settings.max_size(2 * PAGE)), Thread::spawn());
        rig.free(rig.allocate(2 * PAGE));
        for key in ['b', 'c'] {
            rig.manager.sub_pool(&key).unwrap();
        }
        let (theirs, ours) =
            other.race(|| rig.try_allocate('b', PAGE), || rig.try_allocate('c', PAGE));
        rig.finish([theirs.unwrap(), ours.unwrap()]);
    });
}

/// Each thread would keep its empty slab, and the limit has room for one.
#[test]
fn two_frees_at_the_cache_limit() {
    check(|| {
        let (rig, other) = (Rig::with(|settings| settings.cache_limit(PAGE)), Thread::spawn());
        let (theirs, ours) = (other.run(|| rig.allocate(HALF)), rig.allocate(HALF));
        other.race(|| rig.free(theirs), || rig.free(ours));
        assert_eq!(rig.device.bytes_held(), PAGE);
        rig.finish([]);
    });
}

/// Either the block or the lower maximum is refused.
#[test]
fn lowering_the_maximum_against_allocation() {
    check(|| {
        let (rig, other) = (Rig::with(|settings| settings.max_size(2 * PAGE)), Thread::spawn());
        let first = rig.allocate(PAGE);
        let (lowered, second) = other
            .race(|| rig.manager.set_max_size(PAGE).is_ok(), || rig.try_allocate(KEY, PAGE).ok());
        assert!(!lowered || second.is_none());
        rig.finish([first].into_iter().chain(second));
    });
}
