//! What adapters need beside allocation: attachments, padding, sizes, and settings that change.

use std::collections::HashSet;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use subpool::providers::{Pointerless, RegionFactory};
use subpool::strategies::{AnyStrategy, Arena};
use subpool::testing::{Conformance, Simulated, check_invariants};
use subpool::{
    Capabilities, Error, ErrorKind, MemoryType, PoolManager, Provider, RegionRequest, Registry,
    SubPool,
};

use crate::common::*;

#[derive(Clone, Default)]
struct Buffers(Arc<(AtomicUsize, Mutex<HashSet<usize>>)>);

#[derive(Debug, PartialEq)]
struct Buffer {
    id: usize,
    size: usize,
}

impl RegionFactory for Buffers {
    type Region = Buffer;

    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Device)
    }

    fn create(&self, size: usize) -> Result<Buffer, Error> {
        let id = self.0.0.fetch_add(1, Relaxed);
        self.0.1.lock().unwrap().insert(id);
        Ok(Buffer { id, size })
    }

    fn destroy(&self, buffer: &Buffer, size: usize) -> Result<(), Error> {
        assert!(self.0.1.lock().unwrap().remove(&buffer.id) && size == buffer.size);
        Ok(())
    }
}

fn rigs_with_regions() -> impl Iterator<Item = Rig> {
    Rig::all().filter(|rig| !rig.is_virtual())
}

#[test]
fn blocks_and_lookups_give_their_region_and_an_aligned_offset() {
    for Rig { config, .. } in rigs_with_regions() {
        let (buffers, mut random) = (Buffers::default(), fastrand::Rng::with_seed(3));
        let theirs = buffers.clone();
        let mapping =
            move |_: &u8| Ok(SubPool::with(config.clone(), Pointerless::new(theirs.clone())));
        let manager = PoolManager::<u8, AnyStrategy, _>::builder(mapping).build().unwrap();
        let mut blocks = Vec::new();
        for _ in 0..1500 {
            let (size, align) = (random.usize(1..8) << random.usize(..21), 1 << random.usize(..24));
            let block = manager.allocate(&random.u8(..2), size, align).unwrap();
            let (buffer, offset) = (block.attachment::<Buffer>().unwrap(), block.offset());
            assert!(offset % align == 0 && offset + size <= buffer.size);
            assert!(buffers.0.1.lock().unwrap().contains(&buffer.id));
            let found = manager.registry().lookup(block.as_ptr().wrapping_add(size - 1)).unwrap();
            assert_eq!((found.attachment(), found.offset()), (Some(&*buffer), offset));
            assert!(found.attachment::<u8>().is_none());
            blocks.push(block);
            if blocks.len() > 30 {
                drop(blocks.swap_remove(random.usize(..30)));
            }
        }
        drop(blocks);
        assert!(manager.close().is_clean() && buffers.0.1.lock().unwrap().is_empty());
    }
    Conformance::<Arena>::new(Pointerless::new(Buffers::default())).steps(500).run();
}

#[test]
fn a_recycled_record_keeps_nothing_of_its_last_owner() {
    let (registry, rig) = (Registry::new(), Rig::all().last().unwrap());
    let mapping =
        |(): &()| Ok(SubPool::new(Pointerless::new(Buffers::default())).largest_pooled(0));
    let first = PoolManager::<(), Arena, _>::builder(mapping)
        .registry(&registry)
        .requested_sizes(true)
        .build()
        .unwrap();
    let kept = first.allocate(&(), 100, 8).unwrap().attachment::<Buffer>();
    let block = rig.builder().registry(&registry).build().unwrap().allocate(&0, 200, 8).unwrap();
    let found = registry.lookup(block.as_ptr()).unwrap();
    assert!(kept.is_some() && block.attachment::<Buffer>().is_none());
    assert_eq!((found.attachment::<Buffer>(), found.requested_size()), (None, None));
}

/// Its regions start 128 bytes into a page.
struct Askew(Simulated);

// SAFETY: each region lies within one of the device's.
unsafe impl Provider for Askew {
    fn capabilities(&self) -> Capabilities {
        Capabilities::new(MemoryType::Device).with_max_align(128)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        assert!(request.align() <= 128);
        let base = self.0.allocate(RegionRequest::new(request.size() + 4096, 4096))?;
        Ok(base.map_addr(|base| base.saturating_add(128)))
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: this is what the device gave.
        unsafe {
            self.0.free(
                pointer((base.addr().get() - 128).try_into().unwrap()),
                RegionRequest::new(request.size() + 4096, 4096),
            )
        }
    }
}

#[test]
fn the_manager_pads_for_a_provider_that_aligns_to_less_than_a_page() {
    for Rig { config, device } in rigs_with_regions() {
        let device = device.with_granularity(4096);
        Conformance::<AnyStrategy>::new(Askew(device.clone())).config(config).steps(600).run();
        assert_eq!(device.bytes_held(), 0);
    }
}

