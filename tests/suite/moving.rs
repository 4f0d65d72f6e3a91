//! Idle pages that move to where a block needs them.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use subpool::strategies::ArenaConfig;
use subpool::testing::{CallKind, Paging, Simulated, check_invariants};
use subpool::{Contents, ErrorKind};

use crate::common::*;

const PAGE: usize = 2 * MIB;

/// Leaves a hole of one page after each of `count` live blocks, freed on `queue` if there is one.
fn make_holes(
    rig: &Rig,
    manager: &Manager,
    count: usize,
    queue: Option<&Queue>,
) -> Vec<NonNull<u8>> {
    let blocks: Vec<_> =
        (0..2 * count).map(|_| manager.allocate_raw(&0, PAGE, 8).unwrap()).collect();
    let holes: Vec<_> = blocks.into_iter().step_by(2).collect();
    for &ptr in &holes {
        rig.device.touch(ptr, PAGE, queue.map(|queue| &queue.stream)).unwrap();
        queue.map_or_else(|| free(manager, ptr), |queue| queue.free(manager, ptr)).unwrap();
    }
    holes
}

fn pages(manager: &Manager) -> (usize, u64) {
    check_invariants(manager);
    (manager.stats().reserved / PAGE, manager.stats().pages_moved)
}

#[test]
fn a_large_block_takes_the_pages_of_small_holes() {
    let config = ArenaConfig::default;
    for (paging, config, expected) in [
        (Paging::MapsTwice, config(), (20, 10)),
        (Paging::MapsOnce, config(), (20, 10)),
        (Paging::Plain, config(), (30, 0)),
        (Paging::MapsTwice, config().moving_pages(false), (30, 0)),
        (Paging::MapsTwice, config().slack(0.2), (24, 6)),
    ] {
        let rig = Rig { config: config.into(), ..Rig::paged(paging) };
        let manager = rig.manager();
        let holes = make_holes(&rig, &manager, 10, None);
        let block = manager.allocate(&0, 10 * PAGE, 8).unwrap();
        rig.device.touch(block.as_non_null(), 10 * PAGE, None).unwrap();
        assert_eq!(pages(&manager), expected);
        for old in holes {
            assert!(manager.registry().lookup(old.as_ptr()).is_none());
            assert_eq!(kind(free(&manager, old)), Some(ErrorKind::InvalidPointer));
        }
    }
}

#[test]
fn a_slack_that_is_no_fraction_is_refused() {
    for slack in [-0.1, f64::NAN, f64::INFINITY] {
        let manager = Rig::new(ArenaConfig::default().slack(slack)).manager();
        assert_eq!(kind(manager.allocate(&0, 64, 8)), Some(ErrorKind::InvalidConfig));
    }
}

#[test]
fn pending_pages_move_only_for_their_own_stream_and_only_if_they_map_twice() {
    for (paging, is_own, moved) in
        [(Paging::MapsTwice, true, 4), (Paging::MapsTwice, false, 0), (Paging::MapsOnce, true, 0)]
    {
        let (rig, [own, other]) = (Rig::paged(paging), [(); 2].map(|()| Queue::stalled()));
        let (manager, asker) = (rig.manager(), if is_own { &own } else { &other });
        let holes = make_holes(&rig, &manager, 4, Some(&own));
        let ptr = asker.allocate(&manager, 4 * PAGE).unwrap();
        rig.device.touch(ptr, 4 * PAGE, Some(&asker.stream)).unwrap();
        assert_eq!(pages(&manager), (12 - moved as usize, moved));

        // Neither address of a page is handed out, or unmapped, before the fence.
        asker.free(&manager, ptr).unwrap();
        manager.trim(0).unwrap();
        let plain = manager.allocate_raw(&0, PAGE, 8).unwrap();
        rig.device.touch(plain, PAGE, None).unwrap();
        assert!(!holes.contains(&plain));
        [own, other].iter().for_each(|queue| queue.stream.resume());
        manager.trim(0).unwrap();
        assert_eq!(pages(&manager).0, 5);
    }
}

#[test]
fn a_moved_page_stays_pending_after_a_plain_free() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::stalled());
    let manager = rig.manager();
    make_holes(&rig, &manager, 2, Some(&queue));
    free(&manager, queue.allocate(&manager, 2 * PAGE).unwrap()).unwrap();
    rig.device.touch(manager.allocate_raw(&0, PAGE, 8).unwrap(), PAGE, None).unwrap();
    assert_eq!((pages(&manager), manager.stats().pending), ((5, 2), 2 * PAGE));
    queue.stream.resume();
}

