//! Virtual memory.

use std::ptr::NonNull;

use level_zero_sys::*;
use subpool::providers::LevelZero;
use subpool::providers::level_zero::{Context, FreePolicy, LevelZeroStream};
use subpool::strategies::Arena;
use subpool::testing::Conformance;
use subpool::{
    ErrorKind, MemoryType, PoolManager, Provider, RegionRequest, SubPool, VirtualMemory,
};

use crate::rig::{self, GIB, MIB, Soft};

const PAGE: usize = 2 * MIB;
const RANGE: RegionRequest = RegionRequest::new(GIB, PAGE);

/// Runs `test` on a reserved range, which it must leave with no page mapped.
fn with_range(test: impl FnOnce(&Context, &LevelZero, NonNull<u8>)) {
    let (context, _) = rig::open();
    let provider = rig::paged_provider(&context);
    let base = provider.reserve(RANGE).unwrap();
    test(&context, &provider, base);
    // SAFETY: no page is mapped.
    unsafe { provider.unreserve(base, RANGE) }.unwrap();
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn it_is_offered_for_plain_device_memory_only() {
    let _soft = Soft::take();
    let (context, _) = rig::open();
    let device = rig::paged_provider(&context);
    assert_eq!(device.capabilities().virtual_memory(), Some(VirtualMemory::new(PAGE, 32 * GIB)));
    for provider in [
        // SAFETY: no work runs.
        unsafe { rig::provider(&context, MemoryType::Host).with_virtual_memory(true) },
        // SAFETY: no work runs.
        unsafe { rig::provider(&context, MemoryType::Shared).with_virtual_memory(true) },
        rig::provider(&context, MemoryType::Device),
        device.clone().with_ordinal(1),
        device.with_free_policy(FreePolicy::Blocking),
    ] {
        assert_eq!(provider.capabilities().virtual_memory(), None);
        assert_eq!(provider.reserve(RANGE).unwrap_err().kind(), ErrorKind::Unsupported);
    }
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn it_is_not_offered_if_any_step_is_unsupported() {
    let soft = Soft::take();
    let is_offered =
        || rig::paged_provider(&rig::open().0).capabilities().virtual_memory().is_some();
    for call in [
        "zeVirtualMemQueryPageSize",
        "zeVirtualMemReserve",
        "zePhysicalMemCreate",
        "zeVirtualMemMap",
    ] {
        soft.fail(call, 0, ZE_RESULT_ERROR_UNSUPPORTED_FEATURE);
        assert!(!is_offered(), "{call}");
    }
    soft.set_capacity(0);
    assert!(is_offered(), "a full device has virtual memory all the same");
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn ranges_are_aligned_though_the_drivers_are_not() {
    let _soft = Soft::take();
    let provider = rig::paged_provider(&rig::open().0);
    for pages in 1..4 {
        // A region of a new size moves the driver's next address by part of a page.
        let _nudge = rig::Region::new(&provider, (200 + pages) * 64 * rig::KIB);
        let request = RegionRequest::new((100 + pages) * PAGE, PAGE);
        let base = provider.reserve(request).unwrap();
        assert_eq!(base.addr().get() % PAGE, 0);
        let last = rig::offset(base, request.size() - PAGE);
        // SAFETY: this is the range's last page.
        unsafe {
            provider.map(last, PAGE).unwrap();
            provider.unmap(last, PAGE).unwrap();
            provider.unreserve(base, request).unwrap();
        }
    }
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn any_run_of_pages_is_mapped_and_follows_the_peers() {
    let soft = Soft::take();
    with_range(|context, provider, base| {
        let runs: Vec<_> = (1..=16).map(|n| (rig::offset(base, n * 17 * PAGE), n * PAGE)).collect();
        let resident_on = |mask| runs.iter().all(|&(start, _)| soft.resident_on(start) == mask);
        // SAFETY: the runs are whole pages of the range, and disjoint.
        runs.iter().for_each(|&(start, size)| unsafe { provider.map(start, size) }.unwrap());
        assert_eq!(soft.bytes_held(0), 136 * PAGE);
        assert!(resident_on(0b11));
        context.set_peers(context.devices()[0].id(), &[]).unwrap();
        assert!(resident_on(0b01));
        // SAFETY: these are the same runs.
        runs.iter().for_each(|&(start, size)| unsafe { provider.unmap(start, size) }.unwrap());
        assert_eq!(soft.bytes_held(0), 0);
    });
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_failed_call_changes_nothing() {
    let soft = Soft::take();
    with_range(|context, provider, base| {
        let state = || {
            (soft.bytes_held(0), rig::ask_driver(context, base).is_some(), soft.resident_on(base))
        };
        // SAFETY: the page is the range's, and a call that fails leaves it as it was.
        unsafe {
            for call in ["zePhysicalMemCreate", "zeVirtualMemMap", "zeContextMakeMemoryResident"] {
                soft.fail(call, 0, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);
                assert_eq!(provider.map(base, PAGE).unwrap_err().kind(), ErrorKind::OutOfMemory);
                assert_eq!(state(), (0, false, 0), "{call}");
            }
            provider.map(base, PAGE).unwrap();
            for call in ["zeVirtualMemUnmap", "zePhysicalMemDestroy"] {
                soft.fail(call, 0, ZE_RESULT_ERROR_UNINITIALIZED);
                assert_eq!(provider.unmap(base, PAGE).unwrap_err().code(), Some(0x7800_0001));
                assert_eq!(state(), (PAGE, true, 0b11), "{call}");
            }
            provider.unmap(base, PAGE).unwrap();
            soft.fail("zeVirtualMemFree", 0, ZE_RESULT_ERROR_UNINITIALIZED);
            assert_eq!(provider.unreserve(base, RANGE).unwrap_err().code(), Some(0x7800_0001));
        }
    });
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn the_driver_counts_a_bad_unmap() {
    let mut soft = Soft::take();
    with_range(|_, provider, base| {
        // SAFETY: this driver refuses the wrong calls.
        unsafe {
            provider.map(base, 2 * PAGE).unwrap();
            soft.expect_misuse(|| assert!(provider.unmap(base, PAGE).is_err()));
            soft.expect_misuse(|| assert!(provider.unreserve(base, RANGE).is_err()));
            provider.unmap(base, 2 * PAGE).unwrap();
        }
    });
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn pages_that_move_conform() {
    let _soft = Soft::take();
    Conformance::<Arena>::new(rig::paged_provider(&rig::open().0)).steps(600).run();
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn a_failed_mapping_of_several_pages_changes_nothing() {
    let soft = Soft::take();
    with_range(|context, provider, base| {
        let handles = provider.page_handles().unwrap();
        let pages = [(); 3].map(|()| handles.create_page().unwrap());
        for call in ["zeVirtualMemMap", "zeContextMakeMemoryResident"] {
            soft.fail(call, 2, ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY);
            // SAFETY: the pages are the range's, and the handles are mapped nowhere.
            let mapped = unsafe { handles.map_pages(base, &pages) };
            assert_eq!(mapped.unwrap_err().kind(), ErrorKind::OutOfMemory);
            assert!(
                (0..3)
                    .all(|page| rig::ask_driver(context, rig::offset(base, page * PAGE)).is_none())
            );
        }
        // SAFETY: as above.
        pages.into_iter().for_each(|page| unsafe { handles.destroy_page(page) }.unwrap());
    });
}

/// This is why virtual memory is off by default.
#[test]
#[ignore = "needs the soft-streams rig"]
fn a_trim_beside_running_work_is_misuse_only_with_virtual_memory() {
    let mut soft = Soft::take();
    let (context, device) = rig::open();
    for is_virtual in [false, true] {
        let provider = if is_virtual {
            rig::paged_provider(&context)
        } else {
            rig::provider(&context, MemoryType::Device)
        };
        let manager =
            PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
                .build()
                .unwrap();
        let [busy, idle] = [(); 2].map(|()| manager.allocate(&(), PAGE, 8).unwrap());
        let stream = LevelZeroStream::new(&context, device).unwrap();
        // SAFETY: the block outlasts the work.
        unsafe { rig::fill(&stream, busy.as_non_null(), PAGE, 1) };
        drop(idle);
        match is_virtual {
            true => soft.expect_misuse(|| assert!(manager.trim(0).is_err())),
            false => manager.trim(0).unwrap(),
        }
        rig::synchronize(&stream);
        manager.trim(0).unwrap();
        assert_eq!(soft.bytes_held(0), PAGE);
    }
}

#[test]
#[ignore = "needs the soft-streams rig"]
fn contents_survive_sleep() {
    let _soft = Soft::take();
    let (context, device) = rig::open();
    let (stream, provider) =
        (LevelZeroStream::new(&context, device).unwrap(), rig::paged_provider(&context));
    let builder =
        PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())));
    let pool = builder.may_sleep(true).build().unwrap().sub_pool(&()).unwrap();
    let block = pool.allocate(3 * MIB, 256).unwrap();
    // SAFETY: the block is ours, and has no work while it sleeps.
    unsafe {
        rig::fill(&stream, block.as_non_null(), 3 * MIB, 7);
        rig::synchronize(&stream);
        pool.sleep(subpool::Contents::Keep).unwrap();
        assert_eq!(rig::ask_driver(&context, block.as_non_null()), None);
        pool.wake().unwrap();
        assert!(
            rig::read_back(&context, &stream, block.as_non_null(), 3 * MIB)
                .iter()
                .all(|&byte| byte == 7)
        );
    }
}
