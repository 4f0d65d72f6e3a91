//! The values in which memory passes between the provider and the heaps.

use std::ops::Range;
use std::ptr::NonNull;

use smallvec::SmallVec;

use crate::contract::PAGE;
use crate::contract::provider::{Attachment, RegionRequest};
use crate::contract::span::Span;
use crate::order::Ticket;

pub(crate) type Ranges = SmallVec<[Range<usize>; 2]>;

/// Device addresses are no Rust allocation, so this is not `NonNull::add`.
#[inline]
pub(super) fn offset_by(base: NonNull<u8>, offset: usize) -> NonNull<u8> {
    base.map_addr(|address| address.saturating_add(offset))
}

/// A region or a range of addresses, as the provider gave it.
pub(crate) struct ProviderRegion {
    pub(crate) base: NonNull<u8>,
    pub(super) request: RegionRequest,
    /// The bytes before the first address with the alignment that was wanted.
    pub(super) padding: usize,
    pub(crate) is_virtual: bool,
    pub(crate) attachment: Option<Attachment>,
}

// SAFETY: the pointer is only an address with provenance; nothing is read through it.
unsafe impl Send for ProviderRegion {}

impl ProviderRegion {
    #[inline]
    pub(super) fn new(
        base: NonNull<u8>,
        request: RegionRequest,
        align: usize,
        is_virtual: bool,
    ) -> Self {
        let padding = base.addr().get().wrapping_neg() & (align.max(PAGE) - 1);
        Self { base, request, padding, is_virtual, attachment: None }
    }

    pub(crate) fn size(&self) -> usize {
        self.request.size()
    }

    pub(super) fn whole(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.base, self.size())
    }

    /// The bytes of memory that came with it.
    pub(crate) fn bytes(&self) -> usize {
        if self.is_virtual { 0 } else { self.size() }
    }

    /// The bytes that spans can use.
    pub(crate) fn usable(&self) -> usize {
        (self.size() - self.padding) / PAGE * PAGE
    }

    /// The pointer to `offset` in the usable bytes.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> NonNull<u8> {
        offset_by(self.base, self.padding + offset)
    }
}

/// Where pages were in a heap, which uses those addresses for nothing until it hears that they
/// are unmapped.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) heap: usize,
    pub(crate) span: Span,
    /// The strategy has given up the span, and wants it back.
    pub(crate) is_kept: bool,
}

/// Whole handles, one after the other, that are to leave their addresses.
pub(crate) struct PageRun {
    pub(crate) pages: NonNull<[u8]>,
    pub(crate) place: Place,
    /// Work on a stream may be using these addresses.
    pub(crate) is_pending: bool,
}

// SAFETY: as for a region.
unsafe impl Send for PageRun {}

/// Something to give back to the provider.
pub(crate) enum Release {
    /// With whatever pages are still in it.
    Region(ProviderRegion),
    /// Once the ticket, if there is one, is complete.
    Pages(PageRun, Option<Ticket>),
}

impl Release {
    pub(crate) fn into_pages(self) -> Option<PageRun> {
        if let Self::Pages(run, _) = self { Some(run) } else { None }
    }
}
