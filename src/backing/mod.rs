//! [`Backing`] owns what a sub-pool has from its provider: regions, addresses and pages, under the
//! manager's limits. It makes every call into the provider, and never with a lock held.

mod budget;
mod cache_limit;
mod counters;
mod driver;
mod group;
mod leftovers;
mod memory;
mod owner;
mod pages;
mod regions;
mod release;
mod sleep;
mod sleeper;

pub(crate) use budget::{Budget, Hook, Settings};
pub use cache_limit::CacheLimit;
pub(crate) use cache_limit::IdleBytes;
pub(crate) use counters::{Counters, LocalCount};
pub(crate) use group::{Group, Rivals, Turn};
pub(crate) use memory::{HeldRegion, Page, PageRun, Place, Ranges, Release};
pub(crate) use owner::{Backing, Source};
pub(crate) use pages::Mapping;
pub(crate) use release::Released;
pub use sleeper::Contents;
pub(crate) use sleeper::Sleeper;

#[cfg(all(test, not(loom)))]
mod fixture;
#[cfg(all(test, not(loom)))]
mod tests;
