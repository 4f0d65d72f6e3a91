//! What a sub-pool is made of, and how long it lives.
//!
//! When its last handle goes, a sub-pool takes an `Arc` of itself, until it has given all its memory
//! back. So a live block keeps it alive, and needs no count of its own. A free that has put its block
//! back may touch the sub-pool no further, unless it has an `Arc` or a `Transit`.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::observer::{Call, Observer, Observers};
use crate::backing::{Backing, Budget};
use crate::caches::ThreadCaches;
use crate::contract::capabilities::Capabilities;
use crate::contract::provider::Provider;
use crate::contract::sanitizer::Sanitizer;
use crate::contract::strategy::Plan;
use crate::deferred::DeferredFrees;
use crate::heaps::{Heaps, NewStrategy};
use crate::map::{Identity, OldLabel, OwnedLabelSet, Tag};
use crate::state::State;
use crate::sync::Mutex;

/// What a mapping decides about a sub-pool.
#[derive(Clone)]
pub(crate) struct Blueprint {
    pub(crate) provider: Arc<dyn Provider>,
    /// Valid.
    pub(crate) capabilities: Capabilities,
    pub(crate) plan: Plan,
    pub(crate) new_strategy: NewStrategy,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    pub(crate) sanitizer: Option<&'static dyn Sanitizer>,
    /// The largest pooled size, if it is not the strategy's own.
    pub(crate) chosen_largest: Option<usize>,
}

/// The alignment keeps the count of its `Arc` off the cache lines that the fast paths read.
#[repr(C, align(128))]
pub(crate) struct Pool {
    pub(crate) state: Arc<State>,
    pub(crate) caches: ThreadCaches,
    pub(crate) deferred: DeferredFrees,
    pub(crate) heaps: Heaps,
    pub(crate) backing: Arc<Backing>,
    pub(crate) manager_id: NonZero<u64>,
    /// The sizes that are pooled, and too large for any slab.
    pub(super) span_sizes: Range<usize>,
    pub(super) observers: Observers,
    /// When it was made, and how many seconds after that its strategy last had a routine call.
    pub(super) decay: (Instant, AtomicU64),
    pub(crate) blueprint: Blueprint,
    pub(super) identity: Mutex<Identity>,
    pub(crate) labels: OwnedLabelSet,
    pub(super) this: Weak<Pool>,
    pub(super) keep_alive: Mutex<Option<Arc<Pool>>>,
}

impl Pool {
    #[inline]
    pub(crate) fn budget(&self) -> &Budget {
        self.backing.budget()
    }

    pub(crate) fn tell(&self, call: Call<'_>) {
        self.observers.tell(call);
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    /// Shows `tag` in lookups. Returns what may hold the old one, to be dropped under no lock.
    pub(crate) fn show_tag(&self, tag: Option<Tag>) -> (Option<Tag>, Vec<OldLabel>) {
        let mut identity = self.identity.lock();
        (std::mem::replace(&mut identity.tag, tag), self.labels.show(identity.clone()))
    }

    /// An `Arc` of a sub-pool that the caller keeps alive some other way for now.
    pub(crate) fn pin(&self) -> Arc<Self> {
        self.this.upgrade().expect("a sub-pool lives while it holds memory")
    }

    /// Lets a sub-pool that has no handle go, if it holds no memory. The caller has an `Arc`.
    #[inline]
    pub(crate) fn end_if_spent(&self) {
        let is_spent = || !self.backing.has_regions();
        // What the provider has refused is offered again for as long as there is a manager. Then the
        // drop makes a last try, which a capture would not allow.
        if is_spent()
            && !(self.budget().has_manager() && self.backing.has_unreleased())
            && self.keep_alive.lock().take_if(|_| is_spent()).is_some()
            && self.backing.has_unreleased()
        {
            self.backing.outlast_captures();
        }
    }
}
