//! A request, and the ways in which it can be served.

use std::sync::Arc;

use crate::contract::span::SpanRequest;
use crate::contract::{MAX_ALIGN, MAX_SIZE};
use crate::error::{Error, ErrorKind};
use crate::map::Class;
use crate::order::Timeline;

/// What every `allocate` call comes down to.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) size: usize,
    pub(crate) align: usize,
    pub(crate) stream: Option<&'a Arc<Timeline>>,
}

/// What a block is cut from.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// A slab of this class, and the span to ask for if a new one is needed.
    Slab(Class, SpanRequest),
    /// A span of its own.
    Span,
    /// Such a slab in a region of its own, where no whole page fits.
    UnpooledSlab(Class, SpanRequest),
    /// A region of its own, that no strategy knows of.
    Unpooled,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn timeline(&self) -> Option<&'a Timeline> {
        self.stream.map(|stream| &**stream)
    }

    /// A checked request as a span of its own.
    #[inline]
    pub(super) fn alone(&self) -> SpanRequest {
        SpanRequest::new(self.size, self.align)
    }

    /// Refuses what cannot be served under `max_size`, whatever is free.
    #[inline]
    pub(super) fn check(&self, max_size: usize) -> Result<(), Error> {
        let Self { size, align, .. } = *self;
        Err(if !align.is_power_of_two() {
            Error::new(ErrorKind::InvalidAlignment, "the alignment is not a power of two")
        } else if align > MAX_ALIGN {
            Error::new(ErrorKind::InvalidAlignment, "the largest alignment is 1 GiB")
        } else if (1..=max_size.min(MAX_SIZE)).contains(&size) {
            return Ok(());
        } else if size == 0 {
            Error::new(ErrorKind::InvalidSize, "the size is zero")
        } else if isize::try_from(size).is_err() {
            Error::new(ErrorKind::InvalidSize, "the size is more than half the address space")
        } else if size > max_size {
            Error::new(ErrorKind::LimitExceeded, format!("the maximum size is {max_size} bytes"))
        } else {
            Error::new(ErrorKind::OutOfMemory, "the largest block is 4 TiB")
        })
    }
}
