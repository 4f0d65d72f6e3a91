//! Running a log through one strategy.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;
use subpool::strategies::AnyStrategy;
use subpool::{PoolManager, RegionSnapshot, StreamHandle, SubPool, SubPoolHandle};

use crate::args::{ReplayArgs, Strategy};
use crate::backend::Backend;
use crate::log::{Event, Log, Skipped};

/// What RMM and the CUDA runtime align every block to.
const ALIGN: usize = 256;
/// The events are timed in this many stretches, with checks and samples in between.
const STRETCHES: usize = 1000;

/// One strategy's results. The fields are the JSON output.
#[derive(Serialize)]
pub struct Run {
    pub strategy: &'static str,
    /// How many were replayed: all, unless there is an error.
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
    pub error: Option<String>,
    #[serde(skip)]
    pub samples: Vec<Sample>,
    /// The regions at the peak of live bytes, for `--html`.
    #[serde(skip)]
    pub regions: Vec<RegionSnapshot>,
}

/// The highest figures in the stretch that ends with this event.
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

pub fn run(
    log: &Log,
    strategy: &Strategy,
    backend: &Backend,
    args: &ReplayArgs,
    progress: &ProgressBar,
) -> Result<Run> {
    let (config, provider) = (strategy.config.clone(), backend.provider.clone());
    let builder = PoolManager::<(), AnyStrategy, _>::builder(move |()| {
        Ok(SubPool::with(config.clone(), provider.clone()))
    });
    let timeout = Duration::from_secs(if args.stall { 0 } else { 10 });
    let manager =
        builder.max_size(args.max_size.unwrap_or(usize::MAX)).pending_timeout(timeout).build()?;
    let streams = backend.streams(if args.uses_streams() { log.streams } else { 0 })?;
    let mut player = Player {
        pool: manager.sub_pool(&())?,
        streams: &streams.handles,
        slots: vec![None; log.slots],
        addresses: Vec::new(),
    };

    let (mut shadow, mut samples, mut regions) = (Shadow::default(), Vec::new(), Vec::new());
    let (mut done, mut elapsed, mut error) = (0, Duration::ZERO, None);
    let stretch = log.events.len().div_ceil(STRETCHES).max(16);
    let (rise, rest) = log.events.split_at(log.events_to_peak);
    for events in rise.chunks(stretch).chain(rest.chunks(stretch)) {
        let started = Instant::now();
        let played = player.play(events);
        elapsed += started.elapsed();

        done += player.addresses.len();
        let checked = shadow.follow(events, &player.addresses);
        progress.set_position(done as u64);
        if args.html.is_some() {
            let stats = manager.stats();
            // The counters only tell of a peak within the stretch if it is a new record.
            let is_record =
                samples.iter().all(|sample: &Sample| sample.reserved < stats.peak_reserved);
            let reserved = if is_record {
                stats.peak_reserved
            } else {
                stats.reserved.max(shadow.stretch_peak)
            };
            samples.push(Sample { event: done, live: shadow.stretch_peak, reserved });
            if done == log.events_to_peak || (played.is_err() && regions.is_empty()) {
                regions =
                    manager.snapshot().into_iter().flat_map(|sub_pool| sub_pool.regions).collect();
            }
        }
        error = checked.and(played).err();
        if error.is_some() {
            break;
        }
    }
    let (stats, fences_recorded) = (manager.stats(), streams.fences_recorded());

    streams.resume();
    let freed = player.free_all();
    let report = manager.close();
    Ok(Run {
        strategy: strategy.name,
        events: done,
        peak_live: shadow.peak,
        peak_reserved: stats.peak_reserved,
        provider_allocations: stats.provider_allocations,
        provider_calls: stats.provider_calls,
        pages_moved: stats.pages_moved,
        ns_per_call: (elapsed.as_nanos() as f64 / done.max(1) as f64 * 10.0).round() / 10.0,
        fences_recorded,
        skipped: log.skipped,
        error: error.or(freed.err()).or((!report.is_clean()).then(|| report.to_string())),
        samples,
        regions,
    })
}

/// Makes the calls, and nothing else that would be timed with them.
struct Player<'a> {
    pool: SubPoolHandle,
    /// Empty unless the replay is in stream order.
    streams: &'a [StreamHandle],
    slots: Vec<Option<NonNull<u8>>>,
    /// The address of each event of the last stretch that succeeded.
    addresses: Vec<usize>,
}

impl Player<'_> {
    fn play(&mut self, events: &[Event]) -> Result<(), String> {
        self.addresses.clear();
        for event in events {
            let (slot, stream) =
                (&mut self.slots[event.slot as usize], self.streams.get(event.stream as usize));
            let result = match (slot.take(), stream) {
                (None, None) => {
                    self.pool.allocate_raw(event.size, ALIGN).map(|ptr| *slot.insert(ptr))
                }
                (None, Some(stream)) => {
                    self.pool.allocate_async(event.size, ALIGN, stream).map(|ptr| *slot.insert(ptr))
                }
                // SAFETY: the block is ours, and nothing uses it.
                (Some(ptr), None) => unsafe { self.pool.free(ptr) }.map(|()| ptr),
                (Some(ptr), Some(stream)) => {
                    // SAFETY: as above.
                    unsafe { self.pool.free_async(ptr, stream) }.map(|()| ptr)
                }
            };
            self.addresses.push(
                result.map_err(|error| format!("line {}: {error}", event.line))?.addr().get(),
            );
        }
        Ok(())
    }

    fn free_all(self) -> Result<(), String> {
        // SAFETY: the blocks are ours, and nothing uses them.
        let freed = self.slots.into_iter().flatten().map(|ptr| unsafe { self.pool.free(ptr) });
        freed.fold(Ok(()), Result::and).map_err(|error| error.to_string())
    }
}

/// The live blocks, kept apart from the pool, to check that no two overlap.
#[derive(Default)]
struct Shadow {
    /// The last byte of each block, and the line that allocated it, by address.
    blocks: BTreeMap<usize, (usize, u32)>,
    live: usize,
    peak: usize,
    stretch_peak: usize,
}

impl Shadow {
    fn follow(&mut self, events: &[Event], addresses: &[usize]) -> Result<(), String> {
        self.stretch_peak = self.live;
        for (event, &address) in events.iter().zip(addresses) {
            if event.is_free {
                self.blocks.remove(&address);
                self.live -= event.size;
                continue;
            }
            let last = address + (event.size - 1);
            if let Some((_, (_, line))) =
                self.blocks.range(..=last).next_back().filter(|(_, (end, _))| *end >= address)
            {
                return Err(format!(
                    "line {}: the block at {address:#x} overlaps the one from line {line}",
                    event.line
                ));
            }
            self.blocks.insert(address, (last, event.line));
            self.live += event.size;
            self.stretch_peak = self.stretch_peak.max(self.live);
        }
        self.peak = self.peak.max(self.stretch_peak);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shadow_notices_an_overlap_of_one_byte() {
        let allocation = |line| Event { size: 100, slot: line, stream: 0, line, is_free: false };
        let events = [allocation(1), allocation(2)];
        assert_eq!(Shadow::default().follow(&events, &[1000, 1100]), Ok(()));
        for second in [1099, 901] {
            let error = Shadow::default().follow(&events, &[1000, second]).unwrap_err();
            assert!(error.starts_with("line 2:") && error.ends_with("from line 1"), "{error}");
        }
    }
}
