//! [`Backing`] owns what a sub-pool has from its provider: regions, addresses and pages, under the
//! manager's limits. It makes every call into the provider, and never with a lock held.

mod budget;
mod cache_limit;
mod counters;
mod driver;
mod group;
mod memory;
mod owner;
mod pages;
mod queue;
mod regions;
mod release;
mod sleep;
mod sleeper;
mod unreleased;

pub(crate) use budget::{Budget, Hook, Settings};
pub use cache_limit::CacheLimit;
pub(crate) use cache_limit::IdleBytes;
pub(crate) use counters::{Counters, LocalCount};
pub(crate) use group::{Among, Group, Groups, Member, Transit, Usage};
pub(crate) use memory::{Page, PageRun, Place, ProviderRegion, Ranges, Release};
pub(crate) use owner::{Backing, Commons, Source};
pub(crate) use pages::{MANY_PAGES, PageMapping};
pub(crate) use queue::Waiter;
pub(crate) use release::Released;
pub use sleeper::Contents;
pub(crate) use sleeper::Sleeper;

#[cfg(all(test, not(loom)))]
mod fixture;
#[cfg(all(test, not(loom)))]
mod tests;
