//! Pictures of a manager: its regions and blocks, and what was left when it closed.

use std::fmt;
use std::sync::Arc;

use crate::abilities::Origin;
use crate::error::Error;
use crate::pool::{Pool, Stats};

/// A run of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The first address.
    pub address: usize,
    /// The length in bytes.
    pub size: usize,
}

/// One sub-pool, from [`PoolManager::snapshot`](crate::PoolManager::snapshot).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubPoolSnapshot<K> {
    /// The key. One that was removed and used again can have several sub-pools.
    pub key: K,
    /// The counters.
    pub stats: Stats,
    /// The regions, by address.
    pub regions: Vec<RegionSnapshot>,
}

/// One region of a sub-pool.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RegionSnapshot {
    /// The region, or range of addresses, as the provider gave it.
    pub extent: Extent,
    /// The parts that have memory behind them: all of it, unless it is virtual.
    pub backed: Vec<Extent>,
    /// The live blocks, by address, with their sizes as [`Stats::used`] counts them.
    pub blocks: Vec<Extent>,
    /// Whether it is a [growable block](crate::Growable). `blocks` are then its committed ranges.
    pub is_growable: bool,
}

impl<K: Clone + Send + Sync + 'static> SubPoolSnapshot<K> {
    pub(super) fn of(pool: &Arc<Pool>) -> Self {
        let extent = |(address, size)| Extent { address, size };
        let regions = pool.heaps.survey().into_iter().map(|region| RegionSnapshot {
            extent: extent((region.base, region.size)),
            backed: region.backed.into_iter().map(extent).collect(),
            blocks: region.blocks.into_iter().map(extent).collect(),
            is_growable: region.is_growable,
        });
        let key =
            pool.identity().key.downcast_ref::<K>().expect("a manager has one type of key").clone();
        Self { key, stats: pool.stats(), regions: regions.collect() }
    }
}

/// A block that was live when its manager closed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Leak<K> {
    /// The key that it was allocated under.
    pub key: K,
    /// Its address and usable size.
    pub block: Extent,
    /// Its name and its backtrace, if the manager [keeps those](crate::Builder::origins).
    pub origin: Option<Origin>,
}

/// What [`PoolManager::close`](crate::PoolManager::close) found. It displays as a leak report.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "it names leaked blocks and provider errors"]
pub struct Report<K> {
    /// The blocks that are still live.
    pub leaks: Vec<Leak<K>>,
    /// What failed while closing, and what failed earlier with no caller to tell, as in a drop.
    pub errors: Vec<Error>,
}

impl<K> Report<K> {
    /// Whether there are no leaks and no errors.
    pub fn is_clean(&self) -> bool {
        self.leaks.is_empty() && self.errors.is_empty()
    }
}

impl<K: fmt::Debug> fmt::Display for Report<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMED: usize = 20;
        let bytes: usize = self.leaks.iter().map(|leak| leak.block.size).sum();
        write!(
            f,
            "live blocks: {} ({bytes} bytes); errors: {}",
            self.leaks.len(),
            self.errors.len()
        )?;
        for Leak { key, block: Extent { address, size }, origin } in self.leaks.iter().take(NAMED) {
            write!(f, "\n  {size} bytes at {address:#x}, under {key:?}")?;
            if let Some(Origin { name, backtrace }) = origin {
                name.iter().try_for_each(|name| write!(f, ", named {name:?}"))?;
                write!(f, ", from\n{backtrace}")?;
            }
        }
        if self.leaks.len() > NAMED {
            write!(f, "\n  and {} more", self.leaks.len() - NAMED)?;
        }
        self.errors.iter().try_for_each(|error| write!(f, "\n  {error}"))
    }
}
