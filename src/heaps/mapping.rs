//! A heap's records of pages that come and go, and of blocks that change size. `access.rs` says what
//! each step is for.

use std::ops::Range;

use super::heap::Heap;
use super::reclaim::Named;
use crate::backing::{PageMapping, Place, Ranges, Release};
use crate::contract::span::{RegionId, Span, SpanRequest};
use crate::error::{ErrorKind, contain};
use crate::map::SpanRef;
use crate::order::{Ticket, Tickets};

impl Heap {
    /// Makes `gaps` busy, until [`Self::end_mapping`] or [`Self::abort_mapping`].
    pub(super) fn begin_mapping(&mut self, region: RegionId, gaps: Ranges) -> PageMapping {
        let region = &mut self.regions[region];
        gaps.iter().for_each(|gap| region.pages_mut().begin(gap));
        PageMapping::new(region.held.at(0), gaps)
    }

    /// Takes the pages that have been mapped under an occupied span. Those that have moved there
    /// are pending until the ticket, if there is one.
    pub(super) fn end_mapping(
        &mut self,
        region: RegionId,
        mapping: &PageMapping,
        pending: Option<&Ticket>,
    ) {
        for gap in &mapping.gaps {
            self.regions[region].pages_mut().add(gap);
        }
        self.regions[region].pages.iter_mut().for_each(|pages| pages.add_large(&mapping.large));
        self.reserved += mapping.held;
        if let Some(Ticket { timeline, epoch }) = pending {
            mapping.moved().for_each(|run| self.mark_pending(region, run, timeline, *epoch));
        }
    }

    pub(super) fn abort_mapping(&mut self, span: Span, mapping: PageMapping) -> Named {
        self.vacate(span);
        self.give_back(span, &mapping.gaps);
        self.backing.keep_candidate();
        let mut named = self.name_gaps(span.region, mapping);
        if let Some(more) = self.after_free(span, Ok(false)) {
            named.releases.extend(more.releases);
        }
        named
    }

    /// Names whatever a mapping that has failed has got. Its gaps stay busy until that has gone.
    pub(super) fn name_gaps(&self, region: RegionId, mapping: PageMapping) -> Named {
        self.backing.budget().let_go(mapping.held, 0);
        let release = |gap: &Range<usize>| {
            let span = Span::new(region, gap.start, gap.len());
            let place = Place { heap: self.index, span, is_kept: false };
            Release::Pages(self.regions[region].run_at(place), None)
        };
        Named { releases: mapping.gaps.iter().map(release).collect(), ..Named::default() }
    }

    pub(super) fn end_unmapping(
        &mut self,
        Place { span, is_kept, .. }: Place,
    ) -> Option<Box<Named>> {
        let region = &mut self.regions[span.region];
        region.pages_mut().end(&span.range());
        if is_kept {
            region.vacate(span.range(), &mut self.idle);
            self.give_back(span, &[span.range()]);
        }
        // The pages may have been all that kept a retired heap's region.
        self.is_retired().then(|| self.after_free(span, Ok(false)))?
    }

    pub(super) fn restore_pages(&mut self, Place { span, is_kept, .. }: Place) {
        let region = &mut self.regions[span.region];
        region.pages_mut().add(&span.range());
        self.reserved += span.size;
        if is_kept {
            region.vacate(span.range(), &mut self.idle);
            self.give_back(span, &[]);
        } else {
            self.idle.iter_mut().for_each(|idle| idle.add(span.size));
        }
        self.backing.keep_candidate();
    }

    pub(super) fn begin_resize(&mut self, record: SpanRef, size: usize) -> Option<PageMapping> {
        let span = (!self.is_retired()).then(|| self.resize_span(record, size))??;
        let added = span.offset + record.block_size()..span.offset + span.size;
        if added.is_empty() {
            return Some(self.begin_mapping(span.region, Ranges::new()));
        }
        if self.blocked_until(span.region, added.clone(), None, &mut Tickets::new()).is_some() {
            self.resize_span(record, record.block_size());
            return None;
        }
        Some(self.begin_mapping(span.region, self.regions[span.region].gaps(&added)))
    }

    pub(super) fn end_resize(&mut self, record: SpanRef) -> Option<Box<Named>> {
        let span = record.span();
        self.backing.map.enter(record, record.first_block().ptr().addr().get(), span.size);
        self.count_unused(record.block_size());
        self.count_growth(span.size);
        self.backing.account().note_size(span.size);
        record.set_size(span.size);
        self.backing.note_idle();
        self.after_free(span, Ok(false))
    }

    pub(super) fn abort_resize(&mut self, record: SpanRef, mapping: PageMapping) -> Named {
        self.resize_span(record, record.block_size());
        self.name_gaps(record.span().region, mapping)
    }

    /// Asks the strategy, checks its answer, and notes that in the record.
    fn resize_span(&mut self, record: SpanRef, size: usize) -> Option<Span> {
        let old = record.span();
        let new = contain(ErrorKind::Strategy, || self.strategy.resize(old, size)).ok()??;
        self.vacate(old);
        let is_sound = (new.region, new.offset) == (old.region, old.offset)
            && self.regions[old.region].fault(new, SpanRequest::new(size, 1)).is_none();
        let span = if is_sound { new } else { old };
        self.occupy(span);
        record.set_span(span);
        is_sound.then_some(new)
    }
}
