//! A registered stream.

use std::fmt;
use std::sync::Arc;

use super::timeline::{Event, Timeline};
use crate::contract::stream::{Fence, Stream};
use crate::error::Error;
use crate::sync::process::Maker;

/// Names a registered stream. No id is ever used twice, even if the driver reuses the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StreamId(u64);

impl StreamId {
    /// The id as a number, which is how a manager's log shows it. Never zero.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// A stream that any manager can order allocations and frees on.
///
/// To free a block that queued work still uses:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// # let queue = subpool::testing::SimulatedStream::new();
/// let stream = subpool::StreamHandle::register(queue);
/// let ptr = manager.allocate_async(&"device", 1 << 20, 256, &stream)?;
/// // Submit work on `ptr` to the queue here.
/// unsafe { manager.free_async(ptr, &stream)? };
/// stream.synchronize()?;
/// assert_eq!(manager.stats().pending, 0);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Dropping the handle [retires](Self::retire) the stream. To keep using the stream yourself,
/// register an `Arc` of it.
pub struct StreamHandle {
    pub(crate) timeline: Arc<Timeline>,
    /// `None` once it is retired.
    maker: Option<Maker>,
}

impl StreamHandle {
    /// Registers a stream. Do it once for each: two handles count as two streams.
    pub fn register(stream: impl Stream) -> Self {
        Self {
            timeline: Arc::new(Timeline::new(Some(Arc::new(stream)))),
            maker: Some(Maker::this_process()),
        }
    }

    /// The stream's id.
    pub fn id(&self) -> StreamId {
        StreamId(self.timeline.id)
    }

    /// Records a fence, as for [`free_after`](crate::PoolManager::free_after).
    pub fn record(&self) -> Result<Box<dyn Fence>, Error> {
        self.timeline.call(|stream| stream.record())
    }

    /// Blocks until the work so far is done, which completes the frees among it. Each sub-pool
    /// that the stream has used then releases idle memory, down to its manager's release threshold.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.timeline.synchronize()?;
        self.timeline.announce(Event::Synchronized)
    }

    /// Records a last fence and drops the stream, without waiting for it. The driver's own handle
    /// may be destroyed afterwards; pending frees complete when that fence does.
    ///
    /// A [capture](crate::PrivatePool::capture) keeps its stream, so during one all this happens
    /// when its route is dropped.
    pub fn retire(mut self) -> Result<(), Error> {
        self.retire_once()
    }

    fn retire_once(&mut self) -> Result<(), Error> {
        match self.maker.take() {
            None => Ok(()),
            // Work that a forked child submitted would go to its parent's queue.
            Some(maker) if maker.is_parent() => {
                std::mem::forget(self.timeline.clone());
                Ok(())
            }
            Some(_) => self.timeline.retire(),
        }
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        if crate::sync::model_is_failing() {
            return;
        }
        // A failure quarantines the memory, and the manager's `close` reports it.
        let _ = self.retire_once();
    }
}

impl fmt::Debug for StreamHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StreamHandle").field(&self.id()).finish()
    }
}
