//! Running a log through one candidate.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;
use subpool::{RegionSnapshot, Stats};
use subpool_log::{Event, Kind, Log, Skipped, SnapshotFacts};

use crate::backend::Backend;
use crate::clock::PACE;
use crate::player::Player;
use crate::settings::{Candidate, Strategy};
use crate::shadow::Shadow;

/// The events are timed in this many stretches, with checks and samples in between.
const STRETCHES: usize = 1000;
/// A long job has this many passes, over which the first mapping of its memory is spread.
const LONG_JOB: u32 = 100;
/// A pass counts as at least this many calls long, as a short log says little of what else its job does.
const LEAST_CALLS: usize = 1000;
/// What a real provider's call is taken to cost, so that advice does not depend on the machine's load.
const USUAL_CALL: Duration = Duration::from_micros(40);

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
    pub passes: u32,
    /// What a real driver would take for a simulated provider's calls: in all, and in the last pass.
    pub driver_ms: Option<f64>,
    pub last_pass_driver_ms: Option<f64>,
    pub ns_per_call: f64,
    pub fences_recorded: usize,
    #[serde(flatten)]
    pub skipped: Skipped,
    #[serde(flatten)]
    pub snapshot: Option<SnapshotFacts>,
    pub error: Option<String>,
    /// The part of a long job's time that goes to the driver, if the job repeats the log.
    #[serde(skip)]
    pub driver_share: f64,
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

#[derive(Clone, Copy)]
pub struct Terms {
    pub passes: u32,
    /// Whether the run is to have a picture, which is of its last pass.
    pub draws: bool,
}

impl Terms {
    /// For judging settings: as many passes as come to `calls`, and at least three, so that the last one has
    /// only the costs that recur.
    pub fn lasting(log: &Log, calls: usize) -> Self {
        Self { passes: (calls / log.calls.max(1)).clamp(3, 50) as u32, draws: false }
    }
}

/// A replay that is under way.
struct Replay<'a> {
    log: &'a Log,
    player: Player<'a>,
    shadow: Shadow,
    calls: usize,
    elapsed: Duration,
    progress: &'a ProgressBar,
}

impl Replay<'_> {
    /// Plays and checks `events`, and returns how many have succeeded.
    fn play(&mut self, events: &[Event]) -> (usize, Result<(), String>) {
        let started = Instant::now();
        let played = self.player.play(events);
        self.elapsed += started.elapsed();
        let events = &events[..self.player.addresses.len()];
        self.calls += events.iter().filter(|event| event.kind != Kind::Other).count();
        let checked = self.shadow.follow(events, &self.log.others, &self.player.addresses);
        (events.len(), checked.and(played))
    }

    fn pass(&mut self, mut picture: Option<&mut Picture>) -> Result<(), String> {
        let (log, calls_before, mut done) = (self.log, self.calls, 0);
        let mut record = self.player.peak_reserved();
        let stretch = log.events.len().div_ceil(STRETCHES).max(16);
        let (rise, rest) = log.events.split_at(log.events_to_peak);
        for events in rise.chunks(stretch).chain(rest.chunks(stretch)) {
            let (count, result) = self.play(events);
            done += count;
            self.progress.inc(count as u64);
            if let Some(picture) = &mut picture {
                let (manager, live) = (&self.player.manager, self.shadow.stretch_peak);
                let (stats, peak) = (manager.stats(), self.player.peak_reserved());
                // The counters only tell of a peak within the stretch if it is a new record.
                let reserved = if peak > record { peak } else { stats.reserved.max(live) };
                record = peak;
                picture.samples.push(Sample { event: self.calls - calls_before, live, reserved });
                if done == log.events_to_peak || (result.is_err() && done < log.events_to_peak) {
                    let regions = manager.snapshot().into_iter().flat_map(|pool| pool.regions);
                    (picture.regions, picture.stats, picture.live) =
                        (regions.collect(), stats, self.shadow.live);
                }
            }
            result?;
        }
        Ok(())
    }

    fn rewind(&mut self) -> Result<(), String> {
        self.play(&self.log.ending).1.map(|()| self.player.rewind())
    }
}

/// `progress` goes up by the log's number of events, for each pass.
pub fn run(
    log: &Log,
    candidate: &Candidate,
    backend: &Backend<'_>,
    Terms { passes, draws }: Terms,
    progress: &ProgressBar,
) -> Result<Run> {
    let (player, shadow) = (Player::new(log, candidate, backend)?, Shadow::default());
    let driver_time = |player: &Player<'_>| {
        let estimate = || USUAL_CALL.mul_f64(player.manager.stats().provider_calls as f64);
        player.clock.driver_time().unwrap_or_else(estimate)
    };
    let mut replay = Replay { log, player, shadow, calls: 0, elapsed: Duration::ZERO, progress };
    let (mut picture, mut before_last) = (None, Duration::ZERO);
    let played = (0..passes).try_for_each(|pass| {
        (picture, before_last) = (draws.then(Picture::default), driver_time(&replay.player));
        if pass > 0 {
            replay.rewind()?;
        }
        replay.pass(picture.as_mut())
    });
    let Replay { player, shadow, calls, elapsed, .. } = replay;
    let (stats, in_all) = (player.manager.stats(), driver_time(&player));
    let in_ms = |time: Duration| backend.is_simulated().then_some(time.as_micros() as f64 / 1000.0);
    let (in_last, long_job) = (in_all - before_last, passes.max(LONG_JOB));
    let in_long_job = in_all + in_last * (long_job - passes);
    Ok(Run {
        strategy: candidate.strategy,
        events: calls,
        peak_live: shadow.peak,
        peak_reserved: player.peak_reserved(),
        provider_allocations: stats.provider_allocations,
        provider_calls: stats.provider_calls,
        pages_moved: stats.pages_moved,
        passes,
        driver_ms: in_ms(in_all),
        last_pass_driver_ms: in_ms(in_last),
        driver_share: in_long_job.div_duration_f64(PACE * long_job)
            / log.calls.max(LEAST_CALLS) as f64,
        ns_per_call: (elapsed.as_nanos() as f64 / calls.max(1) as f64 * 10.0).round() / 10.0,
        fences_recorded: player.streams.fences_recorded(),
        skipped: log.skipped,
        snapshot: log.snapshot,
        error: played.err().or(player.finish().err()),
        picture,
    })
}