#[test]
fn a_failure_at_any_step_of_a_move_loses_no_page() {
    use CallKind::*;
    for (paging, step, skipped) in [Paging::MapsTwice, Paging::MapsOnce]
        .into_iter()
        .flat_map(|paging| [Create, Map, Unmap, Zero, Record, Query].map(|step| (paging, step)))
        .flat_map(|(paging, step)| [0, 1].map(|skipped| (paging, step, skipped)))
    {
        println!("{paging:?}, {step:?}, after {skipped}");
        let (rig, queue) = (Rig::paged(paging), Queue::running());
        let manager = rig.builder().zeroed(true).build().unwrap();
        make_holes(&rig, &manager, 4, Some(&queue));
        let seen = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
        let fail = move |call: subpool::testing::Call| match call.kind == step
            && seen.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == skipped
        {
            true => Err(subpool::Error::new(ErrorKind::Provider, "on purpose")),
            false => Ok(()),
        };
        rig.device.intercept(fail.clone());
        queue.stream.intercept(fail);
        if let Ok(ptr) = queue.allocate(&manager, 7 * PAGE) {
            rig.device.touch(ptr, 7 * PAGE, Some(&queue.stream)).unwrap();
            free(&manager, ptr).unwrap();
        }
        // The first may meet the failure.
        let _ = manager.trim(0);
        manager.trim(0).unwrap();
        assert_eq!(pages(&manager).0 * PAGE, rig.device.bytes_held());
        // A fence that fails keeps its memory in quarantine.
        assert!(step == Query || pages(&manager).0 == 4, "{:?}", manager.stats());
    }
}

/// Replaces one of 24 blocks at each step, on a stream that keeps up. The sizes come from `seed`.
fn churn(rig: &Rig, manager: &Manager, queue: &Queue, seed: u64, steps: usize) {
    let (mut random, mut blocks) = (fastrand::Rng::with_seed(seed), Vec::new());
    for _ in 0..steps {
        if blocks.len() == 24 {
            queue.free(manager, blocks.swap_remove(random.usize(..24))).unwrap();
        }
        let size = random.usize(1..64 * MIB) >> random.u32(..6);
        blocks.push(queue.allocate(manager, size.max(1)).unwrap());
        rig.device.touch(blocks[blocks.len() - 1], size.max(1), Some(&queue.stream)).unwrap();
    }
    blocks.into_iter().for_each(|ptr| queue.free(manager, ptr).unwrap());
}

#[test]
fn old_addresses_are_reused() {
    for paging in [Paging::MapsTwice, Paging::MapsOnce] {
        let (rig, queue) = (Rig::paged(paging), Queue::running());
        let manager = rig.manager();
        for round in 0..2000 {
            let blocks = [(); 20].map(|()| queue.allocate(&manager, PAGE).unwrap());
            blocks.iter().step_by(2).for_each(|&ptr| queue.free(&manager, ptr).unwrap());
            queue.cycle(&manager, 10 * PAGE - round * 4096);
            blocks.iter().skip(1).step_by(2).for_each(|&ptr| queue.free(&manager, ptr).unwrap());
        }
        let regions = manager.snapshot().remove(0).regions;
        let addresses: usize = regions.iter().map(|region| region.extent.size).sum();
        assert!(manager.stats().pages_moved as usize * PAGE > 2 * addresses, "{addresses}");
    }
}

/// A manager whose clock is what a driver would take for its calls, and that time so far.
fn on_the_drivers_time(rig: &Rig) -> (Manager, impl Fn() -> Duration + use<>) {
    let (spent, started) = (Arc::<Mutex<Duration>>::default(), Instant::now());
    let (for_device, for_clock) = (spent.clone(), spent.clone());
    rig.device.intercept(move |call| {
        *for_device.lock().unwrap() += call.cost;
        Ok(())
    });
    let manager = rig.builder().clock(move || started + *for_clock.lock().unwrap());
    (manager.build().unwrap(), move || *spent.lock().unwrap())
}

#[test]
fn case_66_a_tight_loop_moves_pages_for_a_bounded_time() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::running());
    let (manager, spent) = on_the_drivers_time(&rig);
    let mut caches = [(); 64].map(|()| queue.allocate(&manager, 16 * KIB).unwrap());
    for step in 2..=4000 {
        for cache in &mut caches {
            let new = queue.allocate(&manager, step * 16 * KIB).unwrap();
            queue.free(&manager, std::mem::replace(cache, new)).unwrap();
        }
    }
    let stats = manager.stats();
    assert!(spent() < Duration::from_millis(1500), "{:?} {stats:?}", spent());
    assert!(stats.peak_reserved < stats.peak_used / 2 * 3, "{stats:?}");
}

#[test]
fn with_no_time_left_pages_move_only_at_the_maximum_size() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::running());
    let (manager, spent) = on_the_drivers_time(&rig);
    (0..).take_while(|_| spent() < Duration::from_millis(1200)).for_each(|seed| {
        churn(&rig, &manager, &queue, seed, 150);
        manager.trim(0).unwrap();
        manager.reset_peaks();
    });
    let _holes = make_holes(&rig, &manager, 10, None);
    let moved = manager.stats().pages_moved;
    manager.set_max_size(20 * PAGE).unwrap();
    let _block = manager.allocate(&0, 10 * PAGE, 8).unwrap();
    assert_eq!(manager.stats().pages_moved - moved, 10);
}

