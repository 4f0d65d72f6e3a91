//! Drives a strategy with no manager, for its unit tests.

use std::ops::Range;
use std::time::Instant;

use crate::contract::reclaim::Releaser;
use crate::contract::span::Effort;
use crate::placement::{Cause, Placement, Reclaim, Region, RegionId, Span, SpanRequest};
use crate::{Capabilities, MemoryType, Strategy, VirtualMemory};

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

/// Gives every region that is asked for, at its preferred size, and takes back all that is named.
pub(super) struct Driver<S> {
    pub(super) strategy: S,
    has_pages: bool,
    pub(super) books: Books,
}

#[derive(Default)]
pub(super) struct Books {
    /// The size of each region, which is zero once it has gone.
    pub(super) regions: Vec<usize>,
    /// The pages that have been named.
    pub(super) pages: Vec<Span>,
    wanted: usize,
}

impl<S: Strategy> Driver<S> {
    /// With `has_pages`, the provider has virtual memory in pages of 1 MiB.
    pub(super) fn new(config: &S::Config, has_pages: bool) -> Self {
        let pages = has_pages.then_some(VirtualMemory::new(MIB, 1024 * MIB));
        let provider = Capabilities::new(MemoryType::Device).with_virtual_memory(pages);
        Self { strategy: S::new(config, &provider), has_pages, books: Books::default() }
    }

    pub(super) fn allocate(&mut self, size: usize) -> Span {
        let request =
            SpanRequest { effort: Effort::Thorough, may_grow: true, ..SpanRequest::new(size, 1) };
        match self.strategy.allocate(request) {
            Placement::Span(span) => span,
            Placement::Grow(growth) => {
                let (id, is_virtual) = (
                    RegionId(self.books.regions.len() as u32),
                    self.has_pages && growth.is_virtual,
                );
                let size =
                    if is_virtual { 1024 * MIB } else { growth.preferred.max(growth.minimum) };
                self.books.regions.push(size);
                self.strategy.add_region(Region { id, address: 0, size, is_virtual }, request)
            }
        }
    }

    /// The span for `size` in memory that the strategy has, on a last try or not.
    pub(super) fn reuse(&mut self, size: usize, is_last_try: bool) -> Option<Span> {
        let effort = if is_last_try { Effort::LastTry } else { Effort::Thorough };
        match self.strategy.allocate(SpanRequest { effort, ..SpanRequest::new(size, 1) }) {
            Placement::Span(span) => Some(span),
            Placement::Grow(_) => None,
        }
    }

    pub(super) fn reclaim(&mut self, cause: Cause, wanted: usize) {
        self.books.wanted = wanted;
        self.strategy.reclaim(&mut Reclaim {
            cause,
            now: Instant::now(),
            releaser: &mut self.books,
        });
    }
}

impl Releaser for Books {
    fn sweep_all(&mut self) {
        unreachable!("no strategy can ask for that");
    }

    fn wanted(&self) -> usize {
        self.wanted
    }

    fn reserved(&self) -> usize {
        self.regions.iter().sum::<usize>() - self.pages.iter().map(|span| span.size).sum::<usize>()
    }

    fn has_met_pending(&self) -> bool {
        false
    }

    fn release_region(&mut self, region: RegionId) -> bool {
        self.wanted = self.wanted.saturating_sub(std::mem::take(&mut self.regions[region.index()]));
        true
    }

    fn idle_pages(
        &mut self,
        _: RegionId,
        offsets: Range<usize>,
        enough: usize,
    ) -> Option<Range<usize>> {
        (enough > 0).then(|| offsets.start.max(offsets.end.saturating_sub(enough))..offsets.end)
    }

    fn take_pages(&mut self, span: Span, _: bool) -> bool {
        self.wanted -= span.size;
        self.pages.push(span);
        true
    }
}
