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
    footprint: Option<f64>,
}

/// All but the number of pairs.
fn arguments(libraries: &Libraries, name: Name, job: Job) -> Vec<OsString> {
    let own = ["one".into(), spelling(&job.workload), spelling(&name), job.threads.to_string()];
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
        let run = |name: &Name| {
            name.takes_part_in(workload)
                .then(|| run_in_new_process(libraries, *name, workload.job()))
                .transpose()
        };
        let samples = interleave(runs, &names, run)?;
        let time = |samples: &[Option<Sample>]| {
            Spread::of(samples.iter().flatten().map(|sample| sample.nanos))
        };
        let umf = names.iter().zip(&samples).filter(|(name, _)| name.is_umf());
        let baseline = umf.map(|(_, samples)| time(samples).median).fold(f64::INFINITY, f64::min);
        let cell = |samples: &Vec<Option<Sample>>| {
            let (footprint, time) = (samples[0].as_ref()?.footprint, time(samples));
            Some(Cell { time, speed_up: baseline / time.median, footprint })
        };
        cells.push(samples.iter().map(cell).collect());
    }

    type Show = fn(&Cell) -> Option<String>;
    let tables: [(&str, Show); 3] = [
        ("ns: median (quartiles)", |cell| Some(cell.time.to_string())),
        ("times as fast as UMF", |cell| Some(format!("{:.2}", cell.speed_up))),
        ("peak reserved over peak live", |cell| cell.footprint.map(|ratio| format!("{ratio:.2}"))),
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

pub fn instructions(libraries: &Libraries, names: &[Name]) -> Result<()> {
    let workloads = [Workload::Hot, Workload::Mixed, Workload::Large];
    header("instructions for each pair", workloads.iter().map(spelling));
    let mut within_budget = true;
    for name in or_all(names, |_| false) {
        let count = |workload: &Workload| {
            instructions_per_pair(&arguments(libraries, name, workload.job()), 100_000)
        };
        let counts = workloads.iter().map(count).collect::<Result<Vec<_>>>()?;
        row(spelling(&name), counts.iter().map(|count| format!("{count:.0}")));
        within_budget &= match name {
            Name::ArenaHandle | Name::BucketHandle | Name::BuddyHandle => counts[0] <= 160.0,
            Name::ArenaKey | Name::BucketKey => counts[0] <= 210.0,
            _ => true,
        };
    }
    ensure!(
        within_budget,
        "a hot pair takes more than 160 instructions through a handle, or 210 with a key"
    );
    Ok(())
}

pub fn scaling(libraries: &Libraries, runs: usize) -> Result<()> {
    let names = [
        Name::ArenaHandle,
        Name::ArenaKey,
        Name::BucketHandle,
        Name::Jemalloc,
        Name::Mimalloc,
        Name::UmfTuned,
    ];
    header("threads; ns for each pair", names.iter().map(spelling));
    for threads in [1, 2, 4, 8, 12, 16] {
        let pairs = |name: Name| if name.is_umf() { 50_000 } else { 1_000_000 };
        let run = |&name: &Name| {
            run_in_new_process(
                libraries,
                name,
                Job { workload: Workload::Mixed, threads, pairs: pairs(name) },
            )
        };
        row(
            threads,
            interleave(runs, &names, run)?
                .iter()
                .map(|samples| Spread::of(samples.iter().map(|sample| sample.nanos))),
        );
    }
    Ok(())
}
