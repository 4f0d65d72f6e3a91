//! An adapter with a strategy, a provider and a stream of its own, as written for version 0.1.

use std::any::Any;
use std::collections::BTreeMap;
use std::ptr::{NonNull, without_provenance_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use subpool::placement::{
    Cause, Growth, PAGE, Placement, Plan, Reclaim, Region, RegionId, Span, SpanRequest,
};
use subpool::providers::{Buffer, Host, Residency};
use subpool::strategies::*;
use subpool::testing::{CallKind, Conformance, Simulated, SimulatedStream, check_invariants};
use subpool::usm::{Trace, UsmContext, UsmKey, UsmKind, UsmLimits, UsmSettings, UsmStrategy};
use subpool::{
    Block, CacheLimit, Capabilities, DeviceId, Error, ErrorKind, Extent, Fence, Lookup, MemoryType,
    PoolManager, Provider, RegionRequest, Registry, Stats, Strategy, Stream, StreamHandle, SubPool,
    SubPoolHandle, VirtualMemory,
};

const MIB: usize = 1 << 20;

/// First fit over a list of holes, in virtual memory where there is any.
#[derive(Default)]
struct FirstFit {
    regions: BTreeMap<RegionId, Region>,
    holes: BTreeMap<(RegionId, usize), usize>,
}

impl Strategy for FirstFit {
    type Config = ();

    fn plan((): &(), _: &Capabilities) -> Result<Plan, Error> {
        let plan = Plan::new().with_class(64, 4 * PAGE).with_class(1024, 16 * PAGE);
        Ok(plan.with_instances(2).with_parking(true).with_largest_pooled(1 << 30))
    }

    fn new((): &(), _: &Capabilities) -> Self {
        Self::default()
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        assert!(
            request.block_size().is_none_or(|size| request.size() == size.min(256) * 256),
            "a slab has the size that the plan gave"
        );
        let fits = |(&(id, start), &end): (&(RegionId, usize), &usize)| {
            let offset = start + self.regions[&id].padding(start, request.align());
            (offset + request.size() <= end).then_some((id, start, offset, end))
        };
        let Some((id, start, offset, end)) = self.holes.iter().find_map(fits) else {
            let growth = Growth::new(request.size()).with_preferred(4 * MIB);
            return Placement::Grow(growth.with_virtual(true));
        };
        self.holes.remove(&(id, start));
        let rest = [(start, offset), (offset + request.size(), end)];
        self.holes.extend(rest.into_iter().filter(|(a, b)| a < b).map(|(a, b)| ((id, a), b)));
        Placement::Span(Span::new(id, offset, request.size()).with_token(7))
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        self.regions.insert(region.id(), region);
        if request.size() < region.size() {
            self.holes.insert((region.id(), request.size()), region.size());
        }
        Span::new(region.id(), 0, request.size()).with_token(7)
    }

    fn free(&mut self, span: Span) -> bool {
        assert_eq!(span.token(), 7);
        let (id, end) = (span.region(), span.offset() + span.size());
        let end = self.holes.remove(&(id, end)).unwrap_or(end);
        let before = self.holes.range((id, 0)..(id, span.offset())).next_back();
        let joined = before.filter(|(_, end)| **end == span.offset()).map(|(key, _)| *key);
        self.holes.insert(joined.unwrap_or((id, span.offset())), end);
        false
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        if reclaim.cause() != Cause::Pressure {
            return;
        }
        self.holes.retain(|&(id, start), &mut end| {
            let region = self.regions[&id];
            if reclaim.wanted() > 0 && end - start == region.size() && reclaim.release_region(id) {
                return false;
            }
            if region.is_virtual() {
                reclaim.release_pages(id, start..end, reclaim.wanted());
            }
            true
        });
    }
}

impl UsmStrategy for FirstFit {
    fn usm_config(_: &UsmLimits) {}
}

/// Addresses only. It takes a mapping back only as it was made.
#[derive(Clone, Default)]
struct Device {
    next: Arc<AtomicUsize>,
    held: Arc<Mutex<BTreeMap<usize, usize>>>,
}

impl Device {
    fn take_back(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        match self.held.lock().unwrap().remove(&start.addr().get()) {
            Some(held) if held == size => Ok(()),
            _ => Err(Error::new(ErrorKind::Provider, "not as it was given").with_code(-1)),
        }
    }
}

// SAFETY: no address is given out twice, and no CPU access is claimed.
unsafe impl Provider for Device {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Device)
            .with_device(DeviceId::new(3))
            .with_granularity(64 << 10)
            .with_max_align(2 * MIB)
            .with_max_size(1 << 40)
            .with_cpu_access(false)
            .with_fresh_is_zero(true)
            .with_virtual_memory(Some(VirtualMemory::new(2 * MIB, 1 << 32)))
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let base = self.reserve(request)?;
        self.held.lock().unwrap().insert(base.addr().get(), request.size());
        Ok(base)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        self.take_back(base, request.size())
    }

    fn reserve(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let offset = self.next.fetch_add(request.size().next_multiple_of(2 * MIB), SeqCst);
        Ok(NonNull::new(without_provenance_mut((1 << 62) + offset)).unwrap())
    }

    unsafe fn unreserve(&self, _: NonNull<u8>, _: RegionRequest) -> Result<(), Error> {
        Ok(())
    }

    unsafe fn map(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        self.held.lock().unwrap().insert(start.addr().get(), size);
        Ok(())
    }

    unsafe fn unmap(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        self.take_back(start, size)
    }
}

