//! The last stage of the slow path: a request fails only if it cannot fit.

use std::sync::Arc;

use super::attempt::Attempt;
use super::drain::Depth;
use super::request::{Request, Route};
use super::room::{Room, rivals_for};
use super::state::Pool;
use super::stats::Stats;
use crate::contract::MAX_SIZE;
use crate::contract::span::Effort;
use crate::error::{Error, ErrorKind, Shortage};
use crate::map::BlockRef;
use crate::order::Ticket;
use crate::sync::{Deadline, run_errands, scaled};

/// How often a request tries again because memory has changed hands meanwhile.
const ROUNDS: usize = scaled(32, 4);

/// One try with the right to make room. If memory is short, it notes why and gives `None`.
type Round<'a, T> = &'a dyn Fn(&Room<'_>, &mut Error) -> Result<Option<T>, Error>;

impl Pool {
    /// Serves a request whose growth has failed with `error`, for lack of memory, or says what is held.
    #[cold]
    pub(super) fn recover(
        &self,
        request: &Request<'_>,
        route: Route,
        mut error: Error,
    ) -> Result<BlockRef, Error> {
        run_errands();
        let (budget, mut retries) = (self.budget(), 0);
        loop {
            let mut waiting = Vec::new();
            let round =
                |room: &Room<'_>, error: &mut Error| self.round(request, route, room, error);
            if let Some(block) = self.outwait(request.size, &round, &mut error, &mut waiting)? {
                return Ok(block);
            }
            waiting
                .retain(|pool| pool.manager_id == self.manager_id && !std::ptr::eq(&**pool, self));
            waiting.sort_by_key(Arc::as_ptr);
            waiting.dedup_by_key(|pool| Arc::as_ptr(pool));
            let stats = Stats::of(&budget.totals, waiting.iter().map(|pool| &**pool).chain([self]));
            let shortage = Shortage {
                size: request.size,
                align: request.align,
                max_size: (error.kind() == ErrorKind::LimitExceeded).then(|| budget.max_size()),
                live: stats.used,
                pending: stats.pending,
                idle: (stats.reserved + stats.asleep).saturating_sub(stats.used + stats.pending),
                retries,
            };
            if !budget.ask_for_retry(&*self.identity().key, &shortage) {
                return Err(error.with_shortage(shortage));
            }
            retries += 1;
        }
    }

    /// Takes turns for as long as pending frees might help. Those are in the sub-pools of `waiting`.
    pub(super) fn outwait<T>(
        &self,
        size: usize,
        round: Round<'_, T>,
        error: &mut Error,
        waiting: &mut Vec<Arc<Self>>,
    ) -> Result<Option<T>, Error> {
        let (budget, timeout) = (self.budget(), self.budget().settings.pending_timeout);
        let mut deadline = Deadline::new(timeout);
        let live = || budget.totals.used.now() - budget.totals.asleep.now();
        while size.saturating_add_signed(live().max(0)) <= budget.max_size() && size <= MAX_SIZE {
            let mut room = self.claim_room();
            if let Some(served) = self.take_turn(round, &mut room, error)? {
                return Ok(Some(served));
            }
            // Others need not queue behind a request that waits for the device.
            let pending = room.pending.take();
            drop(room);
            *waiting = pending.iter().map(|(pool, _)| pool.clone()).collect();
            let has_changed = |(pool, tickets): &(Arc<Self>, Vec<Ticket>)| {
                tickets
                    .iter()
                    .any(|ticket| pool.budget().poll(ticket) || ticket.timeline.health().is_err())
            };
            loop {
                if pending.is_empty() {
                    return Ok(None);
                }
                if !deadline.pause() {
                    *error = error
                        .clone()
                        .with_suffix(format_args!("pending frees did not help within {timeout:?}"));
                    return Ok(None);
                }
                if pending.iter().any(has_changed) {
                    break;
                }
            }
        }
        Ok(None)
    }

    /// Tries in rounds, until one has failed in which no other thread had memory in hand.
    fn take_turn<T>(
        &self,
        round: Round<'_, T>,
        room: &mut Room<'_>,
        error: &mut Error,
    ) -> Result<Option<T>, Error> {
        let mut deadline = self.budget().deadline_for_threads();
        for _ in 0..ROUNDS {
            room.turn.begin_round();
            let busy = self.backing.busy();
            let served = round(room, error);
            if room.turn.is_behind() {
                busy.announce();
            }
            drop(busy);
            if !matches!(served, Ok(None)) {
                return served;
            }
            if !room.turn.wait_for_news(rivals_for(error), &mut deadline) {
                break;
            }
        }
        Ok(None)
    }

    /// Tries every way to serve the request, the least wasteful first.
    fn round(
        &self,
        request: &Request<'_>,
        usual: Route,
        room: &Room<'_>,
        error: &mut Error,
    ) -> Result<Option<BlockRef>, Error> {
        self.budget().check_open()?;
        self.budget().note(self.gather(Depth::Shortage));
        let routes = self.routes_from(usual);
        let stages = [
            (Effort::Thorough, &routes[..1], self.budget().settings.device_waits),
            (Effort::LastTry, &routes[..], self.budget().settings.device_waits),
            (Effort::LastTry, &routes[..], true),
        ];
        for (stage, (effort, routes, may_wait)) in stages.into_iter().enumerate() {
            if stage == 2 {
                match request.stream.filter(|_| !self.open_tickets().is_empty()) {
                    Some(stream) => self.take_behind_waits(stream),
                    None => break,
                }
            }
            for may_grow in [false, true] {
                for route in routes {
                    let attempt = Attempt { effort, may_grow, may_wait, room: Some(room) };
                    match self.attempt(request, route, attempt) {
                        Ok(None) => {}
                        Err(latest) if latest.is_shortage() => *error = latest,
                        served => return served,
                    }
                }
            }
        }
        Ok(None)
    }

    /// A request's usual route, and then those that need ever less memory.
    fn routes_from(&self, usual: Route) -> Vec<Route> {
        let mut routes = vec![usual];
        if let Route::Slab(class, _) = usual {
            let short = self.caches.classes.short_slab_request(class);
            routes.extend(short.map(|shape| Route::Slab(class, shape)));
            routes.push(Route::Span);
        }
        // The strategy's rounding may be what does not fit.
        let may_bypass = !matches!(usual, Route::Unpooled) && !self.backing.is_private;
        routes.extend(may_bypass.then_some(Route::Unpooled));
        routes
    }
}
