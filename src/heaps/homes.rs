//! Which heap each thread tries first, and which it falls back on when it has to share that.

use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicU8, AtomicUsize};
use crate::sync::thread::{self, SLOTS};

const UNCLAIMED: u8 = u8::MAX;

/// Indices of heaps, by thread slot. They may be of heaps that have yet to be made.
pub(crate) struct Homes {
    current: [AtomicU8; SLOTS],
    own: Box<[AtomicU8]>,
    claims: AtomicUsize,
    /// How many of the first heaps threads spread over.
    instances: usize,
}

impl Homes {
    pub(super) fn new(instances: usize) -> Self {
        Self {
            current: std::array::from_fn(|_| AtomicU8::new(0)),
            own: (0..SLOTS).map(|_| AtomicU8::new(UNCLAIMED)).collect(),
            claims: AtomicUsize::new(0),
            instances,
        }
    }

    /// The heap that last served this thread.
    #[inline(always)]
    pub(crate) fn current(&self) -> usize {
        self.current[thread::slot()].load(Relaxed).into()
    }

    pub(crate) fn set_current(&self, index: usize) {
        self.current[thread::claim_slot()].store(index as u8, Relaxed);
    }

    /// This thread's own heap, unless that is the one at `index`, or threads do not spread. A thread
    /// never leaves its own because of another, so one move does not set off others.
    #[cold]
    pub(super) fn own_instead_of(&self, index: usize) -> Option<usize> {
        let own = &self.own[thread::claim_slot()];
        if own.load(Relaxed) == UNCLAIMED {
            own.store((self.claims.fetch_add(1, Relaxed) % self.instances) as u8, Relaxed);
        }
        Some(own.load(Relaxed).into()).filter(|&own| own != index && self.instances > 1)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn threads_that_meet_each_keep_a_heap_until_there_are_no_more() {
        for (instances, expected) in
            [(64, [None, Some(1), Some(2)]), (2, [None, None, Some(1)]), (1, [None; 3])]
        {
            let (homes, all_live) = (Homes::new(instances), Barrier::new(3));
            let meet = || {
                let moved_to = homes.own_instead_of(0);
                all_live.wait();
                let own = moved_to.unwrap_or(0);
                (moved_to, homes.own_instead_of(own), homes.own_instead_of(9) == Some(own))
            };
            let mut seen = std::thread::scope(|scope| {
                [(); 3].map(|()| scope.spawn(meet)).map(|thread| thread.join().unwrap())
            });
            seen.sort_unstable();
            assert_eq!(seen, expected.map(|moved_to| (moved_to, None, instances > 1)));
        }
    }
}
