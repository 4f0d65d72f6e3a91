use super::group::Among;
use super::mapping::PageMapping;
use super::memory::Release;
use super::owner::Backing;
use super::queue::Waiter;
use super::release::Released;
use crate::ErrorKind;
use crate::contract::span::Growth;
use crate::testing::{CallKind, Simulated};

const MIB: usize = 1 << 20;

#[test]
fn room_that_is_claimed_goes_to_the_earlier_request() {
    let backing = Backing::alone(Simulated::new(), 4 * MIB);
    let (first, second) = (Waiter::join(backing.groups()), Waiter::join(backing.groups()));
    first.claim(Among::Manager, 3 * MIB);
    for waiter in [None, Some(&second)] {
        let error = backing
            .get_region(backing.request_for(2 * MIB, 1), (1, false), waiter)
            .err()
            .unwrap()
            .0;
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }
    assert_eq!(backing.shortfall(2 * MIB, &second), MIB);
    assert!(backing.get_region(backing.request_for(3 * MIB, 1), (1, false), Some(&first)).is_ok());
    assert!(
        backing.get_region(backing.request_for(MIB, 1), (1, false), None).is_ok(),
        "a claim ends once it is met"
    );
}

#[test]
fn regions_grow_with_use_and_shrink_near_the_maximum() {
    let backing = Backing::alone(Simulated::new(), 256 * MIB);
    let sizes = [0, 4, 100, 140].map(|more| {
        if more > 0 {
            backing.get_region(backing.request_for(more * MIB, 1), (1, false), None).unwrap();
        }
        backing.region_size(Growth::new(MIB).with_preferred(64 * MIB)) / MIB
    });
    assert_eq!(sizes, [1, 8, 32, 2]);
}

#[test]
fn what_the_provider_refuses_stays_counted_until_it_goes() {
    let device = Simulated::new();
    let (backing, mut released) = (Backing::alone(device.clone(), MIB), Released::default());
    let region = backing.get_region(backing.request_for(MIB, 1), (1, false), None).unwrap();
    device.fail(CallKind::Free, 2, ErrorKind::Provider);
    backing.release(Release::Region(region), &mut released);
    assert!(released.error.take().is_some());
    backing.release_again(true, false, &mut released);
    assert!(released.error.is_some() && !released.has_gone);
    assert_eq!((backing.account().reserved(), backing.room()), (MIB, 0));
    assert_eq!(backing.check_invariants(0), Ok(()));
    assert!(backing.check_invariants(2 * MIB).is_err());

    backing.release_again(true, false, &mut released);
    assert!(released.has_gone);
    assert_eq!((device.bytes_held(), backing.room()), (0, MIB));
}

#[test]
fn a_fill_that_fails_keeps_its_pages_for_the_next_try() {
    let device = Simulated::new().with_virtual_memory(MIB).with_capacity(2 * MIB);
    let backing = Backing::alone(device.clone(), 64 * MIB);
    let range = backing.get_addresses(8 * MIB, 1).unwrap();
    let mut mapping = PageMapping::new(range.base, [0..MIB, 4 * MIB..6 * MIB].into());
    assert_eq!(backing.fill(&mut mapping, None).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((mapping.missing(), backing.room()), (MIB, 62 * MIB));

    let device = device.with_capacity(3 * MIB);
    backing.fill(&mut mapping, None).and_then(|()| backing.map(&mut mapping)).unwrap();
    assert_eq!(
        (device.allocations(), device.touch(range.at(4 * MIB), 2 * MIB, None).is_ok()),
        (4, true)
    );
}
