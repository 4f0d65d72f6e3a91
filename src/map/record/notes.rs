//! What only some sub-pools keep in a record: the sizes asked for, and the region's attachment.

use std::sync::Arc;

use super::block::{BlockRef, BlockView};
use super::fields::{Notes, SpanRef};
use crate::contract::provider::Attachment;
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Acquire, Relaxed};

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
        let noted = self.notes.get()?.attachment.lock();
        noted.as_ref().filter(|noted| noted.0 == generation)?.1.upgrade()
    }

    fn notes_to_write(&self) -> &Notes {
        self.notes.get().unwrap_or_else(|| {
            let sizes = (0..self.capacity()).map(|_| AtomicUsize::new(0)).collect();
            self.notes.set(Box::new(Notes { sizes, attachment: Default::default() }))
        })
    }
}

impl BlockRef {
    /// Notes the size that the caller's block was asked for with.
    pub(crate) fn note_size(self, size: usize) {
        self.span.notes_to_write().sizes[self.index as usize].store(size, Relaxed);
    }

    /// How far the caller's block is from the start of its region.
    pub(crate) fn offset_in_region(self) -> usize {
        self.ptr().addr().get() - self.span.region_base.load(Relaxed).addr()
    }
}

impl BlockView {
    #[inline(always)]
    pub(crate) fn has_notes(&self) -> bool {
        self.block.span.notes.get().is_some()
    }

    /// The size that was last noted for the block, and its region's attachment.
    pub(crate) fn notes(&self) -> (usize, Option<Attachment>) {
        let BlockRef { span, index } = self.block;
        let size = span.notes.get().map_or(0, |notes| notes.sizes[index as usize].load(Relaxed));
        (size.min(self.size), span.attachment_in(self.generation))
    }
}
