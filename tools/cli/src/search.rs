//! The search of `tune`: from each strategy's defaults, one setting at a time.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use indicatif::ProgressBar;
use rayon::prelude::*;
use subpool_log::{Log, Other};

use crate::advice::{Input, Trial, choose, front};
use crate::backend::Backend;
use crate::replay::Terms;
use crate::settings::{Candidate, Settings, Strategy};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
/// How often the best candidate of each strategy is varied.
const ROUNDS: usize = 3;

/// About how many calls of each log the best few candidates are run for at the end. A footprint can still
/// grow after many passes.
const FINAL_CALLS: usize = 5_000_000;

/// The terms on which all candidates are compared.
pub fn briefly(log: &Log) -> Terms {
    Terms::lasting(log, 0)
}

/// Runs each strategy's defaults, and then the trials that are worth showing, for longer. If it `draws`,
/// the runs have pictures.
pub fn finals(
    trials: &[Trial],
    inputs: &[Input],
    backend: &Backend<'_>,
    draws: bool,
    progress: &ProgressBar,
) -> Result<Vec<Trial>> {
    let mut best: Vec<_> = front(trials).into_iter().chain(choose(trials)).collect();
    best.retain(|&index| index >= Strategy::ALL.len());
    best.sort_by(|&one, &other| {
        trials[one].footprint().total_cmp(&trials[other].footprint()).then(one.cmp(&other))
    });
    best.dedup();
    let shown: Vec<_> = (0..Strategy::ALL.len()).chain(best).collect();
    let terms = |log: &Log| Terms { draws, ..Terms::lasting(log, FINAL_CALLS) };
    let events =
        inputs.iter().map(|Input { log, .. }| log.events.len() * terms(log).passes as usize);
    progress.set_length(progress.position() + (shown.len() * events.sum::<usize>()) as u64);
    let again = |index: usize| {
        Trial::run(trials[index].candidate.clone(), inputs, backend, terms, progress)
    };
    shown.into_par_iter().map(again).collect()
}

/// The trials, of which the first are each strategy's defaults.
pub fn search(
    inputs: &[Input],
    backend: &Backend<'_>,
    progress: &ProgressBar,
) -> Result<Vec<Trial>> {
    let events: usize = inputs
        .iter()
        .map(|input| input.log.events.len() * briefly(&input.log).passes as usize)
        .sum();
    let defaults =
        Strategy::ALL.map(|strategy| Candidate { strategy, settings: Settings::default() });
    let (mut next, mut seen, mut trials) = (defaults.to_vec(), HashSet::new(), Vec::new());
    for round in 0..=ROUNDS {
        next.retain(|candidate| seen.insert((candidate.strategy.name(), candidate.flags())));
        // Each later round tries about thirty.
        progress.set_length(((seen.len() + 30 * (ROUNDS - round)) * events) as u64);
        let attempt = |candidate| Trial::run(candidate, inputs, backend, briefly, progress);
        trials.extend(next.into_par_iter().map(attempt).collect::<Result<Vec<_>>>()?);
        next = Strategy::ALL
            .iter()
            .flat_map(|&strategy| neighbours(best_of(&trials, strategy), inputs, backend))
            .collect();
    }
    Ok(trials)
}

/// Of those that fail, the one that gets furthest is the best.
fn best_of(trials: &[Trial], strategy: Strategy) -> &Candidate {
    let calls_left =
        |trial: &Trial| std::cmp::Reverse(trial.runs.iter().map(|run| run.events).sum::<usize>());
    let better = |one: &&Trial, other: &&Trial| {
        calls_left(one).cmp(&calls_left(other)).then(one.cost().total_cmp(&other.cost()))
    };
    let own = trials.iter().filter(|trial| trial.candidate.strategy == strategy);
    &own.min_by(better).expect("each strategy has been tried").candidate
}

/// The candidates that differ from `from` in one setting that can matter here.
fn neighbours(from: &Candidate, inputs: &[Input], backend: &Backend<'_>) -> Vec<Candidate> {
    let any_other =
        |is_it: fn(&Other) -> bool| inputs.iter().any(|input| input.log.others.iter().any(is_it));
    let has_pages = backend.scene.virtual_memory
        || any_other(|other| matches!(other, Other::Open(key) if key.page_size.is_some()));
    let mut steps = Steps { from: from.clone(), found: Vec::new() };
    match from.strategy {
        Strategy::Arena => {
            steps.vary(|s| &mut s.largest_pooled, [4 * MIB, 32 * MIB, 256 * MIB]);
            steps.vary(|s| &mut s.classes_per_doubling, [2, 8]);
            steps.vary(|s| &mut s.smallest_region, [32 * MIB, 256 * MIB, GIB]);
            steps.vary(|s| &mut s.parking, [false]);
            if has_pages {
                steps.vary(|s| &mut s.slack, [0.0, 0.01, 0.05, 0.1, 0.25]);
                steps.vary(|s| &mut s.moving_pages, [false]);
                steps.vary(|s| &mut s.grow_in_place, [false]);
            }
            if any_other(|other| matches!(other, Other::Clock(_))) {
                steps.vary(|s| &mut s.decay, [1, 100].map(Duration::from_secs));
            }
        }
        Strategy::Bucket => {
            // Unified Runtime's defaults for device memory, so that its variable can say the same.
            let settings = &mut steps.from.settings;
            if !any_other(
                |other| matches!(other, Other::Open(key) if key.memory_type.as_deref() != Some("device") || key.smallest_class > Some(512)),
            ) {
                settings.smallest_class = Some(512);
            }
            settings.largest_pooled.get_or_insert(4 * MIB);
            settings.capacity.get_or_insert(4);
            settings.slab_size.get_or_insert(64 * KIB);
            steps.vary(|s| &mut s.largest_pooled, [MIB, 16 * MIB, 64 * MIB, GIB]);
            steps.vary(|s| &mut s.capacity, [1, 16, 128]);
            steps.vary(|s| &mut s.slab_size, [512 * KIB, 2 * MIB]);
        }
        Strategy::Buddy => {
            steps.vary(|s| &mut s.largest_pooled, [4 * MIB, 32 * MIB]);
            steps.vary(|s| &mut s.region_size, [16 * MIB, 512 * MIB]);
            steps.vary(|s| &mut s.idle_regions, [1, 32]);
        }
        Strategy::Direct => return Vec::new(),
    }
    let peak = inputs
        .iter()
        .map(|input| input.log.peak_live)
        .max()
        .unwrap_or(0)
        .min(1 << 50)
        .next_power_of_two();
    steps.vary(|s| &mut s.cache_limit, [peak / 64, peak / 8]);
    steps.vary(|s| &mut s.release_threshold, [2 * peak]);
    if backend.scene.uses_streams() && inputs.iter().any(|input| input.log.streams > 1) {
        steps.vary(|s| &mut s.device_waits, [true]);
    }
    steps.found
}

struct Steps {
    from: Candidate,
    found: Vec<Candidate>,
}

impl Steps {
    fn vary<T>(
        &mut self,
        field: fn(&mut Settings) -> &mut Option<T>,
        values: impl IntoIterator<Item = T>,
    ) {
        for value in values {
            let mut candidate = self.from.clone();
            *field(&mut candidate.settings) = Some(value);
            self.found.push(candidate);
        }
    }
}
