//! From a key to its sub-pool.

use std::sync::Arc;

use subpool::providers::Host;
use subpool::providers::numa::Node;
use subpool::strategies::{
    AnyConfig, AnyStrategy, ArenaConfig, Bucket, BucketConfig, BuddyConfig, DirectConfig,
};
use subpool::usm::{UsmSettings, UsmStrategy};
use subpool::{Error, ErrorKind, MemoryType, SubPool};

use crate::arguments::{check_flags, given, invalid, required};
use crate::key::Key;
use crate::provider::Provider;

/// Best fit, with pages that move where there is virtual memory.
pub const SUBPOOL_ARENA: u32 = 0;
/// Unified Runtime's size classes and retention.
pub const SUBPOOL_BUCKET: u32 = 1;
pub const SUBPOOL_BUDDY: u32 = 2;
/// No pooling.
pub const SUBPOOL_DIRECT: u32 = 3;

/// The arena takes separate regions, even where there is virtual memory. CUDA's pinned memory is then
/// registered.
pub const SUBPOOL_POOL_REGIONS: u32 = 1;
/// The arena never moves a page.
pub const SUBPOOL_POOL_FIXED_PAGES: u32 = 2;
/// The host provider's memory can be exported, and its pages can move.
pub const SUBPOOL_POOL_SHARED_PAGES: u32 = 4;
/// The Level Zero provider offers virtual memory. The caller promises that no work on the sub-pool's
/// blocks is in flight during any call that allocates, frees or releases memory in its context.
pub const SUBPOOL_POOL_LEVEL_ZERO_PAGES: u32 = 8;
/// The host's memory, or CUDA's pinned memory, is on the NUMA node `node` where that can be arranged.
/// By default CUDA's is on the one nearest to its device.
pub const SUBPOOL_POOL_PREFER_NODE: u32 = 16;
/// The same, and where that cannot be arranged, allocation fails.
pub const SUBPOOL_POOL_REQUIRE_NODE: u32 = 32;

/// A key's sub-pool. The mapping gets it with the manager's provider and strategy filled in.
#[repr(C)]
pub struct PoolDesc {
    struct_size: usize,
    provider: *const Provider,
    /// `SUBPOOL_ARENA`, or another strategy.
    strategy: u32,
    /// `SUBPOOL_POOL_*`.
    flags: u32,
    /// No two blocks share a unit of this many bytes. By default the USM settings', or else 8. The
    /// provider's own holds if it is larger.
    smallest_class: usize,
    /// A larger request goes straight to the provider. By default the manager's, or 0 for shared memory
    /// without concurrent access.
    largest_pooled: usize,
    /// For `SUBPOOL_POOL_PREFER_NODE` and `SUBPOOL_POOL_REQUIRE_NODE`.
    node: u32,
}

pub(crate) type AnyProvider = Arc<dyn subpool::Provider>;

impl PoolDesc {
    pub(crate) fn new(provider: Option<&Provider>, strategy: u32) -> Self {
        let provider = provider.map_or(std::ptr::null(), std::ptr::from_ref);
        Self {
            struct_size: size_of::<Self>(),
            provider,
            strategy,
            flags: 0,
            smallest_class: 0,
            largest_pooled: 0,
            node: 0,
        }
    }

    /// # Safety
    ///
    /// The provider's handle is null or live.
    pub(crate) unsafe fn sub_pool(
        &self,
        key: Key,
        usm: Option<&UsmSettings>,
    ) -> Result<SubPool<AnyStrategy, AnyProvider>, Error> {
        check_flags(self.flags, 2 * SUBPOOL_POOL_REQUIRE_NODE - 1)?;
        // SAFETY: the caller's promise.
        let provider = required(unsafe { self.provider.as_ref() }, "provider")?;
        let mut sub_pool = SubPool::with(self.config(key, usm)?, self.open(provider, key, usm)?);
        if let Some(bytes) = given(self.largest_pooled) {
            sub_pool = sub_pool.largest_pooled(bytes);
        }
        Ok(match usm {
            Some(settings) => settings.apply(key.usm()?, sub_pool),
            None => sub_pool,
        })
    }

    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    fn config(&self, key: Key, usm: Option<&UsmSettings>) -> Result<AnyConfig, Error> {
        let kind = key.usm()?.kind();
        let limits = usm.map(|settings| settings.limits(kind));
        let class =
            given(self.smallest_class).or(limits.map(|limits| limits.smallest_class)).unwrap_or(8);
        Ok(match self.strategy {
            SUBPOOL_ARENA => ArenaConfig::default()
                .smallest_class(class)
                .virtual_memory(!self.has(SUBPOOL_POOL_REGIONS))
                .moving_pages(!self.has(SUBPOOL_POOL_FIXED_PAGES))
                .into(),
            SUBPOOL_BUCKET => limits
                .map_or_else(BucketConfig::default, Bucket::usm_config)
                .smallest_class(class)
                .into(),
            SUBPOOL_BUDDY => BuddyConfig::default().smallest_class(class).into(),
            SUBPOOL_DIRECT => DirectConfig::default().into(),
            other => return Err(invalid(format!("the strategy {other} is unknown"))),
        })
    }

    fn node(&self) -> Option<Node> {
        let required = self.has(SUBPOOL_POOL_REQUIRE_NODE).then_some(Node::Required(self.node));
        required.or(self.has(SUBPOOL_POOL_PREFER_NODE).then_some(Node::Preferred(self.node)))
    }

    /// The provider's memory for `key`, as the flags have it.
    pub(crate) fn open(
        &self,
        provider: &Provider,
        key: Key,
        usm: Option<&UsmSettings>,
    ) -> Result<AnyProvider, Error> {
        let memory_type = key.memory_type()?;
        let is_pinned = memory_type == MemoryType::Host;
        Ok(match provider {
            Provider::Host => {
                let host = Host::new().with_shared_pages(self.has(SUBPOOL_POOL_SHARED_PAGES));
                Arc::new(host.with_node(self.node().unwrap_or_default()))
            }
            Provider::Cuda(context) if is_pinned => {
                let pinned = context
                    .provider(memory_type)
                    .with_virtual_memory(!self.has(SUBPOOL_POOL_REGIONS));
                Arc::new(pinned.with_node(self.node().unwrap_or(context.nearest_node())))
            }
            _ if self.has(SUBPOOL_POOL_REQUIRE_NODE) => {
                let message =
                    "only the host's memory and CUDA's pinned memory can be put on a node";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            Provider::Cuda(context) => Arc::new(context.provider(memory_type)),
            Provider::LevelZero(context) => {
                let residency = usm.cloned().unwrap_or_default().residency(memory_type);
                let provider =
                    context.provider(memory_type, key.usm()?.device())?.with_residency(residency);
                // SAFETY: the flag is the caller's promise.
                Arc::new(unsafe {
                    provider.with_virtual_memory(self.has(SUBPOOL_POOL_LEVEL_ZERO_PAGES))
                })
            }
            Provider::Callbacks(callbacks) => callbacks.clone().provider(key)?,
        })
    }
}
