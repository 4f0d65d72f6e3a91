//! The lives of fences, events and lists. To reset or destroy one early is a misuse.

use std::thread;

use level_zero_sys::*;
use subpool::providers::level_zero::LevelZeroStream;
use subpool::{ErrorKind, MemoryType, Provider, Stream};

use crate::rig::{self, MIB, Region, Soft, Stall};

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_fence_completes_only_after_the_work_ahead() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let before = stream.record().unwrap();
    let stall = Stall::new(&context, &stream);
    let after = stream.record().unwrap();
    assert_eq!((before.is_complete().unwrap(), after.is_complete().unwrap()), (true, false));
    thread::scope(|scope| {
        scope.spawn(|| drop(stall));
        after.wait().unwrap();
        assert!(after.is_complete().unwrap());
    });
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn events_are_reset_and_reused() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let [first, second] = [(); 2].map(|()| LevelZeroStream::new(&context, device).unwrap());
    let (created, kept) = (soft.calls("zeEventCreate"), first.record().unwrap());
    for _ in 0..1000 {
        let stall = Stall::new(&context, &first);
        let fence = first.record().unwrap();
        assert!(!fence.is_complete().unwrap());
        second.wait_for(&*fence).unwrap();
        drop(stall);
    }
    assert!(kept.is_complete().unwrap());
    // Each stall creates one event of its own.
    assert!(soft.calls("zeEventCreate") - created <= 1000 + 64);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn fences_dropped_early_are_cheap_and_not_reused() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let _stall = Stall::new(&context, &stream);
    let (queries, resets) = (soft.calls("zeEventQueryStatus"), soft.calls("zeEventHostReset"));
    (0..5000).for_each(|_| drop(stream.record().unwrap()));
    assert_eq!(soft.calls("zeEventHostReset"), resets);
    assert!(soft.calls("zeEventQueryStatus") - queries < 4 * 5000);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn an_event_that_has_fired_is_kept_for_a_queued_wait() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let [first, second] = [(); 2].map(|()| LevelZeroStream::new(&context, device).unwrap());
    let stalls = [&first, &second].map(|stream| Stall::new(&context, stream));
    second.wait_for(&*first.record().unwrap()).unwrap();
    let [first_stall, second_stall] = stalls;
    drop(first_stall);
    (0..200).for_each(|_| rig::synchronize(&first));

    drop(second_stall);
    assert!(second.record().unwrap().is_complete().unwrap());
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_fence_outlives_its_stream_and_context() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let stall = Stall::new(&context, &stream);
    let (fence, destroyed) = (stream.record().unwrap(), soft.calls("zeContextDestroy"));
    drop((stream, context));
    assert!(!fence.is_complete().unwrap());
    drop(stall);
    fence.wait().unwrap();
    assert_eq!(soft.calls("zeContextDestroy"), destroyed);
    drop(fence);
    assert_eq!(soft.calls("zeContextDestroy"), destroyed + 1);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_dropped_stream_finishes_its_work_and_is_destroyed_later() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let region = Region::new(&rig::provider(&context, MemoryType::Host), MIB);
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let (stall, destroyed) = (Stall::new(&context, &stream), soft.calls("zeCommandListDestroy"));
    // SAFETY: the region outlives the work.
    unsafe { rig::fill(&stream, region.base, MIB, 7) };
    drop(stream);
    assert_eq!(soft.calls("zeCommandListDestroy"), destroyed);

    drop(stall);
    drop(LevelZeroStream::new(&context, device).unwrap());
    assert_eq!(soft.calls("zeCommandListDestroy"), destroyed + 2);
    // SAFETY: it is host memory, and the fill has run.
    assert_eq!(unsafe { region.base.read() }, 7);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn dropping_everything_while_stalled_leaks_rather_than_waits() {
    let test = "soft_streams::fences::dropping_everything_while_stalled_leaks_rather_than_waits";
    let Some(child) = rig::in_child_process(test, || {
        let (context, device) = rig::open();
        let stream = LevelZeroStream::new(&context, device).unwrap();
        Stall::new(&context, &stream).never_end();
    }) else {
        return;
    };
    let stderr = String::from_utf8_lossy(&child.stderr);
    assert!(child.status.success() && stderr.contains("LEAK") && !stderr.contains("MISUSE"));
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_context_that_is_dropped_with_work_queued_goes_after_that_work() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let destroyed = soft.calls("zeContextDestroy");
    (0..100).for_each(|skip| soft.fail("zeEventQueryStatus", skip, ZE_RESULT_NOT_READY));
    drop((stream.record().unwrap(), stream, context));
    assert_eq!(soft.calls("zeContextDestroy"), destroyed);
    soft.reset();
    let mut waits = (0..600).map(|_| std::thread::sleep(std::time::Duration::from_millis(50)));
    let mapping = |(): &()| Ok(subpool::SubPool::new(subpool::providers::Host::new()));
    let other = subpool::PoolManager::<(), subpool::strategies::Arena, _>::builder(mapping)
        .build()
        .unwrap();
    assert!(waits.any(|()| other.maintain().is_ok() && soft.calls("zeContextDestroy") > destroyed));
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_fence_of_another_context_is_unsupported() {
    let _soft = Soft::take();
    let [ours, theirs] = [rig::open(), rig::open()]
        .map(|(context, device)| LevelZeroStream::new(&context, device).unwrap());
    let error = ours.wait_for(&*theirs.record().unwrap()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_passing_failure_is_reported_and_not_remembered() {
    let soft = Soft::take();
    for call in [
        "zeCommandListCreateImmediate",
        "zeEventPoolCreate",
        "zeEventCreate",
        "zeCommandListAppendBarrier",
    ] {
        let (context, device) = rig::open();
        soft.fail(call, 0, ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY);
        let error = LevelZeroStream::new(&context, device).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{call}");
        LevelZeroStream::new(&context, device).unwrap();

        let lists = soft.calls("zeCommandListCreateImmediate");
        assert!(rig::provider(&context, MemoryType::Device).supports_streams());
        assert_eq!(soft.calls("zeCommandListCreateImmediate"), lists, "the answer is kept");
    }
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_lost_device_fails_its_fences_and_leaks_nothing() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    let stream = LevelZeroStream::new(&context, device).unwrap();
    let _stall = Stall::new(&context, &stream);
    let fence = stream.record().unwrap();
    soft.lose_device();
    for error in [fence.is_complete().err(), fence.wait().err(), stream.record().err()] {
        assert_eq!(error.unwrap().code(), Some(0x7000_0001));
    }
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn streams_conform() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let new = || LevelZeroStream::new(&context, device).unwrap();
    subpool::testing::StreamConformance::new(new, |stream| Stall::new(&context, stream)).run();
}
