//! Placement in a private pool: best fit in memory that never goes or moves.
//!
//! It is the core's own, whatever the manager's strategy, since restoring a layout must put a block
//! at a given place, which no strategy is asked to do.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::contract::reclaim::Reclaim;
use crate::contract::span::{Growth, Placement, Region, RegionId, Span, SpanRequest};
use crate::contract::strategy::Placer;

const SMALLEST_REGION: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct Fixed {
    is_virtual: bool,
    /// A larger region serves one block at a time.
    largest_shared: usize,
    regions: BTreeMap<RegionId, Region>,
    /// The size of each hole, by its place.
    holes: BTreeMap<(RegionId, usize), usize>,
    by_size: BTreeSet<(usize, RegionId, usize)>,
}

impl Fixed {
    /// Unless it `is_virtual`, it takes a region each time that it grows.
    pub(crate) fn new(is_virtual: bool, largest_shared: usize) -> Self {
        Self { is_virtual, largest_shared, ..Self::default() }
    }

    fn insert(&mut self, region: RegionId, hole: Range<usize>) {
        if !hole.is_empty() {
            self.holes.insert((region, hole.start), hole.len());
            self.by_size.insert((hole.len(), region, hole.start));
        }
    }

    /// Takes the hole that has `offset`, if there is one and it reaches `end`.
    fn take(&mut self, region: RegionId, offset: usize, end: usize) -> Option<Range<usize>> {
        let (&(_, start), &size) = self.holes.range((region, 0)..=(region, offset)).next_back()?;
        (end <= start + size).then(|| {
            self.holes.remove(&(region, start));
            self.by_size.remove(&(size, region, start));
            start..start + size
        })
    }
}

impl Placer for Fixed {
    fn allocate(&mut self, request: &SpanRequest) -> Placement {
        let place = |&(size, region, start): &(usize, RegionId, usize)| {
            let whole = self.regions[&region];
            let padding = whole.padding(start, request.align);
            let is_shared = whole.is_virtual || whole.size <= self.largest_shared;
            (padding + request.size <= size && (is_shared || start + padding == 0))
                .then(|| Span::new(region, start + padding, request.size))
        };
        match self.by_size.range((request.size, RegionId(0), 0)..).find_map(place) {
            Some(span) if self.allocate_at(span) => Placement::Span(span),
            _ => Placement::Grow(
                Growth::new(request.size)
                    .with_preferred(SMALLEST_REGION)
                    .with_any_size(true)
                    .with_virtual(self.is_virtual),
            ),
        }
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        self.regions.insert(region.id, region);
        self.insert(region.id, request.size..region.size);
        Span::new(region.id, 0, request.size)
    }

    fn free(&mut self, span: &Span) -> bool {
        let (region, Range { start, end }) = (span.region, span.range());
        let before = self.take(region, start, start).map_or(start, |hole| hole.start);
        let after = self.take(region, end, end + 1).map_or(end, |hole| hole.end);
        self.insert(region, before..after);
        false
    }

    fn free_unmapped(&mut self, span: Span, _: &[Range<usize>]) {
        self.free(&span);
    }

    fn reclaim(&mut self, _: &mut Reclaim<'_>) {}

    fn resize(&mut self, _: Span, _: usize) -> Option<Span> {
        None
    }

    fn allocate_at(&mut self, span: Span) -> bool {
        let Some(hole) = self.take(span.region, span.offset, span.range().end) else {
            return false;
        };
        self.insert(span.region, hole.start..span.offset);
        self.insert(span.region, span.range().end..hole.end);
        true
    }
}
