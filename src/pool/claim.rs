//! From a bare pointer to a block and its own sub-pool.
//!
//! Every operation on an existing block starts with one of the `unsafe` calls here. What they give
//! carries the block's sub-pool, so no caller can pair a block with another one.

use std::marker::PhantomData;
use std::num::NonZero;
use std::ptr::NonNull;

use super::owners::Pool;
use crate::error::{Error, ErrorKind};
use crate::map::{AddressMap, BlockView, Claimed, SpanRef};

/// The blocks that a caller may name: those of one manager, or of a whole registry.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'a> {
    pub(crate) map: &'a AddressMap,
    pub(crate) manager: Option<NonZero<u64>>,
}

/// A block that its owner has taken out of use, and that must now be freed in one way or another.
#[must_use]
pub(crate) struct Claim(pub(super) Claimed);

/// A block that stays live for `'a`.
pub(crate) struct LiveBlock<'a> {
    pub(crate) view: BlockView,
    borrows: PhantomData<&'a AddressMap>,
}

/// # Safety
///
/// The caller has a block of `span`. It uses the result only until it has put that block back, and
/// has released the lock under which it did so.
#[inline(always)]
pub(super) unsafe fn pool_of<'a>(span: SpanRef) -> &'a Pool {
    // SAFETY: the block keeps its span open, and a sub-pool outlives its spans.
    unsafe { &*span.pool().cast::<Pool>() }
}

impl Claim {
    /// Once the block has been put anywhere, only an `Arc` keeps this alive.
    #[inline(always)]
    pub(super) fn pool(&self) -> &Pool {
        // SAFETY: the claim has a block, and ends when that is put back.
        unsafe { pool_of(self.0.block.span) }
    }
}

impl LiveBlock<'_> {
    pub(crate) fn pool(&self) -> &Pool {
        // SAFETY: the block stays live.
        unsafe { pool_of(self.view.block.span) }
    }
}

impl<'a> Scope<'a> {
    /// Takes the live block at `ptr` out of use, or says why there is none.
    ///
    /// # Safety
    ///
    /// If a live block starts there, it is the caller's to free.
    #[inline(always)]
    pub(crate) unsafe fn claim(self, ptr: NonNull<u8>) -> Result<Claim, Error> {
        let claimed = self.map.claim(ptr.addr().get(), self.manager);
        claimed.map(Claim).ok_or_else(|| self.invalid_pointer(ptr))
    }

    /// The live block that starts at `ptr`.
    ///
    /// # Safety
    ///
    /// If there is one, nobody frees it while the result lives, and nobody else resizes it.
    pub(crate) unsafe fn live_block(self, ptr: NonNull<u8>) -> Option<LiveBlock<'a>> {
        let is_it = |view: &BlockView| view.base == ptr && view.belongs_to(self.manager);
        Some(LiveBlock {
            view: self.map.find(ptr.addr().get()).filter(is_it)?,
            borrows: PhantomData,
        })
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
