//! Leaving a part of the device free.

use std::sync::{Arc, Mutex};

use subpool::providers::Host;
use subpool::strategies::Arena;
use subpool::{ErrorKind, PoolManager, Provider, RegionRequest, SubPool};

use crate::common::*;

#[test]
fn idle_memory_goes_first_and_then_the_callback_is_asked() {
    for rig in Rig::all() {
        let (rig, spill) = (rig.with_capacity(100 * MIB), Arc::new(Mutex::new(None)));
        let theirs = spill.clone();
        let builder = rig.builder().headroom(36 * MIB).release_threshold(usize::MAX);
        let builder = builder.on_shortage(move |_, _| theirs.lock().unwrap().take().is_some());
        let manager = builder.build().unwrap();
        *spill.lock().unwrap() = Some(manager.allocate(&0, 32 * MIB, 8).unwrap());
        drop([4 * MIB; 4].map(|size| manager.allocate(&1, size, 8).unwrap()));

        let _second = manager.allocate(&2, 32 * MIB, 8).unwrap();
        assert!(spill.lock().unwrap().is_some());
        let _third = manager.allocate(&2, 32 * MIB, 8).unwrap();
        assert!(spill.lock().unwrap().is_none());
        let error = manager.allocate(&2, 2 * MIB, 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert!(error.to_string().contains("2097152 bytes short of its headroom"), "{error}");
        assert_eq!(rig.device.peak_bytes_held(), 64 * MIB);
    }
}

#[test]
fn maintain_gives_back_what_another_process_has_taken_of_it_and_nothing_else_asks() {
    let rig = Rig::virtual_arena().with_capacity(100 * MIB);
    let manager = rig.builder().headroom(20 * MIB).release_threshold(usize::MAX).build().unwrap();
    drop(manager.allocate(&0, 60 * MIB, 8).unwrap());
    let _anothers = rig.device.allocate(RegionRequest::new(30 * MIB, 4096)).unwrap();

    let before = manager.stats();
    drop(manager.allocate(&0, 50 * MIB, 8).unwrap());
    assert_eq!(manager.stats().provider_calls, before.provider_calls);
    manager.maintain().unwrap();
    assert_eq!(rig.device.free_memory(), Some(20 * MIB));
}

#[test]
fn a_provider_that_does_not_say_is_not_held_back() {
    let manager = Rig::virtual_arena().builder().headroom(usize::MAX).build().unwrap();
    assert!(manager.allocate(&0, GIB, 8).is_ok());
}

#[test]
#[cfg(all(target_os = "linux", not(miri)))]
fn the_host_says_what_it_has() {
    let free = Host::new().free_memory().unwrap();
    let fits = |headroom| {
        let builder = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())));
        builder.headroom(headroom).build().unwrap().allocate(&(), MIB, 8).is_ok()
    };
    assert_eq!([free / 100, free * 100].map(fits), [true, false]);
}
