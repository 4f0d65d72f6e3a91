//! [`Heaps`] owns a sub-pool's spans and the holes between them. A heap is one instance of the
//! strategy, with the core's own records, against which its answers are checked.
//!
//! A heap is single-threaded, and lives behind a lock. It never calls a provider or a stream: it
//! says what it needs, or what should go, and the sub-pool sees to that once the lock is released.

mod access;
mod free;
mod growable;
mod heap;
mod homes;
mod inspect;
mod mapping;
mod occupancy;
mod owner;
mod page_table;
mod parking;
mod pending;
mod place;
mod reclaim;
mod region;
mod unpooled;

pub(crate) use access::{FreedOnStream, HeapRef};
pub(crate) use owner::{Found, GROWABLE, Heaps, NewStrategy, Search};
pub(crate) use place::Need;
pub(crate) use reclaim::{Named, Round};

#[cfg(all(test, not(loom)))]
mod tests;
