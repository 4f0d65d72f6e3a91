//! Counters.

use crate::arguments::Versioned;

/// The counters of a manager or of a sub-pool, in bytes or calls. Exact whenever no call is in flight,
/// but for `peak_used`, which can lag.
#[repr(C)]
pub struct Stats {
    struct_size: usize,
    /// The usable bytes of live blocks.
    used: usize,
    /// Freed, and not yet seen complete.
    pending: usize,
    idle: usize,
    /// Held from the provider.
    reserved: usize,
    /// Given back by sub-pools that sleep.
    asleep: usize,
    peak_used: usize,
    peak_reserved: usize,
    /// All that has stopped being reserved so far.
    released: u64,
    provider_allocations: u64,
    provider_frees: u64,
    pages_moved: u64,
}

impl Versioned for Stats {}

impl From<subpool::Stats> for Stats {
    fn from(stats: subpool::Stats) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            used: stats.used,
            pending: stats.pending,
            idle: stats.idle.total(),
            reserved: stats.reserved,
            asleep: stats.asleep,
            peak_used: stats.peak_used,
            peak_reserved: stats.peak_reserved,
            released: stats.released,
            provider_allocations: stats.provider_allocations,
            provider_frees: stats.provider_frees,
            pages_moved: stats.pages_moved,
        }
    }
}

/// A request that has found no memory, and what its manager holds.
#[repr(C)]
pub struct Shortage {
    struct_size: usize,
    size: usize,
    align: usize,
    /// The maximum size, if that is the limit that was met. Zero if the device is full.
    max_size: usize,
    live: usize,
    pending: usize,
    idle: usize,
    /// How often the callback has had this request tried again.
    retries: usize,
}

impl From<&subpool::Shortage> for Shortage {
    fn from(
        &subpool::Shortage { size, align, max_size, live, pending, idle, retries, .. }: &subpool::Shortage,
    ) -> Self {
        Self {
            struct_size: size_of::<Self>(),
            size,
            align,
            max_size: max_size.unwrap_or(0),
            live,
            pending,
            idle,
            retries,
        }
    }
}
