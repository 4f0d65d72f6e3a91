//! Blocking locks.

use std::sync::PoisonError;

use super::shim::{self, MutexGuard};

/// A mutex for slow paths. It ignores poisoning: no update under one is left half done by a panic.
#[derive(Default)]
pub(crate) struct Mutex<T>(shim::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(shim::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The condition variable that goes with [`Mutex`].
#[derive(Default)]
pub(crate) struct Condvar(shim::Condvar);

impl Condvar {
    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Lets many through at once, or one alone.
pub(crate) struct Gate(shim::RwLock<()>);

impl Gate {
    pub(crate) fn new() -> Self {
        Self(shim::RwLock::new(()))
    }

    pub(crate) fn pass(&self) -> impl Sized {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn pass_alone(&self) -> impl Sized {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
