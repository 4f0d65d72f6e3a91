//! The one rule that stops pages from moving: the share of the time that it may take.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::budget::Settings;
use crate::sync::lock_std;

/// Real jobs' moves take about 1% of their time. A tight loop's would take nearly all of it.
const SHARE: f64 = 0.03;
/// How much can be saved up. The moves of a job come in bursts, most of all at its start.
const MOST_SAVED: Duration = Duration::from_secs(1);

/// The time by which the moves so far will have been earned. Only footprint depends on it, so loom need
/// not see it.
#[derive(Default)]
pub(super) struct Credit(Mutex<Option<Instant>>);

impl Credit {
    pub(super) fn is_left(&self, settings: &Settings) -> bool {
        let earned_at = *lock_std(&self.0);
        let debt = |at: Instant| at.saturating_duration_since(settings.now()).mul_f64(SHARE);
        earned_at.is_none_or(|at| debt(at) < MOST_SAVED)
    }

    /// Runs `call`, and counts its time if it `is_move`.
    pub(super) fn spend<T>(
        &self,
        settings: &Settings,
        is_move: bool,
        call: impl FnOnce() -> T,
    ) -> T {
        if !is_move {
            return call();
        }
        let (began, result) = (settings.now(), call());
        let cost = settings.now().saturating_duration_since(began).min(MOST_SAVED);
        let mut earned_at = lock_std(&self.0);
        *earned_at = Some(earned_at.map_or(began, |at| at.max(began)) + cost.div_f64(SHARE));
        result
    }
}
