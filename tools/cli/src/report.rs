//! The results in words, as tables and as JSON.

use std::fmt;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use subpool_log::Log;

use crate::advice::{Input, Trial, choose};
use crate::args::Scene;
use crate::replay::Run;
use crate::settings::Strategy;

pub const COLUMNS: [&str; 10] = [
    "strategy",
    "peak reserved",
    "over live",
    "provider allocations",
    "driver calls",
    "driver ms",
    "pages moved",
    "fences",
    "ns per call",
    "result",
];

pub fn bytes(count: usize) -> String {
    HumanBytes(count as u64).to_string()
}

pub fn count(count: usize) -> String {
    HumanCount(count as u64).to_string()
}

pub fn summary(log: &Log) -> String {
    let streams = if log.streams == 1 { "stream" } else { "streams" };
    let own = format!(
        "{} events on {} {streams}; {} live at the peak",
        count(log.calls),
        log.streams,
        bytes(log.peak_live)
    );
    let Some(snapshot) = log.snapshot else { return own };
    let reserved = snapshot.pytorch_peak_reserved;
    let ratio = reserved as f64 / log.peak_live.max(1) as f64;
    format!(
        "device {}: {own}; PyTorch reserved {}, {ratio:.3} times that",
        snapshot.device,
        bytes(reserved)
    )
}

pub fn warnings(log: &Log) -> Vec<String> {
    let kinds = [
        (log.skipped.failed_allocations, "failed allocations"),
        (log.skipped.zero_sizes, "calls for zero bytes"),
        (log.skipped.unmatched_frees, "frees of blocks allocated before the log began"),
        (log.skipped.foreign_lines, "lines that are no part of the log"),
    ];
    let present: Vec<_> = kinds
        .iter()
        .filter(|(rows, _)| *rows > 0)
        .map(|(rows, kind)| format!("{kind} ({})", count(*rows)))
        .collect();
    let skipped = (!present.is_empty()).then(|| format!("not replayed: {}", present.join(", ")));
    skipped.into_iter().chain(log.warnings.clone()).collect()
}

/// With `advice`, the last cell also has the settings.
pub fn row(
    trials: &[Trial],
    index: usize,
    log: usize,
    advice: Option<&Advice>,
) -> [String; COLUMNS.len()] {
    let (candidate, run) = (&trials[index].candidate, &trials[index].runs[log]);
    let mut result = run
        .error
        .as_ref()
        .map_or("ok".into(), |_| format!("failed after {} events", count(run.events)));
    if let Some(advice) = advice {
        let settings =
            if candidate.changes() == 0 { "defaults".into() } else { candidate.flags().join(" ") };
        result += &format!(
            "  {settings}{}",
            if advice.chosen == Some(index) { "  (chosen)" } else { "" }
        );
    }
    [
        run.strategy.name().into(),
        bytes(run.peak_reserved),
        format!("{:.3}", run.ratio()),
        count(run.provider_allocations as usize),
        count(run.provider_calls as usize),
        run.driver_ms.map_or("-".into(), |time| count(time.round() as usize)),
        count(run.pages_moved as usize),
        count(run.fences_recorded),
        format!("{:.0}", run.ns_per_call),
        result,
    ]
}

/// A table for each log.
pub fn tables(inputs: &[Input], trials: &[Trial], advice: Option<&Advice>) -> String {
    let table = |(log, input): (usize, &Input)| {
        let rows = (0..trials.len()).map(|index| row(trials, index, log, advice));
        let rows: Vec<_> = [COLUMNS.map(String::from)].into_iter().chain(rows).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
        let lines = rows.iter().map(|[name, figures @ .., result]| {
            let figures = figures
                .iter()
                .zip(1..)
                .map(|(figure, column)| format!("{figure:>0$}  ", width(column)));
            format!("{name:0$}  {1}{result}\n", width(0), figures.collect::<String>())
        });
        let name = advice.map(|_| format!("{}: ", input.name.escape_debug())).unwrap_or_default();
        let passes = Some(trials[0].runs[log].passes).filter(|&passes| passes > 1);
        let passes = passes.map(|passes| format!("; {passes} passes")).unwrap_or_default();
        format!("{name}{}{passes}\n\n{}", summary(&input.log), lines.collect::<String>())
    };
    inputs.iter().enumerate().map(table).collect::<Vec<_>>().join("\n")
}

