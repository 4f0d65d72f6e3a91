//! Collections in a pool.

use allocator_api2::{boxed::Box, vec::Vec};
use subpool::providers::Host;
use subpool::strategies::{Arena, Buddy};
use subpool::{Builder, PoolManager, Strategy, SubPool};

use crate::common::*;

fn builder<S: Strategy>() -> Builder<(), S, Host> {
    PoolManager::builder(|()| Ok(SubPool::new(Host::new())))
}

fn manager<S: Strategy>() -> PoolManager<(), S, Host> {
    builder().build().unwrap()
}

#[test]
fn collections_live_in_the_pool_and_outlive_its_manager() {
    let manager = manager::<Arena>();
    let (allocator, registry) = (manager.allocator(&()).unwrap(), manager.registry().clone());
    let mut map = hashbrown::HashMap::new_in(allocator.clone());
    drop(manager);
    map.extend((0..1000).map(|key| (key, Box::new_in(2 * key, allocator.clone()))));
    assert_eq!(*map[&700], 1400);
    assert!(
        registry.lookup((&raw const *map[&700]).cast()).is_some()
            && registry.lookup((&raw const map[&700]).cast()).is_some()
    );
}

#[test]
fn a_vector_grows_and_shrinks_in_place() {
    fn check<S: Strategy>(largest: usize) {
        // Under a sanitizer, a block moves whenever its size changes.
        let manager = builder::<S>().sanitizers(false).build().unwrap();
        // A first region is no larger than its first block.
        drop(manager.allocate(&(), largest, 8));
        let mut bytes = Vec::with_capacity_in(64 * KIB, manager.allocator(&()).unwrap());
        let start = bytes.as_ptr();
        (0..largest).for_each(|index| bytes.push(index as u8));
        assert_eq!((bytes.as_ptr(), manager.stats().used), (start, largest));
        bytes.truncate(64 * KIB);
        bytes.shrink_to_fit();
        assert_eq!(
            (bytes.as_ptr(), manager.stats().used, bytes[999]),
            (start, 64 * KIB, 999_usize as u8)
        );
    }
    check::<Arena>(8 * MIB);
    check::<Buddy>(2 * MIB);
}

#[test]
fn a_vector_that_cannot_grow_keeps_its_contents() {
    let manager = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())))
        .max_size(MIB)
        .build()
        .unwrap();
    let mut bytes = Vec::new_in(manager.allocator(&()).unwrap());
    bytes.resize(100 * KIB, 7_u8);
    assert!(bytes.try_reserve(2 * MIB).is_err() && bytes.iter().all(|&byte| byte == 7));
    subpool::testing::check_invariants(&manager);
}

#[cfg(feature = "allocator-api2-04")]
#[test]
fn the_newer_allocator_trait_works_too() {
    let manager = manager::<Arena>();
    let boxed = allocator_api2_04::boxed::Box::new_in(5_u64, manager.allocator(&()).unwrap());
    assert_eq!((*boxed, manager.stats().used), (5, 8));
}

#[test]
fn case_42_a_vector_from_a_route_grows_without_harm_to_its_neighbour() {
    let manager = manager::<Arena>();
    let allocator = manager.allocator(&()).unwrap();
    let filled = |byte: u8| allocator_api2::vec::from_elem_in(byte, MIB, allocator.clone());
    let (outside, private) = (filled(1), manager.private_pool(&()).unwrap());
    let route = private.route_thread();
    let (mut grown, neighbour) = (filled(2), filled(3));
    drop(route);
    grown.resize(2 * MIB, 2);
    for (vector, byte) in [(outside, 1), (grown, 2), (neighbour, 3)] {
        assert!(vector.iter().step_by(KIB).all(|&held| held == byte));
    }
}
