//! Blocks that grow and shrink at a fixed address.

use std::ops::Range;

use subpool::testing::{CallKind, Paging, check_invariants};
use subpool::{Contents, ErrorKind, Growable};

use crate::common::*;

const PAGE: usize = 2 * MIB;

fn pages(range: Range<usize>) -> Range<usize> {
    range.start * PAGE..range.end * PAGE
}

fn touch(rig: &Rig, block: &Growable, range: Range<usize>, queue: Option<&Queue>) {
    let start = block.as_non_null().map_addr(|base| base.saturating_add(range.start));
    rig.device.touch(start, range.len(), queue.map(|queue| &queue.stream)).unwrap();
}

/// Used, pending and reserved.
fn counts(manager: &Manager) -> [usize; 3] {
    check_invariants(manager);
    let stats = manager.stats();
    [stats.used, stats.pending, stats.reserved].map(|bytes| bytes / PAGE)
}

#[test]
fn it_has_memory_where_it_is_committed_under_every_strategy() {
    for rig in Rig::all() {
        let rig = Rig { device: rig.device.with_virtual_memory(PAGE), ..rig };
        let manager = rig.manager();
        let mut block = manager.growable(&3, 100 * GIB + 1).unwrap();
        assert_eq!((block.capacity(), counts(&manager)), (100 * GIB + 4096, [0; 3]));
        for range in [0..2, 5000..5003, 1..4] {
            block.commit(pages(range.clone()), None).unwrap();
            touch(&rig, &block, pages(range), None);
        }
        assert_eq!((block.committed(), counts(&manager)), (7 * PAGE, [7, 0, 7]));
        let found = manager.registry().lookup(block.as_ptr().wrapping_add(5000 * PAGE)).unwrap();
        assert_eq!((found.base(), found.size()), (block.as_non_null(), block.capacity()));
        assert_eq!((found.key(), found.is_imported()), (Some(&3_u32), false));
        assert_eq!(kind(free(&manager, block.as_non_null())), Some(ErrorKind::InvalidPointer));

        block.decommit(pages(1..3), None).unwrap();
        manager.trim(0).unwrap();
        [0..1, 3..4].into_iter().for_each(|range| touch(&rig, &block, pages(range), None));
        assert_eq!(counts(&manager), [5, 0, 5]);
        assert_eq!(manager.clone().close().leaks.len(), 3);
        let base = block.as_ptr();
        drop(block);
        assert!(manager.registry().lookup(base).is_none());
        rig.assert_all_returned();
    }
}

#[test]
fn a_commit_rounds_outwards_and_a_decommit_inwards() {
    let manager = Rig::virtual_arena().manager();
    let mut block = manager.growable(&0, MIB).unwrap();
    block.commit(4095..8193, None).and_then(|()| block.commit(20_000..20_000, None)).unwrap();
    assert_eq!(block.committed(), 3 * 4096);
    block.decommit(1..12_287, None).unwrap();
    assert_eq!(block.committed(), 2 * 4096);
}

#[test]
fn what_cannot_be_is_refused() {
    let manager = Rig::virtual_arena().manager();
    for capacity in [0, usize::MAX] {
        assert_eq!(kind(manager.growable(&0, capacity)), Some(ErrorKind::InvalidSize));
    }
    let mut block = manager.growable(&0, MIB).unwrap();
    for range in [0..MIB + 1, Range { start: 2, end: 1 }, usize::MAX..usize::MAX] {
        assert_eq!(kind(block.commit(range.clone(), None)), Some(ErrorKind::InvalidSize));
        assert_eq!(kind(block.decommit(range, None)), Some(ErrorKind::InvalidSize));
    }
    let private = manager.private_pool(&0).unwrap();
    assert_eq!(kind(private.sub_pool().growable(MIB)), Some(ErrorKind::Unsupported));
    let plain = Rig::new(subpool::strategies::ArenaConfig::default()).manager();
    assert_eq!(kind(plain.growable(&0, MIB)), Some(ErrorKind::Unsupported));
}

#[test]
fn idle_pages_go_to_it_and_come_back_from_it() {
    for paging in [Paging::MapsTwice, Paging::MapsOnce, Paging::Plain] {
        let rig = Rig::paged(paging);
        let manager = rig.manager();
        drop(manager.allocate(&0, 10 * PAGE, 8).unwrap());
        let mut block = manager.growable(&0, GIB).unwrap();
        block.commit(pages(0..8), None).unwrap();
        assert_eq!(counts(&manager), [8, 0, 10], "{paging:?}");
        if paging != Paging::Plain {
            block.decommit(pages(0..8), None).unwrap();
            let _all = manager.allocate(&0, 10 * PAGE, 8).unwrap();
            assert_eq!((counts(&manager), rig.device.allocations()), ([10, 0, 10], 10));
        }
    }
}

