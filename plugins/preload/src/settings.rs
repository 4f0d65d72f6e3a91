//! What an adapter has asked of a pool, and what we make of it.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;

use subpool::placement::PAGE;
use subpool::strategies::{ArenaConfig, BucketConfig};
use subpool::usm::{UsmKind, UsmSettings};
use subpool::{CacheLimit, Registry};
use subpool_umf::{Code, Params, Pool};

use crate::log::{Log, flush_at_exit};

/// The adapters' pools give up idle memory for each other.
static ADAPTERS: LazyLock<Registry> = LazyLock::new(Registry::new);

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) smallest_class: usize,
    pub(crate) largest_pooled: usize,
    pub(crate) slab_size: usize,
    pub(crate) capacity: usize,
    pub(crate) cache_limit: Option<CacheLimit>,
    /// `None` for a pool that is no adapter's.
    kind: Option<UsmKind>,
}

/// The disjoint pool's.
impl Default for Settings {
    fn default() -> Self {
        Self {
            smallest_class: 8,
            largest_pooled: 2 << 20,
            slab_size: 64 << 10,
            capacity: 4,
            cache_limit: None,
            kind: None,
        }
    }
}

impl Settings {
    pub(crate) fn set_name(&mut self, name: &CStr) {
        self.kind = match name.to_bytes() {
            b"Host" => Some(UsmKind::Host),
            b"Device" => Some(UsmKind::Device),
            b"Shared" => Some(UsmKind::Shared),
            b"SharedReadOnly" => Some(UsmKind::ReadOnlyShared),
            _ => None,
        };
    }

    /// Whether the slab size and the capacity are an adapter's defaults, and whether the largest pooled
    /// size is too. One that the user's variable repeats is the user's.
    fn defaults(&self) -> (bool, bool) {
        let Some(kind) = self.kind else { return (false, false) };
        let mut unset = UsmSettings::default();
        let usual = *unset.limits(kind);
        unset.limits_mut(kind).largest_pooled = usize::MAX;
        let users = unset.with_variables(|name| std::env::var(name).ok());
        let is_unset = users.is_ok_and(|users| users.limits(kind).largest_pooled == usize::MAX);
        let has_usual_slabs = (self.slab_size, self.capacity) == (usual.slab_size, usual.capacity);
        (has_usual_slabs, is_unset && self.largest_pooled == usual.largest_pooled)
    }

    /// # Safety
    ///
    /// As for [`Pool::new`].
    pub(crate) unsafe fn into_pool(mut self, provider: *mut c_void) -> Result<Pool, Code> {
        // An adapter passes its defaults when its limits say that pooling is off.
        if self.kind.is_some() && UsmSettings::from_env().is_ok_and(|users| !users.pooling) {
            self.largest_pooled = 0;
        }
        let (has_usual_slabs, has_usual_limit) = self.defaults();
        // Only buckets have a capacity, and only they have classes above a page.
        let is_arena = has_usual_slabs && self.smallest_class <= PAGE;
        let config = |class: usize| match is_arena {
            true => ArenaConfig::default().smallest_class(class).into(),
            false => BucketConfig::default()
                .smallest_class(class)
                .slab_size(self.slab_size)
                .capacity(self.capacity)
                .largest_pooled(self.largest_pooled)
                .into(),
        };
        let pools_all = is_arena && has_usual_limit && self.largest_pooled > 0;
        let log = Log::from_environment(self.kind);
        let has_log = log.is_some();
        let set_up = |builder: subpool::Builder<_, _, _>| {
            let builder =
                builder.largest_pooled(if pools_all { usize::MAX } else { self.largest_pooled });
            let builder = if self.kind.is_some() { builder.registry(&ADAPTERS) } else { builder };
            let builder =
                self.cache_limit.clone().into_iter().fold(builder, subpool::Builder::cache_limit);
            log.into_iter().fold(builder, subpool::Builder::log)
        };
        let params = Params::with_smallest_class(self.smallest_class.max(8));
        // SAFETY: the caller's promise, and no CPU access is claimed.
        let pool = unsafe { Pool::new(provider, params, config, set_up) }?;
        if has_log {
            flush_at_exit(pool.manager());
        }
        Ok(pool)
    }
}
