//! The time of a replay: the log's, and what the provider's calls take.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// The time between two calls of a log that has no times. Real jobs' logs have 150 to 270 µs.
pub const PACE: Duration = Duration::from_micros(200);

pub struct Clock {
    started: Instant,
    /// With a simulated provider, no real time counts, so that a replay can be repeated.
    is_simulated: bool,
    /// Both in nanoseconds.
    of_log: AtomicU64,
    of_driver: AtomicU64,
}

impl Clock {
    pub fn new(is_simulated: bool) -> Self {
        let (of_log, of_driver) = Default::default();
        Self { started: Instant::now(), is_simulated, of_log, of_driver }
    }

    pub fn now(&self) -> Instant {
        let calls = self.driver_time().unwrap_or_else(|| self.started.elapsed());
        self.started + Duration::from_nanos(self.of_log.load(Relaxed)) + calls
    }

    #[inline]
    pub fn set(&self, of_log: Duration) {
        self.of_log.store(u64::try_from(of_log.as_nanos()).unwrap_or(u64::MAX), Relaxed);
    }

    pub fn charge(&self, cost: Duration) {
        self.of_driver.fetch_add(cost.as_nanos() as u64, Relaxed);
    }

    /// What a real driver would have taken for the simulated calls so far.
    pub fn driver_time(&self) -> Option<Duration> {
        self.is_simulated.then(|| Duration::from_nanos(self.of_driver.load(Relaxed)))
    }
}
