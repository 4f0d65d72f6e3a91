//! The counts of bytes and calls.

use std::sync::Arc;

use crate::sync::Padded;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicIsize, AtomicU64};

/// A sum and its peak. Local counts borrow from it, so it can be below zero.
#[derive(Default)]
pub(crate) struct Gauge {
    now: AtomicIsize,
    peak: AtomicIsize,
}

impl Gauge {
    #[inline]
    fn add(&self, bytes: isize) {
        let now = self.now.fetch_add(bytes, Relaxed) + bytes;
        if now > self.peak.load(Relaxed) {
            self.peak.fetch_max(now, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> isize {
        self.now.load(Relaxed)
    }

    #[inline]
    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed) as usize
    }
}

/// A count on which nothing depends, so that loom need not see it.
type Tally = std::sync::atomic::AtomicU64;

/// The counters of one sub-pool, or their sums over a manager.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) used: Padded<Gauge>,
    pub(crate) reserved: Gauge,
    /// The bytes that sub-pools have given back for as long as they sleep.
    pub(crate) asleep: Gauge,
    pub(crate) released: AtomicU64,
    pub(crate) provider_allocations: AtomicU64,
    pub(crate) provider_frees: AtomicU64,
    pub(crate) provider_calls: AtomicU64,
    pub(crate) pages_moved: AtomicU64,
    pub(crate) allocations: Tally,
    pub(crate) largest_request: Tally,
}

impl Counters {
    pub(crate) fn reset_peaks(&self) {
        for gauge in [&self.used.0, &self.reserved] {
            gauge.peak.store(0, Relaxed);
            gauge.add(0);
        }
    }
}

/// A sub-pool's counters. Every change also goes into its manager's totals, and one of the reserved
/// bytes into its device's.
pub(crate) struct Account {
    pub(crate) own: Counters,
    totals: Arc<Counters>,
    on_device: Arc<AtomicIsize>,
}

impl Account {
    pub(super) fn new(totals: Arc<Counters>, on_device: Arc<AtomicIsize>) -> Self {
        Self { own: Counters::default(), totals, on_device }
    }

    #[inline]
    fn both(&self) -> [&Counters; 2] {
        [&self.own, &self.totals]
    }

    #[inline]
    pub(crate) fn add_used(&self, bytes: isize) {
        self.both().into_iter().for_each(|counters| counters.used.add(bytes));
    }

    #[inline]
    pub(super) fn add_reserved(&self, bytes: isize) {
        self.both().into_iter().for_each(|counters| counters.reserved.add(bytes));
        self.on_device.fetch_add(bytes, Relaxed);
    }

    /// Counts `bytes` as asleep, and no longer as reserved.
    pub(super) fn add_asleep(&self, bytes: isize) {
        self.add_reserved(-bytes);
        self.count(bytes.max(0) as usize, |counters| &counters.released);
        self.both().into_iter().for_each(|counters| counters.asleep.add(bytes));
    }

    /// Forgets `bytes` that were asleep.
    pub(super) fn drop_asleep(&self, bytes: usize) {
        self.both().into_iter().for_each(|counters| counters.asleep.add(-(bytes as isize)));
    }

    #[inline]
    pub(super) fn count(&self, events: usize, counter: impl Fn(&Counters) -> &AtomicU64) {
        for counters in self.both() {
            counter(counters).fetch_add(events as u64, Relaxed);
        }
    }

    pub(crate) fn add_allocations(&self, count: u64) {
        for counters in self.both() {
            counters.allocations.fetch_add(count, Relaxed);
        }
    }

    /// Notes that there is a block of `size`.
    #[inline]
    pub(crate) fn note_size(&self, size: usize) {
        if size as u64 > self.own.largest_request.load(Relaxed) {
            for counters in self.both() {
                counters.largest_request.fetch_max(size as u64, Relaxed);
            }
        }
    }

    pub(crate) fn reserved(&self) -> usize {
        self.own.reserved.now() as usize
    }

