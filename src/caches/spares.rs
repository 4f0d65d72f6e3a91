//! The empty slabs that a thread's cache holds on to.
//!
//! Each class keeps one. A slab that is a region of its own frees nothing for other sizes by going
//! back, and costs two provider calls if it is needed again. So a class that has many of those in
//! use keeps more, and fewer again as it shrinks.

use super::bins::{self, Bins, EmptySlabs};
use crate::backing::{CacheLimit, IdleBytes};
use crate::map::{Class, SpanRef};
use crate::sync::atomic::Ordering::Relaxed;

/// One slab in this many of a class may be a spare, beside the first.
const SHARE: usize = 3;

pub(super) struct Spares {
    classes: Box<[OfClass]>,
    limit: Option<CacheLimit>,
}

#[derive(Default)]
struct OfClass {
    /// How many slabs the cache owns.
    slabs: usize,
    /// The first stays on its list, so the fast path may have taken blocks from it since. The rest
    /// are on none, which keeps them empty while other slabs have room.
    spares: Vec<Spare>,
}

struct Spare {
    slab: SpanRef,
    /// What the slab keeps from being released, if there is a cache limit.
    pinned: Option<IdleBytes>,
}

impl OfClass {
    /// Stops counting the first as a spare, and lists another in its place.
    fn remove_first(&mut self, bins: &mut Bins) -> SpanRef {
        let first = self.spares.swap_remove(0).slab;
        self.spares.first().inspect(|next| bins.link(next.slab));
        first
    }

    #[inline]
    fn pop_unlisted(&mut self) -> Option<SpanRef> {
        (self.spares.len() > 1).then(|| self.spares.pop())?.map(|spare| spare.slab)
    }

    /// Gives up unlisted spares until at most `kept` are left.
    fn shed(&mut self, kept: impl Fn(usize) -> usize, empty: &mut EmptySlabs) {
        while self.spares.len() > 1 + kept(self.slabs) {
            empty.extend(self.pop_unlisted());
            self.slabs -= 1;
        }
    }
}

impl Spares {
    pub(super) fn new(classes: usize, limit: Option<CacheLimit>) -> Self {
        let classes = (0..classes).map(|_| OfClass::default()).collect();
        Self { classes, limit }
    }

    /// Notes that the cache has become the owner of `slab`.
    pub(super) fn gain(&mut self, slab: SpanRef) {
        self.classes[usize::from(slab.class())].slabs += 1;
    }

    /// Notes that a slab has left its list and the cache, and gives up the spares beyond the share.
    pub(super) fn lose(&mut self, slab: SpanRef, bins: &mut Bins, empty: &mut EmptySlabs) {
        let is_listed = self.is_listed(slab);
        let class = &mut self.classes[usize::from(slab.class())];
        class.slabs -= 1;
        if is_listed {
            class.remove_first(bins);
        }
        class.shed(|slabs| slabs / SHARE, empty);
    }

    /// Whether `slab` is the one that its class keeps listed when it is empty.
    #[inline]
    pub(super) fn is_listed(&self, slab: SpanRef) -> bool {
        let class = self.classes.get(usize::from(slab.class()));
        class.and_then(|class| class.spares.first()).is_some_and(|spare| spare.slab == slab)
    }

    /// Whether a listed slab that has become empty is now a spare. Unless it `may_add`, no other becomes one.
    #[inline]
    pub(super) fn keep(&mut self, slab: SpanRef, bins: &mut Bins, may_add: bool) -> bool {
        if self.is_listed(slab) {
            return true;
        }
        let OfClass { slabs, spares } = &mut self.classes[usize::from(slab.class())];
        let is_first = spares.first().is_none_or(|first| bins::taken(first.slab) > 0);
        if !may_add || !(is_first || slab.is_whole_region() && spares.len() <= *slabs / SHARE) {
            return false;
        }
        if let Some(first) = spares.first_mut().filter(|_| is_first) {
            first.pinned = None;
        }
        let pinned = self.limit.as_ref().map(|limit| limit.lease(slab.other_size.load(Relaxed)));
        let is_kept = !matches!(pinned, Some(None));
        let spare = Spare { slab, pinned: pinned.flatten() };
        match spares.first_mut() {
            // If it is not kept, evicting it ends its time as the first.
            Some(first) if is_first => *first = spare,
            _ if !is_kept => {}
            None => spares.push(spare),
            Some(_) => {
                bins.unlink(slab);
                spares.push(spare);
            }
        }
        is_kept
    }

    /// An empty slab, for the caller to list.
    #[inline]
    pub(super) fn take_unlisted(&mut self, class: Class) -> Option<SpanRef> {
        self.classes[usize::from(class)].pop_unlisted()
    }

    /// Gives up the spares of each class whose first is `unwanted`.
    pub(super) fn drain(
        &mut self,
        bins: &mut Bins,
        empty: &mut EmptySlabs,
        unwanted: impl Fn(SpanRef) -> bool,
    ) {
        for class in &mut self.classes {
            if class.spares.first().is_some_and(|first| unwanted(first.slab)) {
                class.shed(|_| 0, empty);
                let first = class.remove_first(bins);
                if bins::taken(first) == 0 {
                    bins.unlink(first);
                    empty.push(first);
                    class.slabs -= 1;
                }
            }
        }
    }
}
