//! Stream order.

use std::time::Duration;

use subpool::strategies::{ArenaConfig, BuddyConfig};
use subpool::testing::{CallKind, SimulatedStream};
use subpool::{ErrorKind, Fence};

use crate::common::*;

const SIZES: [usize; 2] = [256, MIB];

#[test]
fn a_stream_reuses_its_own_frees_at_once_with_no_fence() {
    for (rig, size) in SIZES.into_iter().flat_map(|size| Rig::pooling().map(move |rig| (rig, size)))
    {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        let first = queue.cycle(&manager, size);
        assert!((0..1000).all(|_| queue.cycle(&manager, size) == first));
        assert_eq!((queue.stream.fences_recorded(), rig.device.allocations()), (0, 1));
        assert_eq!((manager.stats().used, manager.stats().pending), (0, size));
    }
}

#[test]
fn pending_memory_splits_and_merges_across_sizes() {
    for rig in
        [Rig::virtual_arena(), Rig::new(ArenaConfig::default()), Rig::new(BuddyConfig::default())]
    {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        queue.cycle(&manager, 8 * MIB);
        for size in [MIB, 1024, 4 * MIB, 2048, 64 * KIB, 8 * MIB] {
            let blocks: Vec<_> =
                (0..8 * MIB / size).map(|_| queue.allocate(&manager, size).unwrap()).collect();
            assert_eq!(manager.stats().pending, 0);
            blocks.into_iter().for_each(|ptr| queue.free(&manager, ptr).unwrap());
            assert_eq!(
                (manager.stats().reserved, manager.stats().pending),
                (8 * MIB, 8 * MIB),
                "blocks of {size}"
            );
        }
        // Pages that have moved need a fence before their old addresses can serve again.
        assert_eq!(queue.stream.fences_recorded(), usize::from(rig.is_virtual()));
    }
}

#[test]
fn another_stream_gets_the_memory_once_a_late_fence_has_completed() {
    for rig in Rig::pooling() {
        let (manager, a, b) = (rig.manager(), Queue::running(), Queue::stalled());
        let x = a.cycle(&manager, 2 * MIB);
        assert_eq!(a.stream.fences_recorded(), 0);
        assert_eq!(b.allocate(&manager, 2 * MIB).unwrap(), x);
        assert_eq!((a.stream.fences_recorded(), b.stream.waits()), (1, 0));
    }
}

#[test]
fn a_stream_waits_on_the_device_only_at_the_limit_or_by_policy() {
    for rig in Rig::pooling() {
        for (builder, waits) in [
            (rig.builder(), 0),
            (rig.builder().max_size(4 * MIB), 1),
            (rig.builder().device_waits(true), 1),
        ] {
            let (manager, a, b) = (builder.build().unwrap(), Queue::stalled(), Queue::running());
            let (work, x) = (a.stream.submit(), a.cycle(&manager, 4 * MIB));
            let y = b.allocate(&manager, 4 * MIB).unwrap();
            assert_eq!(
                (b.stream.waits(), y == x, b.stream.is_after(&work)),
                (waits, waits == 1, waits == 1)
            );
        }
    }
}

#[test]
fn a_request_at_the_limit_waits_for_a_pending_free_until_its_timeout() {
    for rig in Rig::all() {
        let build =
            |timeout| rig.builder().max_size(4 * MIB).pending_timeout(timeout).build().unwrap();
        let (hasty, patient, queue) =
            (build(Duration::from_millis(5)), build(Duration::from_secs(60)), Queue::stalled());
        queue.cycle(&hasty, 4 * MIB);
        assert_eq!(kind(hasty.allocate(&0, 4 * MIB, 8)), Some(ErrorKind::LimitExceeded));
        queue.cycle(&patient, 4 * MIB);
        std::thread::scope(|scope| {
            let request = scope.spawn(|| patient.allocate(&0, 4 * MIB, 8));
            std::thread::sleep(Duration::from_millis(20));
            queue.stream.resume();
            assert!(request.join().unwrap().is_ok());
        });
    }
}

#[test]
fn memory_that_was_pending_stays_pending_after_a_plain_free_and_other_memory_does_not() {
    for (rig, size) in SIZES.into_iter().flat_map(|size| Rig::pooling().map(move |rig| (rig, size)))
    {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        free(&manager, queue.allocate(&manager, size).unwrap()).unwrap();
        assert_eq!(manager.stats().pending, 0);

        let x = queue.cycle(&manager, size);
        assert_eq!(queue.allocate(&manager, size).unwrap(), x);
        free(&manager, x).unwrap();
        assert_eq!(manager.stats().pending, size);
        assert_eq!(
            kind(free(&manager, x).or(queue.free(&manager, x))),
            Some(ErrorKind::InvalidPointer)
        );
        assert!(!overlap(manager.allocate_raw(&0, size, 8).unwrap(), x, size));
    }
}

