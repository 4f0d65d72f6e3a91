//! The memory of a record and its states.

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::ptr::{NonNull, null_mut};

use super::fields::{END, LIVE, Link, Record, SlabFields, SpanRef};
use crate::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};

/// The allocation behind a record.
pub(in crate::map) struct OwnedRecord(SpanRef);

impl OwnedRecord {
    /// Whole cache lines, so that no two slabs' states share one.
    fn layout(capacity: usize) -> Layout {
        let size = size_of::<Record>() + capacity * size_of::<AtomicU16>();
        Layout::from_size_align(size, 64).expect("a slab has few blocks").pad_to_align()
    }

    pub(in crate::map) fn new(capacity: usize) -> Self {
        let layout = Self::layout(capacity);
        // SAFETY: the layout is not empty.
        let memory = NonNull::new(unsafe { alloc(layout) });
        let record = memory.unwrap_or_else(|| handle_alloc_error(layout)).cast::<Record>();
        let closed = Record {
            generation: AtomicU32::new(LIVE.into()),
            capacity: capacity as u32,
            base: AtomicPtr::new(null_mut()),
            len: AtomicUsize::new(0),
            block_size: AtomicUsize::new(0),
            reciprocal: AtomicU64::new(0),
            manager: AtomicU64::new(0),
            pool: AtomicPtr::new(null_mut()),
            owner: AtomicPtr::new(null_mut()),
            slab: SlabFields::default(),
            heap: AtomicU32::new(0),
            region: AtomicU32::new(0),
            offset: AtomicUsize::new(0),
            size: AtomicUsize::new(0),
            token: AtomicUsize::new(0),
            remote: AtomicU64::new(0),
            inbox_next: Link::default(),
            other_size: AtomicUsize::new(0),
            label_set: AtomicPtr::new(null_mut()),
            region_base: AtomicPtr::new(null_mut()),
            region_size: AtomicUsize::new(0),
            notes: Default::default(),
        };
        // SAFETY: the allocation has room for a record and then `capacity` states, and a record's
        // size is a multiple of a state's alignment.
        unsafe {
            record.write(closed);
            for index in 0..capacity {
                record.add(1).cast::<AtomicU16>().add(index).write(AtomicU16::new(END as u16));
            }
        }
        Self(SpanRef(record))
    }

    #[inline]
    pub(in crate::map) fn get(&self) -> SpanRef {
        self.0
    }
}

impl Drop for OwnedRecord {
    fn drop(&mut self) {
        let (record, layout) = (self.0.0, Self::layout(self.0.capacity()));
        // SAFETY: `new` made it, with this layout, and the states need no drop.
        unsafe {
            record.drop_in_place();
            dealloc(record.as_ptr().cast(), layout);
        }
    }
}
