//! When things go, and what runs under no lock.

use std::sync::{Arc, Mutex};

use subpool::strategies::{Arena, DirectConfig};
use subpool::testing::{CallKind, Simulated};
use subpool::{ErrorKind, PoolManager, SubPool};

use crate::common::*;

#[test]
fn key_tag_and_provider_go_with_the_last_of_manager_block_and_lookup() {
    let (key, tag, provider) = (Arc::new(1), Arc::new(2), Arc::new(Simulated::new()));
    let counts =
        || [Arc::strong_count(&key), Arc::strong_count(&tag), Arc::strong_count(&provider)];
    let shared = provider.clone();
    let manager =
        PoolManager::<Arc<i32>, Arena, _>::builder(move |_| Ok(SubPool::new(shared.clone())))
            .tag(tag.clone())
            .build()
            .unwrap();
    let block = manager.allocate(&key, 64, 8).unwrap();
    let found = manager.registry().lookup(block.as_ptr()).unwrap();
    drop(manager);
    assert_eq!(counts(), [2, 2, 2]);
    drop(block);
    assert_eq!((counts(), found.key(), provider.bytes_held()), ([2, 2, 1], Some(&key), 0));
    drop(found);
    assert_eq!(counts(), [1, 1, 1]);
}

#[test]
fn close_names_leaked_blocks_and_errors_that_a_drop_could_not_return() {
    let rig = Rig::new(DirectConfig::default());
    let manager = rig.manager();
    let leak = manager.allocate(&7, 5000, 8).unwrap();
    rig.device.fail(CallKind::Free, 1, ErrorKind::Provider);
    drop(manager.allocate(&0, 64, 8).unwrap());
    let expected = format!(
        "live blocks: 1 (8192 bytes); errors: 1\n  8192 bytes at {:p}, under 7\n  cannot release memory: the simulated Free call failed (driver code 0xbad)",
        leak.as_ptr()
    );
    assert_eq!(manager.close().to_string(), expected);
    drop(leak);
    rig.assert_all_returned();
}

#[test]
fn an_abandoned_manager_makes_no_call_ever_again() {
    for rig in Rig::all() {
        let (manager, queue, calls) =
            (rig.manager(), Queue::stalled(), Arc::<Mutex<Vec<_>>>::default());
        let (blocks, handle) = (
            [64, MIB].map(|size| manager.allocate(&0, size, 8).unwrap()),
            manager.sub_pool(&0).unwrap(),
        );
        queue.cycle(&manager, MIB);
        let spy = |calls: Arc<Mutex<Vec<_>>>| {
            move |call| {
                calls.lock().unwrap().push(call);
                Ok(())
            }
        };
        rig.device.intercept(spy(calls.clone()));
        queue.stream.intercept(spy(calls.clone()));
        manager.abandon();
        assert_eq!(kind(handle.allocate(GIB, 8)), Some(ErrorKind::Unsupported));
        drop((blocks, handle));
        assert_eq!(*calls.lock().unwrap(), []);
    }
}

/// Each callback takes every lock of the manager, which would hang if its caller held one.
#[test]
fn provider_stream_and_destructor_code_runs_under_no_lock() {
    struct OnDrop(Arc<dyn Fn() + Send + Sync>);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            self.0();
        }
    }
    for rig in Rig::all() {
        let (manager, queues) = (
            rig.builder().zeroed(true).max_size(16 * MIB).build().unwrap(),
            [Queue::running(), Queue::stalled()],
        );
        let (shared, calls) =
            (Arc::new(Mutex::new(Some(manager.clone()))), Arc::new(Mutex::new(0)));
        let reenter: Arc<dyn Fn() + Send + Sync> = Arc::new({
            let (shared, calls) = (shared.clone(), calls.clone());
            move || {
                let manager = shared.lock().unwrap().clone();
                manager.inspect(|manager| {
                    drop((manager.snapshot(), manager.key_stats(&9), manager.tag()))
                });
                *calls.lock().unwrap() += 1;
            }
        });
        let interceptor = |reenter: Arc<dyn Fn() + Send + Sync>| {
            move |_| {
                reenter();
                Ok(())
            }
        };
        rig.device.intercept(interceptor(reenter.clone()));
        queues.iter().for_each(|queue| queue.stream.intercept(interceptor(reenter.clone())));
        for (step, size) in [64, 3 * MIB, 900, 4 * MIB, 2 * MIB].repeat(6).into_iter().enumerate() {
            drop(manager.set_tag(OnDrop(reenter.clone())));
            let queue = &queues[step % 2];
            queue
                .allocate(&manager, size)
                .into_iter()
                .for_each(|ptr| queue.free(&manager, ptr).unwrap());
            drop(manager.allocate(&1, size, 8));
        }
        queues[1].stream.resume();
        assert!(manager.close().is_clean() && *calls.lock().unwrap() > 30);
        let _last = shared.lock().unwrap().take();
    }
}

