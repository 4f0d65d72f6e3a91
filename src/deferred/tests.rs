use std::sync::Weak;

use super::lane::Wanted;
use super::owner::{DeferredFrees, Reach};
use crate::backing::Backing;
use crate::map::BlockRef;
use crate::order::{Event, Listener, Ticket, Tickets, Timeline};
use crate::testing::{Simulated, SimulatedStream};
use crate::{Error, StreamHandle};

struct Nobody;

impl Listener for Nobody {
    fn notify(&self, _: &Timeline, _: Event) -> Result<(), Error> {
        Ok(())
    }
}

fn deferred(blocks: usize) -> (DeferredFrees, Vec<BlockRef>) {
    let backing = Backing::alone(Simulated::new(), usize::MAX);
    let blocks = backing.lone_slab(64, blocks).blocks().collect();
    (DeferredFrees::new(backing, Weak::<Nobody>::new()), blocks)
}

fn stalled() -> (SimulatedStream, StreamHandle) {
    let stream = SimulatedStream::new();
    stream.stall();
    (stream.clone(), StreamHandle::register(stream))
}

#[test]
fn a_block_is_lent_to_its_own_stream_and_waits_for_everyone_else() {
    let ((deferred, blocks), (stream, own), (_, other)) = (deferred(2), stalled(), stalled());
    [&own, &other].into_iter().for_each(|stream| _ = deferred.admit(&stream.timeline).unwrap());
    for &block in &blocks {
        deferred.put_off(&own.timeline, (block, own.timeline.epoch_now()));
    }
    let lend = |to: &StreamHandle| deferred.lane_of(&to.timeline).lend(Wanted::OfSlab(0));
    assert_eq!([&other, &own].map(|to| lend(to).map(BlockRef::index)), [None, Some(1)]);
    assert_eq!((deferred.bytes().pending, deferred.check_invariants()), (64, Ok(())));

    assert!(deferred.take_complete(Reach::All).0.is_empty());
    stream.resume();
    assert_eq!(deferred.take_complete(Reach::Nearby(None)).0.len(), 1);
}

#[test]
fn a_nearby_look_passes_once_over_a_short_lane_that_another_thread_has_used() {
    for (count, expected) in [(100, [0, 99]), (5000, [4999, 0])] {
        let ((deferred, blocks), handle) =
            (deferred(count), StreamHandle::register(SimulatedStream::new()));
        let stream = &handle.timeline;
        deferred.admit(stream).unwrap();
        blocks.iter().for_each(|&block| deferred.put_off(stream, (block, stream.epoch_now())));
        crate::sync::thread::claim_slot();
        let lend = || deferred.lane_of(stream).lend(Wanted::OfSlab(0)).is_some();
        assert!(std::thread::scope(|scope| scope.spawn(lend).join().unwrap()));
        assert_eq!([(); 2].map(|()| deferred.take_complete(Reach::Nearby(None)).0.len()), expected);
    }
}

#[test]
fn held_blocks_that_are_not_ready_are_asked_about_ever_less_often() {
    let ((deferred, blocks), (stream, _handle)) = (deferred(1000), stalled());
    let queries = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = queries.clone();
    stream.intercept(move |_| {
        counter.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Ok(())
    });
    for block in blocks {
        deferred.hold(block, Tickets::from_iter([Ticket::for_fence(Box::new(stream.submit()))]));
        assert!(deferred.take_complete(Reach::Due).0.is_empty());
    }
    assert!(queries.load(std::sync::atomic::Ordering::Relaxed) < 10 * 1000);
    stream.resume();
    assert_eq!(deferred.take_complete(Reach::All).0.len(), 1000);
}
