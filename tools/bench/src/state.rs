//! Whether a slow path walks over what a manager holds.

use std::collections::VecDeque;
use std::sync::Barrier;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use subpool::providers::Host;
use subpool::strategies::{Arena, Direct};
use subpool::testing::{Simulated, SimulatedStream};
use subpool::{Block, PoolManager, Provider, StreamHandle, SubPool};

use crate::measure::{header, instructions_per_pair, row, spelling};

const KIB: usize = 1 << 10;
const CALLS: usize = 500;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SlowPath {
    /// A pair on a stream and a synchronize, among live blocks with holes between them
    Synchronize,
    /// A pair that needs another key's idle memory, at the maximum size, among keys
    Reclaim,
    /// A stream's first pair and its retirement, among streams
    Retire,
    /// A slab's first block and its free, after threads have ended with live blocks
    Refill,
    /// A key's first pair and its removal, among keys
    Remove,
    /// A pair and a trim, among regions
    Trim,
    /// A pair on a stream and a synchronize, after captures that each have a private pool
    Captures,
    /// A large pair on a stream that keeps up and one on none, among streams that lag with frees pending
    Lagging,
    /// A request on a stream of its own, with four in flight, after others like it
    Requests,
    /// A region of shared host pages and its release, among regions with holes between them
    SharedPages,
    /// An unpooled pair on a simulated device, among holes that are too short
    Holes,
}

type Manager = PoolManager<usize, Arena, Simulated>;

fn manager(device: Simulated, max_size: usize) -> Result<Manager> {
    let builder = PoolManager::builder(move |_| Ok(SubPool::new(device.clone())));
    Ok(builder.max_size(max_size).build()?)
}

fn pair_on(manager: &Manager, size: usize, stream: &StreamHandle) -> Result<()> {
    let ptr = manager.allocate_async(&0, size, 8, stream)?;
    // SAFETY: the block is ours, and nothing uses it.
    Ok(unsafe { manager.free_async(ptr, stream) }?)
}

fn new_stream() -> StreamHandle {
    StreamHandle::register(SimulatedStream::new())
}

/// Leaves `count` regions with a hole after each, and makes `calls` pairs that fit in none of those.
fn among_holes(provider: impl Provider + Clone, count: usize, calls: usize) -> Result<()> {
    let mapping = move |(): &()| Ok(SubPool::new(provider.clone()));
    let pool = PoolManager::<(), Direct, _>::builder(mapping).build()?.sub_pool(&())?;
    let hole = |_| pool.allocate_raw(4 * KIB, 8).and_then(|_| pool.allocate(4 * KIB, 8));
    drop((0..count).map(hole).collect::<Result<Vec<_>, _>>()?);
    (0..calls).try_for_each(|_| pool.allocate(256 * KIB, 8).map(drop))?;
    std::process::exit(0)
}

/// A stream that completes nothing, with a free pending on it.
fn lagging(manager: &Manager) -> Result<(SimulatedStream, StreamHandle)> {
    // Any other kind is polled for a time, which would make the count of instructions vary.
    let stream = SimulatedStream::new().thread_bound();
    stream.stall();
    let handle = StreamHandle::register(stream.clone());
    pair_on(manager, 64, &handle).and(pair_on(manager, 256 * KIB, &handle))?;
    Ok((stream, handle))
}

/// Starts a request, and ends the one that is fourth behind it.
fn request(manager: &Manager, in_flight: &mut VecDeque<SimulatedStream>) -> Result<()> {
    in_flight.push_back(lagging(manager)?.0);
    in_flight.drain(..in_flight.len().saturating_sub(4)).for_each(|stream| stream.resume());
    Ok(())
}

