//! The thread that maintains a registry.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use subpool::strategies::BucketConfig;
use subpool::testing::CallKind;
use subpool::{IdleRelease, Registry};

use crate::common::*;

const TIME: Duration = Duration::from_secs(1);

fn comes_true(condition: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !condition() && started.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(20));
    }
    condition()
}

/// A manager with 4 MiB idle, which its strategy would keep for good.
fn with_idle_memory(registry: &Registry, threshold: usize) -> Manager {
    let builder = Rig::new(BucketConfig::default()).builder();
    let manager = builder.registry(registry).release_threshold(threshold).build().unwrap();
    drop([MIB; 4].map(|size| manager.allocate(&0, size, 8).unwrap()));
    manager
}

#[test]
fn idle_memory_goes_down_to_each_threshold_until_the_release_is_dropped() {
    let (registry, other) = (Registry::new(), Registry::new());
    drop(other.release_when_idle(TIME));
    let _release = registry.release_when_idle(TIME);
    let (emptied, warm) = (with_idle_memory(&registry, 0), with_idle_memory(&registry, 2 * MIB));
    let unwatched = with_idle_memory(&other, 0);
    assert!(comes_true(|| emptied.stats().reserved == 0 && warm.stats().reserved < 4 * MIB));
    assert_eq!([warm, unwatched].map(|manager| manager.stats().reserved), [2 * MIB, 4 * MIB]);

    // This block is freed late, beside holes that cannot go.
    let (_small, large) = (emptied.allocate(&0, 64, 8), emptied.allocate(&0, 4 * MIB, 8));
    std::thread::sleep(TIME);
    drop(large);
    assert!(comes_true(|| emptied.stats().reserved < MIB));
}

#[test]
fn two_programs_that_each_need_most_of_a_device_can_take_turns() {
    let (rig, stream) = (Rig::virtual_arena().with_capacity(100 * MIB), Queue::running());
    let [first, second] = [(); 2].map(|()| rig.manager());
    stream.cycle(&first, 60 * MIB);
    assert!(second.allocate(&0, 60 * MIB, 8).is_err());

    let _releases = [&first, &second].map(|manager| manager.registry().release_when_idle(TIME));
    for manager in [second, first] {
        assert!(comes_true(|| manager.allocate(&0, 60 * MIB, 8).is_ok()));
    }
}

#[test]
fn it_makes_no_call_during_a_capture() {
    let (registry, stream) = (Registry::new(), Queue::running());
    let (capturing, other) = (with_idle_memory(&registry, 0), with_idle_memory(&registry, 0));
    let capture = capturing.private_pool(&0).unwrap().capture(&stream.handle).unwrap();
    let (before, _release) = (capturing.stats(), registry.release_when_idle(TIME));
    assert!(comes_true(|| other.stats().reserved == 0));
    assert_eq!(capturing.stats(), before);
    drop(capture);
    assert!(comes_true(|| capturing.stats().reserved == 0));
}

#[test]
fn a_provider_that_it_calls_may_end_it() {
    let (rig, release) =
        (Rig::new(BucketConfig::default()), Arc::<Mutex<Option<IdleRelease>>>::default());
    let (manager, theirs) = (rig.manager(), release.clone());
    drop(manager.allocate(&0, MIB, 8));
    rig.device.intercept(move |call| {
        drop(theirs.lock().unwrap().take_if(|_| call.kind == CallKind::Free));
        Ok(())
    });
    *release.lock().unwrap() = Some(manager.registry().release_when_idle(Duration::ZERO));
    assert!(comes_true(|| rig.device.bytes_held() == 0));
    assert!(release.lock().unwrap().is_none());
}
