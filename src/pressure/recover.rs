//! Trying a request again until it is served, or is known not to fit.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::room::{Debtor, Pressure, competitors};
use crate::backing::{Among, Usage, Waiter};
use crate::contract::MAX_SIZE;
use crate::error::{Error, ErrorKind, Shortage, ShortageCause};
use crate::sync::{Deadline, run_errands, scaled};

/// How often a request tries again just because memory has changed hands. Then it waits until none is
/// on its way, and tries once more.
const EAGER_TRIES: usize = scaled(32, 3);
/// How long it waits for other threads that get nowhere. Not for good: their provider may be waiting
/// for the caller.
const PATIENCE: Duration = Duration::from_secs(1);
/// How many times that it waits while their calls to providers do succeed.
const PATIENCE_WITH_PROGRESS: usize = 30;

/// What the shortage callback is told of a request.
pub(crate) struct Asker<'a> {
    pub(crate) key: &'a dyn Any,
    /// It is asked before each try, as the callback can change what a wake needs.
    pub(crate) size: &'a dyn Fn() -> usize,
    pub(crate) align: usize,
}

/// One try at a request, in every way that there is. `None` if it has found no room, and has no new
/// error to show for it.
type Try<'a, T> = &'a dyn Fn(&Pressure<'_>) -> Result<Option<T>, Error>;

impl Pressure<'_> {
    /// Serves a request that has failed with `error` for lack of memory, or says what is held.
    #[cold]
    pub(crate) fn recover<T>(
        mut self,
        asker: &Asker<'_>,
        mut error: Error,
        serve: Try<'_, T>,
    ) -> Result<T, Error> {
        run_errands();
        let budget = self.backing.budget();
        let (mut deadline, mut retries, mut may_ask) = (None, 0, true);
        loop {
            // In this order, bytes that another thread is waking are never counted twice.
            let live = (budget.totals.used.now() - budget.totals.asleep.now()).max(0);
            let size = (asker.size)();
            if size.saturating_add_signed(live) <= budget.max_size()
                && size <= MAX_SIZE
                && let Some(served) = self.try_in_turn(serve, &mut error)?
            {
                return Ok(served);
            }
            let debtors = self.debtors.take().into_values();
            let debtors: Vec<_> = debtors.map(|debtor| (debtor.member.usage(), debtor)).collect();
            let shortage = self.describe((size, asker.align), &error, &debtors, retries);
            let mut ask = || {
                may_ask = may_ask && budget.ask_for_retry(asker.key, &shortage);
                retries += usize::from(may_ask);
                may_ask
            };
            let outlook = self.outlook(size, &error, &debtors);
            let mut wait = || self.wait_for_pending(&debtors, &mut deadline, &mut error);
            let is_worth_a_try = match outlook {
                Outlook::Likely => wait() || ask(),
                Outlook::Possible => ask() || wait(),
                Outlook::Hopeless => ask(),
            };
            if !is_worth_a_try {
                return Err(error.with_shortage(shortage));
            }
            self.ceiling.take();
        }
    }

    /// Takes a place in the queue, and tries until a try has failed during which no other thread had
    /// memory in hand. Others need not queue behind a request that waits for the device, or is in the
    /// callback, so it leaves the queue again.
    fn try_in_turn<T>(&mut self, serve: Try<'_, T>, error: &mut Error) -> Result<Option<T>, Error> {
        (self.waiter, self.gives_way) = (Some(Waiter::join(self.backing.groups())), true);
        let mut tries = 0;
        let outcome = loop {
            tries += 1;
            match self.try_once(serve) {
                Ok(None) => {}
                Err(latest) if latest.is_shortage() => *error = latest,
                served => break served,
            }
            if !self.gives_way {
                *error =
                    error.clone().with_suffix("other threads did not finish with their memory");
                break Ok(None);
            }
            match (tries <= EAGER_TRIES).then(|| self.wait_for_others(error, tries < EAGER_TRIES)) {
                Some(Others::HaveMovedMemory) => {}
                Some(Others::AreStuck) => self.gives_way = false,
                Some(Others::AreDone) | None => break Ok(None),
            }
        };
        self.waiter = None;
        outcome
    }

    fn try_once<T>(&mut self, serve: Try<'_, T>) -> Result<Option<T>, Error> {
        self.waiter.iter_mut().for_each(Waiter::begin_try);
        let mut transit = self.backing.begin_transit();
        let served = serve(self);
        // An earlier request may have missed what this try has had in hand.
        let is_first =
            |waiter: &Waiter<'_>| waiter.is_first(Among::Manager) && waiter.is_first(Among::Device);
        transit.is_empty = self.waiter.as_ref().is_some_and(is_first);
        served
    }

    /// Waits until the request is the first in the queue, and no memory is on its way or, if it
    /// `is_eager`, some has changed hands.
    fn wait_for_others(&self, error: &Error, is_eager: bool) -> Others {
        let Some(waiter) = &self.waiter else { return Others::AreDone };
        let groups = || competitors(error).iter().copied();
        let has_changed = || groups().any(|among| waiter.has_changed(among));
        let is_ready = || {
            groups().all(|among| waiter.is_first(among))
                && (groups().all(|among| waiter.is_quiet(among)) || (is_eager && has_changed()))
        };
        let reserved = || self.backing.group(Among::Device).reserved();
        for _ in 0..PATIENCE_WITH_PROGRESS {
            let before = reserved();
            let patience = PATIENCE.max(self.backing.budget().settings.pending_timeout);
            if Deadline::new(patience).wait_until(is_ready) {
                return if has_changed() { Others::HaveMovedMemory } else { Others::AreDone };
            }
            if reserved() == before {
                break;
            }
        }
        Others::AreStuck
    }

    /// Whether waiting for pending frees would make room for `size` bytes.
    fn outlook(&self, size: usize, error: &Error, debtors: &[(Usage, Debtor)]) -> Outlook {
        let usages = || debtors.iter().filter(|(_, debtor)| !debtor.tickets.is_empty());
        let sum = |part: fn(&Usage) -> usize| usages().map(|(usage, _)| part(usage)).sum::<usize>();
        let lack = self.lack.get().min(size);
        // A full device may lack as little as a byte.
        let is_known = error.kind() == ErrorKind::LimitExceeded;
        if usages().next().is_none() || (is_known && sum(|usage| usage.not_live) < lack) {
            Outlook::Hopeless
        } else if sum(|usage| usage.pending) >= lack {
            Outlook::Likely
        } else {
            Outlook::Possible
        }
    }

    /// Returns whether a pending free has completed in time. All of a request's waits share one limit.
    fn wait_for_pending(
        &self,
        debtors: &[(Usage, Debtor)],
        deadline: &mut Option<Deadline>,
        error: &mut Error,
    ) -> bool {
        let timeout = self.backing.budget().settings.pending_timeout;
        let has_ended = |(_, Debtor { member, tickets }): &(Usage, Debtor)| {
            tickets
                .iter()
                .any(|ticket| member.budget().poll(ticket) || ticket.timeline.health().is_err())
        };
        let deadline = deadline.get_or_insert_with(|| Deadline::new(timeout));
        while deadline.pause() {
            if debtors.iter().any(has_ended) {
                return true;
            }
        }
        let remark = format!("pending frees did not help within {timeout:?}");
        *error = error.clone().with_suffix(remark);
        false
    }

    fn describe(
        &self,
        (size, align): (usize, usize),
        error: &Error,
        debtors: &[(Usage, Debtor)],
        retries: usize,
    ) -> Shortage {
        let (budget, own) = (self.backing.budget(), &self.backing.member);
        let is_sibling = |Debtor { member, .. }: &Debtor| {
            member.budget().id == budget.id && !std::ptr::addr_eq(Arc::as_ptr(member), own.as_ptr())
        };
        let siblings =
            debtors.iter().filter(|(_, debtor)| is_sibling(debtor)).map(|&(usage, _)| usage);
        let own = own.upgrade().map(|own| own.usage()).unwrap_or_default();
        let usages: Vec<_> = siblings.chain([own]).collect();
        let held = (budget.totals.reserved.now() + budget.totals.asleep.now()).max(0) as usize;
        let unpublished: usize = usages.iter().map(|usage| usage.unpublished).sum();
        let live = unpublished.saturating_add_signed(budget.totals.used.now()).min(held);
        let pending = usages.iter().map(|usage| usage.pending).sum();
        let max_size = (error.kind() == ErrorKind::LimitExceeded).then(|| budget.max_size());
        let (idle, reserved) = (held.saturating_sub(live + pending), budget.totals.reserved.now());
        let room = max_size.map(|max_size| max_size.saturating_sub(reserved as usize));
        // What sleeps could be neither used nor released.
        let awake = idle.min((reserved as usize).saturating_sub(live + pending));
        let (largest_hole, cause) =
            (own.largest_hole, ShortageCause::of(size, room, pending, awake));
        Shortage { size, align, max_size, live, pending, idle, retries, largest_hole, cause }
    }
}

/// What the other threads of a request's groups have done since its last try.
enum Others {
    HaveMovedMemory,
    AreDone,
    AreStuck,
}

/// Whether pending frees would make room.
enum Outlook {
    /// They are enough by themselves, so they come before the callback, which may cost the user much.
    Likely,
    /// They are few, but may be all that keeps idle memory from going.
    Possible,
    Hopeless,
}
