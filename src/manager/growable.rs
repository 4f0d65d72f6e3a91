//! A block that grows and shrinks at a fixed address.

use std::fmt;
use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;

use crate::abilities::GrowableBlock;
use crate::error::Error;
use crate::order::StreamHandle;

/// A range of addresses that never moves, and has memory only where it is committed. From
/// [`PoolManager::growable`](crate::PoolManager::growable).
///
/// To grow a key-value cache with no copy, under a graph that has its address:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// let mut cache = manager.growable(&"device", 64 << 30)?;
/// cache.commit(0..1 << 20, None)?;
/// unsafe { cache.as_ptr().write(7) };
///
/// cache.commit(0..8 << 20, None)?;
/// assert_eq!((unsafe { cache.as_ptr().read() }, manager.stats().used), (7, 8 << 20));
/// cache.decommit(1 << 20..8 << 20, None)?;
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Committed bytes count as used, and keep their contents. A lookup finds the block at any address of its
/// capacity. It cannot be freed by pointer or exported. Dropping it decommits everything, and does not wait
/// for device work: all work on what is still committed must be done by then.
#[must_use = "dropping a growable block frees it"]
pub struct Growable(pub(super) GrowableBlock);

impl Growable {
    /// The block's first byte, which is aligned to the provider's page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.base.as_ptr()
    }

    /// The block's first byte.
    pub fn as_non_null(&self) -> NonNull<u8> {
        self.0.base
    }

    /// The bytes of its addresses: what was asked for, rounded up to 4 KiB.
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// How many bytes are committed.
    pub fn committed(&self) -> usize {
        self.0.committed
    }

    /// Puts memory behind each 4 KiB that `range` touches and that has none: the sub-pool's idle pages
    /// first, and then new ones. That memory is uninitialised. It is for work that is ordered after
    /// `stream`'s so far or, with no stream, for anyone.
    ///
    /// If another stream has decommitted a part and may still be using it, `stream` is made to wait for
    /// that on the device, or else the call blocks.
    ///
    /// # Errors
    ///
    /// As for an allocation, or the range is not within the capacity. Nothing has changed then.
    pub fn commit(
        &mut self,
        range: Range<usize>,
        stream: Option<&StreamHandle>,
    ) -> Result<(), Error> {
        let result = self.0.commit(range.clone(), stream.map(|stream| &stream.timeline));
        result.map_err(|error| error.context(format_args!("cannot commit the bytes {range:?}")))
    }

    /// Gives up the memory of each whole 4 KiB in `range`, after the work that is now on `stream`. With no
    /// stream, all work on those bytes must be done.
    ///
    /// The pages are then idle. They move to other blocks, or go back to the provider in a trim, a
    /// shortage, or within a second or so of further use.
    ///
    /// # Errors
    ///
    /// The range is not within the capacity, or another stream has committed a part during a capture that has
    /// not ended. Nothing has changed then. Or else the provider has refused to take memory back.
    pub fn decommit(
        &mut self,
        range: Range<usize>,
        stream: Option<&StreamHandle>,
    ) -> Result<(), Error> {
        let result = self.0.decommit(range.clone(), stream.map(|stream| &stream.timeline));
        result.map_err(|error| error.context(format_args!("cannot decommit the bytes {range:?}")))
    }
}

impl fmt::Debug for Growable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Growable")
            .field("ptr", &self.as_ptr())
            .field("capacity", &self.capacity())
            .field("committed", &self.committed())
            .finish()
    }
}

impl UnwindSafe for Growable {}
impl RefUnwindSafe for Growable {}