#[test]
fn more_threads_than_slots_can_be_alive_at_once() {
    let (manager, all_alive) = (Rig::virtual_arena().manager(), std::sync::Barrier::new(1100));
    std::thread::scope(|scope| {
        let work = || {
            let first = manager.allocate(&0, 64, 8).unwrap();
            all_alive.wait();
            assert!(
                (0..200).all(|_| manager.allocate(&0, 64, 8).unwrap().as_ptr() != first.as_ptr())
            );
        };
        let spawn = |_| {
            std::thread::Builder::new().stack_size(256 * KIB).spawn_scoped(scope, work).unwrap()
        };
        (0..1100)
            .map(spawn)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    });
    manager.trim(0).unwrap();
    assert_eq!((manager.stats().used, manager.stats().reserved), (0, 0));
}

#[test]
fn close_is_final() {
    for rig in Rig::all() {
        let (manager, queue) = (rig.manager(), Queue::running());
        let (clone, handle) = (manager.clone(), manager.sub_pool(&0).unwrap());
        let live = [64, MIB].map(|size| handle.allocate(size, 8).unwrap());
        assert_eq!(manager.close().leaks.len(), 2);
        for size in [64, MIB, 64 * MIB] {
            let kinds = [
                kind(handle.allocate(size, 8)),
                kind(clone.allocate(&1, size, 8)),
                kind(queue.allocate(&clone, size)),
            ];
            assert_eq!(kinds, [Some(subpool::ErrorKind::Unsupported); 3]);
        }
        drop(live);
        rig.assert_all_returned();
    }
}

/// Waits for a minute at most.
#[cfg(not(miri))]
fn comes_true(condition: impl Fn() -> bool) -> bool {
    let mut waits = (0..1200).map(|_| std::thread::sleep(std::time::Duration::from_millis(50)));
    waits.any(|()| condition())
}

#[cfg(not(miri))]
#[test]
fn a_dropped_managers_pending_memory_goes_when_another_is_built() {
    let rigs: Vec<_> = Rig::all().collect();
    for rig in &rigs {
        let (manager, queue) = (rig.manager(), Queue::stalled());
        queue.cycle(&manager, 64);
        queue.cycle(&manager, 8 * MIB);
        queue.free(&manager, manager.allocate_raw(&1, MIB, 8).unwrap()).unwrap();
        drop((manager, queue.handle));
        assert!(rig.device.bytes_held() >= 8 * MIB);
        queue.stream.resume();
    }
    assert!(comes_true(|| {
        drop(Rig::virtual_arena().manager());
        rigs.iter().all(|rig| rig.device.regions() == 0)
    }));
}

#[test]
fn what_is_refused_of_a_removed_key_is_offered_again_until_the_manager_ends() {
    for (rig, refusals) in (1..5).flat_map(|count| Rig::all().map(move |rig| (rig, count))) {
        let manager = rig.manager();
        let call = if rig.is_virtual() { CallKind::Unmap } else { CallKind::Free };
        let free_after_removal = |refusals| {
            let block = manager.allocate(&0, MIB, 8).unwrap();
            manager.remove(&0).unwrap();
            rig.device.fail(call, refusals, ErrorKind::Provider);
            drop(block);
        };
        free_after_removal(refusals);
        assert!((0..refusals).any(|_| manager.maintain().is_ok()));
        assert_eq!(manager.stats().reserved, 0);

        free_after_removal(1);
        drop(manager);
        rig.assert_all_returned();
    }
}
