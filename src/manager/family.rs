//! The sub-pools of one manager, or of one registry.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use crate::abilities::Origins;
use crate::backing::{Budget, Group, Settings};
use crate::error::Error;
use crate::map::Tag;
use crate::pool::{Holdings, Pool, Stats};
use crate::sync::{Mutex, model_is_failing, push_pruning};

/// A value as a tag. One that is a tag already stays as it is.
pub(super) fn into_tag(value: impl Any + Send + Sync) -> Tag {
    let tag: Tag = Arc::new(value);
    tag.downcast_ref::<Tag>().cloned().unwrap_or(tag)
}

/// A list of sub-pools that does not keep them alive.
#[derive(Default)]
pub(super) struct Roster(Mutex<VecDeque<Weak<Pool>>>);

impl Roster {
    pub(super) fn add(&self, pool: &Arc<Pool>) {
        push_pruning(&mut self.0.lock(), Arc::downgrade(pool), |pool| pool.strong_count() > 0);
    }

    pub(super) fn members(&self) -> Vec<Arc<Pool>> {
        self.0.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// What the sub-pools of one manager share. Retired ones stay members while they have memory.
pub(super) struct Family {
    pub(super) budget: Arc<Budget>,
    pub(super) group: Arc<Group>,
    pub(super) pools: Roster,
    pub(super) origins: Option<Arc<Origins>>,
    /// Held while the sub-pools' copies are brought into line.
    tag: Mutex<Option<Tag>>,
    /// Held while a sub-pool joins, so that a close misses none.
    is_closed: Mutex<bool>,
}

impl Family {
    pub(super) fn new(settings: Settings, tag: Option<Tag>) -> Self {
        Self {
            origins: settings.origins.then(Arc::default),
            budget: Arc::new(Budget::new(settings)),
            pools: Roster::default(),
            group: Arc::default(),
            tag: Mutex::new(tag),
            is_closed: Mutex::new(false),
        }
    }

    pub(super) fn check_open(&self) -> Result<(), Error> {
        if *self.is_closed.lock() { Err(Error::closed()) } else { Ok(()) }
    }

    pub(super) fn enrol(&self, pool: &Arc<Pool>) -> Result<(), Error> {
        let (tag, is_closed) = (self.tag.lock(), self.is_closed.lock());
        let _nothing_yet = pool.show_tag(tag.clone());
        self.pools.add(pool);
        if *is_closed { Err(Error::closed()) } else { Ok(()) }
    }

    /// Admits no more sub-pools, and returns those that there are.
    pub(super) fn close(&self) -> Vec<Arc<Pool>> {
        *self.is_closed.lock() = true;
        self.pools.members()
    }

    pub(super) fn stats(&self) -> Stats {
        let pools = self.pools.members();
        let count =
            || pools.iter().map(|pool| pool.holdings()).fold(Holdings::default(), Holdings::and);
        Stats::of(&self.budget.totals, count)
    }

    pub(super) fn tag(&self) -> Option<Tag> {
        self.tag.lock().clone()
    }

    pub(super) fn replace_tag(&self, new: Option<Tag>) -> Option<Tag> {
        let mut tag = self.tag.lock();
        let pools = self.pools.members();
        let _dropped_after_the_lock: Vec<_> =
            pools.iter().map(|pool| pool.show_tag(new.clone())).collect();
        let old = std::mem::replace(&mut *tag, new);
        drop(tag);
        old
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        if self.budget.end_manager() && !model_is_failing() {
            self.pools.members().iter().for_each(|pool| pool.end_if_spent());
        }
    }
}
