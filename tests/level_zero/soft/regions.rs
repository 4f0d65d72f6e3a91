//! Allocating and freeing.

use level_zero_sys::*;
use subpool::providers::level_zero::FreePolicy;
use subpool::{ErrorKind, MemoryType, Provider};

use crate::rig::{self, GIB, MEMORY_TYPES, MIB, Region, Soft};

#[test]
#[ignore = "needs the soft rig"]
fn a_new_driver_is_initialised_with_init_drivers() {
    let soft = Soft::take();
    let (context, _) = rig::open();
    assert!(soft.calls("zeInitDrivers") > 0);
    assert_eq!(context.devices().len(), 2);
    assert_eq!(context.devices()[1].total_memory(), 16 * GIB);
}

#[test]
#[ignore = "needs the soft rig"]
fn a_context_that_fails_to_open_leaks_nothing() {
    let soft = Soft::take();
    for call in ["zeContextCreate", "zeDeviceGetMemoryProperties"] {
        soft.fail(call, 0, ZE_RESULT_ERROR_DEVICE_LOST);
        let error = subpool::providers::level_zero::Context::open().unwrap_err();
        assert!(error.to_string().contains(call), "{error}");
    }
}

#[test]
#[ignore = "needs the soft rig"]
fn sizes_above_the_limit_are_relaxed_for_every_type() {
    let _soft = Soft::take();
    let (context, _) = rig::open();
    let size = context.devices()[0].max_allocation() + MIB;
    for memory_type in MEMORY_TYPES {
        let region = Region::new(&rig::provider(&context, memory_type), size);
        let last = rig::offset(region.base, size - 1);
        assert_eq!(rig::ask_driver(&context, last).unwrap().0, memory_type);
    }
}

#[test]
#[ignore = "needs the soft rig"]
fn the_ordinal_picks_a_memory_and_not_a_device() {
    let soft = Soft::take();
    let (context, device) = rig::open();
    for memory_type in [MemoryType::Device, MemoryType::Shared] {
        let region = Region::new(&rig::provider(&context, memory_type).with_ordinal(1), MIB);
        assert_eq!(soft.ordinal(region.base), 1);
        assert_eq!(rig::ask_driver(&context, region.base), Some((memory_type, Some(device))));
    }
}

#[test]
#[ignore = "needs the soft rig"]
fn only_two_codes_are_out_of_memory_and_all_are_kept() {
    let soft = Soft::take();
    let provider = rig::provider(&rig::open().0, MemoryType::Device);
    for (code, kind) in [
        (0x7000_0001, ErrorKind::Provider),
        (0x7000_0002, ErrorKind::OutOfMemory),
        (0x7000_0003, ErrorKind::OutOfMemory),
        (0x7000_0004, ErrorKind::Provider),
        (0x7800_0003, ErrorKind::Unsupported),
        (0x7800_0009, ErrorKind::InvalidSize),
    ] {
        soft.fail("zeMemAllocDevice", 0, code);
        let error = provider.allocate(rig::request(MIB)).unwrap_err();
        assert_eq!((error.kind(), error.code()), (kind, Some(code.into())));
    }
}

#[test]
#[ignore = "needs the soft rig"]
fn a_full_device_recovers_and_a_lost_one_does_not() {
    let soft = Soft::take();
    let provider = rig::provider(&rig::open().0, MemoryType::Device);
    soft.set_capacity(3 * MIB);
    let first = Region::new(&provider, 2 * MIB);
    assert_eq!(
        provider.allocate(rig::request(2 * MIB)).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    let address = first.base;
    drop(first);
    assert_eq!(Region::new(&provider, 2 * MIB).base, address);

    soft.lose_device();
    let error = provider.allocate(rig::request(MIB)).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::Provider, Some(0x7000_0001)));
    assert!(!provider.supports_streams());
}

#[test]
#[ignore = "needs the soft rig"]
fn deferring_falls_back_to_blocking_and_never_to_a_plain_free() {
    let soft = Soft::take();
    let deferring =
        || rig::provider(&rig::open().0, MemoryType::Device).with_free_policy(FreePolicy::Deferred);
    let plain_frees = soft.calls("zeMemFree");

    soft.set_free_policies(ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE);
    drop(Region::new(&deferring(), MIB));
    assert_eq!((soft.bytes_held(0), soft.calls("zeMemFree")), (0, plain_frees));

    soft.set_free_policies(0);
    assert_eq!(deferring().allocate(rig::request(MIB)).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "needs the soft rig"]
fn shared_blocks_share_a_region_only_with_concurrent_access() {
    let soft = Soft::take();
    for (is_concurrent, regions) in [(false, 3), (true, 1)] {
        soft.set_concurrent_access(is_concurrent);
        let provider = rig::provider(&rig::open().0, MemoryType::Shared);
        let manager = rig::manager_on(provider, Default::default());
        let _blocks = [(); 3].map(|()| manager.allocate(&(), 64, 8).unwrap());
        assert_eq!(manager.stats().provider_allocations, regions);
    }
}

#[test]
#[ignore = "needs the soft rig"]
fn a_device_says_how_much_it_has_free() {
    let _soft = Soft::take();
    let provider = rig::provider(&rig::open().0, MemoryType::Device);
    let before = provider.free_memory().unwrap();
    let _region = Region::new(&provider, 4 * MIB);
    assert_eq!(provider.free_memory(), Some(before - 4 * MIB));
}
