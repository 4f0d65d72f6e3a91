//! Whether a slow path walks over what a manager holds.

use std::sync::Barrier;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use subpool::strategies::Arena;
use subpool::testing::{Simulated, SimulatedStream};
use subpool::{Block, PoolManager, StreamHandle, SubPool};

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

/// Builds `count` of the state, and takes the path `calls` times. Nothing is torn down.
pub fn run(path: SlowPath, count: usize, calls: usize) -> Result<()> {
    let device = match path {
        SlowPath::Reclaim | SlowPath::Trim => Simulated::new(),
        _ => Simulated::new().with_virtual_memory(64 * KIB),
    };
    let max_size = if path == SlowPath::Reclaim { count * 64 * KIB } else { usize::MAX };
    let manager = &manager(device, max_size)?;
    let keep = |key, size| manager.allocate(&key, size, 8).map(Block::into_raw).map(drop);
    let (stream, mut streams) = (new_stream(), Vec::new());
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
            SlowPath::Synchronize => {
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
