//! A choice of strategy at run time.

use std::ops::Range;

use super::arena::{Arena, ArenaConfig};
use super::bucket::{Bucket, BucketConfig};
use super::buddy::{Buddy, BuddyConfig};
use super::direct::{Direct, DirectConfig};
use crate::placement::{Placement, Plan, Reclaim, Region, Span, SpanRequest};
use crate::{Capabilities, Error, Strategy};

/// Which strategy an [`AnyStrategy`] is, with its settings. [`Arena`] by default.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AnyConfig {
    /// [`Bucket`].
    Bucket(BucketConfig),
    /// [`Buddy`].
    Buddy(BuddyConfig),
    /// [`Arena`].
    Arena(ArenaConfig),
    /// [`Direct`].
    Direct(DirectConfig),
}

impl Default for AnyConfig {
    fn default() -> Self {
        Self::Arena(ArenaConfig::default())
    }
}

/// One of the library's strategies, chosen for each key by its [`AnyConfig`].
///
/// ```
/// use subpool::strategies::{AnyStrategy, BucketConfig, DirectConfig};
/// use subpool::{PoolManager, SubPool, providers::Host};
///
/// let manager = PoolManager::<bool, AnyStrategy, Host>::builder(|&pooled| {
///     let config = if pooled { BucketConfig::default().into() } else { DirectConfig::default().into() };
///     Ok(SubPool::with(config, Host::new()))
/// })
/// .build()?;
/// assert_eq!(manager.allocate(&true, 100, 8)?.size(), 128);
/// assert_eq!(manager.allocate(&false, 100, 8)?.size(), 4096);
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Debug)]
pub struct AnyStrategy(Chosen);

macro_rules! dispatch {
    ($($name:ident($config:ident)),*) => {
        #[derive(Debug)]
        enum Chosen {
            $($name(Box<$name>)),*
        }

        $(impl From<$config> for AnyConfig {
            fn from(config: $config) -> Self {
                Self::$name(config)
            }
        })*

        impl Strategy for AnyStrategy {
            type Config = AnyConfig;

            fn plan(config: &AnyConfig, provider: &Capabilities) -> Result<Plan, Error> {
                match config { $(AnyConfig::$name(config) => $name::plan(config, provider)),* }
            }

            fn new(config: &AnyConfig, provider: &Capabilities) -> Self {
                match config { $(AnyConfig::$name(config) => Self(Chosen::$name(Box::new($name::new(config, provider))))),* }
            }

            fn allocate(&mut self, request: SpanRequest) -> Placement {
                match &mut self.0 { $(Chosen::$name(inner) => inner.allocate(request)),* }
            }

            fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
                match &mut self.0 { $(Chosen::$name(inner) => inner.add_region(region, request)),* }
            }

            fn free(&mut self, span: Span) -> bool {
                match &mut self.0 { $(Chosen::$name(inner) => inner.free(span)),* }
            }

            fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]) {
                match &mut self.0 { $(Chosen::$name(inner) => inner.free_unmapped(span, gaps)),* }
            }

            fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
                match &mut self.0 { $(Chosen::$name(inner) => inner.reclaim(reclaim)),* }
            }

            fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
                match &mut self.0 { $(Chosen::$name(inner) => inner.resize(span, size)),* }
            }

            fn largest_hole(&self) -> usize {
                match &self.0 { $(Chosen::$name(inner) => inner.largest_hole()),* }
            }
        }
    };
}

dispatch!(Bucket(BucketConfig), Buddy(BuddyConfig), Arena(ArenaConfig), Direct(DirectConfig));
