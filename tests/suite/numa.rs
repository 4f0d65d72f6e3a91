//! Where the host's pages are, by the kernel's word.

use std::ptr::NonNull;

use subpool::providers::Host;
use subpool::providers::numa::{self, Node};
use subpool::strategies::{Arena, ArenaConfig};
use subpool::{ErrorKind, PoolManager, SubPool};

use crate::common::{MIB, kind};

/// Each way in which `Host` maps memory: regions and pages, of its own and of a file.
fn managers(node: Node) -> impl Iterator<Item = PoolManager<(), Arena, Host>> {
    let ways = [(false, false), (false, true), (true, false), (true, true)];
    ways.into_iter().map(move |(is_virtual, is_shared)| {
        let host = Host::new().with_node(node).with_shared_pages(is_shared);
        let config = ArenaConfig::default().virtual_memory(is_virtual);
        PoolManager::builder(move |()| Ok(SubPool::with(config.clone(), host.clone())))
            .build()
            .unwrap()
    })
}

/// The policy at an address, and its set of nodes. `None` if the system has no policies, or forbids them.
fn policy_at(ptr: NonNull<u8>) -> Option<(i32, u64)> {
    const OF_ADDRESS: usize = 2;
    let (mut mode, mut nodes) = (0, [0_u64; 16]);
    // SAFETY: the kernel writes a mode, and at most that many bits.
    let code = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &mut mode, &mut nodes, 1024_usize, ptr, OF_ADDRESS)
    };
    (code == 0).then_some((mode, nodes[0]))
}

#[test]
fn pages_are_on_their_node_also_after_they_have_moved_or_come_again() {
    let is_allowed = policy_at(NonNull::from(&0)).is_some();
    for number in numa::nodes() {
        for (node, mode) in [(Node::Preferred(number), 1), (Node::Required(number), 2)] {
            for manager in managers(node) {
                let allocate = |size| manager.allocate(&(), size, 8);
                if node == node.required() && !is_allowed {
                    assert_eq!(kind(allocate(MIB)), Some(ErrorKind::Unsupported));
                    continue;
                }
                for _ in 0..2 {
                    let (hole, kept) = (allocate(8 * MIB), allocate(4 * MIB).unwrap());
                    drop(hole);
                    for block in [allocate(16 * MIB).unwrap(), kept] {
                        for offset in [0, block.size() - 1] {
                            // SAFETY: the byte is the block's.
                            let ptr = unsafe { NonNull::new_unchecked(block.as_ptr().add(offset)) };
                            // SAFETY: as above.
                            unsafe { ptr.write_volatile(1) };
                            assert_eq!(policy_at(ptr), is_allowed.then_some((mode, 1 << number)));
                            assert!(
                                numa::node_of(ptr.as_ptr()).is_none_or(|found| found == number)
                            );
                        }
                    }
                    manager.trim(0).unwrap();
                }
            }
        }
    }
}

#[test]
fn a_node_that_does_not_exist_matters_only_if_it_is_required() {
    for absent in [1000, u32::MAX] {
        assert!(managers(Node::Preferred(absent)).all(|it| it.allocate(&(), 4 * MIB, 8).is_ok()));
        for manager in managers(Node::Required(absent)) {
            let error = manager.allocate(&(), 4 * MIB, 8).unwrap_err();
            assert_eq!((error.kind(), manager.stats().reserved), (ErrorKind::Unsupported, 0));
            assert!(
                error.to_string().contains(&format!("node {absent}: the nodes are")),
                "{error}"
            );
        }
    }
}