/// A queue that has run up to a number.
#[derive(Clone, Default)]
struct Queue {
    submitted: Arc<AtomicU64>,
    done: Arc<AtomicU64>,
}

struct Mark(Queue, u64);

// SAFETY: there is no work, only the numbers.
unsafe impl Stream for Queue {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        Ok(Box::new(Mark(self.clone(), self.submitted.fetch_add(1, SeqCst) + 1)))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        fence.downcast_ref::<Mark>().ok_or(Error::new(ErrorKind::Unsupported, "foreign"))?.wait()
    }

    fn records_from_any_thread(&self) -> bool {
        true
    }
}

// SAFETY: as for the stream.
unsafe impl Fence for Mark {
    fn is_complete(&self) -> Result<bool, Error> {
        Ok(self.0.done.load(SeqCst) >= self.1)
    }

    fn wait(&self) -> Result<(), Error> {
        self.0.done.fetch_max(self.1, SeqCst);
        Ok(())
    }
}

#[test]
fn its_own_strategy_and_provider_conform() {
    Conformance::<FirstFit>::new(Device::default()).seed(1).steps(800).budget(64 * MIB).run();
    Conformance::<FirstFit>::new(Simulated::new().with_virtual_memory(2 * MIB)).steps(800).run();
    Conformance::<Arena>::new(Device::default()).config(ArenaConfig::default()).steps(800).run();
}

