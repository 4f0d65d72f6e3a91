//! What holds on every rig, and on a real GPU.

mod pools;

use std::ptr;

use subpool::providers::Residency;
use subpool::providers::level_zero::{Context, FreePolicy, LevelZeroStream};
use subpool::{DeviceId, ErrorKind, MemoryType, Provider, RegionRequest, Stream};

use crate::rig::{self, KIB, MEMORY_TYPES, MIB, Region};

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn devices_describe_themselves() {
    let (context, _) = rig::open();
    for device in context.devices() {
        assert_eq!(device.id().get(), device.as_raw().addr() as u64);
        assert!(!device.name().is_empty() && !device.name().contains('\0'), "{device:?}");
        assert!(device.total_memory() >= MIB && device.max_allocation() >= MIB, "{device:?}");
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn the_driver_agrees_on_type_and_device() {
    let (context, _) = rig::open();
    for device in context.devices() {
        for memory_type in MEMORY_TYPES {
            let provider = context.provider(memory_type, Some(device.id())).unwrap();
            let is_host = memory_type == MemoryType::Host;
            let expected = (memory_type, (!is_host).then_some(device.id()));
            let capabilities = provider.capabilities();
            assert_eq!((capabilities.memory_type(), capabilities.device()), expected);
            assert_eq!(capabilities.granularity(), if is_host { 4 * KIB } else { 64 * KIB });
            assert_eq!(capabilities.cpu_access(), memory_type != MemoryType::Device);

            let region = Region::new(&provider, 128 * KIB);
            let last = rig::offset(region.base, 128 * KIB - 1);
            assert_eq!(rig::ask_driver(&context, last), Some(expected));
        }
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn shared_memory_needs_no_device() {
    let (context, _) = rig::open();
    let provider = context.provider(MemoryType::Shared, None).unwrap();
    let region = Region::new(&provider, 64 * KIB);
    assert_eq!(provider.capabilities().device(), None);
    assert_eq!(rig::ask_driver(&context, region.base).unwrap().0, MemoryType::Shared);
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn regions_are_aligned_and_disjoint() {
    let (context, _) = rig::open();
    for memory_type in MEMORY_TYPES {
        let provider = rig::provider(&context, memory_type);
        let size = provider.capabilities().granularity();
        let mut regions = Vec::new();
        for align in [1, 4 * KIB, 16 * KIB, provider.capabilities().max_align()].repeat(8) {
            let region = Region::aligned(&provider, size, align);
            assert_eq!(region.address() % align, 0);
            regions.push(region);
        }
        regions.sort_by_key(Region::address);
        assert!(regions.windows(2).all(|pair| pair[1].address() - pair[0].address() >= size));
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn requests_that_a_driver_gets_wrong_never_reach_it() {
    let (context, _) = rig::open();
    for memory_type in MEMORY_TYPES {
        for (size, align, kind) in [
            (0, 4 * KIB, ErrorKind::InvalidSize),
            (usize::MAX - 100, 4 * KIB, ErrorKind::InvalidSize),
            (MIB, 0, ErrorKind::InvalidAlignment),
            (MIB, 24, ErrorKind::InvalidAlignment),
            (MIB, 128 * KIB, ErrorKind::InvalidAlignment),
        ] {
            let request = RegionRequest::new(size, align);
            let error = rig::provider(&context, memory_type).allocate(request).unwrap_err();
            assert_eq!((error.kind(), error.code()), (kind, None), "{request:?}");
        }
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn wrong_settings_are_refused() {
    let (context, device) = rig::open();
    let stranger = DeviceId::new(1);
    let device_memory = rig::provider(&context, MemoryType::Device);
    for error in [
        context.provider(MemoryType::Device, None).unwrap_err(),
        context.provider(MemoryType::Shared, Some(stranger)).unwrap_err(),
        context.set_peers(stranger, &[]).unwrap_err(),
        context.set_peers(device, &[stranger]).unwrap_err(),
        device_memory.with_ordinal(99).allocate(rig::request(MIB)).unwrap_err(),
        LevelZeroStream::new(&context, stranger).unwrap_err(),
        // SAFETY: a null list is refused before any use.
        unsafe { LevelZeroStream::wrap(&context, device, ptr::null_mut()) }.unwrap_err(),
        // SAFETY: so is a null driver.
        unsafe { Context::borrow(ptr::null_mut(), context.as_raw(), &[]) }.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{error}");
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn every_policy_frees_at_every_residency() {
    let (context, _) = rig::open();
    for memory_type in MEMORY_TYPES {
        for policy in [FreePolicy::Immediate, FreePolicy::Blocking, FreePolicy::Deferred] {
            for residency in [Residency::None, Residency::Own, Residency::Peers] {
                let provider = rig::provider(&context, memory_type);
                let provider = provider.with_free_policy(policy).with_residency(residency);
                let base = provider.allocate(rig::request(MIB)).unwrap();
                // SAFETY: the region is unused.
                assert!(unsafe { provider.free(base, rig::request(MIB)) }.is_ok(), "{provider:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn a_borrowed_context_is_not_destroyed() {
    let (owner, device) = rig::open();
    let driver = rig::loader().gpu_drivers().unwrap()[0];
    let twice = [owner.devices()[0].as_raw(); 2];
    // SAFETY: the owner outlives everything that is borrowed.
    let borrowed = unsafe { Context::borrow(driver, owner.as_raw(), &twice) }.unwrap();
    assert_eq!((borrowed.as_raw(), borrowed.devices().len()), (owner.as_raw(), 1));

    let expected = Some((MemoryType::Device, Some(device)));
    let region = Region::new(&rig::provider(&borrowed, MemoryType::Device), MIB);
    assert_eq!(rig::ask_driver(&owner, region.base), expected);
    drop((region, borrowed));
    let region = Region::new(&rig::provider(&owner, MemoryType::Device), MIB);
    assert_eq!(rig::ask_driver(&owner, region.base), expected);
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn memory_that_the_cpu_can_touch_is_zeroed() {
    let (context, _) = rig::open();
    for memory_type in [MemoryType::Host, MemoryType::Shared] {
        let provider = rig::provider(&context, memory_type);
        let region = Region::new(&provider, 64 * KIB);
        // SAFETY: the region is ours, and the CPU has access.
        let bytes = unsafe {
            region.base.write_bytes(7, 64 * KIB);
            provider.zero(region.base.add(1), 3).unwrap();
            region.base.cast::<[u8; 5]>().read()
        };
        assert_eq!(bytes, [7, 0, 0, 0, 7]);
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn support_for_streams_is_told_truthfully() {
    let (context, device) = rig::open();
    for memory_type in MEMORY_TYPES {
        assert_eq!(rig::provider(&context, memory_type).supports_streams(), rig::runs_work());
    }
    assert_eq!(LevelZeroStream::new(&context, device).is_ok(), rig::runs_work());
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn device_memory_is_zeroed_where_the_device_runs_work() {
    let (context, device) = rig::open();
    let provider = rig::provider(&context, MemoryType::Device);
    let region = Region::new(&provider, MIB);
    // SAFETY: the bytes lie in the region, and no work on it is queued when this is called.
    let zero = || unsafe { provider.zero(rig::offset(region.base, 3), MIB - 5) };
    if !rig::runs_work() {
        return assert!(zero().is_err());
    }
    let stream = LevelZeroStream::new(&context, device).unwrap();
    // SAFETY: the region outlives the work.
    let bytes = unsafe {
        rig::fill(&stream, region.base, MIB, 7);
        rig::synchronize(&stream);
        zero().unwrap();
        rig::read_back(&context, &stream, region.base, MIB)
    };
    assert!(bytes == [vec![7; 3], vec![0; MIB - 5], vec![7; 2]].concat());
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn a_stream_waits_for_another_on_the_device() {
    let (context, device) = rig::open();
    let (Ok(writer), Ok(reader)) =
        (LevelZeroStream::new(&context, device), LevelZeroStream::new(&context, device))
    else {
        return assert!(!rig::runs_work());
    };
    let region = Region::new(&rig::provider(&context, MemoryType::Device), MIB);
    for byte in 1..100 {
        // SAFETY: the region outlives the work.
        let bytes = unsafe {
            rig::fill(&writer, region.base, MIB, byte);
            reader.wait_for(&*writer.record().unwrap()).unwrap();
            rig::read_back(&context, &reader, rig::offset(region.base, MIB - 4), 4)
        };
        assert_eq!(bytes, [byte; 4]);
    }
}

#[test]
#[ignore = "needs a Level Zero GPU, or any rig"]
fn virtual_memory_works_where_it_is_offered() {
    let (context, device) = rig::open();
    let provider = rig::paged_provider(&context);
    let Some(pages) = provider.capabilities().virtual_memory() else {
        let error = provider.reserve(rig::request(2 * MIB)).unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::Unsupported);
    };
    let page = pages.page_size();
    let range = RegionRequest::new(pages.range_size(), page);
    let base = provider.reserve(range).unwrap();
    assert_eq!(base.addr().get() % page, 0);

    let runs = [(rig::offset(base, page), page), (rig::offset(base, 2 * page), 3 * page)];
    // SAFETY: the runs are whole pages of the range, and the work ends before they are unmapped.
    unsafe {
        runs.iter().for_each(|&(start, size)| provider.map(start, size).unwrap());
        if rig::runs_work() {
            let stream = LevelZeroStream::new(&context, device).unwrap();
            let seam = rig::offset(base, 2 * page - 2);
            rig::fill(&stream, runs[0].0, 4 * page, 7);
            rig::synchronize(&stream);
            provider.zero(runs[1].0, runs[1].1).unwrap();
            assert_eq!(rig::read_back(&context, &stream, seam, 4), [7, 7, 0, 0]);
        }
        runs.iter().for_each(|&(start, size)| provider.unmap(start, size).unwrap());
        provider.unreserve(base, range).unwrap();
    }
}
