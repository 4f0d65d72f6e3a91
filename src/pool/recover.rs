//! The last stage of the slow path: a request fails only if it cannot fit.

use super::attempt::Attempt;
use super::drain::Depth;
use super::request::{Request, Route};
use super::room::{Shortage, rivals_for};
use super::state::Pool;
use crate::contract::span::Effort;
use crate::error::Error;
use crate::map::BlockRef;
use crate::order::Ticket;
use crate::sync::{Deadline, scaled};

/// How often a request tries again because memory has changed hands meanwhile.
const ROUNDS: usize = scaled(32, 4);

impl Pool {
    /// Serves a request whose growth has failed with `error`, for lack of memory.
    #[cold]
    pub(super) fn recover(
        &self,
        request: &Request<'_>,
        route: Route,
        mut error: Error,
    ) -> Result<BlockRef, Error> {
        let budget = self.budget();
        let mut deadline = Deadline::new(budget.settings.pending_timeout);
        while request.size.saturating_add_signed(budget.totals.used.now()) <= budget.max_size() {
            let mut shortage =
                Shortage { turn: self.backing.take_turn(), pending: Default::default() };
            if let Some(block) = self.take_turn(request, route, &mut shortage, &mut error)? {
                return Ok(block);
            }
            // Others need not queue behind a request that waits for the device.
            let Shortage { turn, pending } = shortage;
            drop(turn);
            let pending = pending.into_inner();
            let has_changed = || {
                pending.iter().any(|(pool, tickets)| {
                    let has_failed = |ticket: &Ticket| ticket.timeline.health().is_err();
                    tickets.iter().any(|ticket| pool.budget().poll(ticket) || has_failed(ticket))
                })
            };
            if pending.is_empty() {
                break;
            }
            loop {
                if !deadline.pause() {
                    let timeout = budget.settings.pending_timeout;
                    let remark = format_args!("pending frees did not help within {timeout:?}");
                    return Err(error.with_suffix(remark));
                }
                if has_changed() {
                    break;
                }
            }
        }
        Err(error)
    }

    /// Tries in rounds, until one has failed in which no other thread had memory in hand.
    fn take_turn(
        &self,
        request: &Request<'_>,
        route: Route,
        shortage: &mut Shortage<'_>,
        error: &mut Error,
    ) -> Result<Option<BlockRef>, Error> {
        let mut deadline = self.budget().deadline_for_threads();
        for _ in 0..ROUNDS {
            shortage.turn.begin_round();
            let busy = self.backing.busy();
            let served = self.round(request, route, shortage, error);
            if shortage.turn.is_behind() {
                busy.announce();
            }
            drop(busy);
            if !matches!(served, Ok(None)) {
                return served;
            }
            if !shortage.turn.wait_for_news(rivals_for(error), &mut deadline) {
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
        shortage: &Shortage<'_>,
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
                    let attempt = Attempt { effort, may_grow, may_wait, shortage: Some(shortage) };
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
        routes.extend((!matches!(usual, Route::Unpooled)).then_some(Route::Unpooled));
        routes
    }
}
