//! A mark that gives one thread something to itself, until another asks for it.
//!
//! A thread stamps a thing with its current [term](Term) while the lock that guards the thing is
//! biased to it. Revoking that bias ends the term. So a stamp that is still current is a way into
//! the lock which reads nothing of the lock, and can be tried from a record that may be stale.
//!
//! The thread may then also use plain writes where others need atomic operations, since those
//! others first [share](Stamp::share) the thing, which ends the term too. A shared thing stays so
//! until it is stamped afresh.

use super::kind;
use super::lock::{Guard, Lock};
use super::shim::atomic::AtomicU64;
use super::shim::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::shim::back_off;
use super::term::Term;
use super::thread::{self, LockFlags};

type CacheLock<T> = Lock<T, { kind::CACHE }>;

pub(crate) struct Stamp(AtomicU64);

impl Default for Stamp {
    fn default() -> Self {
        Self(AtomicU64::new(Term::NONE.0))
    }
}

impl Stamp {
    /// Stamps a thing that no other thread uses yet. The caller holds `lock`.
    pub(crate) fn issue<T>(&self, lock: &CacheLock<T>) {
        // SAFETY: the reference is not kept.
        let flags = unsafe { thread::own_flags() };
        let term = |flags| granted(flags, lock).unwrap_or_else(|| flags.terms.current().lapsed());
        self.0.store(flags.map_or(Term::NONE, term).0, Release);
    }

    /// Brings a stamp of this thread's up to date. The caller holds `lock`.
    #[inline]
    pub(crate) fn renew<T>(&self, lock: &CacheLock<T>) {
        let old = Term(self.0.load(Relaxed));
        // SAFETY: the reference is not kept.
        if let Some(flags) = unsafe { thread::lock_flags() }.filter(|flags| is_own(old, flags))
            && old != flags.terms.current()
            && let Some(new) = granted(flags, lock)
        {
            let _ = self.0.compare_exchange(old.0, new.0, Release, Relaxed);
        }
    }

    /// Shares the thing. The caller has held the lock since it was last renewed, so if the stamp
    /// is current, it is the caller's.
    #[inline]
    pub(crate) fn clear(&self) {
        self.0.store(Term::NONE.0, Release);
    }

    /// Enters `lock` if the stamp is this thread's, and current.
    ///
    /// # Safety
    ///
    /// If it is, `lock` is the one that it was issued under. The caller does nothing under the guard
    /// that could take a lock.
    #[inline(always)]
    pub(crate) unsafe fn enter<'a, T>(&self, lock: *const CacheLock<T>) -> Option<Guard<'a, T>> {
        // SAFETY: the thread is not ending while it holds the guard, and no bias has been revoked
        // in a term that is current.
        unsafe {
            Lock::enter_briefly_if(lock, |flags| self.0.load(Relaxed) == flags.terms.current().0)
        }
    }

    /// Makes sure that no other thread writes to the thing without atomic operations.
    #[inline(always)]
    pub(crate) fn share(&self) {
        if !self.is_shared() {
            self.contest();
        }
    }

    #[inline(always)]
    pub(crate) fn is_shared(&self) -> bool {
        Term(self.0.load(Acquire)) == Term::NONE
    }

    #[inline(never)]
    fn contest(&self) {
        let mut term = Term(self.0.load(Acquire));
        // SAFETY: the reference is not kept.
        let flags = unsafe { thread::lock_flags() };
        // Only its own thread renews a stamp.
        while term != Term::NONE && !flags.is_some_and(|flags| is_own(term, flags)) {
            end(term);
            match self.0.compare_exchange(term.0, Term::NONE.0, AcqRel, Acquire) {
                Ok(_) => return,
                Err(newer) => term = Term(newer),
            }
        }
    }
}

#[inline]
fn is_own(term: Term, flags: &LockFlags) -> bool {
    term.thread() == flags.terms.current().thread()
}

/// The term is read first: whoever revokes the bias clears that before it starts another.
#[inline]
fn granted<T>(flags: &LockFlags, lock: &CacheLock<T>) -> Option<Term> {
    flags.terms.grant().filter(|_| lock.is_biased_to(flags))
}

#[cold]
fn end(term: Term) {
    let is_lapsed = term == term.lapsed();
    let Some(holder) = (!is_lapsed).then(|| thread::flags_of(term.thread())).flatten() else {
        return;
    };
    holder.terms.end(term, || {
        holder.barrier.heavy();
        (0..).take_while(|_| holder.briefly_inside.load(Acquire) != 0).for_each(back_off);
    });
}
