//! What a sub-pool is made of, and how long it lives.
//!
//! A sub-pool holds an `Arc` of itself until it is retired and has given all its memory back, so a
//! live block keeps it alive and needs no count of its own. A free that has put its block back
//! may touch the sub-pool no further, unless it has taken an `Arc` first.

use std::num::NonZero;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::observer::{Observer, Observers};
use crate::backing::{Backing, Budget, Group, Sleeper, Source};
use crate::caches::{Classes, ThreadCaches};
use crate::contract::MAX_SIZE;
use crate::contract::capabilities::Capabilities;
use crate::contract::provider::Provider;
use crate::contract::strategy::Plan;
use crate::deferred::DeferredFrees;
use crate::error::Error;
use crate::heaps::{Fixed, Heaps, NewStrategy};
use crate::map::{AddressMap, Identity, OldLabel, OwnedLabelSet, SpanOwner, Tag};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Release};
use crate::sync::{Mutex, ThreadId};

/// What a mapping decides about a sub-pool.
#[derive(Clone)]
pub(crate) struct Blueprint {
    pub(crate) provider: Arc<dyn Provider>,
    /// Valid.
    pub(crate) capabilities: Capabilities,
    pub(crate) plan: Plan,
    pub(crate) new_strategy: NewStrategy,
    pub(crate) observer: Option<Arc<dyn Observer>>,
    /// The largest pooled size, if it is not the strategy's own.
    pub(crate) chosen_largest: Option<usize>,
    pub(crate) is_private: bool,
}

impl Blueprint {
    /// That of a private pool on the same provider.
    pub(crate) fn private(&self, is_virtual: bool) -> Self {
        let largest_shared = self.capabilities.largest_shared_region();
        let new_strategy = Arc::new(move || Box::new(Fixed::new(is_virtual, largest_shared)) as _);
        Self { plan: Plan::new(), new_strategy, is_private: true, ..self.clone() }
    }
}

/// Who makes a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Stream(u64),
    Thread(ThreadId),
}

/// What keeps allocations from being served here at once.
#[derive(Default)]
pub(super) struct Detours {
    /// The private pool that each of these callers gets its blocks from, the latest last.
    pub(super) routes: Vec<(Caller, Arc<Pool>)>,
    pub(super) is_asleep: bool,
    /// How many calls of `sleep` are under way. Until they end, no wake may clear `is_asleep`.
    pub(super) falling_asleep: usize,
    /// How many exports of its blocks there are.
    pub(super) exports: usize,
}

pub(crate) struct Pool {
    pub(crate) caches: ThreadCaches,
    pub(crate) deferred: DeferredFrees,
    pub(crate) heaps: Heaps,
    pub(crate) backing: Arc<Backing>,
    pub(crate) manager_id: NonZero<u64>,
    pub(super) largest_pooled: usize,
    /// The sizes that a heap may serve at once: those that are pooled, and too large for any slab.
    pub(super) span_sizes: Range<usize>,
    pub(super) observers: Observers,
    pub(super) detours: Mutex<Detours>,
    /// Counts the routes, sleep, and the need to take note of each request.
    detour_count: AtomicUsize,
    /// Each private pool whose routes start here has a clone.
    pub(crate) private_pools: Arc<()>,
    pub(crate) blueprint: Blueprint,
    identity: Mutex<Identity>,
    pub(crate) labels: OwnedLabelSet,
    this: Weak<Pool>,
    life: Mutex<Life>,
}

#[derive(Default)]
struct Life {
    is_retired: bool,
    keep_alive: Option<Arc<Pool>>,
}