#[test]
fn a_range_that_a_stream_has_decommitted_is_its_own_until_a_fence() {
    let (rig, [own, other]) = (Rig::virtual_arena(), [(); 2].map(|()| Queue::stalled()));
    let manager = rig.manager();
    let mut block = manager.growable(&0, GIB).unwrap();
    for queue in [&own, &own, &other] {
        block.commit(pages(0..4), Some(&queue.handle)).unwrap();
        touch(&rig, &block, pages(0..4), Some(queue));
        block.decommit(pages(0..4), Some(&queue.handle)).unwrap();
        manager.trim(0).unwrap();
        assert_eq!((counts(&manager), rig.device.allocations()), ([0, 4, 4], 4));
    }
    let elsewhere = other.allocate(&manager, 4 * PAGE).unwrap();
    assert_eq!(manager.stats().pages_moved, 0);
    free(&manager, elsewhere).unwrap();
    drop(block);
    [own, other].iter().for_each(|queue| queue.stream.resume());
    manager.trim(0).unwrap();
    rig.assert_all_returned();
}

#[test]
fn a_commit_with_no_stream_waits_for_the_stream_that_had_the_range() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::stalled());
    let manager = rig.manager();
    let mut block = manager.growable(&0, GIB).unwrap();
    block.commit(pages(0..2), None).unwrap();
    touch(&rig, &block, pages(0..2), Some(&queue));
    block.decommit(pages(0..2), Some(&queue.handle)).unwrap();
    let (asked, was_asked) = std::sync::mpsc::channel();
    queue.stream.intercept(move |call| Ok(_ = asked.send(call.kind)));
    std::thread::scope(|scope| {
        let committer = scope.spawn(|| {
            block.commit(pages(1..3), None).unwrap();
            touch(&rig, &block, pages(1..3), None);
        });
        was_asked.iter().filter(|&kind| kind == CallKind::Query).take(2).for_each(drop);
        assert!(!committer.is_finished());
        queue.stream.resume();
    });
}

#[test]
fn a_commit_that_fails_changes_nothing() {
    for step in [CallKind::Create, CallKind::Map, CallKind::Zero] {
        let rig = Rig::virtual_arena();
        let manager = rig.builder().zeroed(true).max_size(12 * PAGE).build().unwrap();
        let mut block = manager.growable(&0, GIB).unwrap();
        block.commit(pages(2..4), None).unwrap();
        rig.device.fail(step, 1, ErrorKind::Provider);
        assert_eq!(kind(block.commit(pages(0..8), None)), Some(ErrorKind::Provider));
        let error = block.commit(pages(0..13), None).unwrap_err();
        assert_eq!(error.shortage().map(|shortage| shortage.size), Some(11 * PAGE), "{error}");
        assert_eq!((block.committed(), counts(&manager)), (2 * PAGE, [2, 0, 2]));
        block.commit(pages(0..12), None).unwrap();
    }
}

#[test]
fn it_takes_part_in_a_shortage_from_both_sides() {
    let rig = Rig::virtual_arena().with_capacity(10 * PAGE);
    let manager = rig.manager();
    drop(manager.allocate(&1, 10 * PAGE, 8).unwrap());
    let mut block = manager.growable(&0, GIB).unwrap();
    block.commit(pages(0..10), None).unwrap();
    assert_eq!(kind(manager.allocate(&1, PAGE, 8)), Some(ErrorKind::OutOfMemory));
    block.decommit(pages(4..10), None).unwrap();
    drop(manager.allocate(&1, 6 * PAGE, 8).unwrap());
}

#[test]
fn it_sleeps_with_its_sub_pool() {
    let rig = Rig::virtual_arena();
    let manager = rig.builder().may_sleep(true).build().unwrap();
    let (pool, mut block) = (manager.sub_pool(&0).unwrap(), manager.growable(&0, GIB).unwrap());
    block.commit(pages(0..6), None).unwrap();
    // SAFETY: nothing is touched before the wake.
    unsafe { pool.sleep(Contents::Keep) }.unwrap();
    assert_eq!(rig.device.bytes_held(), 0);
    assert_eq!(kind(block.commit(pages(0..7), None)), Some(ErrorKind::Asleep));
    block.decommit(pages(0..2), None).and_then(|()| pool.wake()).unwrap();
    touch(&rig, &block, pages(2..6), None);
    assert_eq!(counts(&manager), [4, 0, 4]);
}
