//! subpool beside its peers. `scripts/bench` sets the peers up, and runs this.

mod chart;
mod contenders;
mod drivers;
mod growth;
mod lru;
mod measure;
mod peers;
mod state;
mod tails;
mod workloads;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

use contenders::{Libraries, Name};
use workloads::Workload;

#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Runs of each contender, interleaved
    #[arg(long, global = true, default_value_t = 15, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    #[command(flatten)]
    libraries: Libraries,
}

#[derive(Subcommand)]
enum Command {
    /// Time and footprint on each workload, each run in a fresh process
    Peers {
        /// Only these workloads
        #[arg(long, value_delimiter = ',')]
        workloads: Vec<Workload>,
        /// Only these contenders, beside UMF
        #[arg(long, value_delimiter = ',')]
        contenders: Vec<Name>,
        /// Also draw the results, as SVG
        #[arg(long)]
        chart: Option<PathBuf>,
    },
    /// Instructions for each pair, under callgrind. Fails if one has risen by more than 5%
    Instructions {
        /// Only these contenders
        #[arg(long, value_delimiter = ',')]
        contenders: Vec<Name>,
    },
    /// Instructions as blocks, keys and streams multiply, and metadata for each block
    Growth,
    /// Instructions of slow paths at one and ten times the state. Fails if they double
    State,
    /// The slowest calls, as many blocks are allocated and then freed in random order
    Tails,
    /// `mixed` and `large` on 1 to 16 threads
    Scaling,
    /// The LRU example, on a pool and on the system allocator
    Lru,
    /// A pooled pair beside `zeMemAllocDevice` and `zeMemFree`
    LevelZero,
    /// Warm stream-ordered replays beside `cudaMallocAsync`
    Cuda {
        #[arg(required = true)]
        logs: Vec<PathBuf>,
    },
    /// The same replays on a simulated device, with the pages that move in each pass
    Replay {
        #[arg(required = true)]
        logs: Vec<PathBuf>,
    },
    /// One run, as JSON
    #[command(hide = true)]
    One { workload: Workload, contender: Name, threads: usize, seed: u64, pairs: usize },
    #[command(hide = true)]
    OneGrowth { axis: growth::Axis, count: usize, pairs: usize },
    #[command(hide = true)]
    OneState { path: state::SlowPath, count: usize, calls: usize },
}

fn main() -> Result<()> {
    let Cli { command, runs, libraries } = Cli::parse();
    let runs = usize::from(runs);
    match command {
        Command::Peers { workloads, contenders, chart } => {
            peers::compare(&libraries, runs, &workloads, &contenders, chart)
        }
        Command::Instructions { contenders } => peers::instructions(&libraries, &contenders),
        Command::Growth => growth::report(),
        Command::State => state::report(),
        Command::Tails => tails::report(runs),
        Command::OneState { path, count, calls } => state::run(path, count, calls),
        Command::Scaling => peers::scaling(&libraries, runs),
        Command::Lru => lru::compare(runs),
        Command::LevelZero => drivers::level_zero(runs),
        Command::Cuda { logs } => drivers::cuda(&logs, runs),
        Command::Replay { logs } => drivers::simulated(&logs, runs),
        Command::One { workload, contender, threads, seed, pairs } => {
            let sample =
                contender.run(&libraries, workloads::Job { workload, threads, seed, pairs })?;
            println!("{}", serde_json::to_string(&sample)?);
            // A million blocks are not worth freeing.
            std::process::exit(0)
        }
        Command::OneGrowth { axis, count, pairs } => growth::run(axis, count, pairs),
    }
}
