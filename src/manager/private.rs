//! Private pools, for graphs that replay their addresses.

use std::fmt;
use std::num::NonZero;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

use super::handle::SubPoolHandle;
use crate::abilities::{
    Caller, Capture, Layout, Pin, Routing, layouts, private_blueprint, restore,
};
use crate::contract::provider::Provider;
use crate::error::{Error, ErrorKind};
use crate::order::StreamHandle;
use crate::pool::Blueprint;
use crate::state::Permit;
use crate::sync::{thread_id, unique_id};

/// Memory that stays mapped where it is, and that no other pool gets, for as long as a graph may
/// replay its addresses. From [`PoolManager::private_pool`](crate::PoolManager::private_pool).
///
/// Give each graph that shares the pool a clone. Once the last has gone, the memory goes back as
/// its blocks are freed. Each block is whole pages of 4 KiB, placed by best fit. If the key's idle
/// pages move, and the provider can map one twice, so do the pool's: their old addresses stay mapped.
///
/// ```
/// use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
///
/// let manager = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new()))).build()?;
/// let private = manager.private_pool(&())?;
/// let route = private.route_thread();
/// drop(manager.allocate(&(), 1 << 20, 256)?);
/// drop(route);
///
/// manager.trim(0)?;
/// assert_eq!(manager.stats().reserved, 1 << 20);
/// drop(private);
/// assert_eq!(manager.stats().reserved, 0);
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Clone)]
pub struct PrivatePool {
    own: SubPoolHandle,
    /// The sub-pool of its key, whose callers can be sent here.
    parent: SubPoolHandle,
    id: NonZero<u64>,
    pin: Pin,
    _permit: Arc<Permit>,
}

impl PrivatePool {
    pub(super) fn new(own: SubPoolHandle, parent: SubPoolHandle, permit: Permit, pin: Pin) -> Self {
        Self { own, parent, id: unique_id(), pin, _permit: Arc::new(permit) }
    }

    /// The pool as a sub-pool: to allocate in it directly, read its counters, or put it to sleep. A
    /// clone of that handle keeps its memory too.
    pub fn sub_pool(&self) -> &SubPoolHandle {
        &self.own
    }

    /// Serves here what is allocated on `stream` under the pool's key, until the route is dropped.
    pub fn route_stream(&self, stream: &StreamHandle) -> Route {
        self.route(Caller::Stream(stream.timeline.id), None)
    }

    /// Serves here what this thread allocates under the pool's key, on any stream that has no route
    /// or on none, until the route is dropped.
    pub fn route_thread(&self) -> Route {
        self.route(Caller::Thread(thread_id()), None)
    }

    /// Routes `stream` here for the capture of a graph. Call it before the driver's capture begins,
    /// and drop the route after that has ended.
    ///
    /// Meanwhile no manager calls the stream, and frees on it stay pending for everyone else. No
    /// sub-pool of this manager, or of its registry on this device, frees a region or falls asleep before
    /// the end. The stream must exist until the route is dropped, even if its handle goes first.
    ///
    /// # Errors
    ///
    /// The stream is being captured already, or its fence for the work so far fails.
    pub fn capture(&self, stream: &StreamHandle) -> Result<Route, Error> {
        let capture = Capture::begin(&self.parent.lease.pool, &stream.timeline)?;
        Ok(self.route(Caller::Stream(stream.timeline.id), Some(capture)))
    }

    fn route(&self, caller: Caller, capture: Option<Capture>) -> Route {
        // Only a forked child is refused, and its allocations say why.
        let _routing = Routing::begin(&self.parent.lease, caller, &self.own.lease).ok();
        Route { _routing, capture, _pool: self.clone() }
    }

    /// Which blocks are live now. It has none of their contents. From the first one on, no page moves.
    pub fn checkpoint(&self) -> Checkpoint {
        self.pin.set();
        Checkpoint { pool: self.id, layout: layouts(self.own.pool()).0 }
    }

