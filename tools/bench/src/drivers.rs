//! The comparisons with the drivers' own allocators.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::*;
use subpool::providers::cuda::{self, CudaStream};
use subpool::providers::{Residency, level_zero};
use subpool::strategies::{Arena, ArenaConfig};
use subpool::testing::{Simulated, SimulatedStream};
use subpool::{
    MemoryType, PoolManager, Provider, RegionRequest, StreamHandle, SubPool, SubPoolHandle,
};
use subpool_log::{Event, Kind, Log};

use crate::measure::{Spread, header, interleave, row, time_each};

pub fn level_zero(runs: usize) -> Result<()> {
    let context = level_zero::Context::open()?;
    // With no residency, the provider makes the two driver calls and no others.
    let driver = context
        .provider(MemoryType::Device, Some(context.devices()[0].id()))?
        .with_residency(Residency::None);
    let provider = driver.clone();
    let pool = PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
        .build()?
        .sub_pool(&())?;
    let request = RegionRequest::new(64, 64);
    let samples = interleave(runs, &[false, true], |&is_pooled| {
        let pairs = if is_pooled { 1_000_000 } else { 5_000 };
        // SAFETY: each block is ours, and is never used.
        let pair = |_| unsafe {
            if is_pooled {
                pool.free(pool.allocate_raw(64, 64)?)
            } else {
                driver.free(driver.allocate(request)?, request)
            }
        };
        Ok(time_each(pairs, || (0..pairs).try_for_each(pair).expect("there is memory")))
    })?;
    let [raw, pooled] = [0, 1].map(|index| Spread::of(samples[index].iter().copied()));
    header("ns for each pair of 64 B", ["driver", "pool", "times as fast"]);
    row(
        context.devices()[0].name(),
        [raw.to_string(), pooled.to_string(), format!("{:.0}", raw.median / pooled.median)],
    );
    Ok(())
}

fn succeed(result: CUresult) {
    assert_eq!(result, CUresult::CUDA_SUCCESS);
}

/// One pass over a log, and then over what it leaves live. Returns nanoseconds for each event.
fn pass<P: Copy>(log: &Log, allocate: impl Fn(&Event) -> P, free: impl Fn(P, &Event)) -> f64 {
    let mut slots: Vec<Option<(P, &Event)>> = vec![None; log.slots];
    let nanos = time_each(log.events.len(), || {
        for event in &log.events {
            let slot = &mut slots[event.slot as usize];
            match slot.take() {
                Some((ptr, _)) => free(ptr, event),
                None => *slot = Some((allocate(event), event)),
            }
        }
    });
    slots.into_iter().flatten().for_each(|(ptr, event)| free(ptr, event));
    nanos
}

fn pass_through(pool: &SubPoolHandle, log: &Log, streams: &[StreamHandle]) -> f64 {
    let stream = |event: &Event| &streams[event.stream as usize];
    let allocate = |event: &Event| {
        pool.allocate_async(event.size, 256, stream(event)).expect("there is memory")
    };
    pass(log, allocate, |ptr, event| {
        // SAFETY: each block is freed once, and never used.
        unsafe { pool.free_async(ptr, stream(event)) }.expect("it is live")
    })
}

/// A log's allocations and frees. Those with no stream go on the first.
fn read(path: &Path) -> Result<Log> {
    let mut log = subpool_log::read(File::open(path)?, None)
        .with_context(|| path.display().to_string())?
        .remove(0);
    log.events.retain(|event| event.kind != Kind::Other);
    let streams = log.streams;
    let unordered = log.events.iter_mut().filter(|event| event.stream as usize >= streams);
    unordered.for_each(|event| event.stream = 0);
    Ok(log)
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(".csv.gz").into()
}

fn arena_on<P: Provider + Clone>(provider: P, pages_move: bool) -> Result<SubPoolHandle> {
    let config = ArenaConfig::default().moving_pages(pages_move);
    let mapping = move |(): &()| Ok(SubPool::with(config.clone(), provider.clone()));
    Ok(PoolManager::<(), Arena, _>::builder(mapping).build()?.sub_pool(&())?)
}

/// What [`cuda`] does to our pool, with no driver under it.
pub fn simulated(logs: &[PathBuf], runs: usize) -> Result<()> {
    let columns = ["ns for each call", "with fixed pages", "pages moved in each pass", "footprint"];
    header("warm passes", columns);
    for path in logs {
        let log = read(path)?;
        let replay = |pages_move| {
            let pool = arena_on(Simulated::new().with_virtual_memory(2 << 20), pages_move)?;
            let register = |_| StreamHandle::register(SimulatedStream::new());
            let streams: Vec<_> = (0..log.streams.max(1)).map(register).collect();
            let (times, moved): (Vec<_>, Vec<_>) = (0..=runs)
                .map(|_| (pass_through(&pool, &log, &streams), pool.stats().pages_moved))
                .unzip();
            let moved: Vec<_> = moved.windows(2).map(|pair| pair[1] - pair[0]).collect();
            let footprint = pool.stats().peak_reserved as f64 / log.peak_live as f64;
            anyhow::Ok((Spread::of(times[1..].iter().copied()), moved, footprint))
        };
        let ((moving, moved, footprint), (fixed, ..)) = (replay(true)?, replay(false)?);
        let times = [moving, fixed].map(|time| time.to_string());
        row(
            name_of(path),
            times.into_iter().chain([format!("{moved:?}"), format!("{footprint:.3}")]),
        );
    }
    Ok(())
}

