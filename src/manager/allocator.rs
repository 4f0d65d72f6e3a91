//! A sub-pool as a Rust allocator.

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use super::block::Block;
use super::handle::SubPoolHandle;
use crate::error::{Error, ErrorKind};

/// An `allocator_api2::alloc::Allocator`, so that `Box`, `Vec` and hashbrown's maps can live in a
/// sub-pool. From [`PoolManager::allocator`](crate::PoolManager::allocator).
///
/// To build a vector in pinned host memory:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// let mut indices = allocator_api2::vec::Vec::new_in(manager.allocator(&"pinned")?);
/// indices.extend(0..1000_u32);
/// assert!(manager.stats().used >= 4000);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// It grows and shrinks in place where it can. A clone is one reference count; for many small
/// boxes, `&PoolAllocator` is an allocator too, and costs nothing.
#[derive(Clone, Debug)]
pub struct PoolAllocator(SubPoolHandle);

impl SubPoolHandle {
    /// As [`PoolManager::allocator`](crate::PoolManager::allocator).
    pub fn allocator(&self) -> Result<PoolAllocator, Error> {
        if !self.capabilities().cpu_access() {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the CPU may not read and write this sub-pool's memory",
            ));
        }
        Ok(PoolAllocator(self.clone()))
    }
}

impl PoolAllocator {
    #[inline]
    fn get(&self, layout: Layout) -> Option<NonNull<[u8]>> {
        if layout.size() == 0 {
            return NonNull::new(ptr::without_provenance_mut(layout.align()))
                .map(|ptr| bytes(ptr, 0));
        }
        if let Some(block) = self.0.pool().allocate_cached(layout.size(), layout.align()) {
            return Some(bytes(block.ptr(), block.span.block_size()));
        }
        let block = Block(self.0.allocate_uncached(layout.size(), layout.align()).ok()?);
        let size = block.size();
        Some(bytes(block.into_raw(), size))
    }

    /// # Safety
    ///
    /// `ptr` is a block of this allocator that `layout` fits, and the caller owns it.
    #[inline]
    unsafe fn put(&self, ptr: NonNull<u8>, layout: Layout) {
        if layout.size() != 0
            // SAFETY: the caller's promise.
            && let failure @ Err(_) = unsafe { self.0.free(ptr) }
        {
            self.0.pool().budget().note(failure);
        }
    }

    /// # Safety
    ///
    /// `ptr` is a block of this allocator that `old` fits, and the caller owns it.
    unsafe fn change(&self, ptr: NonNull<u8>, old: Layout, new: Layout) -> Option<NonNull<[u8]>> {
        let is_aligned = ptr.addr().get().is_multiple_of(new.align());
        let may_stay = is_aligned && old.size() != 0 && new.size() != 0;
        // SAFETY: the caller's promise.
        let live = may_stay.then(|| unsafe { self.0.scope().live_block(ptr) }).flatten();
        if let Some(live) = &live {
            // A block that would be left less than half full moves, unless it can shrink.
            let fits = (live.view.size / 2..=live.view.size).contains(&new.size());
            // A sanitizer must hear of the new size.
            if (fits && live.pool().blueprint.sanitizer.is_none()) || live.resize(new.size()) {
                live.note_size(new.size());
                return Some(bytes(live.view.base, live.view.block.span.block_size()));
            }
        }
        let stay = live.map(|live| bytes(live.view.base, live.view.usable_size()));
        let Some(moved) = self.get(new) else { return stay.filter(|old| new.size() <= old.len()) };
        // SAFETY: the CPU has access to both blocks, which are distinct and at least this long.
        unsafe { moved.cast::<u8>().copy_from_nonoverlapping(ptr, old.size().min(new.size())) };
        // SAFETY: the caller's promise.
        unsafe { self.put(ptr, old) };
        Some(moved)
    }
}

#[inline]
fn bytes(ptr: NonNull<u8>, size: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(ptr, size)
}

macro_rules! implement_allocator {
    ($api:ident) => {
        // SAFETY: the CPU has access to the sub-pool's memory. A block stays valid until it is
        // freed, whatever becomes of the allocator, and any clone can free it.
        unsafe impl $api::alloc::Allocator for PoolAllocator {
            #[inline]
            fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                self.get(layout).ok_or($api::alloc::AllocError)
            }

            #[inline]
            unsafe fn deallocate(&self, ptr: NonNull<u8>, layout: Layout) {
                // SAFETY: the trait's caller promises what `put` needs.
                unsafe { self.put(ptr, layout) };
            }

            unsafe fn grow(
                &self,
                ptr: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: the trait's caller promises what `change` needs.
                unsafe { self.change(ptr, old, new) }.ok_or($api::alloc::AllocError)
            }

            unsafe fn grow_zeroed(
                &self,
                ptr: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: as for `grow`; the block is at least as long as it was.
                unsafe {
                    let grown = self.grow(ptr, old, new)?;
                    grown.cast::<u8>().add(old.size()).write_bytes(0, grown.len() - old.size());
                    Ok(grown)
                }
            }

            unsafe fn shrink(
                &self,
                ptr: NonNull<u8>,
                old: Layout,
                new: Layout,
            ) -> Result<NonNull<[u8]>, $api::alloc::AllocError> {
                // SAFETY: as for `grow`.
                unsafe { self.change(ptr, old, new) }.ok_or($api::alloc::AllocError)
            }
        }
    };
}

implement_allocator!(allocator_api2);
#[cfg(feature = "allocator-api2-04")]
implement_allocator!(allocator_api2_04);
