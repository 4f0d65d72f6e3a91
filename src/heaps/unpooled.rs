//! Spans that have a region to themselves, and bypass the strategy: large blocks, and slabs where
//! memory is too short for anything that the strategy asks for.

use hashbrown::HashMap;

use crate::backing::{Backing, ProviderRegion, Release};
use crate::contract::span::{RegionId, Span};
use crate::map::{SpanInfo, SpanOwner, SpanRef};
use crate::sync::atomic::Ordering::Relaxed;

/// What such a span's record has for a heap.
pub(super) const NO_HEAP: usize = u32::MAX as usize;

#[derive(Default)]
pub(super) struct Unpooled {
    pub(super) regions: HashMap<SpanRef, ProviderRegion>,
    pub(super) in_spans: usize,
    pub(super) in_regions: usize,
}

impl Unpooled {
    /// Makes the first `size` bytes of `held` a live block or, with a `block_size`, a slab.
    #[inline]
    pub(super) fn open(
        &mut self,
        held: ProviderRegion,
        (size, block_size): (usize, Option<usize>),
        owner: SpanOwner,
        backing: &Backing,
    ) -> SpanRef {
        let cut = block_size.map(|block| (block, size / block));
        let record = backing.map.records.take(cut.map_or(1, |(_, blocks)| blocks));
        let (base, region, span) =
            (held.at(0), (held.base, held.size()), Span::new(RegionId(0), 0, size));
        record.other_size.store(held.size(), Relaxed);
        backing.map.open(record, &SpanInfo { owner, base, region, heap: NO_HEAP, span, cut });
        held.attachment.iter().for_each(|attachment| record.attach(attachment));
        self.in_spans += size;
        self.in_regions += held.size();
        self.regions.insert(record, held);
        backing.account().note_size(record.block_size());
        if cut.is_none() {
            backing.account().add_allocations(1);
            backing.account().add_used(size as isize);
        }
        record
    }

    /// Names the region of a span that no longer counts as used.
    #[inline]
    pub(super) fn close(&mut self, record: SpanRef, backing: &Backing) -> Release {
        let held = self.regions.remove(&record).expect("an unpooled span has a region");
        self.in_spans -= record.span_size();
        self.in_regions -= held.size();
        record.close();
        backing.map.records.put(record);
        backing.budget().let_go(held.size(), 0);
        Release::Region(held)
    }
}
