//! What only some sub-pools keep in a record: the sizes asked for, the region's attachment, and loans.

use std::sync::Arc;

use super::block::{BlockRef, BlockView, Claimed};
use super::fields::{LookupNotes, SpanRef};
use crate::contract::provider::Attachment;
use crate::sync::atomic::Ordering::{Acquire, Relaxed};
use crate::sync::atomic::{AtomicU64, AtomicUsize};

/// The earlier free of a block that was handed out while that was pending.
#[derive(Clone, Copy)]
pub(crate) struct Loan {
    pub(crate) stream: u64,
    pub(crate) epoch: u64,
}

impl SpanRef {
    /// Gives the span, which has just opened, its region's attachment.
    #[cold]
    pub(crate) fn attach(self, attachment: &Attachment) {
        let noted = (self.generation.load(Relaxed), Arc::downgrade(attachment));
        *self.notes_to_write().attachment.lock() = Some(noted);
    }

    /// The attachment of a span that the caller keeps open.
    pub(crate) fn attachment(self) -> Option<Attachment> {
        self.attachment_in(self.generation.load(Acquire))
    }

    fn attachment_in(self, generation: u32) -> Option<Attachment> {
        let noted = self.lookup_notes()?.attachment.lock();
        noted.as_ref().filter(|noted| noted.0 == generation)?.1.upgrade()
    }

    #[inline(always)]
    fn lookup_notes(&self) -> Option<&LookupNotes> {
        self.notes.get()?.for_lookup.get()
    }

    fn notes_to_write(&self) -> &LookupNotes {
        self.notes.get_or_set(Box::default).for_lookup.get_or_set(|| {
            let sizes = (0..self.capacity()).map(|_| AtomicUsize::new(0)).collect();
            Box::new(LookupNotes {
                sizes,
                guarded: Default::default(),
                attachment: Default::default(),
            })
        })
    }

    #[inline(always)]
    fn loans(&self) -> Option<&[[AtomicU64; 2]]> {
        Some(self.notes.get()?.loans.get()?)
    }

    #[cold]
    fn add_loans(&self) -> &[[AtomicU64; 2]] {
        let loans = || Box::new((0..self.capacity()).map(|_| Default::default()).collect());
        self.notes.get_or_set(Box::default).loans.get_or_set(loans)
    }
}

impl BlockRef {
    /// Makes the caller's block live and lent.
    #[inline(always)]
    pub(crate) fn lend(self, Loan { stream, epoch }: Loan) {
        let loan =
            &self.span.loans().unwrap_or_else(|| self.span.add_loans())[self.index() as usize];
        loan[0].store(stream, Relaxed);
        loan[1].store(epoch, Relaxed);
        self.make_lent();
    }

    /// Forgets an old loan of a live block that is not lent, ahead of its being marked as if it were.
    #[cfg(target_os = "linux")]
    pub(crate) fn forget_loan(self) {
        self.span.loans().inspect(|loans| loans[self.index() as usize][0].store(0, Relaxed));
    }

    /// Notes the size that the caller's block was asked for with.
    pub(crate) fn note_size(self, size: usize) {
        self.span.notes_to_write().sizes[self.index() as usize].store(size, Relaxed);
    }

    /// The same, and that no more of it may be used.
    pub(crate) fn note_red_zone_after(self, size: usize) {
        self.note_size(size);
        self.span.notes_to_write().guarded.store(self.span.generation.load(Relaxed), Relaxed);
    }

    /// How many bytes of the caller's block may be used.
    #[inline]
    pub(crate) fn usable_size(self) -> usize {
        self.size_before_red_zone(self.span.generation.load(Relaxed))
            .unwrap_or(self.span.block_size())
    }

    #[inline]
    fn size_before_red_zone(self, generation: u32) -> Option<usize> {
        let notes =
            self.span.lookup_notes().filter(|notes| notes.guarded.load(Relaxed) == generation)?;
        Some(notes.sizes[self.index() as usize].load(Relaxed))
    }

    /// How far the caller's block is from the start of its region.
    pub(crate) fn offset_in_region(self) -> usize {
        self.ptr().addr().get() - self.span.region_base.load(Relaxed).addr()
    }
}

impl Claimed {
    #[inline(always)]
    pub(crate) fn loan(self) -> Option<Loan> {
        let loans = self.block.span.loans().filter(|_| self.is_lent())?;
        let [stream, epoch] =
            loans[self.block.index() as usize].each_ref().map(|word| word.load(Relaxed));
        (stream != 0).then_some(Loan { stream, epoch })
    }
}

impl BlockView {
    #[inline(always)]
    pub(crate) fn has_notes(&self) -> bool {
        self.block.span.lookup_notes().is_some()
    }

    #[inline]
    pub(crate) fn usable_size(&self) -> usize {
        self.block.size_before_red_zone(self.generation).unwrap_or(self.size)
    }

    /// The size that was last noted for the block, and its region's attachment.
    pub(crate) fn notes(&self) -> (usize, Option<Attachment>) {
        let BlockRef { span, index } = self.block;
        let size = span.lookup_notes().map_or(0, |notes| notes.sizes[index as usize].load(Relaxed));
        (size.min(self.size), span.attachment_in(self.generation))
    }
}