#[test]
fn a_block_can_be_freed_on_another_stream_which_then_reuses_it() {
    for (rig, size) in SIZES.into_iter().flat_map(|size| Rig::pooling().map(move |rig| (rig, size)))
    {
        let (manager, a, b) = (rig.manager(), Queue::stalled(), Queue::stalled());
        let x = a.allocate(&manager, size).unwrap();
        b.free(&manager, x).unwrap();
        assert!(!overlap(a.allocate(&manager, size).unwrap(), x, size));
        assert_eq!(b.allocate(&manager, size).unwrap(), x);
    }
}

#[test]
fn a_free_after_several_fences_waits_for_the_last() {
    for (rig, size) in SIZES.into_iter().flat_map(|size| Rig::all().map(move |rig| (rig, size))) {
        let (manager, queues) = (rig.manager(), [Queue::stalled(), Queue::stalled()]);
        let fences = [
            queues[0].handle.record().unwrap(),
            Box::new(queues[1].stream.submit()) as Box<dyn Fence>,
        ];
        // SAFETY: the block is ours.
        unsafe {
            manager.registry().free_after(manager.allocate_raw(&0, size, 8).unwrap(), fences)
        }
        .unwrap();
        for queue in &queues {
            manager.trim(0).unwrap();
            assert!(manager.stats().pending >= size);
            queue.stream.step();
        }
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}

#[test]
fn a_thread_bound_stream_is_fenced_at_each_free_and_never_by_others() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::of(SimulatedStream::new().thread_bound()));
        queue.stream.stall();
        let blocks = [256, 256, MIB].map(|size| queue.allocate(&manager, size).unwrap());
        blocks.into_iter().for_each(|ptr| queue.free(&manager, ptr).unwrap());
        queue.stream.resume();
        manager.trim(0).unwrap();
        assert_eq!(queue.stream.fences_recorded(), 3);
        rig.assert_all_returned();
    }
}

#[test]
fn a_failed_fence_quarantines_the_memory_and_is_reported() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::running());
        let x = queue.cycle(&manager, MIB);
        queue.stream.fail(CallKind::Query, 1, ErrorKind::Provider);
        manager.trim(0).unwrap();
        assert!(!overlap(manager.allocate(&0, MIB, 8).unwrap().as_non_null(), x, MIB));
        assert!(queue.allocate(&manager, MIB).unwrap_err().to_string().contains("quarantined"));
        assert_eq!(manager.stats().pending, MIB);
        assert_eq!(manager.close().errors[0].code(), Some(0xbad));
        assert!(rig.device.bytes_held() >= MIB);
    }
}

#[test]
fn synchronising_releases_idle_memory_down_to_the_threshold() {
    for rig in Rig::pooling() {
        for threshold in [0, 4 * MIB, usize::MAX] {
            let (manager, queue) =
                (rig.builder().release_threshold(threshold).build().unwrap(), Queue::running());
            let blocks = [(); 4].map(|()| queue.allocate(&manager, 2 * MIB).unwrap());
            blocks.into_iter().for_each(|ptr| queue.free(&manager, ptr).unwrap());
            queue.handle.synchronize().unwrap();
            assert_eq!(
                (manager.stats().pending, manager.stats().reserved),
                (0, threshold.min(8 * MIB))
            );
        }
    }
}

#[test]
fn drop_does_not_wait_and_the_memory_goes_once_its_free_is_seen_complete() {
    for rig in Rig::all() {
        for ends_by_synchronising in [true, false] {
            let (manager, queue) = (rig.manager(), Queue::stalled());
            let registry = manager.registry().clone();
            SIZES.into_iter().for_each(|size| _ = queue.cycle(&manager, size));
            drop(manager);
            assert!(rig.device.bytes_held() > MIB);
            queue.stream.resume();
            if ends_by_synchronising { queue.handle.synchronize() } else { registry.maintain() }
                .unwrap();
            rig.assert_all_returned();
        }
    }
}

#[test]
fn close_waits_for_pending_frees() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        SIZES.into_iter().for_each(|size| _ = queue.cycle(&manager, size));
        std::thread::scope(|scope| {
            let closing = scope.spawn(|| manager.close());
            std::thread::sleep(Duration::from_millis(10));
            assert!(!closing.is_finished());
            queue.stream.resume();
            assert!(closing.join().unwrap().is_clean());
        });
        rig.assert_all_returned();
    }
}

