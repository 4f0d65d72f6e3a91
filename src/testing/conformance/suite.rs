//! The suite's settings.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::subject::Subject;
use super::watched::Watched;
use crate::{Builder, PoolManager, Provider, Strategy, SubPool};

/// The checks that every strategy and every provider must pass, as the library's own do.
///
/// Fixed examples cover bad input, alignment, checked frees, limits, zeroing and lifetimes. Seeded
/// random scripts, on one thread, on several, and on simulated streams, are checked against a
/// shadow model, also beside private pools, sleep, exports and a shortage callback.
/// Both sides of the provider contract are watched throughout. Zeroing can be checked only where the
/// CPU has access, or the provider [can copy](Provider::copying).
///
/// ```
/// use subpool::strategies::Buddy;
/// use subpool::testing::{Conformance, Simulated};
///
/// Conformance::<Buddy>::new(Simulated::new()).seed(7).steps(500).run();
/// ```
pub struct Conformance<S: Strategy> {
    pub(super) provider: Arc<dyn Provider>,
    config: Arc<dyn Fn() -> S::Config + Send + Sync>,
    pub(super) seed: u64,
    pub(super) steps: usize,
    budget: usize,
    /// The step in which the provider gives memory, in whichever way is coarser.
    pub(super) granule: usize,
}

impl<S: Strategy> Conformance<S> {
    /// A suite for the strategy's default settings, in which every sub-pool draws on `provider`.
    pub fn new(provider: impl Provider) -> Self {
        let capabilities = provider.capabilities();
        let page_size = capabilities.virtual_memory().map_or(0, |pages| pages.page_size());
        Self {
            granule: capabilities.granularity().max(page_size),
            provider: Arc::new(provider),
            config: Arc::new(S::Config::default),
            seed: 0,
            steps: 3000,
            budget: 64 << 20,
        }
    }

    /// Sets the strategy's settings.
    #[must_use]
    pub fn config(mut self, config: S::Config) -> Self
    where
        S::Config: Clone,
    {
        self.config = Arc::new(move || config.clone());
        self
    }

    /// Sets the seed of the random scripts. Zero by default.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Sets how many calls each random script makes. 3000 by default.
    #[must_use]
    pub fn steps(mut self, steps: usize) -> Self {
        self.steps = steps;
        self
    }

    /// Sets about how many bytes are live at once; the provider should have four times that.
    /// 64 MiB by default, and never less than 1 MiB or 32 steps of the provider's granularity.
    #[must_use]
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes;
        self
    }

    pub(super) fn live_bytes(&self) -> usize {
        self.budget.max(32 * self.granule).max(1 << 20)
    }

    pub(super) fn subject(
        &self,
        set_up: impl FnOnce(Builder<u8, S, Watched>) -> Builder<u8, S, Watched>,
    ) -> Subject<S> {
        let (provider, config, watch) =
            (self.provider.clone(), self.config.clone(), Arc::<Mutex<_>>::default());
        let page_size =
            provider.capabilities().virtual_memory().map_or(0, |pages| pages.page_size());
        let mapping = {
            let watch = watch.clone();
            move |_: &u8| {
                Ok(SubPool::with(
                    config(),
                    Watched { inner: provider.clone(), watch: watch.clone(), page_size },
                ))
            }
        };
        let builder = PoolManager::builder(mapping).pending_timeout(std::time::Duration::ZERO);
        // A red zone would change the sizes that the suite checks.
        let manager = set_up(builder.sanitizers(false)).build().expect("the manager can be built");
        Subject {
            manager,
            capabilities: self.provider.capabilities(),
            watch,
            live: Mutex::default(),
        }
    }
}

impl<S: Strategy> fmt::Debug for Conformance<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Conformance")
            .field("seed", &self.seed)
            .field("steps", &self.steps)
            .finish_non_exhaustive()
    }
}
