//! What blocks may share, as the provider says it.

use std::collections::HashSet;
use std::ptr::NonNull;

use subpool::providers::Host;
use subpool::strategies::*;
use subpool::testing::Simulated;
use subpool::usm::{UsmContext, UsmKey, UsmKind, UsmSettings};
use subpool::{
    Block, Builder, Capabilities, DeviceId, Error, ErrorKind, MemoryType, PoolManager, Provider,
    RegionRequest, SubPool,
};

use crate::common::*;

/// A provider that says other things of itself.
#[derive(Clone)]
struct Saying<P>(P, Capabilities);

// SAFETY: the memory is the other provider's, and no test claims more access to it.
unsafe impl<P: Provider> Provider for Saying<P> {
    fn capabilities(&self) -> Capabilities {
        self.1.clone()
    }

    fn supports_streams(&self) -> bool {
        self.0.supports_streams()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.0.allocate(request)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.free(base, request) }
    }
}

type Pool = SubPool<AnyStrategy, Saying<Host>>;
type SetUp = fn(Pool) -> Pool;

fn strategies() -> [AnyConfig; 3] {
    [BucketConfig::default().into(), BuddyConfig::default().into(), ArenaConfig::default().into()]
}

fn builder(
    config: AnyConfig,
    said: Capabilities,
    set_up: SetUp,
) -> Builder<(), AnyStrategy, Saying<Host>> {
    let provider = Saying(Host::new(), said);
    PoolManager::builder(move |()| Ok(set_up(SubPool::with(config.clone(), provider.clone()))))
}

fn regions(blocks: &[Block]) -> usize {
    blocks.iter().map(|block| block.as_ptr().addr() - block.offset()).collect::<HashSet<_>>().len()
}

#[test]
fn no_class_is_below_the_providers_unit_or_the_users() {
    let device = Capabilities::new(MemoryType::Device);
    let cases: [(_, SetUp, _); 3] = [
        (device.clone().with_smallest_class(512), |pool| pool, 512),
        (device.clone().with_smallest_class(512), |pool| pool.smallest_class(8), 512),
        (device.with_smallest_class(64), |pool| pool.smallest_class(2048), 2048),
    ];
    for (said, set_up, unit) in cases {
        for config in strategies() {
            let manager = builder(config, said.clone(), set_up).build().unwrap();
            let allocate = |size| manager.allocate(&(), size, 1).unwrap();
            let blocks: Vec<_> = (1..40 * KIB).step_by(97).map(allocate).collect();
            assert_eq!(blocks[0].size(), unit);
            assert!(blocks.iter().all(|it| (it.as_ptr().addr() | it.size()).is_multiple_of(unit)));
        }
    }
}

#[test]
fn a_unit_that_no_class_can_have_is_refused() {
    let device = Capabilities::new(MemoryType::Device);
    let cases: [(_, SetUp); 3] = [
        (device.clone().with_smallest_class(8192), |pool| pool),
        (device.clone(), |pool| pool.smallest_class(0)),
        (device, |pool| pool.smallest_class(100)),
    ];
    for (said, set_up) in cases {
        let manager = builder(AnyConfig::default(), said, set_up).build().unwrap();
        let error = manager.allocate(&(), 8, 8).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig);
        assert!(error.to_string().contains("smallest class is"), "{error}");
    }
}

#[test]
fn a_region_above_the_providers_limit_holds_one_block() {
    const LIMIT: usize = 4 * GIB - 64 * KIB;
    for config in strategies() {
        let device = Simulated::new();
        let said = device.capabilities().with_largest_shared_region(LIMIT);
        let mapping =
            move |(): &()| Ok(SubPool::with(config.clone(), Saying(device.clone(), said.clone())));
        let manager = PoolManager::<(), AnyStrategy, _>::builder(mapping)
            .largest_pooled(usize::MAX)
            .smallest_region(8 * GIB)
            .release_threshold(usize::MAX)
            .build()
            .unwrap();
        let private = manager.private_pool(&()).unwrap();
        let pools: [&dyn Fn(usize) -> Block; 2] =
            [&|size| manager.allocate(&(), size, 8).unwrap(), &|size| {
                private.sub_pool().allocate(size, 8).unwrap()
            }];
        for allocate in pools {
            for large in [6 * GIB, 3 * GIB + 1] {
                drop(allocate(large));
                let blocks = [GIB, GIB, GIB, GIB, GIB, GIB, MIB, 64].map(allocate);
                assert!(blocks.iter().all(|block| block.offset() + block.size() <= LIMIT));
            }
        }
    }
}

