use std::sync::{Arc, Weak};

use super::bins::EmptySlabs;
use super::cache::Cache;
use super::classes::Classes;
use super::owner::ThreadCaches;
use crate::backing::Backing;
use crate::contract::strategy::Plan;
use crate::map::{BlockRef, SpanRef};
use crate::sync::thread::{self, ThreadExit};
use crate::testing::Simulated;

const BLOCK: usize = 32 << 10;

struct Nobody;

impl ThreadExit for Nobody {
    fn on_thread_exit(&self, _: usize) {}
}

/// Caches with one class, of two blocks to a slab.
fn caches() -> (ThreadCaches, Arc<Backing>) {
    let backing = Backing::alone(Simulated::new(), usize::MAX);
    let classes = Classes::new(&Plan::new().with_class(BLOCK, 2 * BLOCK)).unwrap();
    (ThreadCaches::new(classes, backing.clone(), Weak::<Nobody>::new()), backing)
}

/// Gives this thread a new slab, and takes `N` blocks of it out as if they had been freed.
fn install<const N: usize>(caches: &ThreadCaches, backing: &Backing) -> (SpanRef, [BlockRef; N]) {
    let (slab, mut cache) = (backing.lone_slab(BLOCK, 2), caches.attach().unwrap().lock());
    cache.install(slab, 0, |_| true);
    (slab, [(); N].map(|()| cache.allocate(0).filter(|block| block.claim_own()).unwrap()))
}

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn a_drain_finds_blocks_that_are_on_their_way_to_an_idle_owner() {
    let (caches, backing) = caches();
    let (slab, blocks) = install::<2>(&caches, &backing);
    elsewhere(|| blocks.map(|block| caches.attach().unwrap().lock().send(block).is_some()));
    assert!(caches.drain()[..] == [slab] && caches.drain().is_empty());
    assert_eq!(caches.check_invariants(), Ok(()));
}

#[test]
fn a_class_keeps_one_empty_slab() {
    let (caches, backing) = caches();
    let slabs = [(); 2].map(|()| install::<2>(&caches, &backing));
    let mut empty = EmptySlabs::new();
    for (slab, blocks) in slabs {
        // SAFETY: the blocks are ours.
        let mut owner = unsafe { Cache::lock_owner(slab) };
        assert_eq!(blocks.map(|block| owner.push(block)), [false, true]);
        owner.on_empty(slab, &mut empty);
    }
    assert!(empty[..] == [slabs[1].0] && caches.drain()[..] == [slabs[0].0]);
}

#[test]
fn a_slab_is_adopted_from_a_running_thread_only_in_a_shortage() {
    for has_ended in [false, true] {
        let (caches, backing) = caches();
        let own = caches.attach().unwrap();
        let slab = elsewhere(|| {
            let (slab, _) = install::<1>(&caches, &backing);
            assert!(!has_ended || caches.detach(thread::slot()).is_empty());
            slab
        });
        let refill = |from_anyone| caches.refill(own, 0, from_anyone, &mut EmptySlabs::new());
        assert_eq!([refill(false).is_some(), refill(true).is_some()], [has_ended, !has_ended]);
        assert!(own.lock().owns(slab));
        assert_eq!(caches.check_invariants(), Ok(()));
    }
}