impl Pool {
    /// Makes a sub-pool in `map`, on the device whose group is `device`. It lives until it is retired.
    pub(crate) fn new(
        blueprint: Blueprint,
        log: Option<Arc<dyn Observer>>,
        identity: Identity,
        budget: Arc<Budget>,
        (map, device): (Arc<AddressMap>, Arc<Group>),
    ) -> Result<Arc<Self>, Error> {
        let Blueprint { provider, capabilities, plan, new_strategy, observer, is_private, .. } =
            blueprint.clone();
        let sleeper =
            budget.settings.may_sleep.then(|| Sleeper::new(provider.clone(), &capabilities));
        let sleeper = sleeper.flatten().map(Arc::new);
        let capabilities =
            sleeper.as_ref().map_or(capabilities, |sleeper| sleeper.capabilities.clone());
        let source = Source { provider, sleeper, capabilities, is_private };
        let notes_sizes = budget.settings.requested_sizes;
        // The fastest paths have no time to note a size.
        let classes = Classes::new(&plan, if notes_sizes { 0 } else { plan.largest_pooled })?;
        let observers = Observers::new(observer.into_iter().chain(log).collect());
        let has_fast_paths = !observers.see_calls;
        let largest_pooled = plan.largest_pooled.min(MAX_SIZE);
        let largest_class = plan.classes.last().map_or(0, |&(block, _)| block);
        let pool = Arc::new_cyclic(|this: &Weak<Self>| {
            let (labels, manager_id) = (map.new_label_set(), budget.id);
            let owner = SpanOwner {
                manager: manager_id.get(),
                pool: this.as_ptr().cast(),
                label_set: labels.as_ptr(),
            };
            let backing = Arc::new(Backing::new(source, map, budget, device, this.clone()));
            Self {
                caches: ThreadCaches::new(classes, backing.clone(), has_fast_paths, this.clone()),
                deferred: DeferredFrees::new(backing.clone(), this.clone()),
                heaps: Heaps::new(new_strategy, &plan, owner, backing.clone()),
                backing,
                manager_id,
                largest_pooled,
                span_sizes: largest_class + 1..largest_pooled + 1,
                observers,
                detours: Mutex::default(),
                private_pools: Arc::default(),
                detour_count: AtomicUsize::new(usize::from(notes_sizes || !has_fast_paths)),
                blueprint,
                identity: Mutex::new(identity),
                labels,
                this: this.clone(),
                life: Mutex::default(),
            }
        });
        pool.heaps.start()?;
        pool.life.lock().keep_alive = Some(pool.clone());
        Ok(pool)
    }

    #[inline]
    pub(crate) fn budget(&self) -> &Budget {
        self.backing.budget()
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity.lock().clone()
    }

    /// Shows `tag` in lookups. Returns what may hold the old one, to be dropped under no lock.
    pub(crate) fn show_tag(&self, tag: Option<Tag>) -> (Option<Tag>, Vec<OldLabel>) {
        let mut identity = self.identity.lock();
        (std::mem::replace(&mut identity.tag, tag), self.labels.show(identity.clone()))
    }

    #[inline(always)]
    pub(super) fn has_detours(&self) -> bool {
        self.detour_count.load(Acquire) > 0
    }

    /// Sends every allocation down the slow path, until [`Self::end_detour`].
    pub(super) fn begin_detour(&self) {
        self.detour_count.fetch_add(1, Release);
        self.caches.pause();
    }

    pub(super) fn end_detour(&self) {
        self.caches.resume();
        self.detour_count.fetch_sub(1, Release);
    }

    /// Whether it will never allocate again.
    pub(super) fn is_shut(&self) -> bool {
        self.life.lock().is_retired || self.budget().check_open().is_err()
    }

    /// Lets the sub-pool go as soon as it holds no memory. The caller has an `Arc`.
    pub(super) fn end_when_spent(&self) {
        self.life.lock().is_retired = true;
        self.end_if_spent();
    }

    /// The caller has an `Arc`.
    #[inline]
    pub(super) fn end_if_spent(&self) {
        if !self.backing.has_regions() {
            let mut life = self.life.lock();
            if life.is_retired && !self.backing.has_regions() {
                life.keep_alive = None;
            }
        }
    }

    /// An `Arc` of a sub-pool that the caller keeps alive some other way for now.
    pub(super) fn pin(&self) -> Arc<Self> {
        self.this.upgrade().expect("a sub-pool lives while it holds memory")
    }
}
