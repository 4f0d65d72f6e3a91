//! The one thread that does the chores which users have asked for.
//!
//! It runs only while there are chores. It stops before the process ends or the library is unloaded,
//! so it never calls a driver that is shutting down. It is outside what loom models, as is time.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::helpers::lock_std as lock;
use super::process;

static CHORES: Mutex<Chores> =
    Mutex::new(Chores { slots: Vec::new(), worker: None, has_exited: false });
/// Held while chores run, so that a fork finds none of their locks taken.
static ROUND: Mutex<()> = Mutex::new(());
static REGISTERED: Once = Once::new();

type Held = (MutexGuard<'static, ()>, MutexGuard<'static, Chores>);
thread_local!(static FORKING: Cell<Option<Held>> = const { Cell::new(None) });
thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

struct Slot {
    /// Locked while it runs.
    work: Mutex<Box<dyn FnMut() + Send>>,
    has_ended: AtomicBool,
}

struct Chores {
    slots: Vec<Arc<Slot>>,
    worker: Option<Worker>,
    /// A destructor that runs after our exit handler must not start the thread again.
    has_exited: bool,
}

struct Worker {
    /// The thread ends when this is dropped, which it does itself when it has no chores.
    keep_going: Option<Sender<()>>,
    thread: JoinHandle<()>,
}

/// Work that is done again and again.
pub(crate) struct Chore(Arc<Slot>);

impl Chore {
    pub(crate) const PAUSE: Duration = Duration::from_secs(1);

    /// Repeats `work` until it is cancelled, or panics. If no thread can be had, the next chore tries again.
    pub(crate) fn start(work: impl FnMut() + Send + 'static) -> Self {
        let slot = Arc::new(Slot { work: Mutex::new(Box::new(work)), has_ended: false.into() });
        if cfg!(any(loom, miri)) {
            return Self(slot);
        }
        REGISTERED.call_once(|| {
            process::on_exit(at_exit);
            process::on_fork([before_fork, in_parent, in_child]);
        });
        let mut chores = lock(&CHORES);
        chores.slots.push(slot.clone());
        let has_ended = chores.worker.as_ref().is_none_or(|worker| worker.keep_going.is_none());
        if has_ended && !chores.has_exited {
            let ended = std::mem::replace(&mut chores.worker, Worker::start());
            drop(chores);
            ended.into_iter().for_each(Worker::stop);
        }
        Self(slot)
    }

    /// Ends the chore. It is not running when this returns, unless it is the caller.
    pub(crate) fn cancel(&self) {
        self.0.has_ended.store(true, Relaxed);
        if !IS_WORKER.get() {
            let _dropped_under_no_lock =
                std::mem::replace(&mut *lock(&self.0.work), Box::new(|| ()));
        }
    }
}

impl Worker {
    fn start() -> Option<Self> {
        let (keep_going, stopped) = channel();
        let work = move || {
            IS_WORKER.set(true);
            while stopped.recv_timeout(Chore::PAUSE) == Err(RecvTimeoutError::Timeout) {
                do_round();
            }
        };
        let spawn = || thread::Builder::new().name("subpool".into()).spawn(work);
        Some(Self { keep_going: Some(keep_going), thread: process::without_signals(spawn).ok()? })
    }

    fn stop(self) {
        drop(self.keep_going);
        // A provider that a chore calls may itself end the process.
        if !IS_WORKER.get() {
            let _ = self.thread.join();
        }
    }
}

fn do_round() {
    let _round = lock(&ROUND);
    let slots = lock(&CHORES).slots.clone();
    for slot in &slots {
        let work = &mut *lock(&slot.work);
        if !slot.has_ended.load(Relaxed) && catch_unwind(AssertUnwindSafe(work)).is_err() {
            slot.has_ended.store(true, Relaxed);
        }
    }
    let chores = &mut *lock(&CHORES);
    chores.slots.retain(|slot| !slot.has_ended.load(Relaxed));
    if let Some(worker) = chores.worker.as_mut().filter(|_| chores.slots.is_empty()) {
        worker.keep_going = None;
    }
}

extern "C" fn at_exit() {
    let mut chores = lock(&CHORES);
    chores.has_exited = true;
    let worker = chores.worker.take();
    drop(chores);
    worker.into_iter().for_each(Worker::stop);
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|held| held.set(Some((lock(&ROUND), lock(&CHORES)))));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(Cell::take);
}

/// The thread did not come along, and the parent's memory is not the child's to give back.
extern "C" fn in_child() {
    if let Ok(Some((_round, mut chores))) = FORKING.try_with(Cell::take) {
        std::mem::forget((chores.worker.take(), std::mem::take(&mut chores.slots)));
    }
}
