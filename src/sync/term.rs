//! A stretch of a thread's life in which it loses no cache's bias, and none of its
//! [stamps](super::Stamp) is contested. Any thread may end it.

use std::sync::atomic::AtomicU64 as GlobalCount;

use super::shim::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use super::shim::atomic::{AtomicU32, AtomicU64};
use super::shim::scaled;

/// Linux has fewer threads than this.
const THREADS: u64 = 1 << 24;
/// How many stamps a thread goes without after the first term that another ends. Each further one
/// doubles that, up to the second number.
const PAUSES: (u32, u32) = (scaled(64, 1) as u32, 1 << 16);

/// Names a term: a count that rises, and then the thread's number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Term(pub(super) u64);

impl Term {
    /// No thread's.
    pub(super) const NONE: Self = Self(u64::MAX);

    fn new(thread: usize) -> Self {
        // Whoever sees a term also sees what was done before each earlier one was started.
        static COUNT: GlobalCount = GlobalCount::new(1);
        Self(COUNT.fetch_add(1, AcqRel) * THREADS + thread as u64)
    }

    #[inline]
    pub(super) fn thread(self) -> usize {
        (self.0 % THREADS) as usize
    }

    /// A term of the same thread that has always been over.
    #[inline]
    pub(super) fn lapsed(self) -> Self {
        Self(self.0 % THREADS)
    }
}

/// One thread's.
pub(super) struct Terms {
    current: AtomicU64,
    /// The thread does nothing by a term before this one, and all that it did by those can be seen.
    first_open: AtomicU64,
    pause: AtomicU32,
    next_pause: AtomicU32,
}

impl Terms {
    pub(super) fn new(thread: usize) -> Self {
        let Term(first) = Term::new(thread);
        Self {
            current: AtomicU64::new(first),
            first_open: AtomicU64::new(first),
            pause: AtomicU32::new(0),
            next_pause: AtomicU32::new(PAUSES.0),
        }
    }

    /// Those of threads without a number. No stamp ever has their term.
    #[cfg(not(loom))]
    pub(super) const fn nobodys() -> Self {
        Self {
            current: AtomicU64::new(Term::NONE.0 - 1),
            first_open: AtomicU64::new(0),
            pause: AtomicU32::new(0),
            next_pause: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn current(&self) -> Term {
        Term(self.current.load(Acquire))
    }

    /// The current term, for a stamp, unless the thread is to go without.
    #[inline]
    pub(super) fn grant(&self) -> Option<Term> {
        let term = self.current();
        match self.pause.load(Relaxed).checked_sub(1) {
            Some(rest) => self.pause.store(rest, Relaxed),
            None => return Some(term),
        }
        None
    }

    /// Starts another term. The thread may not notice before a barrier.
    pub(super) fn advance(&self) {
        self.current.fetch_max(Term::new(self.current().thread()).0, Release);
    }

    /// Makes sure that `term` is over. `wait` issues the barrier, and waits until the thread is
    /// not acting by any term.
    pub(super) fn end(&self, term: Term, wait: impl FnOnce()) {
        if term.0 < self.first_open.load(Acquire) {
            return;
        }
        if self.current() == term {
            let pause = self.next_pause.load(Relaxed);
            self.pause.store(pause, Relaxed);
            self.next_pause.store(PAUSES.1.min(2 * pause), Relaxed);
            self.advance();
        }
        let Term(open) = self.current();
        wait();
        self.first_open.fetch_max(open, Release);
    }
}
