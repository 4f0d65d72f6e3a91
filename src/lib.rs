#![doc = include_str!("../README.md")]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("subpool needs a 64-bit target");

// The layers, from the lowest. Each imports only from those before it.
mod error;

mod holes;

mod contract;

mod sync;

mod sanitizers;

mod state;

mod map;

mod order;

mod backing;

mod heaps;

mod deferred;

mod caches;

mod pressure;

mod pool;

mod abilities;

mod manager;

#[cfg(target_os = "linux")]
pub mod sharing;

#[path = "../providers/mod.rs"]
pub mod providers;
#[path = "../strategies/mod.rs"]
pub mod strategies;

#[cfg(feature = "testing")]
pub mod testing;
pub mod usm;

pub use abilities::Origin;
pub use backing::{CacheLimit, Contents};
pub use contract::capabilities::{Capabilities, DeviceId, MemoryType, VirtualMemory};
pub use contract::copying::Copying;
pub use contract::pages::{PageHandle, PageHandles};
pub use contract::provider::{Attachment, Provider, RegionRequest};
pub use contract::sanitizer::Sanitizer;
pub use contract::strategy::Strategy;
pub use contract::stream::{Fence, Stream};
pub use error::{Error, ErrorKind, Shortage, ShortageCause};
pub use manager::{
    Block, Builder, Checkpoint, Extent, Growable, IdleRelease, Key, Leak, Lookup, ManagerId,
    PoolAllocator, PoolManager, PrivateConfig, PrivatePool, RegionSnapshot, Registry, Report,
    Restored, Route, SubPool, SubPoolHandle, SubPoolSnapshot,
};
pub use map::Tag;
pub use order::{StreamHandle, StreamId};
pub use pool::{Idle, Stats};

/// The values that a [`Strategy`] works with, for those who write one.
pub mod placement {
    pub use crate::contract::PAGE;
    pub use crate::contract::reclaim::{Cause, Reclaim};
    pub use crate::contract::span::{Growth, Placement, Region, RegionId, Span, SpanRequest};
    pub use crate::contract::strategy::Plan;
}

/// What users may rely on, pinned so that no change breaks it by accident.
#[allow(dead_code, reason = "Rust 1.88 does not see the uses in assertions")]
mod promises {
    use static_assertions::{assert_eq_size, assert_impl_all, assert_not_impl_any};

    use super::*;

    type Manager = PoolManager<u32, strategies::Arena, std::sync::Arc<dyn Provider>>;

    assert_impl_all!(Manager: Send, Sync, Clone, std::panic::RefUnwindSafe);
    assert_impl_all!(Registry: Send, Sync, Clone);
    assert_impl_all!(SubPoolHandle: Send, Sync, Clone);
    assert_impl_all!(PoolAllocator: Send, Sync, Clone);
    assert_impl_all!(Lookup: Send, Sync, Clone);
    assert_impl_all!(CacheLimit: Send, Sync, Clone);
    assert_impl_all!(Error: Send, Sync, Clone, std::error::Error);
    assert_impl_all!(PrivateConfig: Send, Sync, Clone);
    assert_impl_all!(PrivatePool: Send, Sync, Clone);
    assert_impl_all!(Checkpoint: Send, Sync, Clone);
    assert_impl_all!(Route: Send, Sync);
    assert_impl_all!(Block: Send, Sync);
    assert_impl_all!(Growable: Send, Sync);
    assert_impl_all!(StreamHandle: Send, Sync);
    assert_impl_all!(Builder<u32, strategies::Arena, std::sync::Arc<dyn Provider>>: Send);
    assert_not_impl_any!(Block: Clone);
    assert_not_impl_any!(StreamHandle: Clone);
    assert_eq_size!(Result<(), Error>, usize);
    assert_eq_size!(Manager, [usize; 2]);
    assert_eq_size!(SubPoolHandle, PoolAllocator, [usize; 3]);
    assert_eq_size!(Option<Block>, [usize; 2]);
}

/// The manual's examples, as tests.
#[cfg(all(doctest, feature = "testing", feature = "level-zero"))]
#[doc = include_str!("../docs/adapter.md")]
#[doc = include_str!("../docs/level-zero.md")]
#[doc = include_str!("../docs/runtimes.md")]
#[doc = include_str!("../docs/settings.md")]
#[doc = include_str!("../docs/strategies.md")]
#[doc = include_str!("../docs/streams.md")]
mod manual {}
