//! How the cost of a call, and the library's own memory, grow with what a manager holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use clap::ValueEnum;
use subpool::strategies::Arena;
use subpool::testing::{Simulated, SimulatedStream};
use subpool::{PoolManager, StreamHandle, SubPool};

use crate::measure::{header, instructions_per_pair, row, spelling};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Axis {
    /// Live blocks of 64 B
    SmallBlocks,
    /// Live blocks of 36 KiB to 256 KiB
    LargeBlocks,
    /// Keys, over 4,000 blocks of 64 B to 256 KiB
    Keys,
    /// Streams that keep up, over the same blocks
    Streams,
    /// Streams that never complete anything, over the same blocks
    StalledStreams,
}

type Manager = PoolManager<usize, Arena, Simulated>;

fn manager() -> Result<Manager> {
    let device = Simulated::new().with_virtual_memory(2 << 20);
    Ok(PoolManager::builder(move |_| Ok(SubPool::new(device.clone()))).build()?)
}

/// Replaces blocks at random. A slot always has the same key and the same stream.
pub fn run(axis: Axis, count: usize, pairs: usize) -> Result<()> {
    let (live, keys, streams) = match axis {
        Axis::SmallBlocks | Axis::LargeBlocks => (count, 1, 0),
        Axis::Keys => (4000, count, 0),
        Axis::Streams | Axis::StalledStreams => (4000, 1, count),
    };
    let register = |_| {
        let stream = SimulatedStream::new();
        if axis == Axis::StalledStreams {
            stream.stall();
        }
        StreamHandle::register(stream)
    };
    let (manager, streams, mut random) =
        (manager()?, (0..streams).map(register).collect::<Vec<_>>(), fastrand::Rng::with_seed(0));
    let mut blocks = vec![None; live];
    for step in 0..live + 100_000 + pairs {
        let slot = if step < live { step } else { random.usize(..live) };
        let size = match axis {
            Axis::SmallBlocks => 64,
            Axis::LargeBlocks => random.usize(36 << 10..256 << 10),
            _ => 64 << random.u32(..=12),
        };
        let (key, stream) = (slot % keys, streams.get(slot % streams.len().max(1)));
        if let Some(ptr) = blocks[slot] {
            // SAFETY: the block is ours, and nothing uses it.
            unsafe {
                stream.map_or_else(|| manager.free(ptr), |stream| manager.free_async(ptr, stream))
            }?;
        }
        blocks[slot] = Some(stream.map_or_else(
            || manager.allocate_raw(&key, size, 8),
            |stream| manager.allocate_async(&key, size, 8, stream),
        )?);
    }
    std::process::exit(0)
}

pub fn report() -> Result<()> {
    header("instructions for each pair", ["from", "to", "ratio"]);
    for axis in Axis::value_variants() {
        let counts = if matches!(axis, Axis::SmallBlocks | Axis::LargeBlocks) {
            [100_000, 1_000_000]
        } else {
            [4, 40]
        };
        let [few, many] = counts.map(|count| {
            instructions_per_pair(
                &["one-growth".into(), spelling(axis).into(), count.to_string().into()],
                100_000,
            )
        });
        let (few, many) = (few?, many?);
        row(
            format!("{} to {} {}", counts[0], counts[1], spelling(axis)),
            [format!("{few:.0}"), format!("{many:.0}"), format!("{:.2}", many / few)],
        );
    }
    header("live blocks of 64 B", ["bytes of metadata for each"]);
    for blocks in [100_000, 1_000_000] {
        let (before, manager) = (HEAP_BYTES.get(), manager()?);
        (0..blocks).try_for_each(|_| manager.allocate_raw(&0, 64, 8).map(drop))?;
        row(
            blocks,
            [format!("{:.2}", HEAP_BYTES.get().wrapping_sub(before) as f64 / f64::from(blocks))],
        );
    }
    Ok(())
}

thread_local!(static HEAP_BYTES: Cell<usize> = const { Cell::new(0) });

/// The system allocator, with a count of each thread's bytes.
struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: every call goes unchanged to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HEAP_BYTES.set(HEAP_BYTES.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }
}
