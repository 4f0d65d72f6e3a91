//! Captured graphs, and memory that sleeps under them.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::*;
use subpool::providers::Cuda;
use subpool::providers::cuda::CudaStream;
use subpool::strategies::{AnyStrategy, ArenaConfig};
use subpool::{Block, Contents, MemoryType, PoolManager, PrivatePool, StreamHandle};

use crate::gpu::{Gpu, succeed};
use crate::{MIB, builder, strategies};

type Manager = PoolManager<u8, AnyStrategy, Cuda>;

/// A graph that fills and checks temporaries, and checks that `weights` has sevens.
struct Graph {
    stream: Arc<CudaStream>,
    handle: StreamHandle,
    executable: CUgraphExec,
    pool: PrivatePool,
}

impl Graph {
    fn capture(gpu: &Gpu, manager: &Manager, weights: &Block) -> Self {
        let (stream, pool) =
            (Arc::new(CudaStream::new(&gpu.context).unwrap()), manager.private_pool(&0).unwrap());
        let (handle, raw) = (StreamHandle::register(stream.clone()), stream.as_raw().cast());
        let (mut graph, mut executable, idle) =
            (null_mut(), null_mut(), manager.allocate(&1, 8 * MIB, 256));
        // SAFETY: the blocks are ours, each is freed behind its work, and the rest are outputs.
        unsafe {
            gpu.fill(&stream, weights.as_non_null(), weights.size() / 4, 7);
            let route = pool.capture(&handle).unwrap();
            succeed(cuStreamBeginCapture_v2(
                raw,
                CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            ));
            for size in [256, 6 * MIB, 3 * MIB, 20 * MIB] {
                let ptr = manager.allocate_async(&0, size, 256, &handle).unwrap();
                gpu.fill(&stream, ptr, size / 4, size as u32);
                gpu.check(&stream, ptr, size / 4, size as u32);
                manager.free_async(ptr, &handle).unwrap();
            }
            gpu.check(&stream, weights.as_non_null(), weights.size() / 4, 7);
            drop(idle);
            manager.trim(0).unwrap();
            succeed(cuStreamEndCapture(raw, &mut graph));
            drop(route);
            succeed(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        }
        Self { stream, handle, executable, pool }
    }

    fn replay(&self) {
        // SAFETY: the graph's memory is mapped.
        succeed(unsafe { cuGraphLaunch(self.executable, self.stream.as_raw().cast()) });
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_graph_replays_after_the_pool_has_churned() {
    let gpu = Gpu::open();
    for is_virtual in [true, false] {
        let provider = gpu.context.provider(MemoryType::Device).with_virtual_memory(is_virtual);
        let manager = builder(ArenaConfig::default().slack(0.0).into(), provider).build().unwrap();
        let weights = manager.allocate(&0, 8 * MIB, 256).unwrap();
        let (graph, mut random, mut live) =
            (Graph::capture(&gpu, &manager, &weights), fastrand::Rng::with_seed(2), Vec::new());
        for step in 1..400 {
            let words = random.usize(1..(2 + step / 40) * MIB);
            let ptr = manager.allocate_async(&0, 4 * words, 256, &graph.handle).unwrap();
            live.push((ptr, words, step as u32));
            // SAFETY: the blocks are ours, and are freed behind their work.
            unsafe {
                gpu.fill(&graph.stream, ptr, words, step as u32);
                graph.replay();
                while live.len() > if step < 399 { 8 } else { 0 } {
                    let (ptr, words, pattern) = live.swap_remove(random.usize(..live.len()));
                    gpu.check(&graph.stream, ptr, words, pattern);
                    manager.free_async(ptr, &graph.handle).unwrap();
                }
            }
            if step % 50 == 0 {
                manager.trim(0).unwrap();
            }
        }
        assert_eq!((gpu.wrong_words(), manager.stats().pages_moved > 0), (0, is_virtual));
        drop((graph, weights));
        assert!(manager.close().is_clean());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn sleep_returns_the_memory_and_a_graph_runs_after_the_wake() {
    let gpu = Gpu::open();
    for config in strategies() {
        let manager = builder(config, gpu.context.provider(MemoryType::Device))
            .may_sleep(true)
            .build()
            .unwrap();
        let weights = manager.allocate(&0, 256 * MIB, 256).unwrap();
        let (graph, pool) =
            (Graph::capture(&gpu, &manager, &weights), manager.sub_pool(&0).unwrap());
        graph.replay();
        assert_eq!(gpu.wrong_words(), 0);

        let (reserved, free, start) = (
            manager.stats().reserved,
            gpu.context.free_memory().unwrap(),
            std::time::Instant::now(),
        );
        // SAFETY: all work is done, and none starts before the wake.
        unsafe { pool.sleep(Contents::Keep).and(graph.pool.sub_pool().sleep(Contents::Discard)) }
            .unwrap();
        let (returned, slept) = (gpu.context.free_memory().unwrap() - free, start.elapsed());
        assert!(manager.stats().reserved == 0 && returned >= reserved, "{returned} of {reserved}");

        // Another key gets that memory, and overwrites it.
        let other = manager.allocate(&1, reserved, 256).unwrap();
        // SAFETY: the block is ours.
        unsafe { gpu.fill(&graph.stream, other.as_non_null(), reserved / 4, 1) };
        assert_eq!(gpu.wrong_words(), 0);
        drop(other);
        manager.trim(0).unwrap();

        let start = std::time::Instant::now();
        pool.wake().and(graph.pool.sub_pool().wake()).unwrap();
        println!(
            "{returned} of {reserved} bytes returned in {slept:?}, woken in {:?}",
            start.elapsed()
        );
        graph.replay();
        assert_eq!(gpu.wrong_words(), 0);
        drop((graph, weights, pool));
        assert!(manager.close().is_clean());
    }
}
