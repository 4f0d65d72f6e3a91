//! The results in words and as a table.

use indicatif::{HumanBytes, HumanCount};

use crate::log::Log;
use crate::replay::Run;

pub const COLUMNS: [&str; 9] = [
    "strategy",
    "peak reserved",
    "over live",
    "provider allocations",
    "driver calls",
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
    format!(
        "{} events on {} {streams}; {} live at the peak",
        count(log.events.len()),
        log.streams,
        bytes(log.peak_live)
    )
}

pub fn skipped_rows(log: &Log) -> Option<String> {
    let kinds = [
        (log.skipped.failed_allocations, "failed allocations"),
        (log.skipped.zero_sizes, "calls for zero bytes"),
        (log.skipped.unmatched_frees, "frees of blocks allocated before the log began"),
    ];
    let present: Vec<_> = kinds
        .iter()
        .filter(|(rows, _)| *rows > 0)
        .map(|(rows, kind)| format!("{kind} ({})", count(*rows)))
        .collect();
    (!present.is_empty()).then(|| format!("not replayed: {}", present.join(", ")))
}

pub fn row(run: &Run) -> [String; COLUMNS.len()] {
    [
        run.strategy.into(),
        bytes(run.peak_reserved),
        format!("{:.3}", run.ratio()),
        count(run.provider_allocations as usize),
        count(run.provider_calls as usize),
        count(run.pages_moved as usize),
        count(run.fences_recorded),
        format!("{:.0}", run.ns_per_call),
        if run.error.is_none() {
            "ok".into()
        } else {
            format!("failed after {} events", count(run.events))
        },
    ]
}

pub fn table(log: &Log, runs: &[Run]) -> String {
    let rows: Vec<_> =
        [COLUMNS.map(String::from)].into_iter().chain(runs.iter().map(row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let lines = rows.iter().map(|[name, figures @ .., result]| {
        let figures = figures
            .iter()
            .zip(1..)
            .map(|(figure, column)| format!("{figure:>0$}  ", width(column)));
        format!("{name:0$}  {1}{result}\n", width(0), figures.collect::<String>())
    });
    format!("{}\n\n{}", summary(log), lines.collect::<String>())
}
