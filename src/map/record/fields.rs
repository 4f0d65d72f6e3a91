//! A record's fields.

use std::any::Any;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};
use std::sync::Weak;

use crate::contract::span::{RegionId, Span};
use crate::map::label::LabelSet;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize};
use crate::sync::{Mutex, OnceBox};

/// The index of a size class.
pub(crate) type Class = u8;

/// Each block has a 16-bit state. With the top bit clear it is not live, and the other bits link
/// it to the next free block of its slab; this is the link that ends a list.
pub(crate) const END: u32 = 0x7fff;
/// The low 14 bits are then the generation's, so that a free cannot hit a recycled record's block.
pub(super) const LIVE: u16 = 0x8000;
/// With `LIVE`: the block was handed out while a stream's earlier free of it was still pending,
/// or it has been exported.
pub(super) const LENT: u16 = 0x4000;

/// Followed in memory by `capacity` block states.
#[repr(C)]
pub(crate) struct Record {
    // The first cache line is for the slow paths. These say where the strategy put the span.
    pub(super) heap: AtomicU32,
    pub(super) region: AtomicU32,
    pub(super) offset: AtomicUsize,
    pub(super) size: AtomicUsize,
    pub(super) token: AtomicUsize,
    /// Blocks that other threads have freed; any thread pushes, the owner takes.
    pub(crate) remote: AtomicU64,
    /// The next slab in the owner's inbox.
    pub(crate) inbox_next: Link,
    /// Of a slab: the most provider memory that it can keep from being released. Of a parked span:
    /// the size of the one that `slab.next` leads to.
    pub(crate) other_size: AtomicUsize,
    pub(super) notes: OnceBox<Notes>,

    // The second line is all that a free reads. It is written when the span opens or closes.
    /// Its low half is the state of a live block.
    pub(super) generation: AtomicU32,
    pub(super) capacity: u32,
    pub(super) base: AtomicPtr<u8>,
    /// The bytes that blocks cover; zero while the record is closed.
    pub(super) len: AtomicUsize,
    pub(super) block_size: AtomicUsize,
    /// 2⁶⁴ over the block size, rounded up, which divides by multiplying; zero for a single block.
    pub(super) reciprocal: AtomicU64,
    pub(super) manager: AtomicU64,
    /// The sub-pool, whose type is a layer above this one.
    pub(super) pool: AtomicPtr<()>,
    /// The thread cache that owns the slab, or null. Changes only under that cache's lock.
    pub(crate) owner: AtomicPtr<()>,

    // The third line also has the first states, so a slab of large blocks takes two lines in all.
    pub(super) region_base: AtomicPtr<u8>,
    pub(super) region_size: AtomicUsize,
    pub(super) label_set: AtomicPtr<LabelSet>,
    pub(crate) slab: SlabFields,
}

/// Each is made when a sub-pool first has something to note, and is stale once the record has moved on.
#[derive(Default)]
pub(super) struct Notes {
    pub(super) for_lookup: OnceBox<LookupNotes>,
    /// For each state, a stream's id and an epoch.
    pub(super) loans: OnceBox<Box<[[AtomicU64; 2]]>>,
}

pub(super) struct LookupNotes {
    /// One for each state.
    pub(super) sizes: Box<[AtomicUsize]>,
    /// The generation whose blocks have a red zone beyond those sizes, and so are no more usable than that.
    pub(super) guarded: AtomicU32,
    /// With the generation that it belongs to. The region keeps it alive.
    pub(super) attachment: Mutex<Option<(u32, Weak<dyn Any + Send + Sync>)>>,
}

/// The fields of a slab that only the holder of its owner's lock may touch.
#[derive(Default)]
pub(crate) struct SlabFields {
    pub(crate) first_free: AtomicU32,
    /// Blocks that are not on the free list.
    pub(crate) taken: AtomicU16,
    pub(crate) class: AtomicU16,
    pub(crate) previous: Link,
    pub(crate) next: Link,
}

/// What all the spans of one sub-pool have in common.
#[derive(Clone, Copy)]
pub(crate) struct SpanOwner {
    pub(crate) manager: u64,
    pub(crate) pool: *const (),
    pub(crate) label_set: NonNull<LabelSet>,
}

// SAFETY: the pointers are only copied into records; their targets are `Sync`.
unsafe impl Send for SpanOwner {}
// SAFETY: as for `Send`.
unsafe impl Sync for SpanOwner {}

/// Everything that a record says about its span.
pub(crate) struct SpanInfo {
    pub(crate) owner: SpanOwner,
    pub(crate) base: NonNull<u8>,
    pub(crate) region: (NonNull<u8>, usize),
    pub(crate) heap: usize,
    pub(crate) span: Span,
    /// The block size and count, for a slab.
    pub(crate) cut: Option<(usize, usize)>,
}

/// A reference to a record. Whoever holds one also keeps the address map that owns it alive.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SpanRef(pub(super) NonNull<Record>);

// SAFETY: a record is atomics and one field that never changes.
unsafe impl Send for SpanRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for SpanRef {}

impl Deref for SpanRef {
    type Target = Record;

    #[inline]
    fn deref(&self) -> &Record {
        // SAFETY: records are freed only with their map, which outlives every reference.
        unsafe { self.0.as_ref() }
    }
}

