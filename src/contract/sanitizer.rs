//! Tools that check a program's accesses to memory.

use std::ops::Range;

/// A tool that finds overflows and uses after free, and so must know where the blocks are. From
/// [`Provider::sanitizer`](crate::Provider::sanitizer).
///
/// Where a call says that a block `is_queued`, a stream's work may still use its bytes, or the bytes of the
/// block that was there before.
pub trait Sanitizer: Send + Sync {
    /// Whether it can guard blocks in virtual memory. If not, a strategy grows by regions while it watches, and a
    /// sub-pool that [may sleep](crate::Builder::may_sleep) goes unguarded.
    fn sees_pages(&self) -> bool {
        true
    }

    /// The first `size` bytes of `block` may now be used. The rest is its red zone.
    fn allocated(&self, block: Range<usize>, size: usize, is_queued: bool);

    /// A block that [`allocated`](Self::allocated) was told of may no longer be used.
    fn freed(&self, block: Range<usize>, is_queued: bool);

    /// Any of these addresses may be used again, as they are about to be copied or given back.
    fn forget(&self, addresses: Range<usize>);
}
