//! Private pools, sleep, exports and the shortage callback.

use subpool::placement::PAGE;
use subpool::testing::hold_as_export;
use subpool::{Contents, ErrorKind};

use crate::rig::{BIG, HALF, KEY, PagedRig, Queue, Rig, Thread, check, check_long, pointer};

/// Whichever comes last returns the memory.
#[test]
fn last_release_against_last_free() {
    check(|| {
        let (rig, other) = (Rig::new(), Thread::spawn());
        let private = rig.manager.private_pool(&KEY).unwrap();
        let route = private.route_thread();
        let block = rig.allocate(PAGE);
        drop(route);
        other.race(|| drop(private), || rig.free(block));
        assert_eq!(rig.manager.stats().reserved, 0);
        rig.finish([]);
    });
}

/// The trim records its fence before the capture begins, or not at all.
#[test]
fn capture_against_trim() {
    check_long(|| {
        let (rig, queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        let private = rig.manager.private_pool(&KEY).unwrap();
        rig.use_and_free_on(rig.allocate_on(HALF, &queue), &queue);
        let begin = || (private.capture(queue.handle()).unwrap(), queue.stream().fences_recorded());
        let ((), (capture, fences)) = other.race(|| rig.manager.trim(0).unwrap(), begin);
        rig.use_and_free_on(rig.allocate_on(HALF, &queue), &queue);
        assert!(queue.handle().synchronize().is_err());
        assert_eq!(queue.stream().fences_recorded(), fences);
        drop((capture, private));
        rig.finish([]);
    });
}

/// The same for a caller that is in no manager.
#[test]
fn capture_against_a_fence() {
    check(|| {
        let (rig, queue, other) = (Rig::new(), Queue::new(), Thread::spawn());
        let private = rig.manager.private_pool(&KEY).unwrap();
        let begin = || (private.capture(queue.handle()).unwrap(), queue.stream().fences_recorded());
        let ((), (capture, fences)) = other.race(|| drop(queue.handle().record()), begin);
        assert_eq!(queue.stream().fences_recorded(), fences);
        drop((capture, private));
        rig.finish([]);
    });
}

/// The trim releases a page that has memory, or one that has none.
#[test]
fn sleep_against_free_and_trim() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let [freed, kept] = [(); 2].map(|()| rig.allocate(BIG, None));
        let release = || {
            rig.free(freed, None);
            rig.manager.trim(0).unwrap();
        };
        // SAFETY: no block is used before the wake.
        other.race(release, || unsafe { rig.pool.sleep(Contents::Discard) }.unwrap());
        assert_eq!((rig.manager.stats().reserved, rig.device.bytes_held()), (0, 0));
        rig.pool.wake().unwrap();
        rig.device.touch(pointer(kept), BIG, None).unwrap();
        rig.finish([kept]);
    });
}

/// A block is refused until its page is back.
#[test]
fn wake_against_allocation() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let kept = rig.allocate(PAGE, None);
        // SAFETY: no block is used before the wake.
        unsafe { rig.pool.sleep(Contents::Discard) }.unwrap();
        let allocate = || match rig.pool.allocate(PAGE, 8) {
            Ok(block) => rig.device.touch(block.as_non_null(), PAGE, None).unwrap(),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Asleep),
        };
        other.race(allocate, || rig.pool.wake().unwrap());
        rig.finish([kept]);
    });
}

/// The block comes back once both have happened, and not before.
#[test]
fn end_of_an_export_against_free() {
    check_long(|| {
        let (rig, other) = (Rig::with(|settings| settings.max_size(PAGE)), Thread::spawn());
        let [exported, held] = rig.allocate_many(HALF);
        let [ending, lasting] = [exported, held].map(|block| {
            // SAFETY: the block is ours.
            unsafe { hold_as_export(rig.manager.registry(), pointer(block)) }.unwrap()
        });
        rig.free(held);
        other.race(|| drop(ending), || rig.free(exported));
        assert_eq!(rig.allocate(HALF), exported);
        assert!(rig.try_allocate(KEY, HALF).is_err());
        drop(lasting);
        rig.finish([exported]);
    });
}

