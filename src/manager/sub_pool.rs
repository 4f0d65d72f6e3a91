//! What a mapping returns.

use std::fmt;
use std::sync::Arc;

use crate::backing::{Settings, capabilities_in_pages};
use crate::contract::capabilities::check_smallest_class;
use crate::contract::provider::Provider;
use crate::contract::strategy::{Placer, Strategy};
use crate::error::{Error, ErrorKind, contain};
use crate::pool::{Blueprint, Observer};
use crate::sanitizers;

/// The description of a sub-pool: a provider, and the settings of the strategy.
///
/// To send large blocks of one key straight to the driver:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// let manager = PoolManager::<&str, Arena, _>::builder(|&key| {
///     let pool = SubPool::new(Host::new());
///     Ok(if key == "staging" { pool.largest_pooled(1 << 20) } else { pool })
/// })
/// .build()?;
///
/// drop(manager.allocate(&"staging", 8 << 20, 64)?);
/// assert_eq!(manager.stats().reserved, 0);
/// # Ok::<(), subpool::Error>(())
/// ```
pub struct SubPool<S: Strategy, P> {
    config: S::Config,
    provider: P,
    largest_pooled: Option<usize>,
    smallest_class: usize,
    /// What Unified Runtime's settings give as the largest pooled size of this kind of memory.
    pub(crate) usual_largest_pooled: Option<usize>,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

impl<S: Strategy, P: Provider> SubPool<S, P> {
    /// A sub-pool over `provider`, with the strategy's default settings.
    pub fn new(provider: P) -> Self {
        Self::with(S::Config::default(), provider)
    }

    /// A sub-pool over `provider`, with these settings.
    pub fn with(config: S::Config, provider: P) -> Self {
        Self {
            config,
            provider,
            largest_pooled: None,
            smallest_class: 1,
            usual_largest_pooled: None,
            observer: None,
        }
    }

    /// Sets the [largest pooled size](crate::Builder::largest_pooled) of this sub-pool alone.
    ///
    /// Shared memory that lacks [concurrent access](crate::Capabilities::with_concurrent_access)
    /// is pooled only if this says so. The CPU must then keep off all the sub-pool's blocks while a
    /// kernel uses any.
    #[must_use]
    pub fn largest_pooled(mut self, bytes: usize) -> Self {
        self.largest_pooled = Some(bytes);
        self
    }

    /// No two blocks share a unit of this many bytes, whatever the strategy: a power of two up to
    /// 4 KiB. The [provider's](crate::Capabilities::with_smallest_class) holds if it is larger.
    #[must_use]
    pub fn smallest_class(mut self, bytes: usize) -> Self {
        self.smallest_class = bytes;
        self
    }

    pub(super) fn into_blueprint(self, settings: &Settings) -> Result<Blueprint, Error> {
        let Self {
            config,
            provider,
            largest_pooled,
            smallest_class,
            usual_largest_pooled,
            observer,
        } = self;
        let mut capabilities = provider.capabilities();
        capabilities.validate()?;
        check_smallest_class(smallest_class)?;
        let in_pages = capabilities_in_pages(&capabilities).filter(|_| settings.may_sleep);
        let of_host = || capabilities.cpu_access().then(sanitizers::of_host)?;
        let sanitizer = settings.sanitizers.then(|| provider.sanitizer().or_else(of_host));
        let sanitizer = sanitizer.flatten().filter(|tool| tool.sees_pages() || in_pages.is_none());
        let mut theirs = in_pages.unwrap_or_else(|| capabilities.clone());
        if sanitizer.is_some_and(|tool| !tool.sees_pages()) {
            theirs = theirs.with_virtual_memory(None);
        }
        let mut plan = contain(ErrorKind::Strategy, || S::plan(&config, &theirs))??;

        let unit = smallest_class.max(capabilities.smallest_class());
        let largest_region = capabilities.largest_shared_region();
        plan.classes.retain(|&(block, slab)| block.is_multiple_of(unit) && slab <= largest_region);

        let usual = usual_largest_pooled.filter(|&usual| usual < plan.largest_pooled);
        let mut chosen_largest = largest_pooled.or(settings.largest_pooled).or(usual);
        // Only a setting that names this memory may put its blocks in one region.
        if capabilities.is_unsafe_to_pool()
            && largest_pooled.or(usual_largest_pooled).unwrap_or(0) == 0
        {
            chosen_largest = Some(0);
            capabilities = capabilities.with_largest_shared_region(0);
        }
        plan.largest_pooled = chosen_largest.unwrap_or(plan.largest_pooled);
        let new_strategy = Arc::new(move || Box::new(S::new(&config, &theirs)) as Box<dyn Placer>);
        Ok(Blueprint {
            sanitizer,
            provider: Arc::new(provider),
            capabilities,
            plan,
            new_strategy,
            observer,
            chosen_largest,
        })
    }
}

impl<S: Strategy<Config: fmt::Debug>, P: fmt::Debug> fmt::Debug for SubPool<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubPool")
            .field("config", &self.config)
            .field("provider", &self.provider)
            .field("largest_pooled", &self.largest_pooled)
            .field("smallest_class", &self.smallest_class)
            .finish()
    }
}
