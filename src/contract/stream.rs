//! What a pool needs to know about a device's queues.

use std::any::Any;
use std::sync::Arc;

use crate::error::{Error, ErrorKind};

/// A queue whose work runs in the order in which it was submitted.
///
/// To order frees on a queue that counts its submitted and its finished jobs:
///
/// ```
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
/// use subpool::{Error, Fence, Stream, StreamHandle};
///
/// #[derive(Default)]
/// struct Queue { submitted: AtomicU64, finished: Arc<AtomicU64> }
///
/// struct Mark { job: u64, finished: Arc<AtomicU64> }
///
/// // SAFETY: jobs finish in order, and a mark covers all that were submitted before it.
/// unsafe impl Stream for Queue {
///     fn record(&self) -> Result<Box<dyn Fence>, Error> {
///         Ok(Box::new(Mark { job: self.submitted.load(SeqCst), finished: self.finished.clone() }))
///     }
/// }
///
/// // SAFETY: a job is counted once it has finished.
/// unsafe impl Fence for Mark {
///     fn is_complete(&self) -> Result<bool, Error> {
///         Ok(self.finished.load(SeqCst) >= self.job)
///     }
///
///     fn wait(&self) -> Result<(), Error> {
///         while !self.is_complete()? {
///             std::thread::yield_now();
///         }
///         Ok(())
///     }
/// }
///
/// StreamHandle::register(Queue::default()).synchronize()?;
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// An out-of-order queue is not a stream: free its blocks with a list of [`Fence`]s.
///
/// # Safety
///
/// - Work runs in order, so memory that earlier work has finished with is free for later work.
/// - A fence from [`record`](Self::record) completes only once all the work that was submitted
///   before the call has, and it keeps working after the stream is dropped.
/// - Submitting work and `record` synchronise with each other, as under a driver's lock.
/// - Once [`wait_for`](Self::wait_for) has returned `Ok`, no work submitted later starts before that
///   fence completes, even if the fence is dropped first. A fence that is recorded later covers the
///   wait too, even if no work lies between them.
pub unsafe trait Stream: Send + Sync + 'static {
    /// Marks the current end of the stream, without waiting for it. The fence may cover more, such
    /// as all the device's work.
    ///
    /// A stream that [records from any thread](Self::records_from_any_thread) may decline for now,
    /// with [`ErrorKind::Unsupported`]. What it has freed then stays its own, and is asked about
    /// again later. It must not decline when it is synchronised or retired.
    fn record(&self) -> Result<Box<dyn Fence>, Error>;

    /// Makes later work on this stream wait for `fence`, on the device; the caller does not wait.
    ///
    /// A fence of another driver or context gives [`ErrorKind::Unsupported`], as the default does
    /// for every fence.
    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        let _ = fence;
        Err(Error::new(ErrorKind::Unsupported, "the stream cannot wait for a fence"))
    }

    /// Whether [`record`](Self::record) may be called from any thread at any time. If not, it is
    /// only called from within calls that name this stream, and each free records a fence.
    fn records_from_any_thread(&self) -> bool {
        true
    }
}

/// A point in a device's work, such as an event.
///
/// A fence may be dropped before it completes, and its drop must not wait.
///
/// # Safety
///
/// The fence reports completion only once all the work ahead of it has finished.
pub unsafe trait Fence: Any + Send + Sync {
    /// Whether the work ahead of the fence has finished. Does not wait.
    fn is_complete(&self) -> Result<bool, Error>;

    /// Blocks until the work ahead of the fence has finished.
    fn wait(&self) -> Result<(), Error>;
}

impl dyn Fence {
    /// The fence as its own type, for [`Stream::wait_for`].
    pub fn downcast_ref<F: Fence>(&self) -> Option<&F> {
        (self as &dyn Any).downcast_ref()
    }
}

// SAFETY: every call goes unchanged to a stream that keeps the contract.
unsafe impl<S: Stream + ?Sized> Stream for Arc<S> {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        S::record(self)
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        S::wait_for(self, fence)
    }

    fn records_from_any_thread(&self) -> bool {
        S::records_from_any_thread(self)
    }
}
