//! [`Backing`] owns what a sub-pool has from its provider: regions, addresses and pages, under the
//! manager's limits. It makes every call into the provider, and never with a lock held.

mod budget;
mod cache_limit;
mod counters;
mod credit;
mod driver;
mod group;
mod handles;
mod mapping;
mod memory;
mod owner;
mod pages;
mod paging;
mod queue;
mod regions;
mod release;
mod sleep;
mod unreleased;

pub(crate) use budget::{Budget, Hook, Settings};
pub use cache_limit::CacheLimit;
pub(crate) use cache_limit::IdleBytes;
pub(crate) use counters::{Counters, LocalCount};
pub(crate) use group::{Among, Group, Groups, Member, Transit, Usage};
pub(crate) use mapping::{MANY_HANDLES, PageMapping};
pub(crate) use memory::{PageRun, Place, ProviderRegion, Ranges, Release};
pub(crate) use owner::{Backing, Commons, Source, capabilities_in_pages};
pub(crate) use queue::Waiter;
pub(crate) use release::Released;
pub use sleep::Contents;

#[cfg(all(test, not(loom)))]
mod fixture;
#[cfg(all(test, not(loom)))]
mod tests;