#[test]
fn a_private_pools_pages_move_by_a_second_mapping_until_it_has_a_checkpoint() {
    for (paging, has_checkpoint, expected) in [
        (Paging::MapsTwice, false, (8, 4)),
        (Paging::MapsTwice, true, (12, 0)),
        (Paging::MapsOnce, false, (12, 0)),
    ] {
        let (rig, queue) = (Rig::paged(paging), Queue::running());
        let manager = rig.builder().may_sleep(true).build().unwrap();
        let private = manager.private_pool(&0).unwrap();
        let route = private.route_thread();
        let holes = make_holes(&rig, &manager, 4, Some(&queue));
        let _checkpoint = has_checkpoint.then(|| private.checkpoint());
        let large = queue.allocate(&manager, 4 * PAGE).unwrap();
        assert_eq!(pages(&manager), expected);

        // A graph that has the old addresses can be replayed, whatever happens meanwhile.
        manager.trim(0).unwrap();
        // SAFETY: nothing is touched before the wake.
        unsafe { private.sub_pool().sleep(Contents::Keep) }.unwrap();
        private.sub_pool().wake().unwrap();
        holes.iter().for_each(|&ptr| rig.device.touch(ptr, PAGE, Some(&queue.stream)).unwrap());
        let next = queue.allocate(&manager, PAGE).unwrap();
        assert_eq!(holes.contains(&next), expected.1 == 0);

        let live = manager.snapshot().into_iter().flat_map(|pool| pool.regions);
        for block in live.flat_map(|region| region.blocks) {
            free(&manager, large.with_addr(block.address.try_into().unwrap())).unwrap();
        }
        drop((route, private));
        rig.assert_all_returned();
    }
}

#[test]
fn outputs_that_are_kept_between_large_temporaries_pin_few_pages() {
    for output in [1150 * KIB, 3 * MIB, 5 * MIB] {
        let (manager, mut outputs) = (Rig::virtual_arena().manager(), Vec::new());
        for step in 0..600 {
            let temporary = || manager.allocate(&0, 8 * MIB + step * 256 * KIB, 8).unwrap();
            let _before = temporary();
            outputs.push(manager.allocate(&0, output, 8).unwrap());
            let _after = temporary();
        }
        let stats = manager.stats();
        assert!(stats.peak_reserved < stats.peak_used / 100 * 103, "{output}: {stats:?}");
    }
}

#[test]
fn small_blocks_pin_no_large_hole() {
    let manager = Rig::virtual_arena().manager();
    let pair = |_| [3 * MIB, 100 * KIB].map(|size| manager.allocate(&0, size, 8).unwrap());
    let _small: Vec<_> =
        (0..60).map(pair).collect::<Vec<_>>().into_iter().map(|[_, small]| small).collect();
    manager.trim(0).unwrap();
    assert_eq!(pages(&manager).0, 3);
}

#[test]
#[should_panic = "used twice with no order"]
fn the_simulated_device_notices_a_race_through_two_addresses() {
    use subpool::{PageHandles, Provider, RegionRequest};

    let (device, queue) = (Simulated::new().with_virtual_memory(PAGE), Queue::stalled());
    let base = device.reserve(RegionRequest::new(2 * PAGE, PAGE)).unwrap();
    // SAFETY: the range has two pages, and the device maps twice.
    unsafe { device.map_pages(base, &[device.create_page().unwrap(); 2]) }.unwrap();
    device.touch(base, 8, Some(&queue.stream)).unwrap();
    device.touch(pointer(base.addr().saturating_add(PAGE)), 8, None).unwrap();
}

#[test]
fn a_stream_that_declines_to_record_keeps_its_memory_and_bounded_old_addresses() {
    let (rig, [own, other]) = (Rig::virtual_arena(), [(); 2].map(|()| Queue::running()));
    let manager = rig.manager();
    own.stream.fail(CallKind::Record, usize::MAX, ErrorKind::Unsupported);
    let mut random = fastrand::Rng::with_seed(1);
    let mut blocks = [(); 4].map(|()| own.allocate(&manager, PAGE).unwrap());
    for step in 0..4000 {
        let size = random.usize(1..=5) * PAGE;
        let new = own.allocate(&manager, size).unwrap();
        rig.device.touch(new, size, Some(&own.stream)).unwrap();
        own.free(&manager, std::mem::replace(&mut blocks[step % 4], new)).unwrap();
    }
    let (reserved, moved) = pages(&manager);
    assert!((1..=17 * reserved).contains(&(moved as usize)), "{moved} moves for {reserved} pages");

    blocks.into_iter().for_each(|ptr| own.free(&manager, ptr).unwrap());
    other.cycle(&manager, 4 * PAGE);
    assert_eq!(pages(&manager), (reserved + 4, moved));
    own.stream.intercept(|_| Ok(()));
    assert!(manager.close().is_clean());
    rig.assert_all_returned();
}