#[test]
fn a_device_without_streams_refuses_and_changes_nothing() {
    use std::ptr::NonNull;
    use subpool::{Capabilities, Error, PoolManager, Provider, RegionRequest, SubPool};

    struct Streamless(subpool::testing::Simulated);
    // SAFETY: the calls go to a provider that keeps the contract.
    unsafe impl Provider for Streamless {
        fn capabilities(&self) -> Capabilities {
            self.0.capabilities()
        }
        fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
            self.0.allocate(request)
        }
        unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
            // SAFETY: the caller's promise.
            unsafe { self.0.free(base, request) }
        }
        fn supports_streams(&self) -> bool {
            false
        }
    }
    let builder = || {
        PoolManager::<(), subpool::strategies::Arena, _>::builder(|()| {
            Ok(SubPool::new(Streamless(Default::default())))
        })
    };
    let (pool, queue) = (builder().build().unwrap().sub_pool(&()).unwrap(), Queue::running());
    assert!(!pool.supports_streams());
    assert_eq!(kind(pool.allocate_async(64, 8, &queue.handle)), Some(ErrorKind::Unsupported));
    let ptr = pool.allocate_raw(64, 8).unwrap();
    // SAFETY: the block is ours.
    unsafe {
        assert_eq!(
            [kind(pool.free_async(ptr, &queue.handle)), kind(pool.free(ptr))],
            [Some(ErrorKind::Unsupported), None]
        )
    };
    // Nor can this provider zero its memory.
    assert_eq!(
        kind(builder().zeroed(true).build().unwrap().allocate(&(), 64, 8)),
        Some(ErrorKind::Unsupported)
    );
}

#[test]
fn many_stalled_streams_settle_in_heaps_of_their_own() {
    const STREAMS: usize = 40;
    let (manager, mut random) = (Rig::virtual_arena().manager(), fastrand::Rng::with_seed(0));
    let queues: Vec<_> = (0..STREAMS).map(|_| Queue::stalled()).collect();
    let mut blocks = [None; 25 * STREAMS];
    for _ in 0..30_000 {
        let slot = random.usize(..blocks.len());
        let queue = &queues[slot % STREAMS];
        blocks[slot].into_iter().for_each(|ptr| queue.free(&manager, ptr).unwrap());
        blocks[slot] = Some(queue.allocate(&manager, 64 << random.u32(..=12)).unwrap());
    }
    // These sizes take one virtual region in a heap, and the first heap is left to whoever stays.
    let regions = manager.snapshot().remove(0).regions;
    let heaps = regions.iter().filter(|region| region.extent.size >= GIB).count();
    assert!(heaps <= STREAMS + 1, "{heaps} heaps with {:?}", manager.stats());
    queues.iter().for_each(|queue| queue.stream.resume());
}

#[test]
fn reuse_takes_no_new_memory() {
    for (size, rig) in
        [64, MIB].into_iter().flat_map(|size| Rig::pooling().map(move |rig| (size, rig)))
    {
        let (manager, [own, other]) = (rig.manager(), [(); 2].map(|()| Queue::stalled()));
        let pool = manager.sub_pool(&0).unwrap();
        let reuse = |size, queue: &Queue| pool.reuse(size, 8, Some(&queue.handle)).unwrap();
        assert_eq!((reuse(size, &own), pool.reuse(size, 8, None).unwrap()), (None, None));
        assert_eq!(rig.device.allocations(), 0);

        let (freed, calls) = (own.cycle(&manager, size), rig.device.allocations());
        assert_ne!(reuse(size, &other), Some(freed));
        assert_eq!((reuse(size, &own), reuse(64 * MIB, &own)), (Some(freed), None));
        assert_eq!(rig.device.allocations(), calls);
        assert_eq!(kind(pool.reuse(0, 8, None)), Some(ErrorKind::InvalidSize));
    }
}

#[test]
fn a_snapshot_agrees_with_the_counters_when_two_keys_wait_for_one_retired_stream() {
    let manager = Rig::virtual_arena().manager();
    let (Queue { stream, handle }, other) = (Queue::stalled(), Queue::running());
    let [first, second] = [0, 1].map(|key| manager.allocate_raw(&key, 64, 8).unwrap());
    // SAFETY: the blocks are ours, and nothing uses them.
    unsafe {
        manager.free_async(first, &handle).unwrap();
        manager.registry().free_after_streams(second, [&handle, &other.handle]).unwrap();
    }
    handle.retire().unwrap();
    stream.resume();
    let pending: usize = manager.snapshot().iter().map(|pool| pool.stats.pending).sum();
    assert_eq!(pending, manager.stats().pending);
}
