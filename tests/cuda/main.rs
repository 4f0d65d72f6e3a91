//! The CUDA provider and streams on a real GPU:
//! `cargo test --features cuda --test cuda -- --ignored --test-threads 1`.

mod gpu;
mod graphs;
mod moving;
mod sanitized;
#[cfg(target_os = "linux")]
mod sharing;
#[cfg(target_os = "linux")]
mod stand_in;

use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::*;
use subpool::providers::Cuda;
use subpool::providers::cuda::{Context, CudaStream};
use subpool::strategies::*;
use subpool::testing::Conformance;
use subpool::{
    Builder, Error, ErrorKind, Fence, MemoryType, PoolManager, Stream, StreamHandle, SubPool,
};

use gpu::{Gpu, address, succeed};

const MIB: usize = 1 << 20;

fn strategies() -> [AnyConfig; 4] {
    [
        BucketConfig::default().into(),
        BuddyConfig::default().into(),
        ArenaConfig::default().into(),
        DirectConfig::default().into(),
    ]
}

fn builder(config: AnyConfig, provider: Cuda) -> Builder<u8, AnyStrategy, Cuda> {
    PoolManager::builder(move |_| Ok(SubPool::with(config.clone(), provider.clone())))
}

fn conforms(provider: impl Fn(&Context) -> Cuda, budget: usize) {
    let context = Context::primary(0).unwrap();
    for config in strategies() {
        Conformance::<AnyStrategy>::new(provider(&context))
            .config(config)
            .budget(budget)
            .steps(600)
            .run();
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn virtual_device_memory_conforms() {
    conforms(|context| context.provider(MemoryType::Device), 256 * MIB);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn device_regions_conform() {
    conforms(|context| context.provider(MemoryType::Device).with_virtual_memory(false), 256 * MIB);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn pinned_host_memory_conforms() {
    conforms(|context| context.provider(MemoryType::Host), 64 * MIB);
    conforms(|context| context.provider(MemoryType::Host).with_virtual_memory(false), 8 * MIB);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn managed_memory_conforms() {
    conforms(|context| context.provider(MemoryType::Shared), 2 * MIB);
}

/// A stream with its fences taken out: each is complete at once.
struct Unfenced;

// SAFETY: none. It breaks the contract on purpose, for memory that is never released meanwhile.
unsafe impl Stream for Unfenced {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        Ok(Box::new(Self))
    }
}

// SAFETY: as above.
unsafe impl Fence for Unfenced {
    fn is_complete(&self) -> Result<bool, Error> {
        Ok(true)
    }

    fn wait(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// Four slow streams each write a pattern into a block, dawdle, and check it, long after the CPU
/// has freed the block. Returns how many words were wrong.
fn write_and_verify(
    gpu: &Gpu,
    builder: Builder<u8, AnyStrategy, Cuda>,
    register: fn(Arc<CudaStream>) -> StreamHandle,
) -> u64 {
    let manager = builder.pending_timeout(Duration::from_secs(30)).build().unwrap();
    let streams = [(); 4].map(|()| Arc::new(CudaStream::new(&gpu.context).unwrap()));
    let handles = streams.clone().map(register);
    let (mut random, mut seen) = (fastrand::Rng::with_seed(4), std::collections::HashSet::new());
    let rounds = 600;
    for pattern in 1..=rounds {
        let index = random.usize(..streams.len());
        let (stream, handle, size) =
            (&streams[index], &handles[index], [1024, 20_000, 300_000, 3 * MIB][random.usize(..4)]);
        let ptr = manager.allocate_async(&0, size, 256, handle).unwrap();
        seen.insert(ptr);
        // SAFETY: the block is ours, and is freed after this work, on the same stream.
        unsafe {
            gpu.fill(stream, ptr, size / 4, pattern);
            gpu.spin(stream, 200 * (index as u64 + 1));
            gpu.check(stream, ptr, size / 4, pattern);
            manager.free_async(ptr, handle).unwrap();
        }
    }
    let wrong = gpu.wrong_words();
    assert!(
        seen.len() < rounds as usize / 2,
        "only {} of {rounds} blocks were recycled",
        rounds as usize - seen.len()
    );
    assert!(manager.close().is_clean());
    wrong
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn slow_streams_keep_their_patterns_in_recycled_blocks() {
    let gpu = Gpu::open();
    for config in strategies() {
        let builder = || builder(config.clone(), gpu.context.provider(MemoryType::Device));
        for builder in [builder(), builder().device_waits(true), builder().max_size(12 * MIB)] {
            assert_eq!(write_and_verify(&gpu, builder, StreamHandle::register), 0, "{config:?}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn without_fences_the_patterns_are_overwritten() {
    let gpu = Gpu::open();
    let config = ArenaConfig::default().moving_pages(false).into();
    let builder =
        builder(config, gpu.context.provider(MemoryType::Device)).release_threshold(usize::MAX);
    assert!(write_and_verify(&gpu, builder, |_| StreamHandle::register(Unfenced)) > 0);
}

fn current_context() -> CUcontext {
    let mut current = null_mut();
    // SAFETY: the pointer is to a handle.
    succeed(unsafe { cuCtxGetCurrent(&mut current) });
    current
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn case_20_memory_is_of_the_pools_context_whichever_is_current() {
    let [first, second] = [(); 2].map(|()| {
        let mut context = null_mut();
        // SAFETY: the driver is initialised by counting devices, and the pointer is to a handle.
        succeed(
            Context::device_count().map(|_| unsafe { cuCtxCreate_v2(&mut context, 0, 0) }).unwrap(),
        );
        context
    });
    // SAFETY: the context is destroyed last.
    let context = unsafe { Context::borrow(first.cast()) }.unwrap();
    for (config, memory_type) in
        strategies().into_iter().zip([MemoryType::Device, MemoryType::Host].repeat(2))
    {
        let manager = builder(config, context.provider(memory_type).with_virtual_memory(false))
            .zeroed(true)
            .build()
            .unwrap();
        let owner_is_first = |key| {
            let (before, block) =
                (current_context(), manager.allocate(&key, 5 * MIB, 256).unwrap());
            let mut owner: CUcontext = null_mut();
            let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_CONTEXT;
            // SAFETY: that attribute is a handle.
            succeed(unsafe {
                cuPointerGetAttribute(
                    (&raw mut owner).cast(),
                    attribute,
                    address(block.as_non_null()),
                )
            });
            drop(block);
            manager.trim(0).unwrap();
            assert_eq!((owner.cast(), current_context()), (context.as_raw(), before));
        };
        assert_eq!(current_context(), second);
        owner_is_first(0);
        std::thread::scope(|scope| scope.spawn(|| owner_is_first(1)).join().unwrap());
    }
    drop(context);
    // SAFETY: nothing uses them any more.
    [first, second].into_iter().for_each(|context| succeed(unsafe { cuCtxDestroy_v2(context) }));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn new_device_memory_is_zeroed() {
    let gpu = Gpu::open();
    let stream = CudaStream::new(&gpu.context).unwrap();
    for config in strategies().iter().cycle().take(8) {
        let manager = builder(config.clone(), gpu.context.provider(MemoryType::Device))
            .zeroed(true)
            .build()
            .unwrap();
        let block = manager.allocate(&0, 3 * MIB, 256).unwrap();
        // SAFETY: the block is ours until the work is done.
        unsafe {
            gpu.check(&stream, block.as_non_null(), 3 * MIB / 4, 0);
            gpu.fill(&stream, block.as_non_null(), 3 * MIB / 4, !0);
        }
        assert_eq!(gpu.wrong_words(), 0);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_full_device_gives_the_drivers_code_and_then_idle_memory() {
    let context = Context::primary(0).unwrap();
    let most = context.total_memory() / 10 * 6;
    for is_virtual in [true, false] {
        let manager = builder(
            AnyConfig::default(),
            context.provider(MemoryType::Device).with_virtual_memory(is_virtual),
        )
        .build()
        .unwrap();
        let block = manager.allocate(&0, most, 256).unwrap();
        let error = manager.allocate(&1, most, 256).unwrap_err();
        assert_eq!((error.kind(), error.code()), (ErrorKind::OutOfMemory, Some(2)), "{error}");
        assert_eq!(manager.key_stats(&1).unwrap().reserved, 0);
        drop(block);
        assert!(manager.allocate(&1, most, 256).is_ok());
    }
}

#[test]
fn a_missing_driver_or_device_is_an_error_that_names_it() {
    let error = Context::primary(1 << 20).unwrap_err().to_string();
    assert!(
        ["install NVIDIA's", "no CUDA device 1048576", "cuInit"]
            .iter()
            .any(|cause| error.contains(cause)),
        "{error}"
    );
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn streams_conform() {
    let gpu = Gpu::open();
    subpool::testing::StreamConformance::new(
        || CudaStream::new(&gpu.context).unwrap(),
        gpu::Stall::new,
    )
    .run();
}
