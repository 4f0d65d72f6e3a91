//! A backing over a simulated device, for the owners' unit tests.

use std::sync::{Arc, Weak};

use super::budget::{Budget, Settings};
use super::owner::{Backing, Source};
use crate::contract::provider::Provider;
use crate::map::{AddressMap, SpanOwner};

impl Backing {
    /// One that is in no sub-pool, and alone on its device.
    pub(crate) fn alone(provider: impl Provider, max_size: usize) -> Arc<Self> {
        let budget = Arc::new(Budget::new(Settings { max_size, ..Settings::default() }));
        let (capabilities, map) = (provider.capabilities(), Arc::new(AddressMap::new()));
        let provider =
            Source { provider: Arc::new(provider), sleeper: None, capabilities, is_private: false };
        Arc::new(Self::new(provider, map, budget, Arc::default(), Weak::<()>::new()))
    }

    /// An owner for spans that are never looked up by a user.
    pub(crate) fn nobody() -> SpanOwner {
        SpanOwner { manager: 1, pool: std::ptr::null(), label_set: std::ptr::NonNull::dangling() }
    }

    /// An open slab of `blocks` blocks of `block_size`, in a region of its own.
    pub(crate) fn lone_slab(&self, block_size: usize, blocks: usize) -> crate::map::SpanRef {
        use crate::contract::span::{RegionId, Span};

        let held = self.get_region(self.request_for(block_size * blocks, 1), 1, None).unwrap();
        let (record, span) =
            (self.map.records.take(blocks), Span::new(RegionId(0), 0, held.size()));
        let (region, cut) = ((held.base, held.size()), Some((block_size, blocks)));
        let info = crate::map::SpanInfo {
            owner: Self::nobody(),
            base: held.base,
            region,
            heap: 0,
            span,
            cut,
        };
        self.map.open(record, &info);
        record
    }
}
