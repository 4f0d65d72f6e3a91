//! What an adapter has asked of a pool, and what we make of it.

use std::ffi::{CStr, CString, c_int};
use std::sync::LazyLock;

use subpool::placement::PAGE;
use subpool::strategies::{ArenaConfig, BucketConfig};
use subpool::usm::{UsmKind, UsmSettings};
use subpool::{Builder, CacheLimit, Registry};
use subpool_umf::{Backend, Code, Memory, Pool};

use crate::log::Log;

pub(crate) const USUAL_NAME: &CStr = c"disjoint";
/// The disjoint pool cuts a name to this many bytes.
const LONGEST_NAME: usize = 63;

/// The adapters' pools give up idle memory for each other.
static ADAPTERS: LazyLock<Registry> = LazyLock::new(Registry::new);

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) name: CString,
    /// By default the provider's cache line.
    pub(crate) smallest_class: Option<usize>,
    pub(crate) largest_pooled: usize,
    pub(crate) slab_size: usize,
    pub(crate) capacity: usize,
    pub(crate) cache_limit: Option<CacheLimit>,
    pub(crate) trace: c_int,
}

/// The disjoint pool's.
impl Default for Settings {
    fn default() -> Self {
        Self {
            name: USUAL_NAME.into(),
            smallest_class: None,
            largest_pooled: 2 << 20,
            slab_size: 64 << 10,
            capacity: 4,
            cache_limit: None,
            trace: 0,
        }
    }
}

impl Settings {
    pub(crate) fn set_name(&mut self, name: &CStr) {
        let kept = &name.to_bytes()[..name.count_bytes().min(LONGEST_NAME)];
        self.name = CString::new(kept).unwrap_or_default();
    }

    /// `None` for a pool that is no adapter's.
    fn kind(&self) -> Option<UsmKind> {
        match self.name.to_bytes() {
            b"Host" => Some(UsmKind::Host),
            b"Device" => Some(UsmKind::Device),
            b"Shared" => Some(UsmKind::Shared),
            b"SharedReadOnly" => Some(UsmKind::ReadOnlyShared),
            _ => None,
        }
    }

    pub(crate) fn smallest_class_on(&self, backend: Backend) -> usize {
        self.smallest_class.unwrap_or_else(|| backend.cache_line())
    }

    /// An adapter passes its defaults when its limits say that pooling is off.
    pub(crate) fn largest_pooled_now(&self) -> usize {
        let is_off = || UsmSettings::from_env().is_ok_and(|users| !users.pooling);
        if self.kind().is_some() && is_off() { 0 } else { self.largest_pooled }
    }

    /// Only buckets have a capacity and a slab size, and only they have classes above a page.
    pub(crate) fn is_arena(&self) -> bool {
        let has_usual_slabs = self.kind().is_some_and(|kind| {
            let usual = *UsmSettings::default().limits(kind);
            (self.slab_size, self.capacity) == (usual.slab_size, usual.capacity)
        });
        has_usual_slabs && self.smallest_class <= Some(PAGE)
    }

    pub(crate) fn make_pool(&self, backend: Backend) -> Result<Pool, Code> {
        let (kind, class) = (self.kind(), self.smallest_class_on(backend).max(8));
        let config = match self.is_arena() {
            true => ArenaConfig::default().smallest_class(class).into(),
            false => BucketConfig::default()
                .smallest_class(class)
                .slab_size(self.slab_size)
                .capacity(self.capacity)
                .into(),
        };
        let memory = Memory {
            memory_type: kind.map(UsmKind::memory_type),
            cpu_access: false,
            largest_pooled: Some(self.largest_pooled_now()),
        };
        let set_up = |builder: Builder<_, _, _>| {
            let builder = if kind.is_some() { builder.registry(&ADAPTERS) } else { builder };
            let builder = self.cache_limit.clone().into_iter().fold(builder, Builder::cache_limit);
            Log::from_environment(kind).into_iter().fold(builder, Builder::log)
        };
        // SAFETY: no CPU access is claimed.
        unsafe { Pool::new(backend, memory, config, set_up) }
    }
}
