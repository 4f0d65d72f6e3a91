//! Which of the host's NUMA nodes memory is on.
//!
//! To keep a pool's pages on one node, and ask the kernel where they are:
//!
//! ```
//! use subpool::providers::{Host, numa};
//! use subpool::{PoolManager, SubPool, strategies::Arena};
//!
//! let mapping = |&node: &u32| Ok(SubPool::new(Host::new().with_node(numa::Node::Preferred(node))));
//! let block = PoolManager::<u32, Arena, _>::builder(mapping).build()?.allocate(&0, 4096, 64)?;
//! unsafe { block.as_ptr().write(1) };
//! println!("It is on node {:?} of {:?}.", numa::node_of(block.as_ptr()), numa::nodes());
//! # Ok::<(), subpool::Error>(())
//! ```
//!
//! A device's node comes from `nearest_node`, on a CUDA context or a Level Zero device.

use std::ffi::c_ulong;
use std::io;
use std::ptr::NonNull;

use crate::{Error, ErrorKind};

/// The most nodes that Linux can have.
const MOST_NODES: usize = 1024;

/// Where host memory is to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Node {
    /// Wherever the system puts it.
    #[default]
    Any,
    /// On this node while it has room. If the node does not exist, or the process may not choose, anywhere.
    Preferred(u32),
    /// On this node only. Where that cannot be arranged, allocation fails as
    /// [`Unsupported`](ErrorKind::Unsupported).
    Required(u32),
}

impl Node {
    /// The same node, as a demand. [`Any`](Self::Any) stays as it is.
    #[must_use]
    pub fn required(self) -> Self {
        self.number().map_or(self, Self::Required)
    }

    /// The node's number.
    pub fn number(self) -> Option<u32> {
        match self {
            Self::Any => None,
            Self::Preferred(number) | Self::Required(number) => Some(number),
        }
    }

    /// Has the pages of a mapping come from this node when they are first touched. A fixed mapping over
    /// them undoes that.
    pub(super) fn bind(self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        const PREFERRED: c_ulong = 1;
        const BIND: c_ulong = 2;

        match self {
            Self::Any => Ok(()),
            Self::Preferred(node) => mbind(start, size, PREFERRED, node).or(Ok(())),
            Self::Required(node) => mbind(start, size, BIND, node).map_err(|error| {
                let cause = match nodes() {
                    all if !all.contains(&node) => format!("the nodes are {all:?}"),
                    _ => format!("mbind failed: {error}"),
                };
                refusal(node, &cause)
            }),
        }
    }
}

pub(super) fn refusal(node: u32, cause: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("cannot put memory on NUMA node {node}: {cause}"))
}

/// The nodes that have memory, in order. A system that does not say has the one node 0.
pub fn nodes() -> Vec<u32> {
    let list = std::fs::read_to_string("/sys/devices/system/node/has_memory");
    list.ok().and_then(|list| parse_list(&list)).unwrap_or_else(|| vec![0])
}

/// Reads the kernel's form of a set, as in `0-1,4`.
fn parse_list(list: &str) -> Option<Vec<u32>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let ranges: Option<Vec<_>> = list.trim().split(',').map(range).collect();
    ranges.map(|ranges| ranges.into_iter().flatten().collect())
}

/// The node of the page that has `ptr`, by the kernel's word. `None` if the page has not been touched, or
/// the kernel will not say.
#[cfg_attr(any(not(target_os = "linux"), miri), allow(unused_variables))]
pub fn node_of(ptr: *const u8) -> Option<u32> {
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        let (no_targets, mut status) = (std::ptr::null::<i32>(), -1_i32);
        // SAFETY: with no targets it moves nothing. It reads one address, and writes one status.
        unsafe {
            libc::syscall(libc::SYS_move_pages, 0, 1_usize, &ptr, no_targets, &mut status, 0)
        };
        status.try_into().ok()
    }
    #[cfg(any(not(target_os = "linux"), miri))]
    None
}

#[cfg_attr(any(not(target_os = "linux"), miri), allow(unused_variables))]
fn mbind(start: NonNull<u8>, size: usize, mode: c_ulong, node: u32) -> io::Result<()> {
    let mut mask = [0_u64; MOST_NODES / 64];
    *mask.get_mut(node as usize / 64).ok_or(io::ErrorKind::InvalidInput)? = 1 << (node % 64);
    // SAFETY: a policy changes no contents. The kernel reads one bit fewer than it is told of.
    #[cfg(all(target_os = "linux", not(miri)))]
    match unsafe { libc::syscall(libc::SYS_mbind, start, size, mode, &mask, MOST_NODES + 1, 0) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
    #[cfg(any(not(target_os = "linux"), miri))]
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_has_ranges_and_single_nodes() {
        assert_eq!(super::parse_list("0-2,8\n"), Some(vec![0, 1, 2, 8]));
        assert_eq!(super::parse_list("\n"), None);
    }
}
