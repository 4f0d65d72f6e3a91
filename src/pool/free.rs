//! The ways into a free with no stream: by pointer, and by dropping a block. The cheapest is tried first.

use std::ptr::NonNull;

use super::claim::{Claim, Scope};
use super::put_back::{Errors, free_plain};
use crate::caches::Cache;
use crate::error::Error;
use crate::map::BlockRef;

impl Scope<'_> {
    /// # Safety
    ///
    /// As for [`Self::claim`].
    #[inline(always)]
    pub(crate) unsafe fn free(self, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.map.claim_at_once(ptr.addr().get(), self.manager) {
                Some(block) if Cache::free_at_once(block) => Ok(()),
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
    // SAFETY: each is called once the block is claimed.
    let _always_ok = unsafe {
        match block.claim_own() {
            true if Cache::free_at_once(block) => Ok(()),
            true => free_plain(block, Errors::Keep),
            false => drop_lent(block),
        }
    };
}

#[cold]
fn drop_lent(block: BlockRef) -> Result<(), Error> {
    let claimed = block.span.claim(block.ptr().addr().get(), None);
    claimed.map_or(Ok(()), |claimed| Claim(claimed).free(Errors::Keep))
}
