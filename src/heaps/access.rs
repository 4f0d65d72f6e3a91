//! What a sub-pool can ask of one heap. Each call takes the heap's lock, and releases it.

use std::marker::PhantomData;
use std::num::NonZero;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::heap::Heap;
use super::reclaim::{Named, Round};
use crate::backing::{PageMapping, Place};
use crate::contract::span::{Span, SpanRequest};
use crate::map::SpanRef;
use crate::order::{Ticket, Tickets, Timeline};
use crate::sync::{Guard, SpinLock};

/// One of a sub-pool's heaps. The records and spans that it is given are its own.
#[derive(Clone, Copy)]
pub(crate) struct HeapRef<'a> {
    /// No reference: once a free has unlocked the heap, another thread may end the sub-pool.
    heap: NonNull<SpinLock<Heap>>,
    borrows: PhantomData<&'a SpinLock<Heap>>,
}

/// What has become of a span that a stream has freed.
pub(crate) enum FreedOnStream {
    /// It is the strategy's again, and pending. This is to be released.
    Placed(Option<Box<Named>>),
    /// It was handed out over other streams' pending frees, and stays open until those complete too.
    Blocked(Tickets),
}

impl<'a> HeapRef<'a> {
    #[inline(always)]
    pub(super) fn new(heap: &'a SpinLock<Heap>) -> Self {
        Self { heap: heap.into(), borrows: PhantomData }
    }

    #[inline(always)]
    pub(super) fn lock(self) -> Guard<'a, Heap> {
        // SAFETY: it is a reference for `'a`.
        unsafe { self.heap.as_ref() }.lock()
    }

    /// Takes back a single block that was live, and was freed with no stream.
    #[inline(always)]
    pub(crate) fn free_block(self, record: SpanRef) -> Option<Box<Named>> {
        let mut heap = self.lock();
        heap.park_or_free(record).map(|named| named.in_transit(&heap.backing))
    }

    /// Takes back a single block behind `epoch` of `stream`.
    #[inline(always)]
    pub(crate) fn free_block_on(
        self,
        record: SpanRef,
        was_live: bool,
        (stream, epoch): (&Arc<Timeline>, u64),
    ) -> FreedOnStream {
        let (mut heap, span) = (self.lock(), record.span());
        if was_live {
            heap.count_unused(record.block_size());
        }
        if let Some(tickets) = heap.inherited(span, stream, epoch) {
            return FreedOnStream::Blocked(tickets);
        }
        heap.mark_pending(span.region, span.range(), stream, epoch);
        FreedOnStream::Placed(heap.free(record).map(|named| named.in_transit(&heap.backing)))
    }

    /// Takes back a span that has no live blocks.
    #[inline]
    pub(crate) fn free(self, record: SpanRef) -> Option<Box<Named>> {
        self.lock().free(record)
    }

    /// Takes back a slab, some of whose blocks `stream` has freed: each at an offset, in an epoch.
    pub(crate) fn free_pending_slab(
        self,
        slab: SpanRef,
        stream: &Arc<Timeline>,
        blocks: impl Iterator<Item = (usize, u64)>,
    ) -> Option<Box<Named>> {
        let (mut heap, span) = (self.lock(), slab.span());
        for (offset, epoch) in blocks {
            let start = span.offset + offset;
            heap.mark_pending(span.region, start..start + slab.block_size(), stream, epoch);
        }
        heap.free(slab)
    }

    /// Notes that `stream` now tries this heap first.
    pub(crate) fn move_in(self, stream: &Arc<Timeline>) {
        self.lock().moved_in = Some(Ticket::for_work_so_far(stream));
    }

    /// Names idle memory as `round` asks.
    pub(crate) fn reclaim(self, round: Round<'_>) -> Named {
        self.lock().reclaim(round)
    }

    /// The offsets within `span` that were pending when it was placed, and still are.
    pub(crate) fn pending_under(self, span: Span) -> Vec<Range<usize>> {
        self.lock().pending_under(span)
    }

    /// Opens a span whose pages have been mapped. Those that have moved there are pending until the ticket.
    pub(crate) fn open_mapped(
        self,
        (span, request): (Span, SpanRequest),
        mapping: &PageMapping,
        pending: Option<Ticket>,
    ) -> SpanRef {
        let mut heap = self.lock();
        heap.end_mapping(span.region, mapping, pending.as_ref());
        heap.open(span, request)
    }

    /// Takes back a span whose pages could not all be mapped, and names those that were.
    pub(crate) fn abort_mapping(self, span: Span, mapping: PageMapping) -> Option<Box<Named>> {
        self.lock().abort_mapping(span, mapping).boxed_unless_empty()
    }

    /// Takes back the addresses of pages that have been unmapped.
    pub(crate) fn end_unmapping(self, place: Place) -> Option<Box<Named>> {
        self.lock().end_unmapping(place)
    }

    /// Takes back pages that were named to move, and have not.
    pub(crate) fn restore_pages(self, place: Place) {
        self.lock().restore_pages(place);
    }

    /// Asks the strategy to make a single block's span `size` bytes long. If it does, returns the
    /// pages to map before [`Self::end_resize`] or [`Self::abort_resize`].
    pub(crate) fn begin_resize(self, record: SpanRef, size: usize) -> Option<PageMapping> {
        self.lock().begin_resize(record, size)
    }

    /// Makes a block fill its resized span.
    pub(crate) fn end_resize(self, record: SpanRef, mapping: PageMapping) -> Option<Box<Named>> {
        let mut heap = self.lock();
        heap.end_mapping(record.span().region, &mapping, None);
        heap.end_resize(record)
    }

    /// Gives a block's span its old size, and names the pages that were mapped for the new one.
    pub(crate) fn abort_resize(self, record: SpanRef, mapping: PageMapping) -> Option<Box<Named>> {
        self.lock().abort_resize(record, mapping).boxed_unless_empty()
    }

    /// Opens a single block where one has been before, if the strategy can and that is not taken.
    pub(crate) fn place_at(self, span: Span) -> Option<SpanRef> {
        self.lock().place_at(span)
    }

    /// Each span that is open, with its first address and whether its first block is live.
    pub(crate) fn spans(self) -> Vec<(Span, NonZero<usize>, bool)> {
        self.lock().spans()
    }
}
