//! A simulated stream whose calls loom can reorder.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use loom::sync::atomic::{AtomicBool, AtomicUsize};
use subpool::StreamHandle;
use subpool::testing::{CallKind, SimulatedFence, SimulatedStream};

/// A registered stream, and the means to steer it.
pub struct Queue {
    stream: SimulatedStream,
    driver: Arc<Driver>,
    handle: Option<StreamHandle>,
}

/// Loom only reorders calls that touch one of its objects, so every call into the driver does.
#[derive(Default)]
struct Driver {
    is_destroyed: AtomicBool,
    /// Counted and not asserted, because the pool catches a stream's panics.
    late_calls: AtomicUsize,
}

impl Driver {
    /// Returns whether the stream has been destroyed. Calls are ordered, as by a driver's lock.
    fn enter(&self) -> bool {
        self.is_destroyed.fetch_or(false, AcqRel)
    }
}

impl Queue {
    pub fn new() -> Self {
        let (stream, driver) = (SimulatedStream::new(), Arc::<Driver>::default());
        let called = driver.clone();
        stream.intercept(move |call| {
            // Fences outlive their stream.
            if called.enter() && call.kind != CallKind::Query {
                called.late_calls.fetch_add(1, AcqRel);
            }
            Ok(())
        });
        Self { handle: Some(StreamHandle::register(stream.clone())), stream, driver }
    }

    pub fn handle(&self) -> &StreamHandle {
        self.handle.as_ref().expect("the stream is not retired")
    }

    pub fn stream(&self) -> &SimulatedStream {
        self.driver.enter();
        &self.stream
    }

    pub fn submit(&self) -> SimulatedFence {
        self.driver.enter();
        self.stream.submit()
    }

    /// Holds up all that is queued from now on.
    pub fn stall(&self) {
        self.driver.enter();
        self.stream.stall();
    }

    pub fn resume(&self) {
        self.driver.enter();
        self.stream.resume();
    }

    /// Retires the stream and destroys the driver's handle, as an adapter does.
    pub fn destroy(&mut self) {
        self.handle.take().expect("the stream is not retired").retire().unwrap();
        self.driver.is_destroyed.swap(true, AcqRel);
    }

    /// How often the stream has been called since it was destroyed.
    pub fn late_calls(&self) -> usize {
        self.driver.late_calls.load(Acquire)
    }
}
