//! A manager's settings.

use std::any::Any;
use std::fmt;
use std::io::Write;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::family::{Family, into_tag};
use super::log::Log;
use super::pool_manager::{Key, KeyMapping, PoolManager};
use super::registry::Registry;
use super::sub_pool::SubPool;
use crate::backing::{CacheLimit, Hook, Settings};
use crate::contract::provider::Provider;
use crate::contract::strategy::Strategy;
use crate::error::{Error, Shortage};
use crate::map::Tag;

impl<K: Key, S: Strategy, P: Provider> PoolManager<K, S, P> {
    /// Starts a manager whose `mapping` says which sub-pool a key gets.
    ///
    /// The mapping runs on a key's first use, with no lock held; only callers with the same key
    /// wait for it. It may refuse a key with an error. Neither that nor a panic is remembered. It
    /// may use other keys, as long as their mappings do not in turn use this one.
    pub fn builder(
        mapping: impl Fn(&K) -> Result<SubPool<S, P>, Error> + Send + Sync + 'static,
    ) -> Builder<K, S, P> {
        Builder::new(Box::new(move |key, settings| mapping(key)?.into_blueprint(settings)))
    }
}

/// Sets up a [`PoolManager`]. From [`PoolManager::builder`].
///
/// To cap a manager at 1 GiB, and keep 64 MiB warm:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// let manager = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())))
///     .max_size(1 << 30)
///     .release_threshold(64 << 20)
///     .build()?;
/// assert!(manager.allocate(&(), 2 << 30, 64).is_err());
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Where limits conflict, the maximum size and the headroom come first, then the cache limit, then the
/// release threshold.
#[must_use]
pub struct Builder<K, S, P> {
    mapping: KeyMapping<K>,
    settings: Settings,
    registry: Option<Registry>,
    tag: Option<Tag>,
    log: Option<Box<dyn Write + Send>>,
    types: PhantomData<fn() -> (S, P)>,
}

impl<K: Key, S, P> Builder<K, S, P> {
    fn new(mapping: KeyMapping<K>) -> Self {
        Self {
            mapping,
            settings: Settings::default(),
            registry: None,
            tag: None,
            log: None,
            types: PhantomData,
        }
    }

    /// Reserved bytes, over all keys, never pass this. There is no maximum by default.
    pub fn max_size(mut self, bytes: usize) -> Self {
        self.settings.max_size = bytes;
        self
    }

    /// Leaves this many bytes of each device free, for other libraries and processes. A request that would
    /// take them is treated as one on a full device: idle memory goes back, then the
    /// [shortage callback](Self::on_shortage) is asked, and then it fails. None by default.
    ///
    /// The provider is asked for its [free memory](Provider::free_memory) when a sub-pool grows, and in
    /// [`maintain`](PoolManager::maintain). Others can take memory at any time, so it is no guarantee.
    pub fn headroom(mut self, bytes: usize) -> Self {
        self.settings.headroom = bytes;
        self
    }

    /// Keeps no more idle bytes than this: a number, or a [`CacheLimit`] that other managers share.
    /// By default the strategy alone decides.
    pub fn cache_limit(mut self, limit: impl Into<CacheLimit>) -> Self {
        self.settings.cache_limit = Some(limit.into());
        self
    }

    /// Automatic release, by the strategy or when a stream is synchronised, leaves at least this
    /// many bytes reserved. Zero by default.
    pub fn release_threshold(mut self, bytes: usize) -> Self {
        self.settings.release_threshold = bytes;
        self
    }

    /// A larger request goes straight to the provider, and its memory straight back. By default
    /// the strategy decides. This does not pool shared memory that is unsafe to pool: only
    /// [`SubPool::largest_pooled`] does.
    pub fn largest_pooled(mut self, bytes: usize) -> Self {
        self.settings.largest_pooled = Some(bytes);
        self
    }

    /// A strategy's regions are at least this large while memory is not short, for a driver that allows
    /// few allocations. By default they start small, and grow with use. `Buddy` needs a power of two, and
    /// `Bucket` has its slab size instead.
    pub fn smallest_region(mut self, bytes: usize) -> Self {
        self.settings.smallest_region = bytes;
        self
    }

    /// Whether lookup gives [the size that was asked for](crate::Lookup::requested_size). That takes
    /// eight bytes for each block, and a slower allocation. Off by default.
    pub fn requested_sizes(mut self, wanted: bool) -> Self {
        self.settings.requested_sizes = wanted;
        self
    }

