//! What a sub-pool can ask of one stream's lane. Each call takes the lane's lock, and releases it.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::lane::{Freed, Wanted};
use super::lanes::{Lanes, LockedLane};
use crate::map::{BlockRef, Class};

/// The lane of one stream. Each call gives `None` or `false` if the stream has none here yet.
#[derive(Clone, Copy)]
pub(crate) struct LaneRef<'a> {
    /// No reference: once a free has unlocked the lane, another thread may end the sub-pool.
    lanes: NonNull<Lanes>,
    stream: u64,
    borrows: PhantomData<&'a Lanes>,
}

impl<'a> LaneRef<'a> {
    #[inline(always)]
    pub(super) fn new(lanes: &'a Lanes, stream: u64) -> Self {
        Self { lanes: lanes.into(), stream, borrows: PhantomData }
    }

    #[inline(always)]
    fn lock(self) -> Option<LockedLane<'a>> {
        // SAFETY: it is a reference for `'a`.
        unsafe { self.lanes.as_ref() }.lock(self.stream)
    }

    /// The heap that last served the stream.
    #[inline(always)]
    pub(crate) fn home(self) -> Option<usize> {
        Some(self.lock()?.lane().home)
    }

    pub(crate) fn set_home(self, index: usize) {
        self.lock().into_iter().for_each(|mut locked| locked.lane().home = index);
    }

    /// Hands out again a block that the stream has freed.
    pub(crate) fn lend(self, wanted: Wanted) -> Option<BlockRef> {
        self.lock()?.lend(wanted)
    }

    /// The same for the fast path. The outer `None` sends the request to the slow path.
    #[inline(always)]
    pub(crate) fn lend_unless_due(self, class: Class) -> Option<Option<BlockRef>> {
        let mut locked = self.lock()?;
        if locked.is_due() && locked.lane().has_any(class) {
            None
        } else {
            Some(locked.lend(Wanted::OfSlab(class)))
        }
    }

    /// Takes a block that was live, and is unpooled or of a slab.
    #[inline(always)]
    #[must_use]
    pub(crate) fn take(self, freed: Freed) -> bool {
        let Some(mut locked) = self.lock() else { return false };
        locked.count_unused(freed.0);
        locked.push(freed);
        true
    }
}
