//! Faults that other stream-ordered pools have had.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::ErrorKind;
use subpool::strategies::DirectConfig;
use subpool::testing::SimulatedStream;

use crate::common::*;

#[test]
fn a_failed_request_does_not_make_pending_memory_free_for_all() {
    for size in [256, MIB] {
        for rig in Rig::all().map(|rig| rig.with_capacity(64 * MIB)) {
            let (manager, [a, b, c]) =
                (rig.manager(), [Queue::stalled(), Queue::running(), Queue::running()]);
            let (work, x) = (a.stream.submit(), a.cycle(&manager, size));
            assert_eq!(kind(b.allocate(&manager, GIB)), Some(ErrorKind::OutOfMemory));
            assert!(
                !overlap(c.allocate(&manager, size).unwrap(), x, size) || c.stream.is_after(&work)
            );
            assert!(!overlap(manager.allocate_raw(&0, size, 8).unwrap(), x, size));
        }
    }
}

#[test]
fn a_new_stream_does_not_inherit_a_destroyed_ones_frees() {
    for size in [256, MIB] {
        for rig in Rig::all() {
            let (manager, old) = (rig.manager(), Queue::stalled());
            let (x, old_id, Queue { stream, handle }) =
                (old.cycle(&manager, size), old.handle.id(), old);
            handle.retire().unwrap();
            let new = Queue::running();
            assert_ne!(new.handle.id(), old_id);
            assert!(!overlap(new.cycle(&manager, size), x, size));
            new.handle.synchronize().unwrap();
            assert!(manager.stats().pending >= size && rig.device.bytes_held() >= size);

            stream.resume();
            manager.trim(0).unwrap();
            rig.assert_all_returned();
        }
    }
}

#[test]
fn reclaiming_an_idle_region_does_not_wait_for_a_stalled_stream() {
    for rig in Rig::all() {
        let manager = rig.builder().max_size(48 * MIB).largest_pooled(GIB).build().unwrap();
        let (a, b) = (Queue::stalled(), Queue::running());
        let idle = manager.allocate(&0, 16 * MIB, 8).unwrap();
        a.cycle(&manager, 16 * MIB);
        drop(idle);
        b.allocate(&manager, 32 * MIB).unwrap();
        assert_eq!((b.stream.waits(), manager.stats().pending), (0, 16 * MIB));
    }
}

#[test]
fn without_pooling_a_region_goes_back_only_once_its_free_completes() {
    for rig in Rig::pooling().chain([Rig::new(DirectConfig::default())]) {
        let (manager, queue) = (rig.builder().largest_pooled(0).build().unwrap(), Queue::stalled());
        queue.cycle(&manager, MIB);
        manager.trim(0).unwrap();
        assert_eq!((rig.device.bytes_held(), manager.stats().pending), (MIB, MIB));
        queue.stream.resume();
        manager.maintain().unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn a_neighbour_in_need_polls_no_abandoned_fence() {
    for rig in Rig::all().map(|rig| rig.with_capacity(16 * MIB)) {
        let (registry, queue) = (subpool::Registry::new(), Queue::stalled());
        let [gone, neighbour] =
            [(); 2].map(|()| rig.builder().registry(&registry).build().unwrap());
        for size in [64, 8 * MIB] {
            queue.cycle(&gone, size);
        }
        gone.abandon();
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        queue.stream.intercept(move |_| {
            counter.fetch_add(1, Relaxed);
            Ok(())
        });
        assert_eq!(kind(neighbour.allocate(&0, 12 * MIB, 8)), Some(ErrorKind::OutOfMemory));
        assert_eq!(calls.load(Relaxed), 0);
    }
}

#[test]
fn one_pair_on_a_stream_counts_in_the_peak() {
    for rig in Rig::pooling() {
        let (manager, queue) = (rig.manager(), Queue::running());
        queue.cycle(&manager, 1024);
        queue.handle.synchronize().unwrap();
        assert_eq!(manager.stats().peak_used, 1024);
    }
}

#[test]
fn synchronizing_a_stream_completes_the_frees_behind_its_fences() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        for size in [64, MIB, 8 * MIB].repeat(10) {
            let ptr = manager.allocate_raw(&0, size, 8).unwrap();
            // SAFETY: the block is ours, and has no work.
            unsafe { manager.free_after(ptr, [queue.handle.record().unwrap()]) }.unwrap();
        }
        assert!(manager.stats().pending >= 90 * MIB);
        queue.stream.resume();
        queue.handle.synchronize().unwrap();
        assert_eq!(manager.stats().pending, 0);
    }
}

/// The loom models have the same with the free and the wait in a race.
#[test]
fn a_wait_that_comes_after_a_free_does_not_cover_it() {
    for size in [256, MIB] {
        for rig in Rig::all() {
            let manager = rig.builder().device_waits(true).build().unwrap();
            let (a, b) = (Queue::stalled(), Queue::of(SimulatedStream::new().thread_bound()));
            a.cycle(&manager, size);
            let x = a.allocate(&manager, size).unwrap();
            b.free(&manager, x).unwrap();
            b.handle.synchronize().unwrap();
            b.allocate(&manager, size).unwrap();
            let plain: Vec<_> =
                (0..8).map(|_| manager.allocate_raw(&0, size, 8).unwrap()).collect();
            assert!(!plain.contains(&x));
        }
    }
}
