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
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use same_file::Handle;

use advice::{Input, Trial};
use args::{Cli, Command, Output, ProviderChoice, ReplayArgs, Scene, TuneArgs};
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
    check_page(&args.output, std::slice::from_ref(&args.log))?;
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
        // One pass cannot tell the first mapping of memory from calls that recur.
        let terms =
            |log: &_| Terms { passes: search::briefly(log).passes.max(args.passes), draws: false };
        let repeat = |trial: &Trial| {
            Trial::run(trial.candidate.clone(), &inputs, &backend, terms, &ProgressBar::hidden())
        };
        let repeated = trials.iter().map(repeat).collect::<Result<Vec<_>>>()?;
        let advice = Advice::of_replay(&repeated, &args.scene);
        write_page(path, html::page(&inputs, &trials, &advice))?;
    }
    if !args.output.json {
        write!(io::stdout(), "{}", report::tables(&inputs, &trials, None))?;
    }
    Ok(trials.iter().all(Trial::is_complete))
}

/// Returns whether anything fits.
fn tune(args: &TuneArgs) -> Result<bool> {
    check_page(&args.output, &args.logs)?;
    let backend = Backend::open(ProviderChoice::Simulated, None, &args.scene)?;
    let inputs =
        args.logs.iter().map(|path| read(path, &args.scene)).collect::<Result<Vec<_>>>()?;
    let inputs: Vec<_> = inputs.into_iter().flatten().collect();
    let progress = progress(0, "tuning");
    let searched = search::search(&inputs, &backend, &progress).and_then(|trials| {
        let draws = args.output.html.is_some();
        Ok((trials.len(), search::finals(&trials, &inputs, &backend, draws, &progress)?))
    });
    progress.finish_and_clear();

    let (tried, mut trials) = searched?;
    let advice = Advice::of_search(&trials, &args.scene, tried);
    if let Some(path) = &args.output.html {
        for (index, Trial { runs, .. }) in trials.iter_mut().enumerate() {
            if advice.chosen != Some(index) && index != Strategy::Arena as usize {
                runs.iter_mut().for_each(|run| run.picture = None);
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
    Ok(advice.chosen.is_some())
}

/// Refuses a page that would overwrite a log, under whichever name.
fn check_page(output: &Output, logs: &[PathBuf]) -> Result<()> {
    let Some(page) = output.html.as_ref().filter(|page| page.is_file()) else { return Ok(()) };
    let open =
        |log: &Path| if log == Path::new("-") { Handle::stdin() } else { Handle::from_path(log) };
    let is_page = |log: &&PathBuf| {
        (log.is_file() || *log == Path::new("-"))
            && open(log).is_ok_and(|log| Handle::from_path(page).is_ok_and(|page| page == log))
    };
    match logs.iter().find(is_page) {
        Some(log) => bail!("--html {} would overwrite the log {}", page.display(), log.display()),
        None => Ok(()),
    }
}

fn write_page(path: &Path, page: String) -> Result<()> {
    std::fs::write(path, page).with_context(|| format!("cannot write {}", path.display()))
}

/// Reads the logs in a file, and prints their warnings.
fn read(path: &Path, scene: &Scene) -> Result<Vec<Input>> {
    let from_file = || {
        let file = File::open(path)?;
        subpool_log::check_size(&file)?;
        let progress = progress(file.metadata()?.len(), "reading");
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
