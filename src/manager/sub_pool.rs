//! What a mapping returns.

use std::fmt;
use std::sync::Arc;

use crate::backing::{Settings, Sleeper};
use crate::contract::provider::Provider;
use crate::contract::strategy::{Placer, Strategy};
use crate::error::{Error, ErrorKind, contain};
use crate::pool::{Blueprint, Observer};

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
    /// Lowers the strategy's default for the largest pooled size.
    pub(crate) usual_largest_pooled: usize,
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
            usual_largest_pooled: usize::MAX,
            observer: None,
        }
    }

    /// Sets the [largest pooled size](crate::Builder::largest_pooled) of this sub-pool alone.
    #[must_use]
    pub fn largest_pooled(mut self, bytes: usize) -> Self {
        self.largest_pooled = Some(bytes);
        self
    }

    pub(super) fn into_blueprint(self, settings: &Settings) -> Result<Blueprint, Error> {
        let Self { config, provider, largest_pooled, usual_largest_pooled, observer } = self;
        let capabilities = provider.capabilities();
        capabilities.validate()?;
        let theirs = Sleeper::capabilities_of(&capabilities).filter(|_| settings.may_sleep);
        let theirs = theirs.unwrap_or_else(|| capabilities.clone());
        let mut plan = contain(ErrorKind::Strategy, || S::plan(&config, &theirs))??;
        let usual = Some(usual_largest_pooled).filter(|&usual| usual < plan.largest_pooled);
        let chosen_largest = largest_pooled.or(settings.largest_pooled).or(usual);
        plan.largest_pooled = chosen_largest.unwrap_or(plan.largest_pooled);
        let new_strategy = Arc::new(move || Box::new(S::new(&config, &theirs)) as Box<dyn Placer>);
        Ok(Blueprint {
            provider: Arc::new(provider),
            capabilities,
            plan,
            new_strategy,
            observer,
            chosen_largest,
            is_private: false,
        })
    }
}

impl<S: Strategy<Config: fmt::Debug>, P: fmt::Debug> fmt::Debug for SubPool<S, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SubPool")
            .field("config", &self.config)
            .field("provider", &self.provider)
            .field("largest_pooled", &self.largest_pooled)
            .finish()
    }
}
