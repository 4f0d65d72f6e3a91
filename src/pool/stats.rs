//! The counters, as users see them.

/// The counters of a manager or of one sub-pool. They are exact whenever no call is in flight, and
/// `reserved` and `asleep` then add up to `used`, `pending` and `idle` together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The usable bytes of live blocks.
    pub used: usize,
    /// Bytes freed on a stream, or while exported, that have been neither seen complete nor handed out again.
    pub pending: usize,
    /// Bytes held from the provider; of virtual memory, those that are mapped.
    pub reserved: usize,
    /// Bytes that sleeping sub-pools have given back, and need again to wake.
    pub asleep: usize,
    /// The peak of `used`. It is never too high, and is too low by no more than the unshared counts:
    /// 512 KiB for each thread and each stream of each sub-pool, plus 1/32 of `peak_reserved`.
    pub peak_used: usize,
    /// The exact peak of `reserved`.
    pub peak_reserved: usize,
    /// All the bytes that have stopped being reserved so far.
    pub released: u64,
    /// Regions got, and pages or runs of pages.
    pub provider_allocations: u64,
    /// Regions given back, and pages or runs of pages.
    pub provider_frees: u64,
    /// Calls into the provider of any kind, failed ones too.
    pub provider_calls: u64,
    /// Idle pages that have moved to other addresses.
    pub pages_moved: u64,
    /// Where the reserved bytes are that are neither used nor pending.
    pub idle: Idle,
}

/// Idle bytes, by who holds them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Idle {
    /// In the slabs of threads' caches.
    pub caches: usize,
    /// In blocks whose frees on a stream have completed, and that have not been put back yet.
    pub deferred: usize,
    /// In holes between spans, in parked blocks, and in regions that have no blocks.
    pub heaps: usize,
    /// On their way back to the provider, which has refused them so far.
    pub backing: usize,
}

impl Idle {
    /// All the idle bytes.
    pub fn total(&self) -> usize {
        self.caches + self.deferred + self.heaps + self.backing
    }
}