/// A job that repeats has stopped moving pages after about this many passes.
const SETTLING: usize = 50;

/// `cudaMallocAsync` is the runtime's wrapper of the driver call that is timed here.
pub fn cuda(logs: &[PathBuf], runs: usize) -> Result<()> {
    let context = cuda::Context::primary(0)?;
    let (mut theirs, mut everything) = (null_mut(), u64::MAX);
    // SAFETY: the context is valid, and the pointers are to values of the right types.
    unsafe {
        succeed(cuCtxSetCurrent(context.as_raw().cast()));
        succeed(cuDeviceGetDefaultMemPool(&mut theirs, 0));
        succeed(cuMemPoolSetAttribute(
            theirs,
            CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            (&raw mut everything).cast(),
        ));
    }
    let their_reserved = || {
        let (mut bytes, which) = (0_u64, CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT);
        // SAFETY: that attribute is a 64-bit integer.
        succeed(unsafe { cuMemPoolGetAttribute(theirs, which, (&raw mut bytes).cast()) });
        bytes as usize
    };
    println!("{}", context.device_name());
    let later = format!("after {SETTLING} passes");
    let columns = ["cudaMallocAsync", "pages move", &later, "fixed pages"];
    header("ns for each call (first pass; footprint after it, and at the end)", columns);
    for path in logs {
        let log = read(path)?;
        let streams = (0..log.streams.max(1))
            .map(|_| CudaStream::new(&context).map(Arc::new))
            .collect::<Result<Vec<_>, _>>()?;
        let handles: Vec<_> = streams.iter().cloned().map(StreamHandle::register).collect();
        let arena = |pages_move| arena_on(context.provider(MemoryType::Device), pages_move);
        let (moving, settled, fixed) = (arena(true)?, arena(true)?, arena(false)?);
        let pools = [None, Some(&moving), Some(&settled), Some(&fixed)];

        let raw = |event: &Event| streams[event.stream as usize].as_raw().cast();
        // SAFETY: the streams are valid, and each block is freed once and never used.
        let run = |pool: &Option<&SubPoolHandle>| unsafe {
            let allocate = |event: &Event| {
                let mut ptr = 0;
                succeed(cuMemAllocAsync(&mut ptr, event.size, raw(event)));
                ptr
            };
            let nanos = match pool {
                Some(ours) => pass_through(ours, &log, &handles),
                None => pass(&log, allocate, |ptr, event| succeed(cuMemFreeAsync(ptr, raw(event)))),
            };
            succeed(cuCtxSynchronize());
            Ok(nanos)
        };
        let footprint = |pool: Option<&SubPoolHandle>| {
            let bytes = pool.map_or_else(their_reserved, |ours| ours.stats().peak_reserved);
            bytes as f64 / log.peak_live as f64
        };
        let first_pass = |pages_move: &Option<bool>| {
            // SAFETY: the pool is valid.
            succeed(unsafe { cuMemPoolTrimTo(theirs, 0) });
            let ours = pages_move.map(arena).transpose()?;
            let nanos = run(&ours.as_ref())?;
            handles.iter().try_for_each(StreamHandle::synchronize)?;
            Ok(nanos)
        };
        let cold = interleave(runs, &[None, Some(true), Some(false)], first_pass)?;
        let [their_first, moving_first, fixed_first] =
            [0, 1, 2].map(|index| Spread::of(cold[index].iter().copied()));
        let cold = [their_first, moving_first, moving_first, fixed_first];
        let at_first = interleave(1, &pools, run).map(|_| pools.map(footprint))?;
        interleave(SETTLING - 1, &[Some(&settled)], run)?;
        let warm: Vec<_> = interleave(runs, &pools, run)?.into_iter().map(Spread::of).collect();

        let cell = |index: usize| {
            let (time, first) = (warm[index], cold[index]);
            let (ratio, at_end) = (warm[0].median / time.median, footprint(pools[index]));
            format!("{time} **{ratio:.2}×** ({first}; {:.3}, {at_end:.3})", at_first[index])
        };
        row(name_of(path), (0..pools.len()).map(cell));
    }
    Ok(())
}
