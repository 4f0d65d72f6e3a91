//! What one heap holds, and the steps that placing and freeing share.

use std::ops::Range;
use std::sync::Arc;

use super::parking::Parking;
use super::region::Regions;
use crate::backing::{Backing, CacheLimit, IdleBytes, LocalCount};
use crate::contract::span::{RegionId, Span, SpanRequest};
use crate::contract::strategy::Placer;
use crate::error::{ErrorKind, contain};
use crate::map::{LocalRecords, SpanInfo, SpanOwner, SpanRef};
use crate::order::{Ticket, Tickets, Timeline};
use crate::sync::atomic::Ordering::Relaxed;

/// The shared counters hear of used bytes in batches of this part of what the heap has reserved.
const UNPUBLISHED_SHARE: usize = 64;

/// Invariants: every span that the strategy has handed out is in its region's occupancy, and every
/// page under an open span is ready. Each pending range's stream is in `streams` until it completes.
pub(super) struct Heap {
    pub(super) strategy: Box<dyn Placer>,
    pub(super) regions: Regions,
    /// The latest ticket of each stream that may have pending frees here, by id.
    pub(super) streams: Tickets,
    /// The stream that last moved in, at the point that it had reached. It counts as busy here although
    /// it has freed nothing yet, or the streams that it has moved away from would follow it.
    pub(super) moved_in: Option<Ticket>,
    /// The bytes held from the provider and not named for release.
    pub(super) reserved: usize,
    /// The bytes of the spans that are out, but for parked ones.
    pub(super) in_use: usize,
    /// Counts the blocks that have a span to themselves.
    pub(super) used: LocalCount,
    /// The bytes that could be released, if there is a cache limit.
    pub(super) idle: Option<IdleBytes>,
    pub(super) index: usize,
    owner: SpanOwner,
    records: LocalRecords,
    pub(super) backing: Arc<Backing>,
    pub(super) parking: Parking,
}

impl Heap {
    pub(super) fn new(
        strategy: Box<dyn Placer>,
        parking: Parking,
        index: usize,
        owner: SpanOwner,
        backing: Arc<Backing>,
    ) -> Self {
        Self {
            strategy,
            regions: Regions::default(),
            streams: Tickets::new(),
            moved_in: None,
            reserved: 0,
            in_use: 0,
            used: LocalCount::default(),
            idle: backing.cache_limit().map(CacheLimit::count),
            index,
            owner,
            records: LocalRecords::default(),
            backing,
            parking,
        }
    }

    /// Whether memory goes as soon as it is idle, whatever the strategy says. That is not asked again.
    #[inline(always)]
    pub(super) fn is_retired(&self) -> bool {
        self.backing.state.is_retired()
    }

    #[inline(always)]
    pub(super) fn count_used(&mut self, bytes: usize) {
        self.used.add(bytes, self.reserved / UNPUBLISHED_SHARE, self.backing.account());
    }

    /// Counts more bytes of a block that is live already.
    pub(super) fn count_growth(&mut self, bytes: usize) {
        self.used.grow(bytes, self.reserved / UNPUBLISHED_SHARE, self.backing.account());
    }

    #[inline(always)]
    pub(super) fn count_unused(&mut self, bytes: usize) {
        self.used.subtract(bytes, self.reserved / UNPUBLISHED_SHARE, self.backing.account());
    }

    /// Whether any stream but `stream` may have pending frees here.
    #[inline(always)]
    pub(super) fn has_other_streams(&mut self, stream: Option<&Timeline>) -> bool {
        self.may_have_other_streams(stream) && self.still_has_other_streams(stream)
    }

    /// The same, but it does not look whether those have completed.
    #[inline(always)]
    pub(super) fn may_have_other_streams(&self, stream: Option<&Timeline>) -> bool {
        match &self.streams[..] {
            [] => false,
            [only] if only.is_on(stream) => false,
            _ => true,
        }
    }

    #[inline(never)]
    fn still_has_other_streams(&mut self, stream: Option<&Timeline>) -> bool {
        while let Some(other) = self.streams.iter().rposition(|ticket| !ticket.is_on(stream)) {
            if !self.streams[other].is_complete() {
                return true;
            }
            self.streams.remove(other);
        }
        false
    }

