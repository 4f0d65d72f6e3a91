//! Which candidate to recommend.

use anyhow::Result;
use indicatif::ProgressBar;
use subpool_log::Log;

use crate::backend::Backend;
use crate::replay::{self, Run, Terms};
use crate::settings::{Candidate, Strategy};

/// One percent of a job's time in the driver is as bad as this many percent more memory.
const MEMORY_FOR_TIME: f64 = 5.0;
/// A gain below this is no reason to change a setting, and a loss above it on any log rules one out.
const MARGIN: f64 = 1.01;
/// Nor is one chosen that gives the driver this much more of a job's time: a real free may also wait for the device.
const MOST_TIME_LOST: f64 = 0.001;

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

fn cost(run: &Run) -> f64 {
    run.ratio() * (1.0 + MEMORY_FOR_TIME * run.driver_share)
}

impl Trial {
    /// Runs `candidate` on each log, on the terms that `terms` gives for that.
    pub fn run(
        candidate: Candidate,
        inputs: &[Input],
        backend: &Backend<'_>,
        terms: impl Fn(&Log) -> Terms,
        progress: &ProgressBar,
    ) -> Result<Self> {
        let run =
            |Input { log, .. }: &Input| replay::run(log, &candidate, backend, terms(log), progress);
        Ok(Self { runs: inputs.iter().map(run).collect::<Result<_>>()?, candidate })
    }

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

    /// The mean part of a long job's time that goes to the driver.
    pub fn driver_share(&self) -> f64 {
        self.runs.iter().map(|run| run.driver_share).sum::<f64>() / self.runs.len() as f64
    }

    /// Lower is better.
    pub fn cost(&self) -> f64 {
        self.mean(cost) * (1.0 + (MARGIN - 1.0) / 4.0).powi(self.candidate.changes() as i32)
    }

    fn clearly_beats(&self, other: &Self) -> bool {
        let holds = |(ours, theirs): (&Run, &Run)| {
            let is_worse_in_both =
                ours.ratio() > theirs.ratio() && ours.driver_ms > theirs.driver_ms;
            cost(ours) <= cost(theirs) * MARGIN
                && ours.driver_share <= theirs.driver_share + MOST_TIME_LOST
                && !is_worse_in_both
        };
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

/// The indices of the trials that no other beats in both memory and driver time, the leanest first.
pub fn front(trials: &[Trial]) -> Vec<usize> {
    let mut order: Vec<_> =
        (0..trials.len()).filter(|&index| trials[index].is_complete()).collect();
    let rank = |trial: &Trial| {
        let [footprint, share] = [trial.footprint() * 1e3, trial.driver_share() * 1e9];
        (footprint.round() as u64, share as u64, trial.candidate.changes())
    };
    order.sort_by_key(|&index| rank(&trials[index]));
    // A row must save a quarter of the time to be worth showing.
    let mut bar = f64::INFINITY;
    order.retain(|&index| {
        let share = trials[index].driver_share();
        (share < bar).then(|| bar = 0.75 * share).is_some()
    });
    order
}
