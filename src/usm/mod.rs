//! Unified Runtime's pool layer for unified shared memory, over any provider.
//!
//! ```
//! use subpool::usm::{UsmContext, UsmKey, UsmSettings};
//! use subpool::{providers::Host, strategies::Bucket};
//!
//! let usm = UsmContext::<Bucket, _>::new(UsmSettings::default(), |_key| Ok(Host::new()))?;
//! let pool = usm.pool_builder().max_size(1 << 30).build()?;
//!
//! let block = pool.allocate(&UsmKey::host(), 100, 8)?;
//! assert_eq!(block.size(), 256);
//! assert_eq!(usm.registry().lookup(block.as_ptr()).unwrap().manager_id(), pool.id());
//! # Ok::<(), subpool::Error>(())
//! ```

mod key;
mod parse;
mod settings;
mod trace;

use std::fmt;
use std::sync::Arc;

use hashbrown::HashMap;

pub use key::{UsmKey, UsmKind};
pub use settings::{Trace, UsmLimits, UsmSettings};

use crate::strategies::{
    Arena, ArenaConfig, Bucket, BucketConfig, Buddy, BuddyConfig, Direct, DirectConfig,
};
use crate::sync::Mutex;
use crate::{
    Builder, CacheLimit, DeviceId, Error, PoolManager, Provider, Registry, Strategy, SubPool,
};

/// A pool that serves every device and memory type of a context.
pub type UsmPool<S, P> = PoolManager<UsmKey, S, P>;

/// A strategy that can follow Unified Runtime's settings.
pub trait UsmStrategy: Strategy {
    /// The strategy's settings for one kind of memory. No two blocks may share a unit of the
    /// smallest class. The context applies the largest pooled size.
    fn usm_config(limits: &UsmLimits) -> Self::Config;
}

impl UsmStrategy for Bucket {
    fn usm_config(limits: &UsmLimits) -> BucketConfig {
        BucketConfig::default()
            .smallest_class(limits.smallest_class)
            .largest_pooled(limits.largest_pooled)
            .capacity(limits.capacity)
            .slab_size(limits.slab_size)
    }
}

impl UsmStrategy for Buddy {
    fn usm_config(limits: &UsmLimits) -> BuddyConfig {
        BuddyConfig::default().smallest_class(limits.smallest_class)
    }
}

impl UsmStrategy for Arena {
    fn usm_config(limits: &UsmLimits) -> ArenaConfig {
        ArenaConfig::default().smallest_class(limits.smallest_class)
    }
}

impl UsmStrategy for Direct {
    fn usm_config(_: &UsmLimits) -> DirectConfig {
        DirectConfig::default()
    }
}

impl UsmSettings {
    /// Gives `sub_pool` these settings' off switch, tracing and largest pooled size for `key`, for a
    /// mapping of your own. Its strategy's settings come from [`UsmStrategy::usm_config`].
    pub fn apply<S: Strategy, P: Provider>(
        &self,
        key: UsmKey,
        mut sub_pool: SubPool<S, P>,
    ) -> SubPool<S, P> {
        sub_pool.usual_largest_pooled = Some(self.limits(key.kind()).largest_pooled);
        if self.trace >= Trace::Totals {
            sub_pool.observer = Some(Arc::new(trace::Tracer::new(key, self.trace)));
        }
        if self.pooling { sub_pool } else { sub_pool.largest_pooled(0) }
    }
}

type SetUp<S, P> =
    dyn Fn(Option<DeviceId>, Builder<UsmKey, S, P>) -> Builder<UsmKey, S, P> + Send + Sync;

type Providers<P> = Arc<dyn Fn(&UsmKey, &UsmSettings) -> Result<P, Error> + Send + Sync>;

/// The pools of one context: its default pools and the user's own, in one registry and under one
/// cache limit.
pub struct UsmContext<S, P> {
    recipe: Recipe<P>,
    default_pool: UsmPool<S, P>,
    stream_pools: Mutex<HashMap<DeviceId, UsmPool<S, P>>>,
    set_up: Box<SetUp<S, P>>,
}

/// What a context makes its pools from.
struct Recipe<P> {
    settings: UsmSettings,
    registry: Registry,
    cache_limit: Option<CacheLimit>,
    providers: Providers<P>,
}

