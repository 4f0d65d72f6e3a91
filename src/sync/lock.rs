//! The lock on the fast paths: a spin lock that becomes free of charge for a thread that has it to
//! itself.
//!
//! An atomic swap costs as much as the rest of an allocation. So a lock that one thread has taken
//! many times in a row becomes *biased* to it. That thread then enters by writing the lock's address
//! into its own [`LockFlags`], and checking that the bias still stands. Any other thread takes the
//! spin lock and revokes the bias: it clears it, issues the heavy half of a [`barrier`], and waits
//! until the holder's flags show that it is outside. Either the holder sees the bias gone, or
//! the other thread sees the holder inside.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::Arc;

use super::barrier;
use super::shim::atomic::AtomicUsize;
use super::shim::atomic::Ordering::{Acquire, Relaxed, Release};
use super::shim::{UnsafeCell, back_off, scaled};
use super::thread::{self, LockFlags};

/// How many turns in a row earn the bias. Each revocation doubles that, up to the second number.
const STREAKS: (usize, usize) = (scaled(64, 1), 1 << 16);

/// A lock for short sections. A guard's drop is one store, and the last touch of the lock, so
/// whoever takes the lock next may free it.
#[repr(C)]
pub(crate) struct Lock<T, const KIND: usize> {
    /// The address of the flags of the thread that may enter without the spin lock, or zero. It is zero
    /// whenever the spin lock guards the value.
    biased_to: AtomicUsize,
    value: UnsafeCell<T>,
    spin: AtomicUsize,
    /// Guarded by `spin`.
    history: UnsafeCell<History>,
}

struct History {
    /// The thread that has the bias, or that has lost it and may still be inside.
    holder: Option<Arc<LockFlags>>,
    last: usize,
    streak: usize,
    needed: usize,
}

// SAFETY: the lock hands the value to one thread at a time.
unsafe impl<T: Send, const KIND: usize> Sync for Lock<T, KIND> {}

impl<T, const KIND: usize> Lock<T, KIND> {
    pub(crate) fn new(value: T) -> Self {
        let needed = STREAKS.0;
        // Here, so that no fast path is the first to ask.
        barrier::is_available();
        Self {
            biased_to: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
            spin: AtomicUsize::new(0),
            history: UnsafeCell::new(History { holder: None, last: 0, streak: 0, needed }),
        }
    }

    pub(crate) fn never_biased(mut self) -> Self {
        self.history =
            UnsafeCell::new(History { holder: None, last: 0, streak: 0, needed: usize::MAX });
        self
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.enter_biased().unwrap_or_else(|| self.guard(self.lock_shared()))
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        match self.enter_biased() {
            None => Some(self.guard(self.try_lock_shared()?)),
            entered => entered,
        }
    }

