//! The comparisons with the peers on the CPU.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::chart;
use crate::contenders::{Libraries, Name};
use crate::measure::{Spread, header, instructions_per_pair, interleave, row, spelling};
use crate::workloads::{Job, Sample, Workload};

/// One contender's results on one workload.
#[derive(Clone, Copy)]
pub struct Cell {
    time: Spread,
    /// Over the better of UMF's two settings.
    pub speed_up: f64,
    footprint: Option<Spread>,
}

/// All but the number of pairs.
fn arguments(libraries: &Libraries, name: Name, job: Job) -> Vec<OsString> {
    let own = [
        "one".into(),
        spelling(&job.workload),
        spelling(&name),
        job.threads.to_string(),
        job.seed.to_string(),
    ];
    libraries.arguments().into_iter().chain(own.map(OsString::from)).collect()
}

fn run_in_new_process(libraries: &Libraries, name: Name, job: Job) -> Result<Sample> {
    let output = Command::new(std::env::current_exe()?)
        .args(arguments(libraries, name, job))
        .arg(job.pairs.to_string())
        .output()?;
    ensure!(
        output.status.success(),
        "{} failed: {}",
        spelling(&name),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn or_all<T: ValueEnum + PartialEq>(chosen: &[T], always: impl Fn(&T) -> bool) -> Vec<T> {
    T::value_variants()
        .iter()
        .filter(|value| chosen.is_empty() || chosen.contains(value) || always(value))
        .cloned()
        .collect()
}

pub fn compare(
    libraries: &Libraries,
    runs: usize,
    workloads: &[Workload],
    names: &[Name],
    chart: Option<PathBuf>,
) -> Result<()> {
    let (workloads, names) = (or_all(workloads, |_| false), or_all(names, |name| name.is_umf()));
    // By workload, and then by contender.
    let mut cells: Vec<Vec<Option<Cell>>> = Vec::new();
    for &workload in &workloads {
        eprintln!("{} of {}: {}", cells.len() + 1, workloads.len(), spelling(&workload));
        // Each round has a seed of its own, which is the same for every contender.
        let mut seeds = (0..).flat_map(|seed| std::iter::repeat_n(seed, names.len()));
        let run = |name: &Name| {
            let job = Job { seed: seeds.next().unwrap_or(0), ..workload.job() };
            name.takes_part_in(workload)
                .then(|| run_in_new_process(libraries, *name, job))
                .transpose()
        };
        let samples = interleave(runs, &names, run)?;
        let time = |samples: &[Option<Sample>]| {
            Spread::of(samples.iter().flatten().map(|sample| sample.nanos))
        };
        let umf = names.iter().zip(&samples).filter(|(name, _)| name.is_umf());
        let baseline = umf.map(|(_, samples)| time(samples).median).fold(f64::INFINITY, f64::min);
        let cell = |samples: &Vec<Option<Sample>>| {
            samples[0].as_ref()?;
            let footprints: Vec<_> =
                samples.iter().flatten().filter_map(|sample| sample.footprint).collect();
            let (footprint, time) = (Spread::with_range(&footprints), time(samples));
            Some(Cell { time, speed_up: baseline / time.median, footprint })
        };
        cells.push(samples.iter().map(cell).collect());
    }

    type Show = fn(&Cell) -> Option<String>;
    let tables: [(&str, Show); 3] = [
        ("ns: median (quartiles)", |cell| Some(cell.time.to_string())),
        ("times as fast as UMF", |cell| Some(format!("{:.2}", cell.speed_up))),
        ("peak reserved over peak live: median (range)", |cell| {
            cell.footprint.map(|ratio| format!("{ratio:.2}"))
        }),
    ];
    for (title, show) in tables {
        header(title, workloads.iter().map(spelling));
        for (index, name) in names.iter().enumerate() {
            row(
                spelling(name),
                cells
                    .iter()
                    .map(|column| column[index].as_ref().and_then(show).unwrap_or_default()),
            );
        }
    }
    chart.map_or(Ok(()), |path| Ok(std::fs::write(path, chart::draw(&workloads, &names, &cells))?))
}

/// The instructions for a pair of `hot`, `mixed` and `large`, as `docs/performance.md` has them.
fn documented(name: Name) -> Option<Vec<f64>> {
    let (_, table) = include_str!("../../../docs/performance.md").split_once(INSTRUCTIONS)?;
    let start = format!("| `{}` |", spelling(&name));
    let cells = table.lines().find_map(|line| line.strip_prefix(&start))?;
    cells.split_terminator('|').map(|cell| cell.trim().parse().ok()).collect()
}

const INSTRUCTIONS: &str = "instructions for each pair";

pub fn instructions(libraries: &Libraries, names: &[Name]) -> Result<()> {
    let workloads = [Workload::Hot, Workload::Mixed, Workload::Large];
    header(INSTRUCTIONS, workloads.iter().map(spelling));
    let mut risen = Vec::new();
    for name in or_all(names, |_| false) {
        let count = |workload: &Workload| {
            instructions_per_pair(&arguments(libraries, name, workload.job()), 100_000)
        };
        let counts = workloads.iter().map(count).collect::<Result<Vec<_>>>()?;
        row(format!("`{}`", spelling(&name)), counts.iter().map(|count| format!("{count:.0}")));
        let holds = |known: Vec<f64>| {
            known.len() == counts.len()
                && counts.iter().zip(known).all(|(now, known)| *now <= 1.05 * known)
        };
        risen.extend(
            (name.is_ours() && !documented(name).is_some_and(holds)).then(|| spelling(&name)),
        );
    }
    ensure!(risen.is_empty(), "more than 5% above docs/performance.md: {}", risen.join(", "));
    Ok(())
}

pub fn scaling(libraries: &Libraries, runs: usize) -> Result<()> {
    use Name::*;
    let names = [ArenaKey, ArenaStream, BucketTuned, Jemalloc, UmfTuned, Mimalloc];
    // On `large`, mimalloc takes minutes with many threads.
    for (workload, names) in [(Workload::Mixed, &names[..]), (Workload::Large, &names[..5])] {
        let title = format!("threads; ns for each pair of {}", spelling(&workload));
        header(&title, names.iter().map(spelling));
        for threads in [1, 4, 16] {
            let run = |&name: &Name| {
                let is_arena = matches!(name, ArenaKey | ArenaStream);
                let is_slow = name == UmfTuned || (workload == Workload::Large && !is_arena);
                let pairs = if is_slow { 20_000 } else { workload.job().pairs };
                run_in_new_process(libraries, name, Job { threads, pairs, ..workload.job() })
            };
            let times =
                |samples: &Vec<Sample>| Spread::of(samples.iter().map(|sample| sample.nanos));
            row(threads, interleave(runs, names, run)?.iter().map(times));
        }
    }
    Ok(())
}
