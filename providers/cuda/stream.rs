//! CUDA streams, with pooled events for fences.

use std::ffi::c_void;

use super::context::Context;
use super::driver::{self, Handle, output};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind, Fence, Stream};

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD: usize = 2;

/// A CUDA stream. To capture it into a graph, first call [`capture`](crate::PrivatePool::capture).
#[derive(Debug)]
pub struct CudaStream {
    context: Context,
    pub(super) handle: Handle,
    is_owned: bool,
}

impl CudaStream {
    /// Creates a stream that does not synchronise with the default one.
    pub fn new(context: &Context) -> Result<Self, Error> {
        let handle = context.0.enter(|driver| {
            // SAFETY: the pointer is to a handle.
            output(|stream| unsafe { driver.cuStreamCreate(stream, driver::STREAM_NON_BLOCKING) })
        })?;
        Ok(Self { context: context.clone(), handle, is_owned: true })
    }

    /// A stream of the adapter's own, which is never destroyed here. Null is the default stream.
    /// The per-thread default stream is refused, as it is another stream on each thread.
    ///
    /// # Safety
    ///
    /// `stream` is a `CUstream` of `context` that outlives this value.
    pub unsafe fn wrap(context: &Context, stream: *mut c_void) -> Result<Self, Error> {
        if stream.addr() == PER_THREAD {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the per-thread default stream is not one stream",
            ));
        }
        Ok(Self { context: context.clone(), handle: Handle(stream), is_owned: false })
    }

    /// The `CUstream`.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.0
    }

    /// Whether the stream's work is going into a graph instead of running.
    pub fn is_capturing(&self) -> Result<bool, Error> {
        let status = self.context.0.enter(|driver| {
            // SAFETY: the stream is valid, and the pointer is to an integer.
            output(|status| unsafe { driver.cuStreamIsCapturing(self.handle, status) })
        })?;
        Ok(status != 0)
    }

    /// An event that is recorded then never completes, and a wait would ruin the capture.
    fn check_not_capturing(&self) -> Result<(), Error> {
        if self.is_capturing()? { Err(being_captured()) } else { Ok(()) }
    }
}

fn being_captured() -> Error {
    Error::new(ErrorKind::Unsupported, "the stream is being captured into a graph")
}

// SAFETY: a CUDA stream runs in order. An event completes after the work before it, and outlives
// its stream. A wait takes the event's state at the time of the call.
unsafe impl Stream for CudaStream {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        self.check_not_capturing()?;
        let spare = lock(&self.context.0.spare_events).pop();
        // SAFETY: the stream is valid, and the event is ours.
        let event = self.context.0.enter(|driver| unsafe {
            let create =
                || output(|event| driver.cuEventCreate(event, driver::EVENT_DISABLE_TIMING));
            let event =
                Event { context: self.context.clone(), handle: spare.map_or_else(create, Ok)? };
            driver.cuEventRecord(event.handle, self.handle).map(|()| event)
        })?;
        // Another thread may have drawn the stream into a capture meanwhile. Recording there does no
        // harm, but a query would ruin the capture, or fail if that has ended already.
        self.check_not_capturing()?;
        match event.is_complete() {
            Err(error) if driver::is_captured_event(&error) => Err(being_captured()),
            _ => Ok(Box::new(event)),
        }
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        let foreign = || Error::new(ErrorKind::Unsupported, "the fence is not a CUDA event");
        let event = fence.downcast_ref::<Event>().ok_or_else(foreign)?;
        self.check_not_capturing()?;
        // SAFETY: both are valid, and the event may be of another context.
        self.context
            .0
            .enter(|driver| unsafe { driver.cuStreamWaitEvent(self.handle, event.handle, 0) })
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the stream is ours. The driver returns at once, and lets its work finish.
            let _ =
                self.context.0.enter(|driver| unsafe { driver.cuStreamDestroy_v2(self.handle) });
        }
    }
}

struct Event {
    context: Context,
    handle: Handle,
}

// SAFETY: the answers are the driver's, for an event that has been recorded.
unsafe impl Fence for Event {
    fn is_complete(&self) -> Result<bool, Error> {
        // SAFETY: the event is valid.
        match self.context.0.enter(|driver| unsafe { driver.cuEventQuery(self.handle) }) {
            Err(error) if error.code() == Some(driver::ERROR_NOT_READY.into()) => Ok(false),
            answer => answer.map(|()| true),
        }
    }

    fn wait(&self) -> Result<(), Error> {
        // SAFETY: the event is valid.
        self.context.0.enter(|driver| unsafe { driver.cuEventSynchronize(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        lock(&self.context.0.spare_events).push(self.handle);
    }
}
