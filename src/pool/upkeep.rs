//! Making a sub-pool, the calls that drain it, and ending it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::drain::{Depth, Drain};
use super::observer::{Call, Observer, Observers};
use super::owners::{Blueprint, Pool};
use super::stats::{Holdings, Idle, Stats};
use crate::backing::{Among, Backing, Budget, Commons, Groups, Member, Source, Usage};
use crate::caches::{Classes, ThreadCaches};
use crate::contract::MAX_SIZE;
use crate::deferred::{DeferredFrees, Reach};
use crate::error::Error;
use crate::heaps::{Heaps, Round};
use crate::map::{Identity, SpanOwner};
use crate::order::{Event, Listener, Ticket, Timeline};
use crate::state::{Life, Setup, State};
use crate::sync::Mutex;
use crate::sync::thread::ThreadExit;

impl Pool {
    /// Whoever has the result [ends](Self::end) it once nothing can allocate from it any longer.
    pub(crate) fn new(
        blueprint: Blueprint,
        observers: Vec<Arc<dyn Observer>>,
        identity: Identity,
        commons: Commons,
    ) -> Result<Arc<Self>, Error> {
        let Blueprint { provider, capabilities, plan, new_strategy, observer, sanitizer, .. } =
            blueprint.clone();
        let (budget, labels) = (commons.budget.clone(), commons.map.new_label_set());
        let observers = Observers::new(observer.into_iter().chain(observers).collect());
        let state = State::new(Setup {
            is_observed: observers.see_calls(),
            notes_sizes: budget.settings.requested_sizes,
            is_shared_by_forks: !capabilities.fork_copies(),
        });
        let source = Source { provider, capabilities, keeps_memory: plan.keeps_memory, sanitizer };
        let classes = Classes::new(&plan)?;
        let largest_class = plan.classes.last().map_or(0, |&(block, _)| block);
        let pool = Arc::new_cyclic(|this: &Weak<Self>| {
            let (manager, label_set) = (budget.id.get(), labels.as_ptr());
            let owner = SpanOwner { manager, pool: this.as_ptr().cast(), label_set };
            let backing = Arc::new(Backing::new(source, commons, state.clone(), this.clone()));
            Self {
                state,
                caches: ThreadCaches::new(classes, backing.clone(), this.clone()),
                deferred: DeferredFrees::new(backing.clone(), this.clone()),
                heaps: Heaps::new(new_strategy, &plan, owner, backing.clone()),
                backing,
                manager_id: budget.id,
                span_sizes: largest_class + 1..plan.largest_pooled.min(MAX_SIZE) + 1,
                observers,
                decay: (budget.settings.now(), AtomicU64::new(0)),
                blueprint,
                identity: Mutex::new(identity),
                labels,
                this: this.clone(),
                keep_alive: Mutex::default(),
            }
        });
        pool.heaps.start().map(|()| pool)
    }

