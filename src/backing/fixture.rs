//! A backing over a simulated device, for the owners' unit tests.

use std::sync::{Arc, Weak};

use super::budget::{Budget, Settings};
use super::group::{Among, Groups, Member, Usage};
use super::owner::{Backing, Commons, Source};
use crate::contract::provider::Provider;
use crate::map::{AddressMap, SpanOwner};
use crate::order::Ticket;
use crate::state::{Setup, State};

struct Nobody;

impl Member for Nobody {
    fn groups(&self) -> Groups<'_> {
        unreachable!("none is ever made")
    }

    fn budget(&self) -> &Budget {
        unreachable!("none is ever made")
    }

    fn give_up(&self, _: usize, _: Option<Among>) -> (usize, Vec<Ticket>) {
        unreachable!("none is ever made")
    }

    fn usage(&self) -> Usage {
        unreachable!("none is ever made")
    }

    fn after_captures(&self) {}
}

impl Backing {
    /// One that is in no sub-pool, and alone on its device.
    pub(crate) fn alone(provider: impl Provider, max_size: usize) -> Arc<Self> {
        let budget = Arc::new(Budget::new(Settings { max_size, ..Settings::default() }));
        let (capabilities, map) = (provider.capabilities(), AddressMap::new());
        let provider = Arc::new(provider);
        let source = Source { provider, capabilities, sanitizer: None, keeps_memory: false };
        let commons = Commons { map, budget, groups: Default::default() };
        Arc::new(Self::new(source, commons, State::new(Setup::default()), Weak::<Nobody>::new()))
    }

    /// An owner for spans that are never looked up by a user.
    pub(crate) fn nobody() -> SpanOwner {
        SpanOwner { manager: 1, pool: std::ptr::null(), label_set: std::ptr::NonNull::dangling() }
    }

    /// An open slab of `blocks` blocks of `block_size`, in a region of its own.
    pub(crate) fn lone_slab(&self, block_size: usize, blocks: usize) -> crate::map::SpanRef {
        use crate::contract::span::{RegionId, Span};

        let held =
            self.get_region(self.request_for(block_size * blocks, 1), (1, false), None).unwrap();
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
