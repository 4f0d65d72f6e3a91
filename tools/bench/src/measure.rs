//! Medians, instruction counts and tables.

use std::ffi::OsString;
use std::fmt;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

/// Nanoseconds for each of `count` things that `work` does.
pub fn time_each(count: usize, work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_nanos() as f64 / count as f64
}

/// The median of some runs, and the quartiles around it.
#[derive(Clone, Copy)]
pub struct Spread {
    low: f64,
    pub median: f64,
    high: f64,
}

impl Spread {
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4]);
        Self { low, median, high }
    }

    /// The median, with the least and the most around it.
    pub fn with_range(samples: &[f64]) -> Option<Self> {
        let [low, high] = [f64::min, f64::max].map(|pick| samples.iter().copied().reduce(pick));
        Some(Self { low: low?, high: high?, ..Self::of(samples.iter().copied()) })
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(usize::from(self.median < 100.0));
        write!(f, "{:.digits$} ({:.digits$}–{:.digits$})", self.median, self.low, self.high)
    }
}

/// Runs each of `contenders` in turn, `runs` times over, and returns each one's samples.
pub fn interleave<C, T>(
    runs: usize,
    contenders: &[C],
    mut run: impl FnMut(&C) -> Result<T>,
) -> Result<Vec<Vec<T>>> {
    let mut samples: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
    for _ in 0..runs {
        for (contender, samples) in contenders.iter().zip(&mut samples) {
            samples.push(run(contender)?);
        }
    }
    Ok(samples)
}

/// The instructions for each pair of a run of this program, whose last argument is a number of
/// pairs: the difference between two runs, so that setting up does not count.
pub fn instructions_per_pair(arguments: &[OsString], pairs: u32) -> Result<f64> {
    let count = |pairs: u32| -> Result<f64> {
        let mut valgrind = Command::new("valgrind");
        valgrind
            .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
            .arg(std::env::current_exe()?);
        let output = valgrind
            .args(arguments)
            .arg(pairs.to_string())
            .output()
            .context("cannot run valgrind; is it installed?")?;
        let report = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "callgrind failed: {report}");
        let total = report
            .lines()
            .find_map(|line| line.split_once("Collected :"))
            .context("callgrind gave no total")?;
        Ok(total.1.trim().parse()?)
    };
    Ok((count(2 * pairs)? - count(pairs)?) / f64::from(pairs))
}

/// Prints a row of a Markdown table.
pub fn row<T: fmt::Display>(first: impl fmt::Display, cells: impl IntoIterator<Item = T>) {
    println!(
        "| {first} |{}",
        cells.into_iter().map(|cell| format!(" {cell} |")).collect::<String>()
    );
}

/// Starts a Markdown table.
pub fn header<T: fmt::Display>(title: &str, cells: impl IntoIterator<Item = T>) {
    let cells: Vec<T> = cells.into_iter().collect();
    println!();
    row(title, &cells);
    println!("|---|{}", "--:|".repeat(cells.len()));
}

/// A value as the command line spells it.
pub fn spelling(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}