/// Two requests that are short at once each get their own call, in which they free what they need.
#[test]
fn two_shortage_callbacks() {
    check_long(|| {
        let spare = std::sync::Arc::new(loom::sync::Mutex::new(Vec::<subpool::Block>::new()));
        let (theirs, other) = (spare.clone(), Thread::spawn());
        let rig = Rig::with(|settings| {
            settings.max_size(2 * PAGE).on_shortage(move |_, shortage| {
                let block = theirs.lock().unwrap().pop();
                drop(block);
                loom::thread::yield_now();
                shortage.retries < 8
            })
        });
        let blocks = [(); 2].map(|()| rig.manager.allocate(&KEY, PAGE, 8).unwrap());
        spare.lock().unwrap().extend(blocks);
        let (first, second) = other.race(|| rig.allocate(PAGE), || rig.allocate(PAGE));
        rig.finish([first, second]);
    });
}

fn sleep(pool: &subpool::SubPoolHandle) -> Result<(), subpool::Error> {
    // SAFETY: the models use a block only while its pool says that it is awake.
    unsafe { pool.sleep(Contents::Discard) }
}

/// Whichever comes last counts, and the pool says which it was.
#[test]
fn sleep_against_wake() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let kept = rig.allocate(BIG, None);
        sleep(&rig.pool).unwrap();
        other.race(|| sleep(&rig.pool).unwrap(), || rig.pool.wake().unwrap());
        assert_eq!(rig.device.bytes_held(), if rig.pool.is_asleep() { 0 } else { BIG });
        rig.pool.wake().unwrap();
        rig.device.touch(pointer(kept), BIG, None).unwrap();
        rig.finish([kept]);
    });
}

/// A page is mapped before the sleep, and goes with it, or not at all.
#[test]
fn sleep_against_growth() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let allocate = || rig.pool.allocate_raw(BIG, 8).ok().map(|ptr| ptr.addr());
        let ((), block) = other.race(|| sleep(&rig.pool).unwrap(), allocate);
        assert_eq!(rig.device.bytes_held(), 0);
        rig.pool.wake().unwrap();
        rig.finish(block);
    });
}

/// A removal that succeeds has come first, so the key then leads to a pool that is awake.
#[test]
fn sleep_against_remove() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let kept = rig.allocate(BIG, None);
        let remove = || (rig.pool.is_asleep(), rig.manager.remove(&()).is_ok());
        let ((was_asleep, is_removed), ()) = other.race(remove, || sleep(&rig.pool).unwrap());
        assert!(!(was_asleep && is_removed));
        assert_eq!(rig.manager.sub_pool(&()).unwrap().is_asleep(), !is_removed);
        rig.pool.wake().unwrap();
        rig.finish([kept]);
    });
}

/// Exactly one of them is refused.
#[test]
fn sleep_against_export() {
    check_long(|| {
        let (rig, other) = (PagedRig::that_may_sleep(), Thread::spawn());
        let kept = rig.allocate(BIG, None);
        // SAFETY: the block is ours.
        let export = || unsafe { hold_as_export(rig.manager.registry(), pointer(kept)) }.ok();
        let (export, slept) = other.race(export, || sleep(&rig.pool).is_ok());
        assert_ne!(export.is_some(), slept);
        drop(export);
        rig.pool.wake().unwrap();
        rig.finish([kept]);
    });
}

/// No page goes once the capture has begun.
#[test]
fn sleep_against_capture() {
    check_long(|| {
        let (rig, queue, other) = (PagedRig::that_may_sleep(), Queue::new(), Thread::spawn());
        let (kept, private) = (rig.allocate(BIG, None), rig.manager.private_pool(&()).unwrap());
        // Loom sees the counter, and would not try this in the middle of a change that only the device knows of.
        let begin = || (private.capture(queue.handle()).unwrap(), rig.pool.stats().reserved);
        let ((capture, held), slept) = other.race(begin, || sleep(&rig.pool).is_ok());
        assert_eq!([held, rig.device.bytes_held()], [if slept { 0 } else { BIG }; 2]);
        drop((capture, private));
        rig.pool.wake().unwrap();
        rig.finish([kept]);
    });
}
