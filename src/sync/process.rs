//! What a thread of ours must know of the process: signals, forks and the exit.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard};

use super::helpers::lock_std;

type Handler = extern "C" fn();

/// The process that made something. A forked child has its own copy of the heap, but shares files and
/// sockets with its parent, so it must leave what it has inherited alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Maker(u32);

impl Maker {
    pub(crate) fn this_process() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn is_parent(self) -> bool {
        self.0 != std::process::id()
    }
}

/// Held by whoever uses state of the whole process, and by a thread that forks.
static FORK_GATE: Mutex<()> = Mutex::new(());

/// Runs `section` so that no fork comes in the middle of it: a child would find its locks taken for
/// good. It is short, and does not call this again.
pub(crate) fn between_forks<T>(section: impl FnOnce() -> T) -> T {
    watch_forks();
    let _gate = lock_std(&FORK_GATE);
    section()
}

fn watch_forks() {
    thread_local!(static FORKING: Cell<Option<MutexGuard<'static, ()>>> = const { Cell::new(None) });
    // Not a `Once`, which a fork could leave running. So the handlers may be there twice.
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);

    extern "C" fn before() {
        let _ =
            FORKING.try_with(|held| held.set(held.take().or_else(|| Some(lock_std(&FORK_GATE)))));
    }
    extern "C" fn after() {
        let _ = FORKING.try_with(Cell::take);
    }
    if !IS_WATCHING.load(Acquire) {
        add_fork_handlers([before, after, after]);
        IS_WATCHING.store(true, Release);
    }
}

/// Runs `spawn` with all signals blocked. A new thread inherits that, so it never takes a signal that
/// the program is waiting for.
pub(crate) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    #[cfg(not(unix))]
    return spawn();
    // SAFETY: any bytes are a set, and the calls only read and write these two.
    #[cfg(unix)]
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned
    }
}

/// Has `handler` run at exit or when the library is unloaded, and before the exit handlers of the
/// drivers that are loaded by now.
#[cfg_attr(any(not(unix), miri), allow(unused_variables))]
pub(crate) fn on_exit(handler: Handler) {
    // SAFETY: the C library runs the handlers of a library that it unloads, and forgets them.
    #[cfg(all(unix, not(miri)))]
    unsafe {
        libc::atexit(handler)
    };
}

/// The handlers run before a fork, and after it in the parent and in the child. The first runs while
/// [`between_forks`] still admits other threads, so it may wait for them.
pub(super) fn on_fork(handlers: [Handler; 3]) {
    watch_forks();
    add_fork_handlers(handlers);
}

pub(crate) fn in_each_child(handler: Handler) {
    extern "C" fn nothing() {}
    on_fork([nothing, nothing, handler]);
}

#[cfg_attr(any(not(unix), miri), allow(unused_variables))]
fn add_fork_handlers([before, in_parent, in_child]: [Handler; 3]) {
    // SAFETY: the C library forgets the handlers of a library that it unloads.
    #[cfg(all(unix, not(miri)))]
    unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child))
    };
}
