//! Running a log through one candidate.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;
use subpool::{RegionSnapshot, Stats};
use subpool_log::{Kind, Log, Skipped, SnapshotFacts};

use crate::backend::Backend;
use crate::player::Player;
use crate::settings::{Candidate, Strategy};
use crate::shadow::Shadow;

/// The events are timed in this many stretches, with checks and samples in between.
const STRETCHES: usize = 1000;

/// One candidate's results. The fields are the JSON output.
#[derive(Serialize)]
pub struct Run {
    pub strategy: Strategy,
    /// How many calls were replayed: all, unless there is an error.
    pub events: usize,
    pub peak_live: usize,
    pub peak_reserved: usize,
    pub provider_allocations: u64,
    pub provider_calls: u64,
    pub pages_moved: u64,
    pub ns_per_call: f64,
    pub fences_recorded: usize,
    #[serde(flatten)]
    pub skipped: Skipped,
    #[serde(flatten)]
    pub snapshot: Option<SnapshotFacts>,
    pub error: Option<String>,
    #[serde(skip)]
    pub picture: Option<Picture>,
}

/// What the page shows of a run.
#[derive(Default)]
pub struct Picture {
    pub samples: Vec<Sample>,
    /// The state at the peak of live bytes, or at a failure before that.
    pub regions: Vec<RegionSnapshot>,
    pub stats: Stats,
    pub live: usize,
}

/// The highest figures in the stretch that ends with this many calls.
pub struct Sample {
    pub event: usize,
    pub live: usize,
    pub reserved: usize,
}

impl Run {
    pub fn ratio(&self) -> f64 {
        self.peak_reserved as f64 / self.peak_live.max(1) as f64
    }
}

/// `progress` goes up by the log's number of events.
pub fn run(
    log: &Log,
    candidate: &Candidate,
    backend: &Backend<'_>,
    draws: bool,
    progress: &ProgressBar,
) -> Result<Run> {
    let (mut player, mut shadow) = (Player::new(log, candidate, backend)?, Shadow::default());
    let (mut done, mut calls, mut elapsed, mut error) = (0, 0, Duration::ZERO, None);
    let (mut picture, mut record) = (draws.then(Picture::default), 0);
    let stretch = log.events.len().div_ceil(STRETCHES).max(16);
    let (rise, rest) = log.events.split_at(log.events_to_peak);
    for events in rise.chunks(stretch).chain(rest.chunks(stretch)) {
        let started = Instant::now();
        let played = player.play(events);
        elapsed += started.elapsed();

        let events = &events[..player.addresses.len()];
        done += events.len();
        calls += events.iter().filter(|event| event.kind != Kind::Other).count();
        let checked = shadow.follow(events, &player.addresses);
        progress.inc(events.len() as u64);
        if let Some(picture) = &mut picture {
            let (stats, peak) = (player.manager.stats(), player.peak_reserved());
            // The counters only tell of a peak within the stretch if it is a new record.
            let reserved =
                if peak > record { peak } else { stats.reserved.max(shadow.stretch_peak) };
            record = peak;
            picture.samples.push(Sample { event: calls, live: shadow.stretch_peak, reserved });
            if done == log.events_to_peak || (played.is_err() && done < log.events_to_peak) {
                let regions =
                    player.manager.snapshot().into_iter().flat_map(|sub_pool| sub_pool.regions);
                (picture.regions, picture.stats, picture.live) =
                    (regions.collect(), stats, shadow.live);
            }
        }
        error = checked.and(played).err();
        if error.is_some() {
            break;
        }
    }
    progress.inc((log.events.len() - done) as u64);
    let stats = player.manager.stats();
    Ok(Run {
        strategy: candidate.strategy,
        events: calls,
        peak_live: shadow.peak,
        peak_reserved: player.peak_reserved(),
        provider_allocations: stats.provider_allocations,
        provider_calls: stats.provider_calls,
        pages_moved: stats.pages_moved,
        ns_per_call: (elapsed.as_nanos() as f64 / calls.max(1) as f64 * 10.0).round() / 10.0,
        fences_recorded: player.streams.fences_recorded(),
        skipped: log.skipped,
        snapshot: log.snapshot,
        error: error.or(player.finish().err()),
        picture,
    })
}
