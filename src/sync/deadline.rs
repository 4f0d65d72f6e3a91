//! Polling with a time limit.

use std::time::{Duration, Instant};

use super::shim::back_off;

/// How long a caller is still willing to wait for something that it can only poll.
pub(crate) struct Deadline {
    since: Instant,
    limit: Duration,
    round: u32,
}

/// Waits for other threads, for as long as it takes.
pub(crate) fn wait_until(mut is_done: impl FnMut() -> bool) {
    (0..=u32::MAX).chain(std::iter::repeat(u32::MAX)).take_while(|_| !is_done()).for_each(back_off);
}

impl Deadline {
    pub(crate) fn new(limit: Duration) -> Self {
        Self::since(Instant::now(), limit)
    }

    pub(crate) fn since(since: Instant, limit: Duration) -> Self {
        Self { since, limit, round: 0 }
    }

    /// Waits for other threads until `is_done`, and returns `false` if the time is up first. A loom
    /// model waits for as long as it takes.
    pub(crate) fn wait_until(&mut self, mut is_done: impl FnMut() -> bool) -> bool {
        while !is_done() {
            if cfg!(loom) {
                back_off(0);
            } else if !self.pause() {
                return false;
            }
        }
        true
    }

    /// Waits a little and returns `true`, or returns `false` once the time is up. A loom model
    /// has no time, so there it is always up.
    pub(crate) fn pause(&mut self) -> bool {
        if cfg!(loom) || self.since.elapsed() >= self.limit {
            return false;
        }
        back_off(self.round);
        self.round = self.round.saturating_add(1);
        true
    }
}