    /// Makes exactly the blocks of `checkpoint` live, at their old addresses.
    ///
    /// # Errors
    ///
    /// The checkpoint is another pool's, or memory that it needs is exported or waits for a list of
    /// fences. Nothing changes then.
    ///
    /// # Safety
    ///
    /// No other call on this pool is in flight, and the blocks that go are the caller's to free. All
    /// work on this pool's memory so far, but for the blocks that stay, is ordered before any later use.
    pub unsafe fn restore(&self, checkpoint: &Checkpoint) -> Result<Restored, Error> {
        if checkpoint.pool != self.id {
            return Err(Error::new(
                ErrorKind::InvalidConfig,
                "the checkpoint is another private pool's",
            ));
        }
        // SAFETY: the caller's promise, and the checkpoint is this pool's.
        let (freed, allocated) = unsafe { restore(self.own.pool(), &checkpoint.layout) }?;
        Ok(Restored { freed, allocated })
    }
}

impl fmt::Debug for PrivatePool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivatePool").field("sub_pool", &self.own).finish_non_exhaustive()
    }
}

// A panic in a user's code never leaves a sub-pool's records half updated.
impl UnwindSafe for PrivatePool {}
impl RefUnwindSafe for PrivatePool {}

/// The settings of [`PoolManager::private_pool_with`](crate::PoolManager::private_pool_with).
#[derive(Clone, Default)]
pub struct PrivateConfig {
    provider: Option<Arc<dyn Provider>>,
    takes_regions: bool,
}

impl PrivateConfig {
    /// Where the pool's memory comes from. By default, the key's provider. If the CPU may use that one's
    /// memory, it must be allowed to use this one's.
    #[must_use]
    pub fn provider(mut self, provider: impl Provider) -> Self {
        self.provider = Some(Arc::new(provider));
        self
    }

    /// Whether to grow in place where the provider has virtual memory, as is the default. If not,
    /// each growth is a region of its own, which another library can register.
    #[must_use]
    pub fn virtual_memory(mut self, enabled: bool) -> Self {
        self.takes_regions = !enabled;
        self
    }

    pub(super) fn apply(self, of_key: &Blueprint) -> Result<(Blueprint, Pin), Error> {
        let mut blueprint = of_key.clone();
        if let Some(provider) = self.provider {
            let mut capabilities = provider.capabilities();
            capabilities.validate()?;
            // A route would take the key's collections there.
            if of_key.capabilities.cpu_access() && !capabilities.cpu_access() {
                let message =
                    "the CPU may use the key's memory, and not that of the private pool's provider";
                return Err(Error::new(ErrorKind::InvalidConfig, message));
            }
            if capabilities.is_unsafe_to_pool() {
                capabilities = capabilities.with_largest_shared_region(0);
            }
            blueprint = Blueprint { provider, capabilities, ..blueprint };
        }
        Ok(private_blueprint(blueprint, !self.takes_regions))
    }
}

impl fmt::Debug for PrivateConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivateConfig")
            .field("virtual_memory", &!self.takes_regions)
            .finish_non_exhaustive()
    }
}

/// Sends a stream or a thread to a [`PrivatePool`] until it is dropped. Of several for one caller,
/// the latest counts. While any exists, all allocations under that key take a slower path.
#[must_use = "dropping a route ends it"]
pub struct Route {
    _routing: Option<Routing>,
    capture: Option<Capture>,
    _pool: PrivatePool,
}

impl UnwindSafe for Route {}
impl RefUnwindSafe for Route {}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").field("is_capture", &self.capture.is_some()).finish_non_exhaustive()
    }
}

/// The live blocks of a private pool at one time. From [`PrivatePool::checkpoint`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pool: NonZero<u64>,
    layout: Layout,
}

/// What [`PrivatePool::restore`] has changed, each in the order of addresses.
#[derive(Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The blocks that were live, and no longer are.
    pub freed: Vec<NonNull<u8>>,
    /// The blocks that are live again, and are the caller's to free.
    pub allocated: Vec<NonNull<u8>>,
}