    pub(crate) fn asleep(&self) -> usize {
        self.own.asleep.now().max(0) as usize
    }
}

/// Used bytes and allocations that the shared counters do not have yet, so that a thread seldom writes to those.
///
/// The bytes stay between zero and two batches, so the shared peak can lag, but never overshoots.
#[derive(Default)]
pub(crate) struct LocalCount {
    bytes: usize,
    /// The most that has been compared with the peaks since the shared counters last heard of it.
    compared: usize,
    /// How many more blocks it counts before one is [due](Self::is_due).
    until_due: u64,
    /// With those, how many the shared counters have yet to hear of.
    unsettled: u64,
}

impl LocalCount {
    /// The batch for blocks of slabs.
    pub(crate) const BATCH: usize = 256 << 10;

    /// The slow path then costs a call about one instruction. At 100 calls a second, it comes every 10 s.
    const PERIOD: u64 = 1024;

    /// Whether the next block is to take the slow path, which looks at the clock.
    #[inline(always)]
    pub(crate) fn is_due(&self) -> bool {
        self.until_due == 0
    }

    /// Counts a block of `bytes`, unless it is due or the shared counters would have to hear of it.
    #[inline(always)]
    pub(crate) fn try_add(&mut self, bytes: usize) -> bool {
        let fits = self.bytes + bytes <= 2 * Self::BATCH && !self.is_due();
        if fits {
            self.bytes += bytes;
            self.until_due -= 1;
        }
        fits
    }

    /// Subtracts `bytes`, on the same condition.
    #[inline(always)]
    pub(crate) fn try_subtract(&mut self, bytes: usize) -> bool {
        self.bytes.checked_sub(bytes).map(|rest| self.bytes = rest).is_some()
    }

    /// Counts a block of `bytes`, and publishes a new peak.
    #[inline(always)]
    pub(crate) fn add(&mut self, bytes: usize, batch: usize, account: &Account) {
        if self.is_due() {
            self.until_due = Self::PERIOD;
            self.unsettled += Self::PERIOD;
        }
        self.until_due -= 1;
        self.grow(bytes, batch, account);
    }

    /// The same for more bytes of a block that has been counted.
    #[inline(always)]
    pub(crate) fn grow(&mut self, bytes: usize, batch: usize, account: &Account) {
        self.bytes += bytes;
        if self.bytes > self.compared {
            self.compare(batch, account);
        }
    }

    /// Reads the shared counters, which other threads may be writing.
    #[inline(never)]
    fn compare(&mut self, batch: usize, account: &Account) {
        self.compared = self.bytes;
        let is_peak = |used: &Gauge| used.now() + self.bytes as isize > used.peak() as isize;
        if account.both().iter().any(|counters| is_peak(&counters.used)) {
            self.publish(account);
        } else {
            self.rebalance(batch, account);
        }
    }

    #[inline]
    pub(crate) fn subtract(&mut self, bytes: usize, batch: usize, account: &Account) {
        // Below zero wraps around to above the bound.
        self.bytes = self.bytes.wrapping_sub(bytes);
        self.rebalance(batch, account);
    }

    #[inline]
    fn rebalance(&mut self, batch: usize, account: &Account) {
        if self.bytes > 2 * batch {
            self.publish_all_but(batch, account);
        }
    }

    pub(crate) fn publish(&mut self, account: &Account) {
        self.publish_all_but(0, account);
        self.settle(account);
    }

    /// Publishes the count of allocations, and returns the bytes that are unpublished.
    pub(crate) fn settle(&mut self, account: &Account) -> usize {
        if self.unsettled > self.until_due {
            account.add_allocations(self.unsettled - self.until_due);
            self.unsettled = self.until_due;
        }
        self.bytes
    }

    #[cold]
    fn publish_all_but(&mut self, rest: usize, account: &Account) {
        account.add_used(self.bytes.wrapping_sub(rest) as isize);
        (self.bytes, self.compared) = (rest, 0);
    }

    pub(crate) fn unpublished(&self) -> usize {
        self.bytes
    }
}
