//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use subpool::strategies::{AnyConfig, ArenaConfig, BucketConfig, BuddyConfig, DirectConfig};

/// Pick a pool strategy from evidence
#[derive(Parser)]
#[command(name = "subpool", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Replay an allocation log, and compare the strategies on it
    #[command(after_help = "Exit status: 0; 1 if an allocation failed; 2 for bad input.")]
    Replay(ReplayArgs),
    /// List the providers that work here, their devices, and the settings in force
    Devices,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// A log in RMM's CSV format, plain or gzip, of up to 2 GiB; - for standard input
    pub log: PathBuf,
    /// The strategy, with its default settings
    #[arg(long, value_enum, default_value_t = StrategyChoice::All)]
    pub strategy: StrategyChoice,
    /// Where memory comes from; a GPU provider uses its first device
    #[arg(long, value_enum, default_value_t = ProviderChoice::Simulated)]
    pub provider: ProviderChoice,
    /// The most bytes to reserve; K, M, G and T are powers of 1024
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    pub max_size: Option<usize>,
    /// Use virtual memory whose pages can move, as CUDA always does; simulated pages are 2 MiB
    #[arg(long = "virtual")]
    pub virtual_memory: bool,
    /// What the simulated provider's pages can do, which decides how idle ones move
    #[arg(long, value_enum, default_value_t = PagingChoice::MapTwice, requires = "virtual_memory")]
    pub pages: PagingChoice,
    /// Allocate and free in stream order, on the log's streams
    #[arg(long)]
    pub streams: bool,
    /// Let no simulated fence complete until the log ends; implies --streams
    #[arg(long)]
    pub stall: bool,
    /// Print one JSON object for each strategy, one to a line, in place of the table
    #[arg(long)]
    pub json: bool,
    /// Also write a self-contained page, with charts and a map of the regions at the peak
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl ReplayArgs {
    pub fn uses_streams(&self) -> bool {
        self.streams || self.stall
    }
}

fn bytes(text: &str) -> Result<usize, String> {
    match parse_size::Config::new().with_binary().parse_size(text) {
        Ok(0) => Err("it must be above zero".into()),
        parsed => parsed.map(|bytes| bytes as usize).map_err(|error| error.to_string()),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum StrategyChoice {
    Bucket,
    Buddy,
    Arena,
    Direct,
    All,
}

/// One strategy to replay with.
pub struct Strategy {
    pub name: &'static str,
    pub config: AnyConfig,
}

impl StrategyChoice {
    pub fn expand(self) -> impl Iterator<Item = Strategy> {
        let all = [
            (Self::Bucket, "bucket", BucketConfig::default().into()),
            (Self::Buddy, "buddy", BuddyConfig::default().into()),
            (Self::Arena, "arena", ArenaConfig::default().into()),
            (Self::Direct, "direct", DirectConfig::default().into()),
        ];
        let chosen =
            all.into_iter().filter(move |(choice, ..)| self == *choice || self == Self::All);
        chosen.map(|(_, name, config)| Strategy { name, config })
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
