//! A box that is set once and then read without a lock.

use std::marker::PhantomData;
use std::ptr::null_mut;

use super::shim::atomic::AtomicPtr;
use super::shim::atomic::Ordering::{AcqRel, Acquire};

/// Empty, or a box that stays until the cell is dropped.
pub(crate) struct OnceBox<T: Send + Sync> {
    value: AtomicPtr<T>,
    owns: PhantomData<Box<T>>,
}

impl<T: Send + Sync> OnceBox<T> {
    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: the pointer is null, or a published box that lives as long as `self`.
        unsafe { self.value.load(Acquire).as_ref() }
    }

    #[inline(always)]
    pub(crate) fn get_or_set(&self, make: impl FnOnce() -> Box<T>) -> &T {
        match self.get() {
            Some(value) => value,
            None => self.set(make()),
        }
    }

    /// Sets the value, unless another thread got there first, and returns the one that is set.
    #[cold]
    pub(crate) fn set(&self, value: Box<T>) -> &T {
        let ours = Box::into_raw(value);
        let set = match self.value.compare_exchange(null_mut(), ours, AcqRel, Acquire) {
            Ok(_) => ours,
            Err(theirs) => {
                // SAFETY: `ours` came from a box and was never published.
                drop(unsafe { Box::from_raw(ours) });
                theirs
            }
        };
        // SAFETY: as in `get`, and it is not null.
        unsafe { &*set }
    }
}

impl<T: Send + Sync> Default for OnceBox<T> {
    fn default() -> Self {
        Self { value: AtomicPtr::new(null_mut()), owns: PhantomData }
    }
}

impl<T: Send + Sync> Drop for OnceBox<T> {
    fn drop(&mut self) {
        if super::shim::model_is_failing() {
            return;
        }
        let value = self.value.load(Acquire);
        if !value.is_null() {
            // SAFETY: it came from a box, and no borrow of the cell is left.
            drop(unsafe { Box::from_raw(value) });
        }
    }
}
