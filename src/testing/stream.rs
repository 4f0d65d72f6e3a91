//! A stream whose work runs when a test says so.

use std::fmt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::faults::{Call, CallKind, Faults};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, Fence, Stream};

/// A stream whose work completes at once, until it is [stalled](Self::stall).
///
/// Clones are the same stream, so register one and steer with another.
#[derive(Clone, Default)]
pub struct SimulatedStream {
    queue: Arc<Queue>,
    is_thread_bound: bool,
}

#[derive(Default)]
struct Queue {
    gate: Arc<Gate>,
    /// How many items were queued, and the unfinished work of other streams that they wait for.
    tail: Mutex<(u64, Vec<Place>)>,
    recorded: AtomicUsize,
    waits: AtomicUsize,
}

/// How many of a stream's items may run.
struct Gate {
    allowed: AtomicU64,
    faults: Faults,
}

impl Default for Gate {
    fn default() -> Self {
        Self { allowed: AtomicU64::new(u64::MAX), faults: Faults::default() }
    }
}

/// An item of a stream.
#[derive(Clone)]
struct Place(Arc<Gate>, u64);

impl Place {
    fn has_run(&self) -> bool {
        self.0.allowed.load(Acquire) >= self.1
    }

    fn covers(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) && self.1 >= other.1
    }
}

/// An item of work on a [`SimulatedStream`], and the fence after it.
#[derive(Clone)]
pub struct SimulatedFence {
    own: Place,
    awaited: Vec<Place>,
}

impl SimulatedFence {
    fn places(&self) -> impl Iterator<Item = &Place> {
        self.awaited.iter().chain([&self.own])
    }

    /// Whether the work has run. Unlike [`Fence::is_complete`], it is not a call that can fail.
    pub fn is_done(&self) -> bool {
        self.places().all(Place::has_run)
    }
}

impl SimulatedStream {
    /// A stream that is running.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes it a stream that [cannot record from any thread](Stream::records_from_any_thread).
    #[must_use]
    pub fn thread_bound(mut self) -> Self {
        self.is_thread_bound = true;
        self
    }

    /// Queues an item of work.
    pub fn submit(&self) -> SimulatedFence {
        let (count, awaited) = &mut *lock(&self.queue.tail);
        *count += 1;
        awaited.retain(|place| !place.has_run());
        SimulatedFence { own: Place(self.queue.gate.clone(), *count), awaited: awaited.clone() }
    }

    /// Holds up all work and fences that are queued from now on.
    pub fn stall(&self) {
        self.queue.gate.allowed.fetch_min(lock(&self.queue.tail).0, Release);
    }

    /// Lets a stalled stream run its next item of work or fence, if it has one.
    pub fn step(&self) {
        let tail = lock(&self.queue.tail);
        let _ = self
            .queue
            .gate
            .allowed
            .fetch_update(Release, Relaxed, |allowed| (allowed < tail.0).then(|| allowed + 1));
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.queue.gate.allowed.store(u64::MAX, Release);
    }

    /// Whether work queued from now on is sure to run after `work`.
    pub fn is_after(&self, work: &SimulatedFence) -> bool {
        let awaited = &lock(&self.queue.tail).1;
        let is_passed = |place: &Place| {
            Arc::ptr_eq(&place.0, &self.queue.gate)
                || awaited.iter().any(|other| other.covers(place))
        };
        work.places().all(|place| place.has_run() || is_passed(place))
    }

    /// How many fences were recorded.
    pub fn fences_recorded(&self) -> usize {
        self.queue.recorded.load(Relaxed)
    }

    /// How often the stream was made to wait for a fence.
    pub fn waits(&self) -> usize {
        self.queue.waits.load(Relaxed)
    }

    /// As [`Simulated::intercept`](super::Simulated::intercept), for the stream and its fences.
    pub fn intercept(
        &self,
        interceptor: impl Fn(Call) -> Result<(), Error> + Send + Sync + 'static,
    ) {
        self.queue.gate.faults.intercept(interceptor);
    }

    /// As [`Simulated::fail`](super::Simulated::fail).
    pub fn fail(&self, kind: CallKind, times: usize, error: ErrorKind) {
        self.queue.gate.faults.fail(kind, times, error);
    }
}

// SAFETY: an item counts as run only once those before it, and all that they wait for, have.
unsafe impl Stream for SimulatedStream {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        self.queue.gate.faults.around(Call::new(CallKind::Record, 0, 0), || {
            self.queue.recorded.fetch_add(1, Relaxed);
            Ok(Box::new(self.submit()) as Box<dyn Fence>)
        })
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        let foreign = || Error::new(ErrorKind::Unsupported, "the fence is not a simulated one");
        let fence = fence.downcast_ref::<SimulatedFence>().ok_or_else(foreign)?;
        self.queue.gate.faults.around(Call::new(CallKind::Wait, 0, 0), || {
            self.queue.waits.fetch_add(1, Relaxed);
            let awaited = &mut lock(&self.queue.tail).1;
            for place in fence.places() {
                if !awaited.iter().any(|other| other.covers(place)) {
                    awaited.retain(|other| !place.covers(other));
                    awaited.push(place.clone());
                }
            }
            Ok(())
        })
    }

    fn records_from_any_thread(&self) -> bool {
        !self.is_thread_bound
    }
}

// SAFETY: as for the stream.
unsafe impl Fence for SimulatedFence {
    fn is_complete(&self) -> Result<bool, Error> {
        self.own.0.faults.around(Call::new(CallKind::Query, 0, 0), || Ok(self.is_done()))
    }

    fn wait(&self) -> Result<(), Error> {
        while !self.is_complete()? {
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }
}

impl fmt::Debug for SimulatedStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedStream")
            .field("fences_recorded", &self.fences_recorded())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for SimulatedFence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedFence").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