/// Builds `count` of the state, and takes the path `calls` times. Nothing is torn down.
pub fn run(path: SlowPath, count: usize, calls: usize) -> Result<()> {
    if path == SlowPath::SharedPages {
        among_holes(Host::new().with_shared_pages(true), count, calls)?;
    } else if path == SlowPath::Holes {
        among_holes(Simulated::new(), count, calls)?;
    }
    let device = match path {
        SlowPath::Reclaim | SlowPath::Trim => Simulated::new(),
        _ => Simulated::new().with_virtual_memory(64 * KIB),
    };
    let max_size = if path == SlowPath::Reclaim { count * 64 * KIB } else { usize::MAX };
    let manager = &manager(device, max_size)?;
    let keep = |key, size| manager.allocate(&key, size, 8).map(Block::into_raw).map(drop);
    let (stream, mut streams) = (new_stream(), Vec::new());
    let mut in_flight = VecDeque::new();
    match path {
        SlowPath::Synchronize | SlowPath::Trim => {
            let hole = |_| keep(0, 100 * KIB).and_then(|()| manager.allocate(&0, 68 * KIB, 8));
            drop((0..count).map(hole).collect::<Result<Vec<_>, _>>()?);
        }
        SlowPath::Reclaim | SlowPath::Remove => (2..count).try_for_each(|key| keep(key, 64))?,
        SlowPath::Retire => {
            streams.extend((0..count).map(|_| new_stream()));
            streams.iter().try_for_each(|stream| pair_on(manager, 64, stream))?;
        }
        SlowPath::Captures => {
            for _ in 0..count {
                let private = manager.private_pool(&0)?;
                let route = private.capture(&stream)?;
                pair_on(manager, 64, &stream)?;
                drop(route);
                std::mem::forget(private);
            }
        }
        SlowPath::Lagging => (0..count).try_for_each(|_| lagging(manager).map(std::mem::forget))?,
        SlowPath::Requests => (0..count).try_for_each(|_| request(manager, &mut in_flight))?,
        SlowPath::SharedPages | SlowPath::Holes => {}
        SlowPath::Refill => {
            let all_started = Barrier::new(count);
            let work = || (keep(0, 64), all_started.wait()).0;
            std::thread::scope(|scope| {
                let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
                threads.into_iter().try_for_each(|thread| thread.join().expect("it does not panic"))
            })?;
        }
    }
    for call in 0..calls {
        match path {
            SlowPath::Lagging => {
                pair_on(manager, (64 + call % 8 * 64) * KIB, &stream)?;
                drop(manager.allocate(&0, (64 + call % 7 * 64) * KIB, 8)?);
            }
            SlowPath::Requests => request(manager, &mut in_flight)?,
            SlowPath::SharedPages | SlowPath::Holes => {}
            SlowPath::Synchronize | SlowPath::Captures => {
                pair_on(manager, 256 * KIB, &stream).and(Ok(stream.synchronize()?))?
            }
            SlowPath::Reclaim => drop(manager.allocate(&(call % 2), 128 * KIB, 8)?),
            SlowPath::Retire => pair_on(manager, 100 * KIB, &new_stream())?,
            SlowPath::Refill => drop([(); 6].map(|()| manager.allocate(&0, 32 * KIB, 8))),
            SlowPath::Remove => _ = manager.allocate(&0, 64, 8).and_then(|_| manager.remove(&0))?,
            SlowPath::Trim => manager.allocate(&0, 1 << 30, 8).map(drop).and(manager.trim(0))?,
        }
    }
    std::process::exit(0)
}

pub fn report() -> Result<()> {
    header("instructions for each call", ["from", "to", "ratio"]);
    let mut worst = 0.0_f64;
    for path in SlowPath::value_variants() {
        let least = match path {
            SlowPath::Synchronize | SlowPath::Trim => 5000,
            SlowPath::Refill => 25,
            SlowPath::Captures | SlowPath::Lagging => 100,
            SlowPath::Requests => 2000,
            SlowPath::Holes => 4000,
            _ => 1000,
        };
        let [few, many] = [least, 10 * least].map(|count| {
            let arguments = ["one-state".into(), spelling(path).into(), count.to_string().into()];
            instructions_per_pair(&arguments, CALLS as u32)
        });
        let (few, many) = (few?, many?);
        worst = worst.max(many / few);
        let cells = [format!("{few:.0}"), format!("{many:.0}"), format!("{:.2}", many / few)];
        row(format!("{}, {least} to {}", spelling(path), 10 * least), cells);
    }
    ensure!(worst <= 2.0, "a slow path takes over twice the instructions at ten times the state");
    Ok(())
}