    /// The latest ticket of each stream that has pending frees here.
    pub(super) fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.streams.iter().filter(|ticket| !ticket.is_complete())
    }

    /// Makes `offsets` of `region` pending until `epoch`, ahead of the free of their span.
    #[inline(always)]
    pub(super) fn mark_pending(
        &mut self,
        region: RegionId,
        offsets: Range<usize>,
        timeline: &Arc<Timeline>,
        epoch: u64,
    ) {
        match self.streams.last_mut() {
            Some(last) if last.is_on(Some(timeline)) => last.epoch = last.epoch.max(epoch),
            _ => self.note_stream(timeline, epoch),
        }
        self.regions[region].pending.cover(offsets, timeline, epoch);
    }

    #[inline(never)]
    fn note_stream(&mut self, timeline: &Arc<Timeline>, epoch: u64) {
        let place =
            |streams: &Tickets| streams.binary_search_by_key(&timeline.id, |it| it.timeline.id);
        // Streams come and go, so those that have caught up make way before the list grows.
        if self.streams.len() == self.streams.capacity() && place(&self.streams).is_err() {
            self.streams.retain(|ticket| !ticket.is_complete());
            self.streams.reserve(self.streams.len());
        }
        match place(&self.streams) {
            Ok(index) => self.streams[index].epoch = self.streams[index].epoch.max(epoch),
            Err(index) => self.streams.insert(index, Ticket { timeline: timeline.clone(), epoch }),
        }
    }

    #[inline(always)]
    pub(super) fn occupy(&mut self, span: Span) {
        self.in_use += span.size;
        self.regions[span.region].occupy(span.range(), &mut self.idle);
    }

    #[inline(always)]
    pub(super) fn vacate(&mut self, span: Span) {
        self.in_use -= span.size;
        self.regions[span.region].vacate(span.range(), &mut self.idle);
    }

    /// Makes the record of an occupied span that has its pages. A single block is then live.
    #[inline(always)]
    pub(super) fn open(&mut self, span: Span, request: SpanRequest) -> SpanRef {
        let (map, region) = (&self.backing.map, &self.regions[span.region]);
        let cut = request.block_size.map(|size| (size, request.size / size));
        let record = self.records.take(cut.map_or(1, |(_, blocks)| blocks), &map.records);
        if cut.is_some() && self.idle.is_some() {
            record.other_size.store(region.pinned_by(&span.range()), Relaxed);
        }
        let held = &region.held;
        let (base, region) = (held.at(span.offset), (held.base, held.size()));
        map.open(
            record,
            &SpanInfo { owner: self.owner, base, region, heap: self.index, span, cut },
        );
        held.attachment.iter().for_each(|attachment| record.attach(attachment));
        self.backing.account().note_size(record.block_size());
        if cut.is_none() {
            self.count_used(span.size);
        }
        record
    }

    /// Recycles a span's record.
    #[inline(always)]
    pub(super) fn close(&mut self, record: SpanRef) -> Span {
        let span = record.span();
        record.close();
        self.records.put(record, &self.backing.map.records);
        span
    }

    /// Returns a span that is not occupied to the strategy, with the `gaps` in its pages.
    pub(super) fn give_back(&mut self, span: Span, gaps: &[Range<usize>]) {
        let free = || match gaps {
            [] => _ = self.strategy.free(&span),
            _ => self.strategy.free_unmapped(span, gaps),
        };
        self.backing.budget().note(contain(ErrorKind::Strategy, free));
    }

    /// Gives the `count` largest parked spans back to the strategy. Returns whether there were any.
    pub(super) fn unpark(&mut self, count: usize) -> bool {
        let mut unparked = 0;
        while unparked < count
            && let Some(record) = self.parking.pop_largest()
        {
            let span = self.close(record);
            self.regions[span.region].vacate(span.range(), &mut self.idle);
            self.give_back(span, &[]);
            unparked += 1;
        }
        unparked > 0
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.used.publish(self.backing.account());
        self.records.empty_into(&self.backing.map.records);
    }
}
