//! Pages that move under running kernels, and a graph capture beside a pool.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::*;
use subpool::providers::cuda::CudaStream;
use subpool::strategies::ArenaConfig;
use subpool::{MemoryType, StreamHandle};

use crate::gpu::{Gpu, succeed};
use crate::{MIB, builder};

/// Each block is filled when it is allocated, and checked just before its free. The CPU is far
/// ahead of the device, so a page moves while kernels are queued at its old address.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn patterns_survive_while_pages_move() {
    let gpu = Gpu::open();
    for count in [1, 3] {
        let config = ArenaConfig::default().slack(0.0).into();
        let manager = builder(config, gpu.context.provider(MemoryType::Device)).build().unwrap();
        let streams: Vec<_> =
            (0..count).map(|_| Arc::new(CudaStream::new(&gpu.context).unwrap())).collect();
        let handles: Vec<_> = streams.iter().cloned().map(StreamHandle::register).collect();
        let (mut random, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for step in 0..3000_u32 {
            // Use swells and ebbs, with ever larger blocks.
            let most = if step < 2960 { 4 + (step as usize / 3) % 24 } else { 0 };
            while live.len() > most {
                let (ptr, words, pattern, index): (_, _, _, usize) =
                    live.swap_remove(random.usize(..live.len()));
                // SAFETY: the block is ours, and is freed after this work, on the same stream.
                unsafe {
                    gpu.check(&streams[index], ptr, words, pattern);
                    manager.free_async(ptr, &handles[index]).unwrap();
                }
            }
            if most > 0 {
                let (index, words) = (
                    random.usize(..count),
                    random.usize(1..(4 + step as usize / 150) * MIB) / 4 + 1,
                );
                let ptr = manager.allocate_async(&0, 4 * words, 256, &handles[index]).unwrap();
                // SAFETY: the block is ours.
                unsafe { gpu.fill(&streams[index], ptr, words, step + 1) };
                live.push((ptr, words, step + 1, index));
            }
            if step % 100 == 99 {
                manager.trim(0).unwrap();
            }
        }
        let stats = manager.stats();
        println!("{count} streams: {stats:?}");
        assert_eq!(gpu.wrong_words(), 0);
        assert!(stats.pages_moved > 100);
        assert!(manager.close().is_clean());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_capture_on_another_thread_survives_the_pools_calls() {
    let gpu = Gpu::open();
    let manager =
        builder(Default::default(), gpu.context.provider(MemoryType::Device)).build().unwrap();
    let [captured, other] = [(); 2].map(|()| CudaStream::new(&gpu.context).unwrap());
    let (other, mut graph) = (StreamHandle::register(other), null_mut());
    let global = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is valid.
    succeed(unsafe { cuStreamBeginCapture_v2(captured.as_raw().cast(), global) });
    gpu.spin(&captured, 1);
    let use_pool = || {
        let ptr = manager.allocate_async(&0, 8 * MIB, 256, &other).unwrap();
        // SAFETY: the block is ours, and has no work.
        unsafe { manager.free_async(ptr, &other) }.unwrap();
        manager.trim(0).unwrap();
        other.synchronize().unwrap();
    };
    std::thread::scope(|scope| scope.spawn(use_pool).join().unwrap());
    // SAFETY: the stream is valid, and the pointer is to a handle.
    succeed(unsafe { cuStreamEndCapture(captured.as_raw().cast(), &mut graph) });
    assert_eq!(manager.stats().reserved, 0);
    assert!(manager.close().is_clean());
}
