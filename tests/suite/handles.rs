//! Handles of several pages.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use subpool::testing::{CallKind, Paging, Simulated, check_invariants};
use subpool::{Contents, Error, ErrorKind};

use crate::common::*;

/// The size of each handle that is made from now on.
fn watch(device: &Simulated) -> impl Fn() -> Vec<usize> + use<> {
    let sizes = Arc::<Mutex<Vec<usize>>>::default();
    let theirs = sizes.clone();
    device.intercept(move |call| {
        theirs.lock().unwrap().extend((call.kind == CallKind::Create).then_some(call.size));
        Ok(())
    });
    move || std::mem::take(&mut sizes.lock().unwrap())
}

#[test]
fn a_handle_is_up_to_a_256th_of_the_highest_live_bytes() {
    let rig = Rig::virtual_arena();
    let (manager, made) = (rig.manager(), watch(&rig.device));
    drop(manager.allocate(&0, 8 * GIB + 22 * MIB, 8).unwrap());
    assert_eq!(made(), [vec![32 * MIB; 256], vec![16 * MIB, 4 * MIB, 2 * MIB]].concat());

    manager.trim(0).unwrap();
    manager.reset_peaks();
    drop(manager.allocate(&0, 64 * MIB, 8).unwrap());
    assert_eq!(made(), [32 * MIB; 2]);
}

#[test]
fn a_pool_that_grows_again_after_a_trim_makes_as_few_handles_as_it_can() {
    let rig = Rig::virtual_arena();
    let manager = rig.manager();
    drop(manager.allocate(&0, 12 * GIB, 8).unwrap());
    manager.trim(0).unwrap();
    let made = watch(&rig.device);
    let _first = manager.allocate(&0, 118 * MIB, 8).unwrap();
    assert_eq!(made(), [48 * MIB, 48 * MIB, 22 * MIB]);
    let _near_the_peak = manager.allocate(&0, 10 * GIB, 8).unwrap();
    assert_eq!(made(), [32 * MIB; 320]);
}

#[test]
fn a_provider_says_which_sizes_it_has() {
    for (most_pages, size) in [(1, 2 * MIB), (7, 8 * MIB)] {
        let rig = Rig::virtual_arena();
        let made = watch(&rig.device.clone().with_most_pages(most_pages));
        drop(rig.manager().allocate(&0, 8 * GIB, 8).unwrap());
        assert_eq!(made(), vec![size; 8 * GIB / size]);
    }
}

#[test]
fn near_a_limit_it_takes_single_pages() {
    let limited = Rig::virtual_arena();
    let full = Rig::virtual_arena().with_capacity(8 * GIB + 100 * MIB);
    let builders = [limited.builder().max_size(8 * GIB + 100 * MIB), full.builder()];
    for (rig, builder) in [limited, full].iter().zip(builders) {
        let manager = builder.build().unwrap();
        drop(manager.allocate(&1, 100 * MIB, 8).unwrap());
        let (_most, made) = (manager.allocate(&0, 8 * GIB, 8).unwrap(), watch(&rig.device));
        let _rest = manager.allocate(&0, 100 * MIB, 8).unwrap();
        assert!(made().ends_with(&[2 * MIB; 50]));
    }
}

#[test]
fn sleep_and_wake_go_by_the_handle() {
    let rig = Rig::virtual_arena();
    let manager = rig.builder().may_sleep(true).build().unwrap();
    let (pool, block) = (manager.sub_pool(&0).unwrap(), manager.allocate(&0, 32 * GIB, 8).unwrap());
    let before = manager.stats().provider_calls;
    // SAFETY: nothing is touched before the wake.
    unsafe { pool.sleep(Contents::Discard) }.and_then(|()| pool.wake()).unwrap();
    rig.device.touch(block.as_non_null(), 32 * GIB, None).unwrap();
    assert_eq!(manager.stats().provider_calls - before, 4 * 256 + 1);
}

/// With pages of 4 KiB, a few dozen MiB are enough for handles of many sizes.
#[test]
fn random_operations_on_large_handles_lose_nothing() {
    let seeds = std::env::var("SUBPOOL_SEEDS").map_or(1, |count| count.parse().unwrap());
    for seed in 0..12 * seeds {
        println!("seed {seed}");
        let paging = [Paging::MapsTwice, Paging::MapsOnce][seed as usize % 2];
        let device = Simulated::new().with_virtual_memory(4096).with_granularity(4096);
        let rig = Rig { device: device.with_paging(paging), ..Rig::virtual_arena() };
        let builder = rig.builder().may_sleep(true);
        let builder = match seed / 2 % 3 {
            0 => builder,
            1 => builder.cache_limit(4 * MIB),
            _ => builder.max_size(400 * MIB),
        };
        let manager = builder.build().unwrap();
        mix(&rig, &manager, Rng::with_seed(seed));
        assert!(manager.stats().pages_moved > 0 || paging == Paging::MapsOnce);
        manager.trim(0).unwrap();
        rig.assert_all_returned();
    }
}

fn mix(rig: &Rig, manager: &Manager, mut random: Rng) {
    let (queue, private) = (Queue::stalled(), manager.private_pool(&0).unwrap());
    let pools = [manager.sub_pool(&0).unwrap(), private.sub_pool().clone()];
    let (mut grown, mut live) = (manager.growable(&0, 32 * MIB).unwrap(), Vec::new());
    let touch = |ptr: NonNull<u8>, size| rig.device.touch(ptr, size, Some(&queue.stream)).unwrap();
    let excuse = |error: Error| {
        assert!(error.code() == Some(0xbad) || error.shortage().is_some(), "{error}")
    };
    for _ in 0..400 {
        let (size, start) = (random.usize(1..8 * MIB) >> random.u32(..4), random.usize(..24 * MIB));
        let pool = &pools[usize::from(random.u8(..4) == 0)];
        let result = match random.u8(..20) {
            0..8 if live.len() < 24 => pool.allocate_async(size + 1, 8, &queue.handle).map(|ptr| {
                touch(ptr, size + 1);
                live.push((ptr, size + 1));
            }),
            0..13 if !live.is_empty() => {
                queue.free(manager, live.swap_remove(random.usize(..live.len())).0)
            }
            13 | 14 => grown.commit(start..start + size + 1, Some(&queue.handle)).map(|()| {
                touch(grown.as_non_null().map_addr(|base| base.saturating_add(start)), size + 1)
            }),
            15 => grown.decommit(start..start + size, Some(&queue.handle)),
            16 => manager.trim(manager.stats().reserved.saturating_sub(size)),
            17 => {
                use CallKind::*;
                let kind = [Create, Map, Unmap, Destroy][random.usize(..4)];
                rig.device.fail(kind, 1, ErrorKind::Provider);
                Ok(())
            }
            _ => {
                queue.stream.resume();
                let mut result = queue.handle.synchronize();
                if random.u8(..6) == 0 {
                    // SAFETY: nothing is touched before the wake.
                    result = unsafe { pool.sleep(Contents::Discard) };
                    pool.wake().or_else(|_| pool.wake()).unwrap();
                }
                queue.stream.stall();
                result
            }
        };
        result.unwrap_or_else(excuse);
        live.iter().take(3).for_each(|&(ptr, size)| touch(ptr, size));
        assert_eq!(manager.stats().reserved, rig.device.bytes_held());
        check_invariants(manager);
    }
    rig.device.intercept(|_| Ok(()));
    queue.stream.resume();
    live.into_iter().for_each(|(ptr, _)| free(manager, ptr).unwrap());
}
