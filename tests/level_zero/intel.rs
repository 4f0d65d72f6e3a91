//! Intel's own driver in capture mode: the `pvc` and `dg2` rigs.

use std::ptr;

use level_zero_sys::*;
use subpool::providers::level_zero::{FreePolicy, LevelZeroStream};
use subpool::strategies::{ArenaConfig, BuddyConfig};
use subpool::{ErrorKind, MemoryType, Provider};

use crate::rig::{self, GIB, KIB, MEMORY_TYPES, MIB, Region};

fn is_pvc() -> bool {
    rig::name().unwrap() == "pvc"
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn a_context_opens_without_init_drivers() {
    let (context, _) = rig::open();
    assert_eq!(context.devices().len(), if is_pvc() { 2 } else { 1 });

    // The old loader lacks the call, and the new one cannot pass it on to this driver.
    let flags = ZE_INIT_DRIVER_TYPE_FLAG_GPU;
    let (mut count, mut desc) = (0, ze_init_driver_type_desc_t { flags, ..Default::default() });
    // SAFETY: with no array, it only counts.
    let code = unsafe { rig::loader().zeInitDrivers(&mut count, ptr::null_mut(), &mut desc) };
    assert!(code != ZE_RESULT_SUCCESS || count == 0);
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn device_addresses_use_all_64_bits() {
    let (context, _) = rig::open();
    let region = Region::new(&rig::provider(&context, MemoryType::Device), 64 * KIB);
    assert_eq!(region.address() >> 56, 0xff);
    assert_eq!(region.address() % (64 * KIB), 0);
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn sizes_pass_the_usual_limit_but_not_the_devices_memory() {
    let (context, device) = rig::open();
    let provider = rig::provider(&context, MemoryType::Device);
    assert_eq!(context.devices()[0].max_allocation() < 5 * GIB, !is_pvc());
    let region = Region::new(&provider, 5 * GIB);
    let last = rig::offset(region.base, 5 * GIB - 1);
    assert_eq!(rig::ask_driver(&context, last), Some((MemoryType::Device, Some(device))));

    let too_large = provider.capabilities().max_size() + 64 * KIB;
    let error = provider.allocate(rig::request(too_large)).unwrap_err();
    assert_eq!((error.kind(), error.code()), (ErrorKind::InvalidSize, Some(0x7800_0009)));
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn a_driver_that_cannot_defer_still_frees() {
    // Alone, because another test could be given the freed address.
    let child = rig::in_child_process("intel::a_driver_that_cannot_defer_still_frees", || {
        let (context, _) = rig::open();
        for memory_type in MEMORY_TYPES {
            let provider = rig::provider(&context, memory_type);
            let freed = Region::new(&provider.with_free_policy(FreePolicy::Deferred), MIB).base;
            assert_eq!(rig::ask_driver(&context, freed), None);
        }
    });
    assert!(child.as_ref().is_none_or(|child| child.status.success()), "{child:?}");
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn refused_residency_is_no_error() {
    let (context, device) = rig::open();
    let provider = rig::provider(&context, MemoryType::Device);
    let before = Region::new(&provider, MIB);
    let everyone: Vec<_> = context.devices().iter().map(|device| device.id()).collect();
    context.set_peers(device, &everyone).unwrap();
    assert_ne!(Region::new(&provider, MIB).base, before.base);
    context.set_peers(device, &[]).unwrap();
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn what_capture_mode_cannot_do_is_unsupported() {
    let (context, device) = rig::open();
    let provider = rig::paged_provider(&context);
    assert_eq!(provider.capabilities().virtual_memory(), None);
    assert_eq!(LevelZeroStream::new(&context, device).unwrap_err().kind(), ErrorKind::Unsupported);
    let region = Region::new(&provider, MIB);
    // SAFETY: the region is ours.
    let error = unsafe { provider.zero(region.base, MIB) }.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
}

#[test]
#[ignore = "needs the pvc or dg2 rig"]
fn case_64_no_block_lies_past_the_usual_limit_in_its_region() {
    let (context, _) = rig::open();
    let limit = context.devices()[0].max_allocation();
    assert!(is_pvc() || limit < 4 * GIB);
    for config in [ArenaConfig::default().into(), BuddyConfig::default().into()] {
        let manager = rig::manager_on(rig::provider(&context, MemoryType::Device), config);
        drop(manager.allocate(&(), 6 * GIB, 8).unwrap());
        let blocks = [GIB; 6].map(|size| manager.allocate(&(), size, 8).unwrap());
        assert!(blocks.iter().all(|block| block.offset() + block.size() <= limit));
    }
}
