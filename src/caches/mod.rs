//! [`ThreadCaches`] owns a sub-pool's slabs and their free blocks. Each thread's cache serves its
//! own slabs without touching anything shared.
//!
//! A cache has a lock of its own, so that other threads can drain it. It never gives a slab back
//! itself: it hands empty ones to the caller, who does that once the lock is released.

mod bins;
mod cache;
mod classes;
mod free;
mod owner;
mod remote;
mod spares;

pub(crate) use bins::EmptySlabs;
pub(crate) use cache::Cache;
pub(crate) use classes::Classes;
pub(crate) use free::{Aftermath, Freer, evict_if_only, return_to_slab};
pub(crate) use owner::ThreadCaches;

#[cfg(all(test, not(loom)))]
mod tests;
