//! Counters.

use std::mem::offset_of;

use subpool::ShortageCause;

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
    /// How many blocks have been handed out.
    allocations: u64,
    /// The largest request that has been served, rounded up to its block's size.
    largest_request: usize,
    /// The largest run of idle or pending bytes that one block could have without growth.
    largest_hole: usize,
}

impl Versioned for Stats {
    fn least_size() -> usize {
        offset_of!(Self, allocations)
    }
}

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
            allocations: stats.allocations,
            largest_request: stats.largest_request,
            largest_hole: stats.largest_hole,
        }
    }
}

/// The live blocks leave too little of the maximum size.
pub const SUBPOOL_CAUSE_LIMIT: u32 = 1;
/// The device has too little, beyond any headroom.
pub const SUBPOOL_CAUSE_DEVICE: u32 = 2;
/// It would take bytes that are pending.
pub const SUBPOOL_CAUSE_PENDING: u32 = 3;
/// Enough bytes are idle, but not in one piece that the request may have.
pub const SUBPOOL_CAUSE_FRAGMENTATION: u32 = 4;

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
    /// Of the request's sub-pool.
    largest_hole: usize,
    /// One of `SUBPOOL_CAUSE_*`.
    cause: u32,
}

impl Versioned for Shortage {}

impl From<&subpool::Shortage> for Shortage {
    fn from(shortage: &subpool::Shortage) -> Self {
        let subpool::Shortage { size, align, live, pending, idle, retries, largest_hole, .. } =
            *shortage;
        let cause = match shortage.cause {
            ShortageCause::Limit => SUBPOOL_CAUSE_LIMIT,
            ShortageCause::Pending => SUBPOOL_CAUSE_PENDING,
            ShortageCause::Fragmentation => SUBPOOL_CAUSE_FRAGMENTATION,
            _ => SUBPOOL_CAUSE_DEVICE,
        };
        let (struct_size, max_size) = (size_of::<Self>(), shortage.max_size.unwrap_or(0));
        Self {
            struct_size,
            size,
            align,
            max_size,
            live,
            pending,
            idle,
            retries,
            largest_hole,
            cause,
        }
    }
}
