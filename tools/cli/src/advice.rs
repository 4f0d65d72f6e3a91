//! Which candidate to recommend.

use crate::replay::Run;
use crate::settings::{Candidate, Strategy};
use subpool_log::Log;

/// A log counts as this many events longer, as the driver calls of a short one cost nothing noticeable.
const MORE_EVENTS: f64 = 10_000.0;
/// A gain below this is no reason to change a setting, and a loss above it on any log rules one out.
const MARGIN: f64 = 1.01;

/// A log with its name.
pub struct Input {
    pub name: String,
    pub log: Log,
}

/// A candidate with its run on each log.
pub struct Trial {
    pub candidate: Candidate,
    pub runs: Vec<Run>,
}

/// A driver call for every hundred events costs as much as one percent more memory.
fn cost(run: &Run) -> f64 {
    run.ratio() * (1.0 + run.provider_calls as f64 / (run.events as f64 + MORE_EVENTS))
}

impl Trial {
    pub fn is_complete(&self) -> bool {
        self.runs.iter().all(|run| run.error.is_none())
    }

    fn mean(&self, of: fn(&Run) -> f64) -> f64 {
        (self.runs.iter().map(|run| of(run).ln()).sum::<f64>() / self.runs.len() as f64).exp()
    }

    /// The geometric mean of peak reserved over peak live bytes.
    pub fn footprint(&self) -> f64 {
        self.mean(Run::ratio)
    }

    pub fn calls(&self) -> u64 {
        self.runs.iter().map(|run| run.provider_calls).sum()
    }

    /// Lower is better.
    pub fn cost(&self) -> f64 {
        self.mean(cost) * (1.0 + (MARGIN - 1.0) / 4.0).powi(self.candidate.changes() as i32)
    }

    fn clearly_beats(&self, other: &Self) -> bool {
        let holds = |(ours, theirs)| cost(ours) <= cost(theirs) * MARGIN;
        self.mean(cost) * MARGIN < other.mean(cost) && self.runs.iter().zip(&other.runs).all(holds)
    }
}

/// The index of the best trial that has completed, if any has. The first with `Arena` stands unless
/// another clearly beats it.
pub fn choose(trials: &[Trial]) -> Option<usize> {
    let usual = trials.iter().position(|trial| trial.candidate.strategy == Strategy::Arena);
    let usual = usual.filter(|&index| trials[index].is_complete());
    let is_better = |trial: &Trial| {
        trial.is_complete() && usual.is_none_or(|usual| trial.clearly_beats(&trials[usual]))
    };
    let better = (0..trials.len()).filter(|&index| is_better(&trials[index]));
    better.min_by(|&one, &other| trials[one].cost().total_cmp(&trials[other].cost())).or(usual)
}

/// The indices of the trials that no other beats in both memory and driver calls, the leanest first.
pub fn front(trials: &[Trial]) -> Vec<usize> {
    let mut order: Vec<_> =
        (0..trials.len()).filter(|&index| trials[index].is_complete()).collect();
    let rank = |trial: &Trial| {
        ((trial.footprint() * 1000.0).round() as u64, trial.calls(), trial.candidate.changes())
    };
    order.sort_by_key(|&index| rank(&trials[index]));
    // A row must save a quarter of the calls to be worth showing.
    let mut bar = f64::INFINITY;
    order.retain(|&index| {
        let calls = trials[index].calls() as f64;
        (calls < bar).then(|| bar = 0.75 * calls).is_some()
    });
    order
}
