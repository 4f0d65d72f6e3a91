//! Thread caches, their locks, and the blocks that other threads send back to them.

use subpool::ErrorKind;
use subpool::placement::PAGE;

use crate::rig::{Address, EIGHTH, HALF, QUARTER, Rig, Thread, check, check_long, pointer};

/// A thread with no cache frees under the owner's lock.
#[test]
fn local_free_against_remote_free() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [ours, theirs] = rig.allocate_many(HALF);
        other.race(|| rig.free(theirs), || rig.free(ours));
        let again: [_; 2] = rig.allocate_many(HALF);
        assert_eq!(rig.device.allocations(), 1, "a block did not get back to its slab");
        rig.finish(again);
    });
}

/// A batch joins one that is already waiting, while the owner takes the list.
#[test]
fn refill_against_batched_free() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [first, second, third, kept] = rig.allocate_many(QUARTER);
        let [spacer, last] = rig.allocate_many(HALF);
        // A block of another slab sends the batch before it.
        other.run(|| {
            rig.attach_cache();
            rig.free_all([first, spacer]);
        });
        let ((), refilled) =
            other.race(|| rig.free_all([second, third, last]), || rig.allocate(QUARTER));
        assert!([first, second, third].contains(&refilled));
        rig.finish([kept, refilled]);
    });
}

/// Both want the slab that the inbox's blocks leave empty.
#[test]
fn refill_against_drain() {
    check_long(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let blocks: [_; 2] = rig.allocate_many(HALF);
        other.run(|| {
            rig.attach_cache();
            rig.free_all(blocks);
        });
        let ((), block) = other.race(|| rig.manager.maintain().unwrap(), || rig.allocate(HALF));
        assert_eq!(rig.manager.stats().used, HALF);
        rig.finish([block]);
    });
}

#[test]
fn two_frees_of_one_pointer() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [block, kept] = rig.allocate_many(HALF);
        rig.memory.give_up(block, None);
        // SAFETY: nothing is allocated during the race, so the address is not handed out again.
        let free = || unsafe { rig.manager.free(pointer(block)) }.err().map(|error| error.kind());
        let (theirs, ours) = other.race(free, free);
        assert_eq!(theirs.xor(ours), Some(ErrorKind::InvalidPointer), "exactly one must fail");
        rig.finish([kept]);
    });
}

/// The owner's cache is biased to it, so it enters with no atomic swap while `stats` breaks in.
#[test]
fn revoking_a_bias_against_its_holder() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [first, kept] = rig.allocate_many(QUARTER);
        let (used, second) = other.race(
            || rig.manager.stats().used,
            || {
                rig.free(first);
                rig.allocate(QUARTER)
            },
        );
        assert!([QUARTER, 2 * QUARTER].contains(&used), "{used} bytes were never in use");
        rig.finish([kept, second]);
    });
}

/// There is room for one slab, so a second thread has to take it from its idle owner.
#[test]
fn adoption_against_remote_free() {
    check(|| {
        let rig = Rig::with(|settings| settings.max_size(PAGE));
        let (owner, other) = (Thread::spawn(), Thread::spawn());
        let [freed, second, third] = owner.run(|| rig.allocate_many(QUARTER));
        let (adopted, ()) = other.race(|| rig.allocate(QUARTER), || rig.free(freed));
        subpool::testing::check_invariants(&rig.manager);
        let last = other.run(|| rig.allocate(QUARTER));
        rig.finish([second, third, adopted, last]);
    });
}

/// A batch is sent to the slab's former owner, which must pass it on.
#[test]
fn adoption_against_a_batch_on_its_way() {
    check(|| {
        let rig = Rig::with(|settings| settings.max_size(2 * PAGE));
        let (owner, other) = (Thread::spawn(), Thread::spawn());
        let [sent, second, third] = owner.run(|| rig.allocate_many(QUARTER));
        let small = other.run(|| rig.allocate(EIGHTH));
        other.run(|| rig.free(sent));
        let ((), adopted) =
            other.race(|| rig.manager.maintain().unwrap(), || rig.allocate(QUARTER));
        rig.manager.maintain().unwrap();
        rig.finish([second, third, small, adopted]);
    });
}

/// Each locks both caches.
#[test]
fn two_threads_adopt_from_each_other() {
    check_long(|| {
        let (rig, other) = (Rig::with(|settings| settings.max_size(2 * PAGE)), Thread::spawn());
        let (half, quarter) = (other.run(|| rig.allocate(HALF)), rig.allocate(QUARTER));
        let (theirs, ours) = other.race(|| rig.allocate(QUARTER), || rig.allocate(HALF));
        rig.finish([half, quarter, theirs, ours]);
    });
}

/// The slab is empty when it is adopted, and the adopter's class has a free block again meanwhile.
#[test]
fn adoption_of_an_empty_slab_against_remote_free() {
    check_long(|| {
        let rig = Rig::with(|settings| settings.max_size(2 * PAGE));
        let (owner, other) = (Thread::spawn(), Thread::spawn());
        let [freed, kept] = rig.allocate_many(HALF);
        owner.run(|| rig.free(rig.allocate(HALF)));
        let ((), block) = other.race(|| rig.free(freed), || rig.allocate(HALF));
        rig.finish([kept, block]);
    });
}

/// Frees a block, so that this thread's cache is biased to it and its next free takes the fast path.
fn warmed_up(rig: &Rig) -> [Address; 2] {
    let [first, second, kept] = rig.allocate_many(QUARTER);
    rig.free(first);
    [second, kept]
}

#[test]
fn fast_free_against_a_drain() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [block, kept] = warmed_up(&rig);
        let (used, ()) = other.race(|| rig.manager.stats().used, || rig.free(block));
        assert!([QUARTER, 2 * QUARTER].contains(&used), "{used} bytes were never in use");
        rig.finish([kept]);
    });
}

/// Between them they empty the slab, which one of them must notice.
#[test]
fn fast_free_against_a_remote_free() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let [ours, theirs] = warmed_up(&rig);
        other.race(|| rig.free(theirs), || rig.free(ours));
        rig.finish([]);
    });
}

/// The first free biases the owner's cache to this thread, and the owner drains it as it ends.
#[test]
fn fast_free_against_the_end_of_the_owner() {
    check(|| {
        let (rig, owner) = (Rig::new(), Thread::spawn());
        let [first, second, kept] = owner.run(|| rig.allocate_many(QUARTER));
        rig.free(first);
        owner.race_to_exit(|| rig.free(second));
        rig.finish([kept]);
    });
}
