//! Blocks that have a region to themselves, and bypass the strategy.

use hashbrown::HashMap;

use crate::backing::{Backing, HeldRegion, Release};
use crate::contract::span::{RegionId, Span};
use crate::map::{SpanInfo, SpanOwner, SpanRef};

/// What such a block's record has for a heap.
pub(super) const NO_HEAP: usize = u32::MAX as usize;

#[derive(Default)]
pub(super) struct Unpooled {
    pub(super) regions: HashMap<SpanRef, HeldRegion>,
    pub(super) in_blocks: usize,
    pub(super) in_regions: usize,
}

impl Unpooled {
    /// Makes the first `size` bytes of `held` a live block.
    #[inline]
    pub(super) fn open(
        &mut self,
        held: HeldRegion,
        size: usize,
        owner: SpanOwner,
        backing: &Backing,
    ) -> SpanRef {
        let (record, span) = (backing.map.records.take(1), Span::new(RegionId(0), 0, size));
        let (base, region) = (held.at(0), (held.base, held.size()));
        backing.map.open(record, &SpanInfo { owner, base, region, heap: NO_HEAP, span, cut: None });
        held.attachment.iter().for_each(|attachment| record.attach(attachment));
        self.in_blocks += size;
        self.in_regions += held.size();
        self.regions.insert(record, held);
        backing.account().add_used(size as isize);
        record
    }

    /// Names the region of a block that no longer counts as used.
    #[inline]
    pub(super) fn close(&mut self, record: SpanRef, backing: &Backing) -> Release {
        let held = self.regions.remove(&record).expect("an unpooled block has a region");
        self.in_blocks -= record.block_size();
        self.in_regions -= held.size();
        record.close();
        backing.map.records.put(record);
        backing.budget().let_go(held.size(), 0);
        Release::Region(held, Vec::new())
    }
}
