//! The ways into a free with no stream: by pointer, and by dropping a block. The cheapest is tried first.

use std::ptr::NonNull;

use super::claim::{Claim, Scope};
use super::put_back::{Errors, free_plain};
use crate::caches::Cache;
use crate::error::Error;
use crate::map::{BlockRef, SpanRef};

impl Scope<'_> {
    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(always)]
    pub(crate) unsafe fn free(self, ptr: NonNull<u8>) -> Result<(), Error> {
        let address = ptr.addr().get();
        let span = self.map.by_page(address);
        // SAFETY: the caller's promise.
        unsafe {
            match Cache::free_at_once(span, || span.block_at(address, self.manager)) {
                true => Ok(()),
                false => self.claim_and_free(ptr, span),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(never)]
    unsafe fn claim_and_free(self, ptr: NonNull<u8>, by_page: SpanRef) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.map.claim_at_once(by_page, ptr.addr().get(), self.manager) {
                Some(block) => free_plain(block, Errors::Return),
                None => self.free_slowly(ptr),
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(never)]
    unsafe fn free_slowly(self, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.claim(ptr) }?.free(Errors::Return)
    }
}

/// Frees a block, and keeps any error for `close`.
///
/// # Safety
///
/// The caller owns it.
#[inline(always)]
pub(crate) unsafe fn drop_block(block: BlockRef) {
    // SAFETY: the caller's promise.
    unsafe {
        if !Cache::free_at_once(block.span, || Some(block)) {
            drop_slowly(block);
        }
    }
}

/// # Safety
///
/// As for [`drop_block`].
#[inline(never)]
unsafe fn drop_slowly(block: BlockRef) {
    let _always_ok = match block.claim_own() {
        // SAFETY: it has just been claimed.
        true => unsafe { free_plain(block, Errors::Keep) },
        false => drop_lent(block),
    };
}

#[cold]
fn drop_lent(block: BlockRef) -> Result<(), Error> {
    let claimed = block.span.claim(block.ptr().addr().get(), None);
    claimed.map_or(Ok(()), |claimed| Claim(claimed).free(Errors::Keep))
}