#[test]
fn lookup_gives_the_requested_size_on_every_path() {
    for rig in Rig::all() {
        let (manager, queue) =
            (rig.builder().requested_sizes(true).build().unwrap(), Queue::stalled());
        let (private, mut random) =
            (manager.private_pool(&1).unwrap(), fastrand::Rng::with_seed(5));
        let (_route, mut live) = (private.route_thread(), Vec::new());
        for _ in 0..3000 {
            let size = (1 << [4, 10, 17, 23][random.usize(..4)]) - random.usize(..8);
            let ptr = match random.u8(..3) {
                0 => queue.allocate(&manager, size),
                key => manager.allocate_raw(&u32::from(key - 1), size, 1),
            };
            live.push((ptr.unwrap(), size));
            if live.len() > 20 {
                let (ptr, size) = live.swap_remove(random.usize(..live.len()));
                assert_eq!(
                    manager.registry().lookup(ptr.as_ptr()).unwrap().requested_size(),
                    Some(size)
                );
                if random.bool() { queue.free(&manager, ptr) } else { free(&manager, ptr) }
                    .unwrap();
            }
        }
        queue.stream.resume();
    }
}

#[test]
fn the_maximum_size_changes_only_to_what_can_be_kept() {
    for rig in Rig::all() {
        let manager = rig.manager();
        let block = manager.allocate(&0, 64 * MIB, 8).unwrap();
        drop(manager.allocate(&1, 2 * MIB, 8));
        assert_eq!(kind(manager.set_max_size(63 * MIB)), Some(ErrorKind::LimitExceeded));
        assert_eq!(
            (kind(manager.set_max_size(0)), manager.max_size()),
            (Some(ErrorKind::InvalidConfig), usize::MAX)
        );
        drop(manager.allocate(&1, 2 * MIB, 8));
        manager.set_max_size(64 * MIB).unwrap();
        assert_eq!((manager.max_size(), rig.device.bytes_held()), (64 * MIB, 64 * MIB));
        assert_eq!(kind(manager.allocate(&1, MIB, 8)), Some(ErrorKind::LimitExceeded));
        manager.set_max_size(128 * MIB).unwrap();
        drop((manager.allocate(&1, MIB, 8).unwrap(), block));
        check_invariants(&manager);
    }
}

#[test]
fn peaks_start_afresh_and_the_threshold_falls() {
    let (rig, queue) = (Rig::virtual_arena(), Queue::running());
    let manager = rig.builder().release_threshold(GIB).build().unwrap();
    let _kept = manager.allocate(&0, 8 * MIB, 8).unwrap();
    queue.free(&manager, queue.allocate(&manager, 64 * MIB).unwrap()).unwrap();
    queue.handle.synchronize().unwrap();
    assert_eq!(manager.stats().reserved, 72 * MIB);
    manager.set_release_threshold(0);
    queue.handle.synchronize().unwrap();
    manager.reset_peaks();
    for stats in [manager.stats(), manager.key_stats(&0).unwrap()] {
        assert_eq!((stats.peak_used, stats.peak_reserved), (8 * MIB, 8 * MIB));
    }
    drop(manager.allocate(&0, 16 * MIB, 8));
    assert_eq!(manager.stats().peak_used, 24 * MIB);
}

#[test]
fn a_block_that_is_small_beside_its_heap_counts_in_a_new_peak() {
    let manager = Rig::virtual_arena().manager();
    drop(manager.allocate(&0, GIB, 8));
    for _ in 0..2 {
        manager.reset_peaks();
        (0..2).for_each(|_| drop(manager.allocate(&0, MIB, 8)));
        assert_eq!(manager.stats().peak_used, MIB);
    }
}

#[test]
fn regions_are_no_smaller_than_the_setting_until_memory_is_short() {
    for rig in Rig::pooling().filter(|rig| !rig.is_virtual()) {
        let manager = rig.builder().smallest_region(32 * MIB).max_size(33 * MIB).build().unwrap();
        let blocks: Vec<_> = (0..100).map(|_| manager.allocate(&0, 60 * KIB, 8).unwrap()).collect();
        // A bucket would leave the rest of such a region empty.
        let is_bucket = matches!(rig.config, subpool::strategies::AnyConfig::Bucket(_));
        let expected = if is_bucket { (100, 6400 * KIB) } else { (1, 32 * MIB) };
        assert_eq!((rig.device.allocations(), rig.device.bytes_held()), expected);
        drop((manager.allocate(&1, 64, 8).unwrap(), blocks));
    }
}

#[test]
fn released_bytes_add_up() {
    for rig in Rig::pooling() {
        let (manager, mut total) = (rig.builder().build().unwrap(), 0);
        for size in [100, 3 * MIB, 9 * MIB] {
            let block = manager.allocate(&0, size, 8).unwrap();
            total += rig.device.bytes_held() as u64;
            drop(block);
            manager.trim(0).unwrap();
            assert_eq!(manager.stats().released, total);
        }
    }
}

#[test]
fn a_handle_gives_the_usable_size_of_its_managers_blocks_only() {
    for rig in Rig::pooling() {
        let registry = subpool::Registry::new();
        let [ours, theirs] = [(); 2].map(|()| rig.builder().registry(&registry).build().unwrap());
        let handle = ours.sub_pool(&0).unwrap();
        for size in [100, 5 * MIB] {
            let (block, foreign) =
                (ours.allocate(&1, size, 8).unwrap(), theirs.allocate(&0, size, 8).unwrap());
            let ptr = block.as_ptr();
            assert_eq!(handle.usable_size(ptr), Some(block.size()));
            assert_eq!(
                [ptr.wrapping_add(8), foreign.as_ptr()].map(|ptr| handle.usable_size(ptr)),
                [None; 2]
            );
            drop(block);
            assert_eq!(handle.usable_size(ptr), None);
        }
    }
}
