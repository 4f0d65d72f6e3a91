//! Managers over the Level Zero provider. These must pass on every rig, and on a real GPU.

use std::sync::Arc;

use subpool::providers::level_zero::LevelZeroStream;
use subpool::strategies::*;
use subpool::testing::Conformance;
use subpool::usm::{UsmContext, UsmKey, UsmSettings, UsmStrategy};
use subpool::{ErrorKind, MemoryType, PoolManager, StreamHandle, SubPool};

use crate::rig::{self, MEMORY_TYPES, MIB, Stall};

fn strategies() -> [AnyConfig; 4] {
    [
        BucketConfig::default().into(),
        BuddyConfig::default().into(),
        ArenaConfig::default().into(),
        DirectConfig::default().into(),
    ]
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn every_strategy_conforms_on_every_memory_type() {
    let (context, _) = rig::open();
    for (config, memory_type) in
        MEMORY_TYPES.into_iter().flat_map(|of| strategies().map(|config| (config, of)))
    {
        // In capture mode with two devices, Intel's driver can abort if one thread allocates host
        // memory while another frees some. The dg2 rig has one device.
        if rig::name().is_some_and(|name| name == "pvc") && memory_type != MemoryType::Device {
            continue;
        }
        println!("{config:?} on {memory_type:?}");
        Conformance::<AnyStrategy>::new(rig::provider(&context, memory_type))
            .config(config)
            .budget(16 * MIB)
            .steps(600)
            .run();
    }
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn lookup_agrees_with_the_driver_on_every_device() {
    let (context, _) = rig::open();
    let usm = UsmContext::<Bucket, _>::level_zero(UsmSettings::default(), context.clone()).unwrap();
    for device in context.devices().iter().map(|device| device.id()) {
        for key in [
            UsmKey::host(),
            UsmKey::on_device(device),
            UsmKey::shared(device),
            UsmKey::read_only_shared(device),
        ] {
            let block = usm.default_pool().allocate(&key, 1000, 2 * MIB).unwrap();
            let found = usm.registry().lookup(block.as_ptr()).unwrap();
            assert_eq!(
                rig::ask_driver(&context, block.as_non_null()),
                Some((found.memory_type(), found.device())),
                "{key}"
            );
            assert_eq!((found.memory_type(), found.device()), (key.memory_type(), key.device()));
        }
    }
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn a_hundred_thousand_small_blocks_take_under_a_thousand_driver_allocations() {
    fn check<S: UsmStrategy>() {
        let (context, device) = rig::open();
        let usm = UsmContext::<S, _>::level_zero(UsmSettings::default(), context).unwrap();
        let _blocks: Vec<_> = (0..100_000)
            .map(|_| usm.default_pool().allocate(&UsmKey::on_device(device), 64, 8).unwrap())
            .collect();
        let calls = usm.default_pool().stats().provider_allocations;
        println!("{}: {calls} driver allocations", std::any::type_name::<S>());
        assert!(calls <= 1000);
    }
    check::<Bucket>();
    check::<Buddy>();
    check::<Arena>();
}

/// Each stream fills a block and copies it out, all behind a stall and long after the CPU has
/// freed it. The maximum size makes them share blocks.
#[test]
#[ignore = "needs a Level Zero driver"]
fn stalled_streams_keep_their_patterns_in_shared_blocks_where_streams_are_supported() {
    const ROUNDS: usize = 24;
    let (context, device) = rig::open();
    for (config, memory_type) in MEMORY_TYPES
        .into_iter()
        .flat_map(|of| strategies().into_iter().take(3).map(move |config| (config, of)))
    {
        let provider = rig::provider(&context, memory_type);
        let builder = PoolManager::<(), AnyStrategy, _>::builder(move |()| {
            Ok(SubPool::with(config.clone(), provider.clone()))
        });
        let manager = builder.max_size(4 * MIB).build().unwrap();
        assert_eq!(manager.sub_pool(&()).unwrap().supports_streams(), rig::runs_work());
        if !rig::runs_work() {
            let stream = StreamHandle::register(subpool::testing::SimulatedStream::new());
            assert_eq!(
                manager.allocate_async(&(), 64, 8, &stream).unwrap_err().kind(),
                ErrorKind::Unsupported
            );
            continue;
        }
        let results = rig::Region::new(&rig::provider(&context, MemoryType::Host), 4096);
        let streams = [(); 3].map(|()| Arc::new(LevelZeroStream::new(&context, device).unwrap()));
        let handles = streams.clone().map(StreamHandle::register);
        let stalls = streams.each_ref().map(|stream| Stall::new(&context, stream));
        for (round, (stream, handle)) in
            streams.iter().zip(&handles).cycle().take(ROUNDS).enumerate()
        {
            let ptr = manager.allocate_async(&(), 2 * MIB, 64, handle).unwrap();
            // SAFETY: the block is freed after this work, and the results outlast it.
            unsafe {
                rig::fill(stream, ptr, 2 * MIB, round as u8);
                rig::copy(stream, rig::offset(ptr, MIB), rig::offset(results.base, round), 1);
                manager.free_async(ptr, handle).unwrap();
            }
        }
        manager.trim(0).unwrap();
        assert_eq!(manager.stats().pending, manager.stats().reserved);
        drop(stalls);
        assert!(manager.close().is_clean());
        handles.iter().for_each(|handle| handle.synchronize().unwrap());
        assert!(
            // SAFETY: it is host memory, and the copies are done.
            unsafe { std::slice::from_raw_parts(results.base.as_ptr(), ROUNDS) }
                .iter()
                .copied()
                .eq(0..ROUNDS as u8)
        );
    }
}

#[test]
#[ignore = "needs a Level Zero driver"]
fn no_two_blocks_share_a_unit_of_compression() {
    let (context, _) = rig::open();
    for (memory_type, unit) in [(MemoryType::Host, 256), (MemoryType::Device, 512)] {
        for config in strategies() {
            let manager = rig::manager_on(rig::provider(&context, memory_type), config);
            let blocks = [8, 8, 600, 600].map(|size| manager.allocate(&(), size, 1).unwrap());
            assert!(blocks.iter().all(|it| (it.as_ptr().addr() | it.size()).is_multiple_of(unit)));
        }
    }
}
