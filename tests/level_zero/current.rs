//! Virtual memory on a current driver of Intel's, in capture mode.

use subpool::strategies::Arena;
use subpool::testing::Conformance;
use subpool::{PoolManager, Provider, SubPool};

use crate::rig::{self, MIB};

/// Here each mapping takes effect and then fails. If its memory went while mapped, a later call
/// would crash.
#[test]
#[ignore = "needs the current rig"]
fn a_failed_mapping_leaves_the_driver_usable() {
    for _ in 0..3 {
        let provider = rig::paged_provider(&rig::open().0);
        assert_eq!(provider.capabilities().virtual_memory(), None);
        Conformance::<Arena>::new(provider).budget(16 * MIB).steps(50).run();
    }
}

#[test]
#[ignore = "needs the current-pages rig"]
fn pages_move() {
    let (context, _) = rig::open();
    let provider = rig::paged_provider(&context);
    let page = provider.capabilities().virtual_memory().unwrap().page_size();
    let manager =
        PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(provider.clone())))
            .build()
            .unwrap();
    let mut blocks: Vec<_> =
        (0..8).map(|_| Some(manager.allocate(&(), page, 8).unwrap())).collect();
    blocks.iter_mut().step_by(2).for_each(|block| *block = None);
    let large = manager.allocate(&(), 4 * page, 8).unwrap();
    assert_eq!((manager.stats().reserved, manager.stats().pages_moved), (8 * page, 4));
    assert!(rig::ask_driver(&context, rig::offset(large.as_non_null(), 3 * page)).is_some());
    drop((large, blocks));
    assert!(manager.close().is_clean());
}
