//! From a bare pointer to the block that a caller may free.

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

use super::free::{Errors, free_block, pool_of};
use super::state::Pool;
use crate::caches::Cache;
use crate::contract::stream::Fence;
use crate::error::{Error, ErrorKind};
use crate::map::{AddressMap, BlockView, SpanRef};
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
        match self.map.claim(by_page, ptr.addr().get(), self.manager) {
            Some(block) => free_block(block, Errors::Return),
            None => self.free_lent(ptr),
        }
    }

    #[cold]
    fn free_lent(self, ptr: NonNull<u8>) -> Result<(), Error> {
        match self.claim(ptr)? {
            found if found.is_lent() => pool_of(found.block.span).pin().free_lent(&found),
            found => free_block(found.block, Errors::Return),
        }
    }

    /// `held` is a sub-pool that the caller keeps alive, which saves a count if the block is its.
    pub(crate) fn free_on(
        self,
        ptr: NonNull<u8>,
        stream: &Arc<Timeline>,
        held: Option<&Pool>,
    ) -> Result<(), Error> {
        let found = self.claim(ptr)?;
        let pinned;
        let pool = match (pool_of(found.block.span), held) {
            (pool, Some(held)) if std::ptr::eq(pool, held) => held,
            (pool, _) => {
                pinned = pool.pin();
                &pinned
            }
        };
        pool.free_on(&found, stream)
    }

    pub(crate) fn free_after(
        self,
        ptr: NonNull<u8>,
        fences: Vec<Box<dyn Fence>>,
    ) -> Result<(), Error> {
        let found = self.claim(ptr)?;
        pool_of(found.block.span).pin().free_after(&found, fences)
    }

    pub(crate) fn free_after_streams<'s>(
        self,
        ptr: NonNull<u8>,
        streams: impl Iterator<Item = &'s Arc<Timeline>>,
    ) -> Result<(), Error> {
        let streams: Vec<_> = streams.collect();
        let found = self.claim(ptr)?;
        pool_of(found.block.span).pin().free_after_streams(&found, &streams)
    }

    /// Takes the live block at `ptr` out of use, or says why there is none.
    #[inline(always)]
    fn claim(self, ptr: NonNull<u8>) -> Result<BlockView, Error> {
        match self.map.find(ptr.addr().get()) {
            Some(found) if found.base == ptr && found.belongs_to(self.manager) && found.claim() => {
                Ok(found)
            }
            found => Err(self.invalid_pointer(ptr, found)),
        }
    }

    #[cold]
    fn invalid_pointer(self, ptr: NonNull<u8>, found: Option<BlockView>) -> Error {
        let cause = match found {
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