impl SpanRef {
    #[inline]
    pub(super) fn states(&self) -> &[AtomicU16] {
        // SAFETY: `OwnedRecord::new` put this many states right after the record.
        unsafe { std::slice::from_raw_parts(self.0.add(1).cast().as_ptr(), self.capacity()) }
    }

    #[inline]
    pub(crate) fn capacity(self) -> usize {
        self.capacity as usize
    }

    /// Makes the record describe a span. A single block becomes live; a slab's blocks do not.
    #[inline(always)]
    pub(crate) fn open(self, info: &SpanInfo) {
        let (block_size, blocks) = info.cut.unwrap_or((info.span.size, 1));
        let reciprocal = info.cut.map_or(0, |_| u64::MAX / block_size as u64 + 1);
        self.base.store(info.base.as_ptr(), Release);
        self.block_size.store(block_size, Release);
        self.reciprocal.store(reciprocal, Release);
        self.manager.store(info.owner.manager, Release);
        self.pool.store(info.owner.pool.cast_mut(), Release);
        self.label_set.store(info.owner.label_set.as_ptr(), Release);
        self.region_base.store(info.region.0.as_ptr(), Release);
        self.region_size.store(info.region.1, Release);
        self.owner.store(null_mut(), Relaxed);
        self.heap.store(info.heap as u32, Relaxed);
        self.set_span(info.span);
        self.len.store(block_size * blocks, Release);
        self.advance();
        if info.cut.is_none() {
            let live = self.generation.load(Relaxed) as u16;
            // SAFETY: a record has at least one state.
            unsafe { self.states().get_unchecked(0) }.store(live, Release);
        }
    }

    /// Makes the record describe nothing. None of its blocks is live.
    #[inline]
    pub(crate) fn close(self) {
        self.len.store(0, Release);
        self.advance();
    }

    /// Starts a generation, after the fields that belong to it are written. A closed record has one
    /// of its own: it keeps its last span's address, which must never match the next span's blocks.
    #[inline(always)]
    fn advance(self) {
        // Setting the flag bits first carries the count past them.
        let next = (self.generation.load(Relaxed) | u32::from(LIVE | LENT)).wrapping_add(1);
        self.generation.store(next & !u32::from(LENT) | u32::from(LIVE), Release);
    }

    /// Changes the size of a single block.
    pub(crate) fn set_size(self, size: usize) {
        self.block_size.store(size, Release);
        self.len.store(size, Release);
    }

    #[inline]
    pub(crate) fn set_span(self, span: Span) {
        self.region.store(span.region.0, Relaxed);
        self.offset.store(span.offset, Relaxed);
        self.size.store(span.size, Relaxed);
        self.token.store(span.token, Relaxed);
    }
}

/// The fields of a span that the caller keeps open, by holding one of its blocks or its heap's lock.
impl Record {
    #[inline]
    pub(crate) fn block_size(&self) -> usize {
        self.block_size.load(Relaxed)
    }

    #[inline]
    pub(crate) fn class(&self) -> Class {
        self.slab.class.load(Relaxed) as Class
    }

    #[inline]
    pub(crate) fn is_slab(&self) -> bool {
        self.reciprocal.load(Relaxed) != 0
    }

    /// Whether the region has no room for a second span like this one.
    pub(crate) fn is_whole_region(&self) -> bool {
        self.region_size.load(Relaxed) / 2 < self.size.load(Relaxed)
    }

    #[inline]
    pub(crate) fn pool(&self) -> *const () {
        self.pool.load(Relaxed)
    }

    #[inline]
    pub(crate) fn heap(&self) -> usize {
        self.heap.load(Relaxed) as usize
    }

    #[inline]
    pub(crate) fn span_size(&self) -> usize {
        self.size.load(Relaxed)
    }

    #[inline]
    pub(crate) fn span(&self) -> Span {
        let region = RegionId(self.region.load(Relaxed));
        Span::new(region, self.offset.load(Relaxed), self.size.load(Relaxed))
            .with_token(self.token.load(Relaxed))
    }

    /// Whether the record is open, and its span starts at `address`.
    pub(crate) fn starts_at(&self, address: usize) -> bool {
        let generation = self.generation.load(Acquire);
        self.len.load(Acquire) != 0
            && self.base.load(Acquire).addr() == address
            && self.generation.load(Acquire) == generation
    }
}

/// An atomic `Option<SpanRef>`.
pub(crate) struct Link(AtomicPtr<Record>);

impl Default for Link {
    fn default() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }
}

impl Link {
    pub(crate) fn to(span: SpanRef) -> Self {
        Self(AtomicPtr::new(span.0.as_ptr()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<SpanRef> {
        NonNull::new(self.0.load(Acquire)).map(SpanRef)
    }

    #[inline]
    pub(crate) fn set(&self, span: Option<SpanRef>) {
        self.0.store(raw(span), Release);
    }

    pub(crate) fn take(&self) -> Option<SpanRef> {
        NonNull::new(self.0.swap(null_mut(), AcqRel)).map(SpanRef)
    }

    /// Sets the link to `new` if it is still `old`.
    pub(crate) fn replace(&self, old: Option<SpanRef>, new: SpanRef) -> bool {
        self.0.compare_exchange(raw(old), new.0.as_ptr(), AcqRel, Relaxed).is_ok()
    }
}

#[inline]
fn raw(span: Option<SpanRef>) -> *mut Record {
    span.map_or(null_mut(), |span| span.0.as_ptr())
}