/// What `tune` prints for each trial and log.
pub fn json_rows(inputs: &[Input], trials: &[Trial], chosen: Option<usize>) -> Result<String> {
    #[derive(Serialize)]
    struct Row<'a> {
        log: &'a str,
        flags: Vec<String>,
        is_default: bool,
        is_chosen: bool,
        #[serde(flatten)]
        run: &'a Run,
    }

    let mut text = String::new();
    for (index, Trial { candidate, runs }) in trials.iter().enumerate() {
        for (input, run) in inputs.iter().zip(runs) {
            let (is_default, is_chosen) = (candidate.changes() == 0, chosen == Some(index));
            text += &serde_json::to_string(&Row {
                log: &input.name,
                flags: [candidate.replay_flags(), vec![format!("--passes={}", run.passes)]]
                    .concat(),
                is_default,
                is_chosen,
                run,
            })?;
            text.push('\n');
        }
    }
    Ok(text)
}

/// A recommendation.
pub struct Advice {
    pub chosen: Option<usize>,
    pub is_of_search: bool,
    pub sentences: Vec<String>,
    /// What to paste, each with where.
    pub snippets: Vec<(&'static str, String)>,
}

impl Advice {
    pub fn of_replay(trials: &[Trial], scene: &Scene) -> Self {
        let mut advice = Self::new(trials, scene, false);
        advice.sentences.push(
            "That is the best of these runs only. `subpool tune` searches the settings too.".into(),
        );
        advice
    }

    /// `trials` start with each strategy's defaults.
    pub fn of_search(trials: &[Trial], scene: &Scene, tried: usize) -> Self {
        let (mut advice, usual) =
            (Self::new(trials, scene, true), &trials[Strategy::Arena as usize]);
        let Some(chosen) = advice.chosen.map(|index| &trials[index]) else { return advice };
        advice.sentences.push(match usual.is_complete() {
            _ if std::ptr::eq(chosen, usual) => {
                format!("The defaults are as good as any of the {tried} settings that were tried.")
            }
            true => format!("Arena's defaults have {}.", figures(usual)),
            false => "Arena's defaults do not complete.".into(),
        });
        if chosen.candidate.changes() > 0 && chosen.runs.len() == 1 {
            advice.sentences.push(
                "This is fitted to one log. Give several, so that it holds for other jobs.".into(),
            );
        }
        advice
    }

    fn new(trials: &[Trial], scene: &Scene, is_of_search: bool) -> Self {
        let (chosen, mut snippets) = (choose(trials), Vec::new());
        let Some(trial @ Trial { candidate, .. }) = chosen.map(|index| &trials[index]) else {
            return Self {
                chosen,
                is_of_search,
                sentences: vec!["Nothing that was tried completes.".into()],
                snippets,
            };
        };
        let settings = if candidate.changes() == 0 { "its defaults" } else { "these settings" };
        let sentence = format!("Use {:?} with {settings}: {}.", candidate.strategy, figures(trial));
        if candidate.settings.usm.is_none() {
            snippets.push(("In Rust", candidate.rust(scene.max_size)));
            snippets.extend(
                candidate.limits_string().map(|limits| {
                    ("For Unified Runtime", format!("UR_L0_USM_ALLOCATOR='{limits}'"))
                }),
            );
            snippets.push((
                "For `subpool replay`, beside the flags of this run",
                candidate.replay_flags().join(" "),
            ));
        }
        Self { chosen, is_of_search, sentences: vec![sentence], snippets }
    }
}

fn figures(trial: &Trial) -> String {
    let (footprint, percent) = (trial.footprint(), 100.0 * trial.driver_share());
    format!(
        "{footprint:.3} times the live bytes, and {percent:.2}% of a long job's time in the driver"
    )
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sentences.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
        self.snippets.iter().try_for_each(|(place, text)| {
            writeln!(f, "\n{place}:\n\n    {}", text.replace('\n', "\n    "))
        })
    }
}
