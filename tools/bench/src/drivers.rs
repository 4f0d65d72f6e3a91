//! The comparisons with the drivers' own allocators.

use std::fs::File;
use std::path::PathBuf;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use cudarc::driver::sys::*;
use subpool::providers::cuda::{self, CudaStream};
use subpool::providers::{Residency, level_zero};
use subpool::strategies::{Arena, ArenaConfig};
use subpool::{MemoryType, PoolManager, Provider, RegionRequest, StreamHandle, SubPool};

use crate::log::{self, Event, Kind, Log};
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
    // SAFETY: it takes no argument.
    succeed(unsafe { cuCtxSynchronize() });
    nanos
}

/// `cudaMallocAsync` is the runtime's wrapper of the driver call that is timed here.
pub fn cuda(logs: &[PathBuf], pages_move: bool, runs: usize) -> Result<()> {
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
    println!("{}", context.device_name());
    header(
        "ns for each call",
        [
            "cudaMallocAsync",
            "subpool",
            "times as fast",
            "first pass: theirs",
            "ours",
            "footprint: theirs",
            "ours",
        ],
    );
    for path in logs {
        let mut log = log::read(File::open(path)?, None)
            .with_context(|| path.display().to_string())?
            .remove(0);
        log.events.retain(|event| event.kind != Kind::Other);
        // Calls with no stream go on the first.
        log.events
            .iter_mut()
            .filter(|event| event.stream as usize >= log.streams)
            .for_each(|event| event.stream = 0);
        let streams = (0..log.streams.max(1))
            .map(|_| CudaStream::new(&context).map(Arc::new))
            .collect::<Result<Vec<_>, _>>()?;
        let handles: Vec<_> = streams.iter().cloned().map(StreamHandle::register).collect();
        let provider = context.provider(MemoryType::Device);
        let config = ArenaConfig::default().moving_pages(pages_move);
        let ours = PoolManager::<(), Arena, _>::builder(move |()| {
            Ok(SubPool::with(config.clone(), provider.clone()))
        })
        .build()?
        .sub_pool(&())?;

        let (raw, handle) = (
            |event: &Event| streams[event.stream as usize].as_raw().cast(),
            |event: &Event| &handles[event.stream as usize],
        );
        // SAFETY: the streams are valid, and each block is freed once and never used.
        let run = |&is_ours: &bool| unsafe {
            let allocate_theirs = |event: &Event| {
                let mut ptr = 0;
                succeed(cuMemAllocAsync(&mut ptr, event.size, raw(event)));
                ptr
            };
            let allocate_ours = |event: &Event| {
                ours.allocate_async(event.size, 256, handle(event)).expect("there is memory")
            };
            Ok(match is_ours {
                true => pass(&log, allocate_ours, |ptr: NonNull<u8>, event| {
                    ours.free_async(ptr, handle(event)).expect("the block is live")
                }),
                false => pass(&log, allocate_theirs, |ptr, event| {
                    succeed(cuMemFreeAsync(ptr, raw(event)))
                }),
            })
        };
        let cold = interleave(1, &[false, true], run)?;
        let mut their_reserved = 0_u64;
        // SAFETY: that attribute is a 64-bit integer.
        succeed(unsafe {
            cuMemPoolGetAttribute(
                theirs,
                CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                (&raw mut their_reserved).cast(),
            )
        });
        let footprints = [their_reserved as usize, ours.stats().peak_reserved]
            .map(|bytes| format!("{:.3}", bytes as f64 / log.peak_live as f64));
        let warm: Vec<_> =
            interleave(runs, &[false, true], run)?.into_iter().map(Spread::of).collect();

        let times = [
            warm[0].to_string(),
            warm[1].to_string(),
            format!("{:.1}", warm[0].median / warm[1].median),
        ];
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        row(
            name.trim_end_matches(".csv.gz"),
            times
                .into_iter()
                .chain(cold.iter().map(|pass| format!("{:.0}", pass[0])))
                .chain(footprints),
        );
        // SAFETY: the pool is valid.
        succeed(unsafe { cuMemPoolTrimTo(theirs, 0) });
    }
    Ok(())
}
