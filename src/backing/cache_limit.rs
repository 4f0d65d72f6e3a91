//! A bound on idle memory that several managers can share.

use std::fmt;
use std::sync::Arc;

use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;

/// The most idle bytes that the managers given this limit keep between them.
///
/// To let all contexts together keep at most 16 MiB idle:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// let limit = subpool::CacheLimit::new(16 << 20);
/// for _context in 0..2 {
///     let builder = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new())));
///     let manager = builder.cache_limit(limit.clone()).build()?;
///     drop(manager.allocate(&(), 64 << 20, 64)?);
///     assert!(manager.stats().reserved <= 16 << 20);
/// }
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Bytes are idle when they could go back to the provider: whole regions or pages with no block in
/// them. Clones are the same limit.
#[derive(Clone)]
pub struct CacheLimit(Arc<Shared>);

struct Shared {
    limit: usize,
    idle: AtomicUsize,
}

impl CacheLimit {
    /// A limit of `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self(Arc::new(Shared { limit: bytes, idle: AtomicUsize::new(0) }))
    }

    /// The limit, in bytes.
    pub fn bytes(&self) -> usize {
        self.0.limit
    }

    /// A count of idle bytes that is zero so far, and may pass the limit.
    pub(crate) fn count(&self) -> IdleBytes {
        IdleBytes { limit: self.clone(), bytes: 0 }
    }

    /// Counts `bytes` as idle if they fit.
    pub(crate) fn lease(&self, bytes: usize) -> Option<IdleBytes> {
        let fits = |idle: usize| idle.checked_add(bytes).filter(|&sum| sum <= self.0.limit);
        self.0.idle.fetch_update(Relaxed, Relaxed, fits).ok()?;
        Some(IdleBytes { limit: self.clone(), bytes })
    }
}

impl From<usize> for CacheLimit {
    fn from(bytes: usize) -> Self {
        Self::new(bytes)
    }
}

impl fmt::Debug for CacheLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CacheLimit").field(&self.0.limit).finish()
    }
}

/// Bytes that count against a limit until this is dropped.
pub(crate) struct IdleBytes {
    limit: CacheLimit,
    bytes: usize,
}

impl IdleBytes {
    pub(crate) fn add(&mut self, bytes: usize) {
        self.bytes += bytes;
        self.limit.0.idle.fetch_add(bytes, Relaxed);
    }

    pub(crate) fn subtract(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.limit.0.idle.fetch_sub(bytes, Relaxed);
    }

    #[cfg(feature = "testing")]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// By how much the limit is passed.
    pub(crate) fn excess(&self) -> usize {
        self.limit.0.idle.load(Relaxed).saturating_sub(self.limit.0.limit)
    }
}

impl Drop for IdleBytes {
    fn drop(&mut self) {
        self.limit.0.idle.fetch_sub(self.bytes, Relaxed);
    }
}
