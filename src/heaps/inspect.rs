//! Looking into the heaps, for counters, snapshots and invariant checks.

use std::num::NonZero;
use std::ops::Range;

use super::heap::Heap;
use super::owner::Heaps;
use super::region::HeapRegion;
use crate::contract::span::Span;
use crate::error::{ErrorKind, contain};
use crate::map::SpanRef;

/// One region as it is now, in addresses.
pub(crate) struct RegionSurvey {
    pub(crate) base: usize,
    pub(crate) size: usize,
    /// The start and size of each run of bytes that has memory behind it.
    pub(crate) backed: Vec<(usize, usize)>,
    /// The start and size of each live block, in order.
    pub(crate) blocks: Vec<(usize, usize)>,
    pub(crate) is_growable: bool,
}

/// Where the bytes of the heaps are.
#[derive(Default)]
pub(crate) struct HeapBytes {
    /// In spans that are out, and in unpooled blocks.
    pub(crate) in_spans: usize,
    /// In holes and parked spans, and behind unpooled blocks.
    pub(crate) outside_spans: usize,
    /// The part of those that is pending.
    pub(crate) pending: usize,
    /// Used bytes that the shared counters do not have.
    pub(crate) unpublished: usize,
    pub(crate) largest_hole: usize,
}

#[cfg(feature = "testing")]
impl HeapBytes {
    pub(crate) fn reserved(&self) -> usize {
        self.in_spans + self.outside_spans
    }
}

fn live_blocks(span: SpanRef) -> impl Iterator<Item = (usize, usize)> {
    let live = span.blocks().filter(|block| block.is_live());
    live.map(move |block| (block.ptr().addr().get(), span.block_size()))
}

impl HeapRegion {
    /// The offsets that have memory behind them.
    fn backed(&self) -> Vec<Range<usize>> {
        let whole = self.whole();
        self.pages.as_ref().map_or(vec![whole.clone()], |pages| pages.runs(&whole, true).to_vec())
    }
}

impl Heap {
    fn largest_hole(&self) -> usize {
        let in_strategy = contain(ErrorKind::Strategy, || self.strategy.largest_hole());
        in_strategy.unwrap_or(0).max(self.parking.largest())
    }

    pub(super) fn pending_under(&self, span: Span) -> Vec<Range<usize>> {
        let entries = self.regions[span.region].pending.overlapping(span.range());
        let pending = entries.filter(|(_, ticket)| !ticket.is_complete());
        pending
            .map(|(range, _)| range.start.saturating_sub(span.offset)..range.end - span.offset)
            .collect()
    }

    fn survey(&self, region: &HeapRegion) -> RegionSurvey {
        let address = |offset| region.held.at(offset).addr().get();
        let (base, size) = (region.held.base.addr().get(), region.held.size());
        let backed = match region.held.is_virtual {
            true => region.backed().iter().map(|run| (address(run.start), run.len())).collect(),
            false => vec![(base, size)],
        };
        let mut blocks: Vec<_> = self.records_in(region).flat_map(live_blocks).collect();
        if region.is_held {
            let committed = region.occupancy.within(region.whole());
            blocks.extend(committed.map(|part| (address(part.start), part.len())));
            blocks.reverse();
        }
        RegionSurvey { base, size, backed, blocks, is_growable: region.is_held }
    }

    /// In the order of their addresses. A span whose pages are coming or going has no record.
    fn records_in(&self, region: &HeapRegion) -> impl Iterator<Item = SpanRef> {
        let spans: Vec<_> = region.occupancy.within(region.whole()).collect();
        let record =
            |span: Range<usize>| self.backing.map.span_at(region.held.at(span.start).addr().get());
        spans.into_iter().rev().filter_map(record)
    }

    pub(super) fn spans(&self) -> Vec<(Span, NonZero<usize>, bool)> {
        let records = self.regions.iter().flat_map(|region| self.records_in(region));
        records
            .map(|record| {
                (record.span(), record.first_block().ptr().addr(), record.first_block().is_live())
            })
            .collect()
    }

    /// Counts the heap's bytes afresh, and compares them with what it has kept count of.
    #[cfg(feature = "testing")]
    fn check_invariants(&self) -> Result<(), String> {
        let (mut reserved, mut in_spans, mut releasable) = (0, 0, 0);
        for region in self.regions.iter() {
            let spans: Vec<_> = region.occupancy.within(region.whole()).collect();
            if spans.len() != region.spans {
                return Err(format!("a region has {} spans, not {}", spans.len(), region.spans));
            }
            in_spans +=
                spans.iter().filter(|span| region.is_ready(span)).map(Range::len).sum::<usize>();
            reserved += region.held.bytes();
            let Some(pages) = &region.pages else {
                releasable += if spans.is_empty() { region.held.size() } else { 0 };
                continue;
            };
            let offsets =
                region.backed().into_iter().flat_map(|run| run.step_by(pages.page_size()));
            for handle in offsets.map(|offset| pages.handle_at(offset)) {
                reserved += pages.page_size();
                releasable +=
                    if region.occupancy.is_vacant(&handle) { pages.page_size() } else { 0 };
            }
        }
        let counted = (reserved, in_spans, self.idle.as_ref().map(|_| releasable));
        let idle = self.idle.as_ref().map(|idle| idle.bytes());
        let kept = (self.reserved, self.in_use + self.parking.bytes(), idle);
        (counted == kept).then_some(()).ok_or_else(|| {
            format!("a heap's reserved, placed and idle bytes are {counted:?}, not {kept:?}")
        })
    }
}

impl Heaps {
    pub(crate) fn bytes(&self) -> HeapBytes {
        let mut bytes = HeapBytes::default();
        for mut heap in self.iter().map(|heap| heap.lock()) {
            bytes.largest_hole = bytes.largest_hole.max(heap.largest_hole());
            bytes.in_spans += heap.in_use;
            // A span counts as out while its pages are being mapped.
            bytes.outside_spans += heap.reserved.saturating_sub(heap.in_use);
            bytes.unpublished += heap.used.settle(self.backing.account());
            if heap.tickets().next().is_some() {
                bytes.pending += heap.regions.iter().map(HeapRegion::pending_bytes).sum::<usize>();
            }
        }
        let unpooled = self.unpooled.lock();
        bytes.in_spans += unpooled.in_spans;
        bytes.outside_spans += unpooled.in_regions - unpooled.in_spans;
        bytes
    }

    /// Every region, by address.
    pub(crate) fn survey(&self) -> Vec<RegionSurvey> {
        let mut regions = Vec::new();
        for heap in self.iter().map(|heap| heap.lock()) {
            regions.extend(heap.regions.iter().map(|region| heap.survey(region)));
        }
        regions.extend(self.unpooled.lock().regions.iter().map(|(&span, held)| {
            let (base, size) = (held.base.addr().get(), held.size());
            RegionSurvey {
                base,
                size,
                backed: vec![(base, size)],
                blocks: live_blocks(span).collect(),
                is_growable: false,
            }
        }));
        regions.sort_unstable_by_key(|region| region.base);
        regions
    }

    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self) -> Result<(), String> {
        self.iter().try_for_each(|heap| heap.lock().check_invariants())
    }
}
