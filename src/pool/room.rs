//! Making room for a request that is short of memory, in its own sub-pool and in others.

use std::cell::RefCell;
use std::sync::Arc;

use super::drain::Depth;
use super::state::Pool;
use crate::backing::{Rivals, Turn};
use crate::error::{Error, ErrorKind};
use crate::heaps::Round;
use crate::order::Ticket;

/// How often one step is repeated, as others take the room that has been made for it on a device.
const RETRIES: usize = 64;

/// A request's right to make room, and what that has run into.
pub(super) struct Room<'a> {
    pub(super) turn: Turn<'a>,
    /// The pending frees that might yet make room, with their sub-pools.
    pub(super) pending: RefCell<Vec<(Arc<Pool>, Vec<Ticket>)>>,
}

/// Those whose idle memory could end the shortage that `error` reports.
pub(super) fn rivals_for(error: &Error) -> &'static [Rivals] {
    match error.kind() {
        ErrorKind::LimitExceeded => &[Rivals::OfManager],
        _ => &[Rivals::OnDevice, Rivals::OfManager],
    }
}

impl Pool {
    pub(super) fn claim_room(&self) -> Room<'_> {
        Room { turn: self.backing.take_turn(), pending: RefCell::default() }
    }

    /// Gets memory by `step`, which says on failure how many bytes it needs. In a shortage, it
    /// tries again for as long as releasing idle memory helps.
    #[inline]
    pub(super) fn with_room<T>(
        &self,
        room: Option<&Room<'_>>,
        mut step: impl FnMut(Option<&Turn<'_>>) -> Result<T, (Error, usize)>,
    ) -> Result<T, Error> {
        let mut retries = 0..RETRIES;
        loop {
            let (error, bytes) = match step(room.map(|room| &room.turn)) {
                Ok(memory) => return Ok(memory),
                Err(failure) => failure,
            };
            let room = room.filter(|_| error.is_shortage() && retries.next().is_some());
            if !room.is_some_and(|room| self.make_room(&error, bytes, room)) {
                return Err(error);
            }
        }
    }

    /// Releases idle memory so that `bytes` fit, and returns whether another try is worthwhile.
    #[cold]
    fn make_room(&self, error: &Error, bytes: usize, room: &Room<'_>) -> bool {
        let is_limit = error.kind() == ErrorKind::LimitExceeded;
        room.turn.claim(bytes);
        room.pending.borrow_mut().clear();
        let wanted = |released: usize| match is_limit {
            true => self.budget().shortfall(bytes, &room.turn),
            false => bytes.saturating_sub(released),
        };
        let mut released = self.give_up(wanted(0), room);
        for &rivals in rivals_for(error) {
            let mut candidates = self.backing.group(rivals).take_candidates();
            while wanted(released) > 0
                && let Some(candidate) = candidates.next()
            {
                if let Some(pool) =
                    candidate.upgrade().and_then(|pool| pool.downcast::<Self>().ok())
                {
                    pool.backing.clear_candidate(rivals);
                    released += pool.give_up(wanted(released), room);
                }
            }
        }
        if is_limit { wanted(released) == 0 } else { released > 0 }
    }

    /// Releases `wanted` bytes if it can, and returns about how many went.
    fn give_up(&self, wanted: usize, room: &Room<'_>) -> usize {
        let reserved = self.backing.account().reserved();
        let released = || reserved.saturating_sub(self.backing.account().reserved());
        self.budget().note(self.gather(Depth::Shortage));
        self.heaps.publish();
        // Before the round: a free that completes after it must not go unnoticed.
        let mut tickets = self.open_tickets();
        tickets.retain(|ticket| ticket.timeline.health().is_ok());
        if released() < wanted {
            self.budget().note(self.reclaim(Round::for_bytes(wanted - released())));
        }
        if released() >= wanted || !tickets.is_empty() || self.backing.has_leftovers() {
            self.backing.keep_candidate();
        }
        if !tickets.is_empty() {
            room.pending.borrow_mut().push((self.pin(), tickets));
        }
        released()
    }
}
