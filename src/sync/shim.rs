//! The standard library's primitives, or loom's.

pub(crate) use platform::*;

/// `real` in a normal build and `modelled` under loom, where tables must be tiny.
pub(crate) const fn scaled(real: usize, modelled: usize) -> usize {
    if cfg!(loom) { modelled } else { real }
}

/// Whether a loom model is failing. What is dropped then may be outside the model, where a touch of
/// its atomics would abort the test binary and lose the message, so it leaks instead.
#[inline(always)]
pub(crate) fn model_is_failing() -> bool {
    cfg!(loom) && std::thread::panicking()
}

#[cfg(not(loom))]
mod platform {
    pub(crate) use std::sync::{Condvar, Mutex, MutexGuard, RwLock, atomic};

    /// Unlike the standard library's, it can be had while a thread is ending.
    pub(crate) type ThreadId = u64;

    pub(crate) fn thread_id() -> ThreadId {
        std::thread_local!(static ID: ThreadId = super::super::helpers::unique_id().get());
        ID.with(|&id| id)
    }

    pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

    impl<T> UnsafeCell<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(std::cell::UnsafeCell::new(value))
        }

        #[inline]
        pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
            read(self.0.get())
        }

        #[inline]
        pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
            write(self.0.get())
        }
    }

    /// Lets another thread make progress: spins at first, then yields, then sleeps.
    pub(crate) fn back_off(round: u32) {
        match round {
            0..64 => std::hint::spin_loop(),
            64..512 => std::thread::yield_now(),
            _ => std::thread::sleep(std::time::Duration::from_micros(50)),
        }
    }

    /// State of the whole process, built with no constructor.
    macro_rules! global {
        (fn $name:ident() -> $type:ty = $value:expr) => {
            fn $name<R>(visit: impl FnOnce(&$type) -> R) -> R {
                static GLOBAL: $type = $value;
                $crate::sync::process::between_forks(|| visit(&GLOBAL))
            }
        };
    }

    macro_rules! per_thread {
        (static $name:ident: $type:ty = $value:expr) => {
            std::thread_local!(static $name: $type = const { $value });
        };
    }

    pub(crate) use {global, per_thread};
}

#[cfg(loom)]
mod platform {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard, RwLock, atomic};
    pub(crate) use loom::thread::ThreadId;

    pub(crate) fn thread_id() -> ThreadId {
        loom::thread::current().id()
    }

    pub(crate) fn back_off(_round: u32) {
        loom::thread::yield_now();
    }

    // A model runs on one real thread, and must not share state with the models beside it.
    macro_rules! global {
        (fn $name:ident() -> $type:ty = $value:expr) => {
            fn $name<R>(visit: impl FnOnce(&$type) -> R) -> R {
                std::thread_local!(static GLOBAL: $type = const { $value });
                GLOBAL.with(visit)
            }
        };
    }

    macro_rules! per_thread {
        (static $name:ident: $type:ty = $value:expr) => {
            loom::thread_local!(static $name: $type = $value);
        };
    }

    pub(crate) use {global, per_thread};
}
