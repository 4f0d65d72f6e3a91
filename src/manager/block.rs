//! An owned block.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::map::BlockRef;
use crate::pool::drop_block;

/// A block that is freed when it is dropped, on any thread. It keeps its sub-pool alive.
///
/// To hold scratch memory for as long as a piece of work lasts:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// let scratch = manager.allocate(&"host", 256, 64)?;
/// std::thread::spawn(move || unsafe { scratch.as_ptr().write_bytes(0, 256) }).join().unwrap();
/// assert_eq!(manager.stats().used, 0);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// The memory is uninitialised, and may be on a device, so a block gives pointers and never slices.
/// Dropping it does not wait for device work: all work on it must be done by then.
#[must_use = "dropping a block frees it"]
pub struct Block(pub(super) BlockRef);

impl Block {
    /// The block's first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.as_non_null().as_ptr()
    }

    /// The block's first byte.
    #[inline]
    pub fn as_non_null(&self) -> NonNull<u8> {
        self.0.ptr()
    }

    /// The usable size, which is at least what was asked for. Under a [sanitizer](crate::Builder::sanitizers)
    /// it is just that.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.usable_size()
    }

    /// The provider's [value](crate::Provider::attachment) for the block's region, if that is a `T`.
    pub fn attachment<T: Any + Send + Sync>(&self) -> Option<Arc<T>> {
        self.0.span.attachment()?.downcast().ok()
    }

    /// How far the block is from the start of its region, as the provider gave that.
    pub fn offset(&self) -> usize {
        self.0.offset_in_region()
    }

    /// Gives up ownership. The block stays live until its pointer is freed, perhaps in stream order.
    #[inline]
    pub fn into_raw(self) -> NonNull<u8> {
        ManuallyDrop::new(self).as_non_null()
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        if crate::sync::model_is_failing() {
            return;
        }
        // SAFETY: a `Block` owns its block.
        unsafe { drop_block(self.0) };
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("ptr", &self.as_ptr()).field("size", &self.size()).finish()
    }
}