    /// Enters the lock if it is biased to this thread.
    #[inline(always)]
    pub(crate) fn enter_biased(&self) -> Option<Guard<'_, T>> {
        // SAFETY: a guard stays on its thread, and none is kept until that ends.
        let flags = unsafe { thread::lock_flags() }?;
        let inside = &flags.inside[KIND];
        if inside.load(Relaxed) != 0 {
            return None;
        }
        inside.store(self.address(), Release);
        let guard = self.guard(inside);
        flags.barrier.light();
        self.is_biased_to(flags).then_some(guard)
    }

    /// The same, at a lower cost.
    ///
    /// # Safety
    ///
    /// The caller does nothing under the guard that could take a lock.
    #[inline(always)]
    pub(crate) unsafe fn enter_briefly(&self) -> Option<Guard<'_, T>> {
        // SAFETY: as in `enter_biased`.
        let flags = unsafe { thread::lock_flags() }?;
        flags.briefly_inside.store(self.address(), Release);
        let guard = self.guard(&flags.briefly_inside);
        flags.barrier.light();
        self.is_biased_to(flags).then_some(guard)
    }

    #[inline(always)]
    fn is_biased_to(&self, flags: &LockFlags) -> bool {
        self.biased_to.load(Relaxed) == ptr::from_ref(flags).addr()
    }

    #[inline(always)]
    fn guard<'a>(&'a self, flag: &'a AtomicUsize) -> Guard<'a, T> {
        Guard { value: &self.value, flag, stays_on_its_thread: PhantomData }
    }

    #[inline(always)]
    fn address(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    /// Takes the lock, and returns the flag to clear to release it.
    #[cold]
    fn lock_shared(&self) -> &AtomicUsize {
        spin_for(&self.spin, || self.try_lock_shared())
    }

    #[inline(never)]
    fn try_lock_shared(&self) -> Option<&AtomicUsize> {
        thread::claim_slot();
        self.spin.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        // SAFETY: the spin lock is held, and the history is not used once it is released.
        let history = self.history.with_mut(|history| unsafe { &mut *history });
        let flag = match history.holder.is_none() || self.revoke(history) {
            true => self.earn_bias(history),
            false => None,
        };
        if flag.is_none() && history.holder.is_none() {
            return Some(&self.spin);
        }
        self.spin.store(0, Release);
        flag
    }

    /// Takes the bias away, and returns whether its holder is outside.
    #[cold]
    fn revoke(&self, history: &mut History) -> bool {
        if let Some(holder) = &history.holder
            && self.biased_to.load(Relaxed) != 0
        {
            self.biased_to.store(0, Relaxed);
            holder.barrier.heavy();
            (history.streak, history.needed) = (0, STREAKS.1.min(2 * history.needed));
        }
        let is_outside = |holder: &mut Arc<LockFlags>| {
            let flags = [&holder.inside[KIND], &holder.briefly_inside];
            flags.iter().all(|flag| flag.load(Acquire) != self.address())
        };
        history.holder.take_if(is_outside).is_some()
    }

    /// Counts this turn. If that earns the bias, enters by it, and returns the flag that says so.
    #[inline]
    fn earn_bias(&self, history: &mut History) -> Option<&AtomicUsize> {
        // SAFETY: as in `enter_biased`.
        let flags = unsafe { thread::lock_flags() }?;
        let (address, inside) = (ptr::from_ref(flags).addr(), &flags.inside[KIND]);
        history.streak = if std::mem::replace(&mut history.last, address) == address {
            history.streak + 1
        } else {
            1
        };
        if history.streak < history.needed || inside.load(Relaxed) != 0 || !barrier::is_available()
        {
            return None;
        }
        history.holder = Some(thread::shared_lock_flags()?);
        inside.store(self.address(), Release);
        self.biased_to.store(address, Relaxed);
        Some(inside)
    }
}

impl<T: Default, const KIND: usize> Default for Lock<T, KIND> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// The same lock with no bias, for a value that threads share as a matter of course.
pub(crate) struct SpinLock<T> {
    spin: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: the lock hands the value to one thread at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { spin: AtomicUsize::new(0), value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.spin.compare_exchange(0, 1, Acquire, Relaxed).ok()?;
        Some(Guard { value: &self.value, flag: &self.spin, stays_on_its_thread: PhantomData })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| spin_for(&self.spin, || self.try_lock()))
    }
}

/// Calls `attempt` each time that `spin` looks free, until it succeeds.
#[cold]
fn spin_for<T>(spin: &AtomicUsize, attempt: impl Fn() -> Option<T>) -> T {
    let mut round = 0_u32;
    loop {
        if (round == 0 || spin.load(Relaxed) == 0)
            && let Some(locked) = attempt()
        {
            return locked;
        }
        back_off(round);
        round = round.saturating_add(1);
    }
}

pub(crate) struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    /// The spin lock, or one of the thread's flags.
    flag: &'a AtomicUsize,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        self.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed mutably.
        self.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(0, Release);
    }
}
