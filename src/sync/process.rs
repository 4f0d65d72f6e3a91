//! What a thread of ours must know of the process: signals, forks and the exit.

type Handler = extern "C" fn();

/// Runs `spawn` with all signals blocked. A new thread inherits that, so it never takes a signal that
/// the program is waiting for.
pub(super) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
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

/// Has `at_exit` run at exit or when the library is unloaded, and before the exit handlers of the
/// drivers that are loaded by now. The others run before a fork, and after it in the parent and the child.
#[cfg_attr(not(unix), allow(unused_variables))]
pub(super) fn register(at_exit: Handler, [before, in_parent, in_child]: [Handler; 3]) {
    // SAFETY: the C library forgets the handlers of a library that it unloads.
    #[cfg(unix)]
    unsafe {
        libc::atexit(at_exit);
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    }
}
