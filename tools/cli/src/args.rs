//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use subpool_log::Stream2;

use crate::settings::{Settings, Strategy, above_zero, bytes};

/// Pick a pool strategy from evidence
#[derive(Parser)]
#[command(name = "subpool", version, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Replay an allocation log, and compare the strategies on it
    #[command(after_help = "Exit status: 0; 1 if an allocation failed; 2 for bad input.")]
    Replay(Box<ReplayArgs>),
    /// Search strategies and settings for the best trade-off between memory and driver time
    #[command(after_help = "Exit status: 0; 1 if nothing fits the maximum size; 2 for bad input.")]
    Tune(TuneArgs),
    /// List the providers that work here, their devices, and the settings in force
    Devices,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// A CSV of calls or of lifetimes, or a PyTorch snapshot; plain or gzip, up to 2 GiB; - for standard input
    pub log: PathBuf,
    /// The strategy
    #[arg(long, value_enum, default_value_t = StrategyChoice::All)]
    pub strategy: StrategyChoice,
    /// Where memory comes from; a GPU provider uses its first device
    #[arg(long, value_enum, default_value_t = ProviderChoice::Simulated)]
    pub provider: ProviderChoice,
    /// The NUMA node that the host provider's memory must be on
    #[arg(long, value_name = "NUMBER")]
    pub node: Option<u32>,
    /// Run the log this many times over, as a long job would
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub passes: u32,
    #[command(flatten)]
    pub scene: Scene,
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub settings: Settings,
}

#[derive(Args)]
pub struct TuneArgs {
    /// Logs of the same program on different jobs; the more, the safer the advice
    #[arg(required = true)]
    pub logs: Vec<PathBuf>,
    #[command(flatten)]
    pub scene: Scene,
    #[command(flatten)]
    pub output: Output,
}

/// What a job runs on, and how its log is read. For what is not given, a log of subpool's own decides.
#[derive(Args)]
pub struct Scene {
    /// The most bytes to reserve; K, M, G and T are powers of 1024
    #[arg(long, value_name = "BYTES", value_parser = above_zero)]
    pub max_size: Option<usize>,
    /// The bytes to leave free on the device
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub headroom: Option<usize>,
    /// The memory of each key's simulated device [default: no limit]
    #[arg(long, value_name = "BYTES", value_parser = above_zero)]
    pub device_size: Option<usize>,
    /// Use virtual memory whose pages can move, as CUDA always does
    #[arg(long = "virtual")]
    pub virtual_memory: bool,
    /// What the simulated provider's pages can do, which decides how idle ones move [default: map-twice]
    #[arg(long, value_enum, requires = "virtual_memory")]
    pub pages: Option<PagingChoice>,
    /// The size of the simulated provider's pages [default: 2M]
    #[arg(long, value_name = "BYTES", value_parser = above_zero, requires = "virtual_memory")]
    pub page_size: Option<usize>,
    /// The step of the simulated provider's regions [default: 64K]
    #[arg(long, value_name = "BYTES", value_parser = above_zero)]
    pub granularity: Option<usize>,
    /// The alignment of every block [default: the log's, or 256]
    #[arg(long, value_name = "BYTES", value_parser = power_of_two)]
    pub align: Option<usize>,
    /// Allocate and free in stream order, on the log's streams
    #[arg(long)]
    pub streams: bool,
    /// Let no simulated fence complete until the log ends; implies --streams
    #[arg(long)]
    pub stall: bool,
    /// What the log's stream 0x2 is [default: judged from its first row]
    #[arg(long, value_enum, value_name = "MEANING")]
    pub stream_2: Option<Stream2>,
}

#[derive(Args)]
pub struct Output {
    /// Print one JSON object for each run, one to a line, in place of the table
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained page, with a recommendation, charts and a map of the regions at the peak
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl Scene {
    pub fn uses_streams(&self) -> bool {
        self.streams || self.stall
    }
}

fn power_of_two(text: &str) -> Result<usize, String> {
    let is_valid = |bytes: &usize| bytes.is_power_of_two() && *bytes <= 1 << 30;
    Some(above_zero(text)?)
        .filter(is_valid)
        .ok_or_else(|| "it must be a power of two up to 1G".into())
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum StrategyChoice {
    Bucket,
    Buddy,
    Arena,
    Direct,
    All,
}

impl StrategyChoice {
    pub fn expand(self) -> &'static [Strategy] {
        match self {
            Self::Bucket => &[Strategy::Bucket],
            Self::Buddy => &[Strategy::Buddy],
            Self::Arena => &[Strategy::Arena],
            Self::Direct => &[Strategy::Direct],
            Self::All => &Strategy::ALL,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum PagingChoice {
    /// Have two addresses, as in CUDA: they move while a stream is using them
    MapTwice,
    /// Have one address at a time, as in Level Zero: they move once their frees are complete
    MapOnce,
    /// Stay where they were mapped
    Fixed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ProviderChoice {
    /// Addresses with no memory behind them, in steps of 64 KiB
    Simulated,
    /// Anonymous mappings, which are never touched
    Host,
    /// Level Zero device memory
    LevelZero,
    /// CUDA device memory
    Cuda,
}