    /// Runs `work` on a drain, unless the memory is another process's.
    pub(crate) fn drain(&self, work: impl FnOnce(&mut Drain<'_>)) -> Result<(), Error> {
        if self.state.is_inherited() {
            return Ok(());
        }
        let mut drain = Drain::new(self);
        work(&mut drain);
        drain.finish()
    }

    /// Releases what is idle, while the manager has more than `keep` bytes.
    pub(crate) fn trim(&self, keep: usize) -> Result<(), Error> {
        self.drain(|drain| _ = drain.gather(Depth::All).reclaim(Round::down_to(keep)))
    }

    /// Releases what the strategy no longer keeps, and what the device lacks of the headroom.
    pub(crate) fn maintain(&self) -> Result<(), Error> {
        self.drain(|drain| {
            drain.gather(Depth::All).reclaim(Round::routine(self.budget()));
            if let Some(lack) = self.backing.lack_of_headroom(0) {
                drain.reclaim(Round::for_bytes(lack));
            }
            self.observers.tell(Call::Maintain);
        })
    }

    /// Releases `bytes` of what is idle, as far as the release threshold allows.
    pub(crate) fn release_idle(&self, bytes: usize) -> Result<(), Error> {
        let before = self.budget().kept();
        let keep = before.saturating_sub(bytes).max(self.budget().threshold());
        if keep >= before {
            return Ok(());
        }
        let result = self.trim(keep);
        self.observers.tell(Call::Trim(keep));
        result
    }

    /// Gives the strategy a routine call, if it has had none from here in this second. The fast paths
    /// send a request this way now and then, so memory decays although they never ask the strategy.
    #[inline]
    pub(crate) fn decay(&self) {
        let (start, last) = &self.decay;
        // A model has no time.
        let now = if cfg!(loom) { *start } else { self.budget().settings.now() };
        let second = now.saturating_duration_since(*start).as_secs();
        if last.load(Relaxed) < second && last.swap(second, Relaxed) < second {
            Drain::new(self).reclaim(Round::routine(self.budget()));
        }
    }

    /// Tickets that cover every pending free, and every page that waits to leave its old address.
    pub(super) fn open_tickets(&self) -> Vec<Ticket> {
        if !self.deferred.is_used() {
            return Vec::new();
        }
        let mut tickets =
            [self.deferred.tickets(), self.heaps.tickets(), self.backing.tickets()].concat();
        tickets.retain(|ticket| !ticket.is_complete());
        tickets
    }

    /// Blocks until every pending free is complete, and returns the errors of those that fail.
    pub(crate) fn wait_for_pending(&self) -> Vec<Error> {
        if self.state.is_inherited() {
            return Vec::new();
        }
        let mut tickets = self.open_tickets();
        tickets.sort_by_key(|ticket| (ticket.timeline.id, std::cmp::Reverse(ticket.epoch)));
        tickets.dedup_by_key(|ticket| ticket.timeline.id);
        let wait =
            |ticket: &Ticket| self.budget().call(|| ticket.timeline.wait(ticket.epoch))?.err();
        tickets.iter().filter_map(wait).collect()
    }

    /// Ends allocation. What is idle goes now, and the rest as it is freed.
    pub(crate) fn retire(&self) -> Result<(), Error> {
        if self.state.advance(Life::Retired).is_ok() {
            self.caches.wait_for_frees();
        }
        self.trim(0)
    }

    /// Retires a sub-pool whose last handle has gone. It goes itself once it holds no memory.
    pub(crate) fn end(self: &Arc<Self>) {
        if self.state.is_inherited() {
            // Its drop would call the parent's driver.
            return std::mem::forget(self.clone());
        }
        *self.keep_alive.lock() = Some(self.clone());
        self.budget().note(self.retire());
        if self.backing.keeps_memory && !self.state.is_observed() {
            self.deferred.listen_to_all();
        }
        self.observers.retired(|| self.stats());
    }

    /// Takes back what `stream` has finished with.
    pub(crate) fn take_back_from(&self, stream: &Timeline, event: Event) -> Result<(), Error> {
        let budget = self.budget();
        let is_over_threshold = budget.totals.reserved.now() as usize > budget.threshold();
        self.drain(|drain| {
            if (event == Event::Synchronized && is_over_threshold) || self.state.is_retired() {
                drain.gather(Depth::Stream(stream)).reclaim(Round::down_to(budget.threshold()));
                return;
            }
            drain.return_complete(Reach::Stream(stream));
            // Only a cache limit releases memory below the threshold.
            if budget.settings.cache_limit.is_some() {
                drain.reclaim(Round::routine(budget));
            }
        })
    }

    /// Brings `pending` up to date for blocks that were freed with fences.
    pub(crate) fn poll_users_fences(&self) {
        if !self.state.is_inherited() {
            self.deferred.poll_users_fences();
        }
    }

    /// Where its bytes are, by each owner's count.
    pub(crate) fn holdings(&self) -> Holdings {
        let (deferred, heaps) = (self.deferred.bytes(), self.heaps.bytes());
        Holdings {
            unpublished: self.caches.settle() + deferred.unpublished + heaps.unpublished,
            pending: deferred.pending + heaps.pending,
            in_use_or_cached: heaps.in_spans.saturating_sub(deferred.pending + deferred.complete),
            in_heaps: heaps.in_spans + heaps.outside_spans,
            largest_hole: heaps.largest_hole,
            idle: Idle {
                deferred: deferred.complete,
                heaps: heaps.outside_spans.saturating_sub(heaps.pending),
                ..Idle::default()
            },
        }
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats::of(&self.backing.account().own, || self.holdings())
    }

    /// Has each owner check its own records.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        self.caches.check_invariants()?;
        self.deferred.check_invariants()?;
        self.heaps.check_invariants()?;
        self.backing.check_invariants(self.heaps.bytes().reserved())
    }
}

impl Member for Pool {
    #[inline]
    fn groups(&self) -> Groups<'_> {
        self.backing.groups()
    }

    fn budget(&self) -> &Budget {
        self.backing.budget()
    }

    fn give_up(&self, wanted: usize, taken_from: Option<Among>) -> (usize, Vec<Ticket>) {
        taken_from.inspect(|&among| self.backing.clear_candidate(among));
        let (mut released, mut tickets) = (0, Vec::new());
        self.budget().note(self.drain(|drain| {
            drain.gather(Depth::Shortage);
            self.heaps.publish();
            // Before the round: a free that completes after it must not go unnoticed.
            tickets = self.open_tickets();
            tickets.retain(|ticket| ticket.timeline.health().is_ok());
            // What is named may not go: the provider can refuse it, and a capture can keep it.
            while drain.released < wanted
                && drain.reclaim(Round::for_bytes(wanted - drain.released))
            {}
            released = drain.released;
            if released >= wanted || !tickets.is_empty() || self.backing.has_unreleased() {
                self.backing.keep_candidate();
            }
        }));
        (released, tickets)
    }

    fn usage(&self) -> Usage {
        let (holdings, stats) = (self.holdings(), self.backing.account());
        let live = holdings.unpublished.saturating_add_signed(stats.own.used.now());
        let not_live = stats.reserved().saturating_sub(live);
        let Holdings { unpublished, pending, largest_hole, .. } = holdings;
        Usage { unpublished, pending, not_live, largest_hole }
    }

    fn after_captures(&self) {
        self.budget().note(self.drain(|drain| drain.release_again(true, false)));
    }
}

impl Listener for Pool {
    fn notify(&self, stream: &Timeline, event: Event) -> Result<(), Error> {
        let result = self.take_back_from(stream, event);
        self.observers.tell(Call::Stream(stream, event));
        result
    }
}

impl ThreadExit for Pool {
    fn on_thread_exit(&self, slot: usize) {
        self.budget().note(self.drain(|drain| {
            // Its slabs can be adopted from now on.
            drain.note_change();
            drain.return_slabs(self.caches.detach(slot));
        }));
    }
}
