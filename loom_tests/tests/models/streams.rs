//! Memory that a stream has freed stays put until its work is done. The rig checks that.

use loom::cell::UnsafeCell;
use subpool::Fence;
use subpool::placement::PAGE;

use crate::rig::{HALF, Queue, Rig, Thread, check, check_long, pointer};

/// The other thread records a fence to get at the first block. That fence must not count for the
/// second, whose work may be queued behind it.
#[test]
fn pending_free_against_reuse() {
    check(|| {
        let (rig, queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        let [first, second] = rig.allocate_many(HALF);
        rig.use_and_free_on(first, &queue);
        let (theirs, ()) = other.race(
            || rig.allocate(HALF),
            || {
                queue.stall();
                rig.use_and_free_on(second, &queue);
            },
        );
        let [third, fourth] = rig.allocate_many(HALF);
        assert!(rig.manager.stats().pending >= HALF);
        queue.resume();
        rig.finish([theirs, third, fourth]);
    });
}

#[test]
fn pending_free_against_trim() {
    check(|| {
        let (rig, queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        let block = rig.allocate(PAGE);
        queue.stall();
        other.race(|| rig.manager.trim(0).unwrap(), || rig.use_and_free_on(block, &queue));
        assert_eq!((rig.manager.stats().pending, rig.device.bytes_held()), (PAGE, PAGE));
        queue.resume();
        rig.finish([]);
    });
}

/// The trim wants a fence from a stream that is going. The last fence still completes the free.
#[test]
fn pending_free_against_retirement() {
    check(|| {
        let (rig, mut queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        queue.stall();
        rig.use_and_free_on(rig.allocate(PAGE), &queue);
        other.race(|| rig.manager.trim(0).unwrap(), || queue.destroy());
        assert_eq!(queue.late_calls(), 0, "a retired stream was called");
        assert_eq!((rig.manager.stats().pending, rig.device.bytes_held()), (PAGE, PAGE));
        queue.resume();
        rig.finish([]);
    });
}

/// The second stream gets the block only if its free has not come yet, or behind a wait.
#[test]
fn pending_free_against_another_stream() {
    check(|| {
        let (rig, other) = (Rig::with(|settings| settings.device_waits(true)), Thread::spawn());
        let [first, second] = [(); 2].map(|()| Queue::new());
        let block = rig.allocate_on(PAGE, &first);
        first.stall();
        let (theirs, ()) =
            other.race(|| rig.allocate_on(PAGE, &second), || rig.use_and_free_on(block, &first));
        assert_eq!(second.stream().waits(), usize::from(theirs == block));
        first.resume();
        rig.finish([theirs]);
    });
}

/// The free reads the second stream's epoch, which then completes; only after that does the stream
/// wait for the first. That wait is no cover for the block.
#[test]
fn pending_free_against_a_later_device_wait() {
    check_long(|| {
        let (rig, other) = (Rig::with(|settings| settings.device_waits(true)), Thread::spawn());
        let [first, second] = [(); 2].map(|()| Queue::new());
        first.stall();
        for size in [2 * PAGE, PAGE] {
            rig.use_and_free_on(rig.allocate_on(size, &first), &first);
        }
        let block = rig.allocate_on(PAGE, &first);
        let wait = || {
            second.handle().synchronize().unwrap();
            rig.allocate_on(2 * PAGE, &second)
        };
        let (theirs, ()) = other.race(wait, || rig.use_and_free_on(block, &second));
        let plain = rig.allocate(PAGE);
        assert_ne!(plain, block);
        first.resume();
        rig.finish([theirs, plain]);
    });
}

/// One of the two fences is complete.
#[test]
fn free_after_against_trim() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let ([running, stalled], block) = ([(); 2].map(|()| Queue::new()), rig.allocate(PAGE));
        stalled.stall();
        let work = [running.submit(), stalled.submit()];
        rig.memory.give_up(block, Some(work[1].clone()));
        let fences = work.map(|work| Box::new(work) as Box<dyn Fence>);
        // SAFETY: the block is ours, and the fences cover its work.
        let free = || unsafe { rig.manager.free_after(pointer(block), fences) }.unwrap();
        other.race(|| rig.manager.trim(0).unwrap(), free);
        assert_eq!((rig.manager.stats().pending, rig.device.bytes_held()), (PAGE, PAGE));
        stalled.resume();
        rig.finish([]);
    });
}

/// A thread that gets the block without asking the driver still comes after the work on it.
#[test]
fn completion_against_reuse() {
    struct Contents(UnsafeCell<u8>);
    // SAFETY: loom checks each use of the cell.
    unsafe impl Sync for Contents {}

    check(|| {
        let (rig, queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        let (block, contents) = (rig.allocate(PAGE), &Contents(UnsafeCell::new(0)));
        // SAFETY: as above.
        let write = move |byte| contents.0.with_mut(|cell| unsafe { cell.write(byte) });
        queue.stall();
        rig.use_and_free_on(block, &queue);
        let run_work = || {
            write(1);
            queue.resume();
            queue.handle().synchronize().unwrap();
        };
        let reuse = || {
            let (calls, new) = (rig.device.allocations(), rig.allocate(PAGE));
            if rig.device.allocations() == calls {
                write(2);
            }
            new
        };
        let ((), new) = other.race(run_work, reuse);
        rig.finish([new]);
    });
}