#[test]
fn an_adapter_keeps_working() -> Result<(), Error> {
    let (device, registry, queue) = (Device::default(), Registry::new(), Queue::default());
    let provider = device.clone();
    let manager = PoolManager::<&str, FirstFit, Device>::builder(move |_| {
        Ok(SubPool::with((), provider.clone()).largest_pooled(64 * MIB))
    })
    .max_size(256 * MIB)
    .cache_limit(CacheLimit::new(128 * MIB))
    .release_threshold(MIB)
    .largest_pooled(MIB)
    .zeroed(true)
    .device_waits(false)
    .pending_timeout(Duration::ZERO)
    .registry(&registry)
    .tag(7_u8)
    .log(std::io::sink())
    .build()?;

    let block: Block = manager.allocate(&"a", 5 * MIB, 256)?;
    let found: Lookup = registry.lookup(block.as_ptr().wrapping_add(9)).unwrap();
    assert_eq!((found.base(), found.size()), (block.as_non_null(), 5 * MIB));
    assert_eq!((found.key(), found.tag()), (Some(&"a"), Some(&7_u8)));
    assert_eq!((found.memory_type(), found.device()), (MemoryType::Device, Some(DeviceId::new(3))));
    assert!(found.region_base() <= found.base() && found.region_size() >= found.size());
    assert_eq!(found.manager::<&str, FirstFit, Device>().unwrap().id(), found.manager_id());
    let Extent { address, size, .. } = manager.snapshot()[0].regions[0].blocks[0];
    assert_eq!((address, size), (block.as_ptr().addr(), block.size()));

    let (stream, pool): (_, SubPoolHandle) =
        (StreamHandle::register(queue.clone()), manager.sub_pool(&"a")?);
    let first = manager.allocate_async(&"a", MIB, 8, &stream)?;
    let fence: Box<dyn Fence> = stream.record()?;
    assert!(fence.downcast_ref::<Mark>().is_some() && (&*fence as &dyn Any).is::<Mark>());
    // SAFETY: the blocks are ours, and have no work.
    unsafe {
        manager.free_async(first, &stream)?;
        assert_eq!(pool.allocate_async(MIB, 8, &stream)?, first);
        pool.free_async(first, &stream)?;
        registry.free_after(block.into_raw(), [fence])?;
        assert_eq!(manager.free(first).unwrap_err().kind(), ErrorKind::InvalidPointer);
        registry.free(manager.allocate_raw(&"b", 64, 8)?)?;
    }
    let Stats { used, pending, reserved, peak_used, peak_reserved, .. } = manager.stats();
    assert_eq!((used, pending), (0, 6 * MIB));
    assert!(peak_used <= peak_reserved && reserved <= peak_reserved);
    stream.synchronize()?;
    stream.retire()?;

    manager.raise_release_threshold(2 * MIB);
    assert_eq!(manager.release_threshold(), 2 * MIB);
    assert!(manager.set_tag(8_u8).is_some() && manager.take_tag().is_some());
    assert!(manager.remove(&"b")? && manager.key_stats(&"b").is_none());
    manager.maintain().and(registry.maintain()).and(manager.trim(0))?;
    check_invariants(&manager);
    let Stats { provider_allocations, provider_frees, .. } = manager.stats();
    assert!(provider_allocations > 0 && provider_allocations == provider_frees);
    assert!(manager.close().is_clean() && device.held.lock().unwrap().is_empty());
    Ok(())
}

#[test]
fn the_librarys_own_parts_keep_their_settings() -> Result<(), Error> {
    let arena = ArenaConfig::default().smallest_class(64).classes_per_doubling(8).arenas(2);
    let configs: [AnyConfig; 4] = [
        arena.decay(Duration::ZERO).virtual_memory(true).parking(false).into(),
        BucketConfig::default().smallest_class(64).slab_size(MIB).capacity(1).into(),
        BuddyConfig::default().smallest_class(64).region_size(MIB).idle_regions(1).into(),
        DirectConfig::default().into(),
    ];
    let providers: [Arc<dyn Provider>; 2] = [
        Arc::new(Host::new().with_huge_pages(false)),
        Arc::new(Buffer::new(Box::new_uninit_slice(8 * MIB))),
    ];
    let manager = PoolManager::<usize, AnyStrategy, _>::builder(move |&key| {
        Ok(SubPool::with(configs[key].clone(), providers[key % 2].clone()))
    })
    .build()?;
    for key in 0..4 {
        let mut bytes = allocator_api2::vec::Vec::new_in(manager.allocator(&key)?);
        bytes.extend(0..100_000_u32);
        assert_eq!(bytes[99_999], 99_999);
    }

    let settings: UsmSettings = "1;32M;device:1M,4,64K".parse()?;
    assert_eq!((settings.limits(UsmKind::Device).capacity, settings.trace), (4, Trace::default()));
    assert_eq!(settings.residency(MemoryType::Device), Residency::Peers);
    let device = Simulated::new().with_capacity(8 * MIB).with_base(1 << 50);
    let provider = device.clone();
    let context = UsmContext::<Bucket, _>::new(settings, move |_| Ok(provider.clone()))?;
    let key = UsmKey::on_device(DeviceId::new(1));
    assert_eq!(context.default_pool().allocate(&key, 1, 1)?.size(), 512);
    device.fail(CallKind::Allocate, 1, ErrorKind::Provider);
    let stream = StreamHandle::register(SimulatedStream::new());
    let failed = context.pool_builder().build()?.allocate_async(&key, MIB, 1, &stream);
    assert_eq!(failed.unwrap_err().code(), Some(0xbad));
    assert_eq!((device.bytes_held(), device.allocations()), (64 << 10, 2));
    Ok(())
}
