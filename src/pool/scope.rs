//! From a bare pointer to the block that a caller may free.

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

use super::free::{Errors, free_block, pool_of};
use super::ordered::free_on;
use crate::caches::Cache;
use crate::contract::stream::Fence;
use crate::error::{Error, ErrorKind};
use crate::map::{AddressMap, Claimed, SpanRef};
use crate::order::Timeline;

/// The blocks that a caller may free: those of one manager, or of a whole registry.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub(crate) map: &'a AddressMap,
    pub(crate) manager: Option<NonZero<u64>>,
}

impl Scope<'_> {
    #[inline(always)]
    pub(crate) fn free(self, ptr: NonNull<u8>) -> Result<(), Error> {
        let address = ptr.addr().get();
        let span = self.map.by_page(address);
        match Cache::free_at_once(span, || span.block_at(address, self.manager)) {
            true => Ok(()),
            false => self.claim_and_free(ptr, span),
        }
    }

    #[inline(never)]
    fn claim_and_free(self, ptr: NonNull<u8>, by_page: SpanRef) -> Result<(), Error> {
        match self.map.claim_at_once(by_page, ptr.addr().get(), self.manager) {
            Some(block) => free_block(block, Errors::Return),
            None => self.free_slowly(ptr),
        }
    }

    #[inline(never)]
    fn free_slowly(self, ptr: NonNull<u8>) -> Result<(), Error> {
        match self.claim(ptr)? {
            claimed if claimed.is_lent() => pool_of(claimed.block.span).pin().free_lent(claimed),
            claimed => free_block(claimed.block, Errors::Return),
        }
    }

    pub(crate) fn free_on(self, ptr: NonNull<u8>, stream: &Arc<Timeline>) -> Result<(), Error> {
        match self.map.claim_likely(ptr.addr().get(), self.manager) {
            Some(claimed) => free_on(claimed, stream),
            None => self.free_slowly_on(ptr, stream),
        }
    }

    #[inline(never)]
    fn free_slowly_on(self, ptr: NonNull<u8>, stream: &Arc<Timeline>) -> Result<(), Error> {
        free_on(self.claim(ptr)?, stream)
    }

    pub(crate) fn free_after(
        self,
        ptr: NonNull<u8>,
        fences: Vec<Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let claimed = self.claim(ptr)?;
        pool_of(claimed.block.span).pin().free_after(claimed, fences)
    }

    pub(crate) fn free_after_streams<'s>(
        self,
        ptr: NonNull<u8>,
        streams: impl Iterator<Item = &'s Arc<Timeline>>,
    ) -> Result<(), Error> {
        let streams: Vec<_> = streams.collect();
        let claimed = self.claim(ptr)?;
        pool_of(claimed.block.span).pin().free_after_streams(claimed, &streams)
    }

    /// Takes the live block at `ptr` out of use, or says why there is none.
    #[inline(always)]
    fn claim(self, ptr: NonNull<u8>) -> Result<Claimed, Error> {
        self.map.claim(ptr.addr().get(), self.manager).ok_or_else(|| self.invalid_pointer(ptr))
    }

    #[cold]
    fn invalid_pointer(self, ptr: NonNull<u8>) -> Error {
        let cause = match self.map.find(ptr.addr().get()) {
            Some(found) if found.base != ptr => {
                format!("it points inside the block at {:p}", found.base)
            }
            Some(found) if !found.belongs_to(self.manager) => {
                "the block belongs to another manager".into()
            }
            _ => "no live block is there; it was freed already, or never allocated here".into(),
        };
        Error::new(ErrorKind::InvalidPointer, format!("cannot free {ptr:p}: {cause}"))
    }
}