impl<S: UsmStrategy, P: Provider> UsmContext<S, P> {
    /// A context whose sub-pools get their providers from `providers`, on a key's first use.
    pub fn new(
        settings: UsmSettings,
        providers: impl Fn(&UsmKey) -> Result<P, Error> + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        Self::with_providers(settings, Arc::new(move |key, _| providers(key)))
    }

    fn with_providers(settings: UsmSettings, providers: Providers<P>) -> Result<Self, Error> {
        if settings.trace >= Trace::Totals {
            trace::print(format_args!("{settings}"));
        }
        let cache_limit = settings.cache_limit.map(CacheLimit::new);
        let recipe = Recipe { settings, registry: Registry::new(), cache_limit, providers };
        Ok(Self {
            default_pool: recipe.builder(recipe.settings.clone()).build()?,
            recipe,
            stream_pools: Mutex::default(),
            set_up: Box::new(|_, builder| builder),
        })
    }

    /// Makes the default pools anew, with the settings that `set_up` adds, such as a
    /// [log](Builder::log) for each. It gets `None` for the [default pool](Self::default_pool), and the
    /// device of a [stream pool](Self::default_stream_pool). It must not call the context.
    pub fn with_default_pools(
        self,
        set_up: impl Fn(Option<DeviceId>, Builder<UsmKey, S, P>) -> Builder<UsmKey, S, P>
        + Send
        + Sync
        + 'static,
    ) -> Result<Self, Error> {
        let default_pool = set_up(None, self.pool_builder()).build()?;
        Ok(Self { default_pool, stream_pools: Mutex::default(), set_up: Box::new(set_up), ..self })
    }

    /// The pool for requests that name none.
    pub fn default_pool(&self) -> &UsmPool<S, P> {
        &self.default_pool
    }

    /// The default pool for stream-ordered requests on `device`, as SYCL has one for each context
    /// and device. It pools every size, and has its own release threshold and counters.
    pub fn default_stream_pool(&self, device: DeviceId) -> Result<UsmPool<S, P>, Error> {
        let mut pools = self.stream_pools.lock();
        if let Some(pool) = pools.get(&device) {
            return Ok(pool.clone());
        }
        let pool =
            (self.set_up)(Some(device), self.pool_builder().largest_pooled(usize::MAX)).build()?;
        pools.insert(device, pool.clone());
        Ok(pool)
    }

    /// Starts a pool of the user's own, with the context's settings.
    pub fn pool_builder(&self) -> Builder<UsmKey, S, P> {
        self.pool_builder_with(self.settings().clone())
    }

    /// Starts a pool of the user's own, with other settings. It still shares the context's cache limit.
    pub fn pool_builder_with(&self, settings: UsmSettings) -> Builder<UsmKey, S, P> {
        self.recipe.builder(settings)
    }

    /// Tells the memory type, device and pool of any pointer of this context, and frees it.
    pub fn registry(&self) -> &Registry {
        &self.recipe.registry
    }

    /// The settings in force.
    pub fn settings(&self) -> &UsmSettings {
        &self.recipe.settings
    }
}

#[cfg(feature = "level-zero")]
impl<S: UsmStrategy> UsmContext<S, crate::providers::LevelZero> {
    /// The pools of a Level Zero context, with the settings' residency.
    pub fn level_zero(
        settings: UsmSettings,
        context: crate::providers::level_zero::Context,
    ) -> Result<Self, Error> {
        let providers = move |key: &UsmKey, settings: &UsmSettings| {
            let provider = context.provider(key.memory_type(), key.device())?;
            Ok(provider.with_residency(settings.residency(key.memory_type())))
        };
        Self::with_providers(settings, Arc::new(providers))
    }
}

impl<P: Provider> Recipe<P> {
    fn builder<S: UsmStrategy>(&self, settings: UsmSettings) -> Builder<UsmKey, S, P> {
        let providers = self.providers.clone();
        let builder = UsmPool::builder(move |key| {
            let config = S::usm_config(settings.limits(key.kind()));
            Ok(settings.apply(*key, SubPool::with(config, providers(key, &settings)?)))
        });
        self.cache_limit
            .iter()
            .cloned()
            .fold(builder.registry(&self.registry), Builder::cache_limit)
    }
}

impl<S, P> fmt::Debug for UsmContext<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UsmContext")
            .field("settings", &self.recipe.settings)
            .finish_non_exhaustive()
    }
}