    /// Whether a program that runs under AddressSanitizer, Valgrind or the provider's
    /// [sanitizer](Provider::sanitizer) tells that of each block, so that it reports overflows and uses after
    /// free. Blocks then have a red zone, which counts as used, and calls leave the fast path. On by default;
    /// it costs nothing without such a tool.
    pub fn sanitizers(mut self, wanted: bool) -> Self {
        self.settings.sanitizers = wanted;
        self
    }

    /// Whether each block has a backtrace, and can have a [name](PoolManager::name_block), for the report of
    /// [`close`](PoolManager::close). An allocation then takes microseconds. Off by default.
    pub fn origins(mut self, wanted: bool) -> Self {
        self.settings.origins = wanted;
        self
    }

    /// Whether newly reserved memory is zeroed. Reused memory is not. Off by default.
    pub fn zeroed(mut self, zeroed: bool) -> Self {
        self.settings.zeroed = zeroed;
        self
    }

    /// Whether a stream may be made to wait for another, on the device, just so that the pool need
    /// not grow. Off by default: then it waits only where the request would otherwise fail.
    pub fn device_waits(mut self, allowed: bool) -> Self {
        self.settings.device_waits = allowed;
        self
    }

    /// How long a request that would otherwise fail waits for pending frees to complete. One second
    /// by default.
    pub fn pending_timeout(mut self, timeout: Duration) -> Self {
        self.settings.pending_timeout = timeout;
        self
    }

    /// Whether sub-pools can [sleep](crate::SubPoolHandle::sleep), where their providers have virtual
    /// memory. Their regions are then whole pages of that. Off by default.
    pub fn may_sleep(mut self, allowed: bool) -> Self {
        self.settings.may_sleep = allowed;
        self
    }

    /// Calls `callback` with the key of a request that is about to fail for lack of memory, and
    /// tries again for as long as it returns `true`.
    ///
    /// No lock is held, so it may free blocks, and allocate under other keys. An allocation of its
    /// own that fails does not call it again, and a panic passes to the caller. The manager keeps it
    /// alive, so it should reach the manager by handles that it can drop, or through a `Weak`.
    pub fn on_shortage(
        mut self,
        callback: impl Fn(&K, &Shortage) -> bool + Send + Sync + 'static,
    ) -> Self {
        let typed = move |key: &dyn Any, shortage: &Shortage| {
            key.downcast_ref().is_some_and(|key| callback(key, shortage))
        };
        self.settings.on_shortage = Some(Hook(Arc::new(typed)));
        self
    }

    /// Gives strategies this clock in place of the system's, so that a test or a replay decides when
    /// memory decays. It is read under a lock, and must not go back.
    #[cfg(feature = "testing")]
    pub fn clock(mut self, now: impl Fn() -> std::time::Instant + Send + Sync + 'static) -> Self {
        self.settings.clock = Some(Hook(Arc::new(now)));
        self
    }

    /// Joins a registry. By default a manager has one of its own.
    pub fn registry(mut self, registry: &Registry) -> Self {
        self.registry = Some(registry.clone());
        self
    }

    /// Sets the value that lookup reports for every block of this manager.
    ///
    /// The manager keeps it alive, so point to an object that owns the manager with a `Weak`.
    pub fn tag(mut self, tag: impl Any + Send + Sync) -> Self {
        self.tag = Some(into_tag(tag));
        self
    }

    /// Writes every call to `writer`, in a CSV that extends RMM's, for `subpool replay` and `subpool tune`.
    ///
    /// Calls then leave the fast path. The log is buffered, and flushed by
    /// [`maintain`](PoolManager::maintain), [`close`](PoolManager::close) and the drop of the manager
    /// and its handles, even if blocks are still live.
    pub fn log(mut self, writer: impl Write + Send + 'static) -> Self {
        self.log = Some(Box::new(writer));
        self
    }

    /// Makes the manager. It has no sub-pool, and reserves nothing, until a key is used.
    pub fn build(self) -> Result<PoolManager<K, S, P>, Error> {
        Settings::check_max_size(self.settings.max_size)?;
        crate::sync::run_errands();
        let log = self.log.map(|writer| Arc::new(Log::new(writer, &self.settings)));
        let (family, registry) =
            (Family::new(self.settings, self.tag), self.registry.unwrap_or_default());
        Ok(PoolManager::new(family, registry, self.mapping, log))
    }
}

impl<K, S, P> fmt::Debug for Builder<K, S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("settings", &self.settings).finish_non_exhaustive()
    }
}
