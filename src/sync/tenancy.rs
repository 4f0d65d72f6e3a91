//! A hint that a thread is busy behind a lock. Others read it without taking the lock, which would
//! cost that thread its bias.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::thread::{self, SLOTS};

/// A tenant that has gone to sleep keeps out visitors who want this many bytes in all.
const PATIENCE: usize = 16 << 20;

/// The patience that is left, and then the slot of the thread. Nothing depends on a hint being
/// right, so loom need not see it.
#[derive(Default)]
pub(crate) struct Tenancy(AtomicUsize);

impl Tenancy {
    /// Makes this thread the tenant.
    #[inline(always)]
    pub(crate) fn renew(&self) {
        self.0.store(PATIENCE * SLOTS + thread::slot(), Relaxed);
    }

    /// Whether the tenant is another thread.
    pub(crate) fn is_anothers(&self) -> bool {
        ![0, thread::slot()].contains(&(self.0.load(Relaxed) % SLOTS))
    }

    /// Whether a visitor who wants `bytes` should go elsewhere, which wears the tenancy down.
    pub(crate) fn turns_away(&self, bytes: usize) -> bool {
        let is_taken = self.is_anothers();
        if is_taken {
            let word = self.0.load(Relaxed);
            self.0.store(if word / SLOTS > bytes { word - bytes * SLOTS } else { 0 }, Relaxed);
        }
        is_taken
    }
}
