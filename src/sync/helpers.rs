//! Small things that several layers need.

use std::collections::VecDeque;
use std::num::NonZero;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Gives a value a pair of cache lines to itself; processors prefetch lines in pairs.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

impl<T> std::ops::Deref for Padded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Makes an array on the heap, one item at a time: a thread's stack may be as small as 64 KiB.
#[cold]
pub(crate) fn boxed_array<T, const N: usize>(item: impl FnMut() -> T) -> Box<[T; N]> {
    let items: Box<[T]> = std::iter::repeat_with(item).take(N).collect();
    items.try_into().ok().expect("the length is right")
}

/// A number that no other call in this process returns.
pub(crate) fn unique_id() -> NonZero<u64> {
    static ISSUED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    NonZero::<u64>::MIN.saturating_add(ISSUED.fetch_add(1, std::sync::atomic::Ordering::Relaxed))
}

/// Adds `item` to a list of weak references. Those that are no longer `wanted` go when the list is
/// full, so its length follows the living ones at a constant cost for each call.
pub(crate) fn push_pruning<T>(list: &mut VecDeque<T>, item: T, wanted: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(wanted);
        list.reserve(list.len());
    }
    list.push_back(item);
}

/// Locks a standard mutex, which loom does not see. No update under one is left half done by a panic.
pub(crate) fn lock_std<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
