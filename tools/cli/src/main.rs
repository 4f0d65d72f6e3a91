//! The `subpool` command.

mod advice;
mod args;
mod backend;
mod clock;
mod devices;
mod html;
mod memory;
mod player;
mod replay;
mod report;
mod search;
mod settings;
mod shadow;
mod streams;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use advice::{Input, Trial};
use args::{Cli, Command, ProviderChoice, ReplayArgs, Scene, TuneArgs};
use backend::Backend;
use replay::Terms;
use report::Advice;
use settings::{Candidate, Strategy};

const ALLOCATION_FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Replay(args) => replay(&args),
        Command::Tune(args) => tune(&args),
        Command::Devices => devices::list(&mut io::stdout()).map(|()| true),
    };
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ALLOCATION_FAILED.into(),
        // The reader of our output has seen enough.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("subpool: {error:#}");
            BAD_INPUT.into()
        }
    }
}

/// Returns whether every allocation has succeeded.
fn replay(args: &ReplayArgs) -> Result<bool> {
    let strategies = args.strategy.expand();
    args.settings.check(strategies)?;
    let (backend, inputs) =
        (Backend::open(args.provider, args.node, &args.scene)?, read(&args.log, &args.scene)?);
    let trial = |&strategy| Trial {
        candidate: Candidate { strategy, settings: args.settings.clone() },
        runs: Vec::new(),
    };
    let mut trials: Vec<_> = strategies.iter().map(trial).collect();
    for Input { log, .. } in &inputs {
        for Trial { candidate, runs } in &mut trials {
            let events = log.events.len() as u64 * u64::from(args.passes);
            let progress = progress(events, candidate.strategy.name());
            let terms = Terms { passes: args.passes, draws: args.output.html.is_some() };
            let run = replay::run(log, candidate, &backend, terms, &progress);
            progress.finish_and_clear();
            let run = run.context(candidate.strategy.name())?;
            if let Some(failure) = &run.error {
                eprintln!("subpool: {}: {failure}", candidate.strategy.name());
            }
            if args.output.json {
                writeln!(io::stdout(), "{}", serde_json::to_string(&run)?)?;
            }
            runs.push(run);
        }
    }
    if let Some(path) = &args.output.html {
        let advice = Advice::of_replay(&trials, &args.scene);
        write_page(path, html::page(&inputs, &trials, &advice))?;
    }
    if !args.output.json {
        write!(io::stdout(), "{}", report::tables(&inputs, &trials, None))?;
    }
    Ok(trials.iter().all(Trial::is_complete))
}

/// Returns whether anything fits.
fn tune(args: &TuneArgs) -> Result<bool> {
    let backend = Backend::open(ProviderChoice::Simulated, None, &args.scene)?;
    let inputs =
        args.logs.iter().map(|path| read(path, &args.scene)).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = inputs.into_iter().flatten().collect();
    let progress = progress(0, "tuning");
    let trials = search::search(&inputs, &backend, &progress);
    progress.finish_and_clear();

    let trials = trials?;
    let (tried, chosen, front) = (trials.len(), advice::choose(&trials), advice::front(&trials));
    let is_shown = |index: usize| {
        index < Strategy::ALL.len() || front.contains(&index) || chosen == Some(index)
    };
    let mut trials: Vec<_> = trials
        .into_iter()
        .enumerate()
        .filter_map(|(index, trial)| is_shown(index).then_some(trial))
        .collect();
    trials[Strategy::ALL.len()..]
        .sort_by(|one, other| one.footprint().total_cmp(&other.footprint()));
    let advice = Advice::of_search(&trials, &args.scene, tried);
    if let Some(path) = &args.output.html {
        for (index, Trial { candidate, runs }) in trials.iter_mut().enumerate() {
            if advice.chosen == Some(index) || index == Strategy::Arena as usize {
                let draw = |input: &Input| {
                    replay::run(
                        &input.log,
                        candidate,
                        &backend,
                        Terms { passes: 1, draws: true },
                        &ProgressBar::hidden(),
                    )
                };
                *runs = inputs.iter().map(draw).collect::<Result<_>>()?;
            }
        }
        write_page(path, html::page(&inputs, &trials, &advice))?;
    }
    match args.output.json {
        true => write!(io::stdout(), "{}", report::json_rows(&inputs, &trials, advice.chosen)?)?,
        false => {
            write!(io::stdout(), "{}\n{advice}", report::tables(&inputs, &trials, Some(&advice)))?
        }
    }
    Ok(chosen.is_some())
}

fn write_page(path: &Path, page: String) -> Result<()> {
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

/// Reads the logs in a file, and prints their warnings.
fn read(path: &Path, scene: &Scene) -> Result<Vec<Input>> {
    let from_file = || {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        if size > subpool_log::MAX_BYTES {
            return Err(subpool_log::too_large().into());
        }
        let progress = progress(size, "reading");
        let logs = subpool_log::read(progress.wrap_read(file), scene.stream_2);
        progress.finish_and_clear();
        logs
    };
    let logs = if path == Path::new("-") {
        subpool_log::read(io::stdin().lock(), scene.stream_2)
    } else {
        from_file()
    };
    let logs = logs.with_context(|| path.display().to_string())?;
    logs.iter().flat_map(report::warnings).for_each(|warning| eprintln!("subpool: {warning}"));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(logs.into_iter().map(|log| Input { name: name.to_string(), log }).collect())
}

/// A bar on standard error, if that is a terminal.
fn progress(len: u64, label: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:8} {wide_bar} {percent:>3}% {eta}")
        .expect("the template is valid");
    ProgressBar::new(len).with_style(style).with_message(label)
}
