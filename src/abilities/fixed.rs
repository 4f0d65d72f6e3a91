//! Placement in a private pool: best fit in memory that never goes, at addresses that stay mapped.
//!
//! It is the library's own, whatever the manager's strategy, since restoring a layout must put a block
//! at a given place, which no strategy is asked to do.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::contract::reclaim::{Cause, Reclaim};
use crate::contract::span::{Growth, Placement, Region, Span, SpanRequest};
use crate::contract::strategy::Placer;
use crate::contract::{MAX_ALIGN, MAX_SIZE};
use crate::holes::Holes;

const SMALLEST_REGION: usize = 2 << 20;
/// Each region's offsets get numbers of their own, this far apart, so that no hole spans two regions.
const STRIDE: usize = 2 * MAX_SIZE;

/// How many holes a move looks at, beyond one for each page that it wants.
const FRUITLESS: usize = 256;

/// Once it is set, a pool's pages stay where they are: a checkpoint may want any block back.
#[derive(Clone, Default)]
pub(crate) struct Pin(Arc<AtomicBool>);

impl Pin {
    pub(crate) fn set(&self) {
        self.0.store(true, SeqCst);
    }
}

#[derive(Default)]
pub(super) struct Fixed {
    /// The provider's page, unless the pool takes a region each time that it grows.
    page: Option<usize>,
    pin: Pin,
    /// A larger region serves one block at a time.
    largest_shared: usize,
    /// By id. None ever goes.
    regions: Vec<Grown>,
    /// The holes among the offsets that have had a block, and so have memory.
    holes: Holes,
}

struct Grown {
    region: Region,
    /// No block has been beyond this offset, so pages there would be new.
    frontier: usize,
    /// Whether it serves one block at a time, and has one.
    is_taken: bool,
}

impl Grown {
    /// The number of offset zero. It is aligned as the address is.
    fn origin(&self) -> usize {
        self.region.id.index() * STRIDE + self.region.address % MAX_ALIGN
    }
}

impl Fixed {
    pub(super) fn new(page: Option<usize>, largest_shared: usize, pin: Pin) -> Self {
        Self { page, largest_shared, pin, ..Self::default() }
    }

    fn is_shared(&self, region: &Region) -> bool {
        region.is_virtual || region.size <= self.largest_shared
    }

    /// A place in memory that the pool has.
    fn reuse(&self, request: &SpanRequest) -> Option<Span> {
        let in_hole = self.holes.find(request.size, request.align).map(|number| {
            let grown = &self.regions[number / STRIDE];
            Span::new(grown.region.id, number - grown.origin(), request.size)
        });
        let is_fit = |Grown { region, is_taken, .. }: &&Grown| {
            !self.is_shared(region)
                && !is_taken
                && region.size >= request.size
                && region.padding(0, request.align) == 0
        };
        in_hole.or_else(|| {
            let whole = self.regions.iter().filter(is_fit).min_by_key(|grown| grown.region.size)?;
            Some(Span::new(whole.region.id, 0, request.size))
        })
    }

    /// The place at the end of a range of addresses that needs the fewest new bytes.
    fn extend(&self, request: &SpanRequest) -> Option<Span> {
        let place = |grown: &Grown| {
            let last = (grown.origin() + grown.frontier).checked_sub(1);
            let hole = last.and_then(|last| self.holes.around(last));
            let start = hole.map_or(grown.frontier, |hole| hole.start - grown.origin());
            let span = Span::new(
                grown.region.id,
                start + grown.region.padding(start, request.align),
                request.size,
            );
            (span.range().end <= grown.region.size)
                .then(|| (span.range().end.saturating_sub(grown.frontier), span))
        };
        let ranges = self.regions.iter().filter(|grown| grown.region.is_virtual);
        ranges.filter_map(place).min_by_key(|&(new, _)| new).map(|(_, span)| span)
    }
}

impl Placer for Fixed {
    fn allocate(&mut self, request: &SpanRequest) -> Placement {
        match self.reuse(request).or_else(|| self.page.and_then(|_| self.extend(request))) {
            Some(span) if self.allocate_at(span) => Placement::Span(span),
            _ => Placement::Grow(
                Growth::new(request.size)
                    .with_preferred(SMALLEST_REGION)
                    .with_any_size(true)
                    .with_virtual(self.page.is_some()),
            ),
        }
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        let grown = Grown {
            region,
            frontier: if region.is_virtual { 0 } else { region.size },
            is_taken: false,
        };
        if self.is_shared(&region) {
            self.holes.put(grown.origin(), grown.frontier);
        }
        self.regions.push(grown);
        let span = Span::new(region.id, 0, request.size);
        self.allocate_at(span);
        span
    }

    fn free(&mut self, span: &Span) -> bool {
        let grown = &mut self.regions[span.region.index()];
        if !std::mem::take(&mut grown.is_taken) {
            self.holes.put(grown.origin() + span.offset, span.size);
        }
        false
    }

    fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]) {
        self.free(&span);
        // The span was never opened, and what has no memory must not pass for a hole.
        let grown = &mut self.regions[span.region.index()];
        for gap in gaps {
            let (start, end) = (gap.start.max(span.offset), gap.end.min(span.range().end));
            self.holes.take_at(grown.origin() + start, end - start);
            if end == grown.frontier {
                grown.frontier = start;
            }
        }
    }

    /// It gives up pages only to move, from the smallest holes first. Their addresses are not used again.
    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        let may_move = reclaim.cause() == Cause::Move && !self.pin.0.load(SeqCst);
        let Some(page) = self.page.filter(|_| may_move) else { return };
        let holes: Vec<_> =
            self.holes.at_least(page).take(reclaim.wanted() / page + FRUITLESS).collect();
        for hole in holes {
            let grown = &self.regions[hole.start / STRIDE];
            let (id, origin) = (grown.region.id, grown.origin());
            let mut pages =
                (hole.start - origin).next_multiple_of(page)..(hole.end - origin) / page * page;
            while !pages.is_empty()
                && let Some(run) = reclaim.idle_pages(id, pages.clone(), reclaim.wanted())
            {
                if reclaim.take_pages(Span::new(id, run.start, run.len())) {
                    self.holes.take_at(origin + run.start, run.len());
                }
                pages.end = run.start;
            }
        }
    }

    fn resize(&mut self, _: Span, _: usize) -> Option<Span> {
        None
    }

    fn largest_hole(&self) -> usize {
        self.holes.at_least(0).next_back().map_or(0, |hole| hole.len())
    }

    fn allocate_at(&mut self, span: Span) -> bool {
        let is_shared = self.is_shared(&self.regions[span.region.index()].region);
        let (grown, end) = (&mut self.regions[span.region.index()], span.range().end);
        if !is_shared {
            return !std::mem::replace(&mut grown.is_taken, true);
        }
        if end > grown.frontier {
            // Padding beyond the frontier gets no memory, so its addresses go unused.
            let start = grown.frontier.max(span.offset);
            self.holes.put(grown.origin() + start, end - start);
            grown.frontier = end;
        }
        self.holes.take_at(grown.origin() + span.offset, span.size)
    }
}