#[test]
fn shared_memory_is_pooled_only_with_concurrent_access_or_by_name() {
    let shared = Capabilities::new(MemoryType::Shared);
    let cases: [(_, SetUp, _); 3] = [
        (shared.clone(), |pool| pool, 4),
        (shared.clone().with_concurrent_access(true), |pool| pool, 1),
        (shared, |pool| pool.largest_pooled(MIB), 1),
    ];
    for (said, set_up, expected) in cases {
        for config in strategies() {
            let manager =
                builder(config, said.clone(), set_up).largest_pooled(MIB).build().unwrap();
            let blocks = [(); 4].map(|()| manager.allocate(&(), 64, 8).unwrap());
            assert_eq!(regions(&blocks), expected);
            let private = manager.private_pool(&()).unwrap();
            let blocks = [(); 4].map(|()| private.sub_pool().allocate(64, 8).unwrap());
            assert_eq!(regions(&blocks) == 4, expected == 4);
        }
    }
}

#[test]
fn a_usm_context_pools_shared_memory_as_its_limits_say() {
    let device = DeviceId::new(1);
    let regions_of = |settings: &str, kind| {
        let settings: UsmSettings = settings.parse().unwrap();
        let shared = |_: &UsmKey| Ok(Saying(Host::new(), Capabilities::new(MemoryType::Shared)));
        let usm = UsmContext::<Arena, _>::new(settings, shared).unwrap();
        let key = UsmKey::new(MemoryType::Shared, Some(device), kind == UsmKind::ReadOnlyShared);
        [usm.default_pool().clone(), usm.default_stream_pool(device).unwrap()]
            .map(|pool| regions(&[(); 4].map(|()| pool.allocate(&key, 64, 8).unwrap())))
    };
    assert_eq!(regions_of("", UsmKind::Shared), [4, 4]);
    assert_eq!(regions_of("", UsmKind::ReadOnlyShared), [1, 1]);
    assert_eq!(regions_of("shared:1M", UsmKind::Shared), [1, 1]);
}

#[test]
fn a_provider_of_exact_sizes_gets_an_unpooled_blocks_own() {
    let said =
        Capabilities::new(MemoryType::Device).with_granularity(64 * KIB).with_exact_sizes(true);
    let manager =
        builder(AnyConfig::default(), said, |pool| pool.largest_pooled(0)).build().unwrap();
    for size in [1, 4097, 65537, 2 * MIB - 1, 8 * MIB + 1] {
        let block = manager.allocate(&(), size, 8).unwrap();
        assert_eq!((block.size(), manager.stats().reserved), (size, size));
        let is_found =
            |offset| manager.registry().lookup(block.as_ptr().wrapping_add(offset)).is_some();
        assert_eq!([0, size - 1, size].map(is_found), [true, true, false]);
    }
    assert_eq!(manager.stats().reserved, 0);
}

#[cfg(all(target_os = "linux", not(miri)))]
#[test]
fn case_61_giving_back_scattered_pages_does_not_split_the_hosts_mappings() {
    let builder = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())));
    let manager = builder.sanitizers(false).build().unwrap();
    let mut blocks: Vec<_> =
        (0..70_000).map(|_| manager.allocate(&(), 64 * KIB, 8).unwrap()).collect();
    blocks.retain(|block| (block.as_ptr().addr() / (64 * KIB)).is_multiple_of(2));
    manager.trim(0).unwrap();
    assert_eq!(manager.stats().reserved, blocks.len() * 64 * KIB);
    assert!(std::fs::read_to_string("/proc/self/maps").unwrap().lines().count() < 20_000);
    std::thread::spawn(|| ()).join().unwrap();
}

#[cfg(all(target_os = "linux", not(miri)))]
#[test]
fn an_importer_cannot_shorten_the_hosts_memory_file() {
    let (host, request) = (Host::new().with_shared_pages(true), RegionRequest::new(2 * MIB, 4096));
    let base = host.allocate(request).unwrap();
    let region = NonNull::slice_from_raw_parts(base, request.size());
    // SAFETY: the region is ours.
    let piece = unsafe { host.sharing().unwrap().export(base, region) }.unwrap();
    let file = std::fs::File::from(piece.descriptor.unwrap());
    assert_eq!(file.set_len(0).unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);

    file.set_len(GIB as u64).unwrap();
    let second = host.allocate(request).unwrap();
    for base in [base, second] {
        // SAFETY: both regions are ours, and are not used again.
        unsafe {
            base.write_bytes(1, request.size());
            host.free(base, request).unwrap();
        }
    }
}

#[test]
fn a_stream_reuses_its_own_unpooled_block() {
    let device = Simulated::new().with_granularity(4096);
    let said = device.capabilities().with_largest_shared_region(MIB);
    let provider = Saying(device.clone(), said);
    let manager =
        PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
            .build()
            .unwrap();
    let queue = Queue::stalled();
    for _ in 0..3 {
        let ptr = manager.allocate_async(&(), 3_000_001, 8, &queue.handle).unwrap();
        // SAFETY: the block is ours, and unused.
        unsafe { manager.free_async(ptr, &queue.handle) }.unwrap();
    }
    assert_eq!(device.allocations(), 1);
}
