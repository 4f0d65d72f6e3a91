//! From any 64-bit address to the few records that could describe it, without a lock.
//!
//! Addresses fall into 1 GiB zones, found through a hash. Within a zone, a short span is entered
//! under each of its pages. A longer one goes into a coarser tier, under each of the tier's marks
//! that it covers. It is at least as long as the step between marks, so it covers the mark before
//! or the mark after each of its addresses. A span of under 1 GiB takes 65 entries at most.
//!
//! Entries are never cleared: a reader checks each record's own range. So the fast paths can take
//! two ways round the search that are sometimes wrong: a shortcut to the leaf of a page, and the
//! finest tier, in which every long span has an entry after its start.

use std::mem::MaybeUninit;
use std::ops::{Range, RangeInclusive};
use std::ptr::{self, NonNull, null_mut};

use super::record::{Link, OwnedRecord, SpanRef};
use super::recycler::Recycler;
use crate::contract::PAGE;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicPtr, AtomicUsize};
use crate::sync::{Mutex, OnceBox, boxed_array, scaled};

const ZONE: usize = 1 << scaled(30, 18);
const LEAF: usize = 1 << scaled(21, 15);
const BUCKET_BITS: usize = scaled(8, 1);
const SHORTCUT_BITS: usize = scaled(12, 1);
const NO_ZONE: usize = usize::MAX;

/// The step of each tier's marks, in bits. A tier has a mark at both ends of a zone.
const TIERS: [usize; 4] = [scaled(16, 15), scaled(20, 16), scaled(24, 17), scaled(30, 18)];
/// Slabs up to this size are entered under their pages, where the fast path looks.
const PAGED_SLABS: usize = 256 << 10;

const fn marks(tier: usize) -> usize {
    (ZONE >> TIERS[tier]) + 1
}

/// Where a tier other than the finest starts among a zone's coarse marks.
#[inline(always)]
const fn coarse_start(tier: usize) -> usize {
    const STARTS: [usize; 4] = [0, marks(1), marks(1) + marks(2), marks(1) + marks(2) + marks(3)];
    STARTS[tier - 1]
}

#[inline(always)]
fn coarse_marks(tier: usize) -> Range<usize> {
    coarse_start(tier)..coarse_start(tier + 1)
}

/// The first mark of a tier at or after `address`.
#[inline(always)]
const fn mark_from(address: usize, tier: usize) -> usize {
    (address % ZONE + (1 << TIERS[tier]) - 1) >> TIERS[tier]
}

type Links<const N: usize> = [Link; N];

/// No link is null.
struct Leaf(Links<{ LEAF / PAGE }>);

struct Zone {
    leaves: [AtomicPtr<Leaf>; ZONE / LEAF],
    /// The tiers are large, so they are made when they are first needed.
    fine: OnceBox<Links<{ marks(0) }>>,
    /// The other tiers, one after the other.
    coarse: OnceBox<Links<{ coarse_start(4) }>>,
}

/// A link of a hash chain. It never leaves its chain, so a reader is never led out of one.
#[repr(C, align(32))]
struct Bucket {
    number: AtomicUsize,
    zone: AtomicPtr<Zone>,
    next: OnceBox<Bucket>,
}

#[repr(C)]
pub(super) struct Table {
    /// Of the leaves with one hash, the one that was written last; at first a blank one.
    shortcuts: [AtomicPtr<Leaf>; 1 << SHORTCUT_BITS],
    buckets: [Bucket; 1 << BUCKET_BITS],
    /// Held to link and unlink nodes.
    nodes: Mutex<(Recycler<Zone>, Recycler<Leaf>)>,
    /// What a page has until a span is entered under it: a record that is never opened.
    nowhere: OwnedRecord,
}

impl Table {
    /// Makes a table where it is to stay: it is 40 KiB, which a small stack has no room to move.
    pub(super) fn make_in(place: &mut MaybeUninit<Self>) {
        let (nowhere, mut leaves) = (OwnedRecord::new(1), Recycler::default());
        let (blank, table) = (leaves.take(|| Leaf::of(nowhere.get())), place.as_mut_ptr());
        // SAFETY: each write is to a field of `place`, or to an element within one.
        unsafe {
            for index in 0..1 << SHORTCUT_BITS {
                (&raw mut (*table).shortcuts[index]).write(AtomicPtr::new(blank.as_ptr()));
            }
            for index in 0..1 << BUCKET_BITS {
                (&raw mut (*table).buckets[index]).write(Bucket::default());
            }
            (&raw mut (*table).nodes).write(Mutex::new((Recycler::default(), leaves)));
            (&raw mut (*table).nowhere).write(nowhere);
        }
    }

    /// Offers `accept` each record that could describe `address`, until it takes one.
    #[inline(always)]
    pub(super) fn probe<T>(
        &self,
        address: usize,
        mut accept: impl FnMut(SpanRef) -> Option<T>,
    ) -> Option<T> {
        let zone = self.zone(address)?;
        if let Some(found) = zone.by_page(address).and_then(&mut accept) {
            return Some(found);
        }
        zone.probe_marks(address, accept)
    }

    /// The record entered under the page of `address`, unless another leaf has taken the shortcut.
    #[inline]
    fn by_page(&self, address: usize) -> SpanRef {
        // SAFETY: it is a leaf of the recycler, whose links are not null.
        unsafe { (*self.shortcut(address).load(Acquire)).link(address).get().unwrap_unchecked() }
    }

    /// The one record that most likely describes `address`.
    #[inline(always)]
    pub(super) fn likely(&self, address: usize) -> Option<SpanRef> {
        let by_page = self.by_page(address);
        if by_page == self.nowhere.get() { self.by_start(address) } else { Some(by_page) }
    }

    /// The record entered under the first fine mark from `address` on: that of any long span that
    /// starts there.
    #[inline]
    pub(super) fn by_start(&self, address: usize) -> Option<SpanRef> {
        self.zone(address)?.fine.get()?[mark_from(address, 0)].get()
    }

    /// Enters a span, which lies in a region that is in the map.
    #[inline(always)]
    pub(super) fn insert(&self, first: usize, size: usize, span: SpanRef) {
        let last = first + (size - 1);
        if size < 1 << TIERS[0] || (span.is_slab() && size <= PAGED_SLABS) {
            return self.insert_pages(first, last, span);
        }
        let tier = TIERS[1..].iter().filter(|&&bits| size >= 1 << bits).count();
        let zone = self.zone_to_write(first);
        zone.fine.get_or_set(|| boxed_array(Link::default))[mark_from(first, 0)].set(Some(span));
        zone.insert_marks(tier, first, last, span);
        for number in first / ZONE..last / ZONE {
            let start = (number + 1) * ZONE;
            self.zone_to_write(start).insert_marks(tier, start, last, span);
        }
    }

    fn insert_pages(&self, first: usize, last: usize, span: SpanRef) {
        for part in parts(first..=last, LEAF) {
            let pages = part.start() % LEAF / PAGE..=part.end() % LEAF / PAGE;
            self.leaf_to_write(*part.start()).0[pages].iter().for_each(|link| link.set(Some(span)));
        }
    }

    /// Recycles the nodes under `addresses` whose own range is not `in_use`.
    pub(super) fn prune(
        &self,
        addresses: RangeInclusive<usize>,
        in_use: impl Fn(RangeInclusive<usize>) -> bool,
    ) {
        let whole = |address: usize, size: usize| address & !(size - 1)..=address | (size - 1);
        let (zones, leaves) = &mut *self.nodes.lock();
        for part in parts(addresses, ZONE) {
            let Some(bucket) = self.bucket(*part.start()) else { continue };
            let zone = bucket.zone();
            let (first, last) = (part.start() % ZONE / LEAF, part.end() % ZONE / LEAF);
            for (index, link) in zone.leaves[first..last + 1].iter().enumerate() {
                if let Some(leaf) = NonNull::new(link.load(Relaxed))
                    && !in_use(whole(part.start() / LEAF * LEAF + index * LEAF, LEAF))
                {
                    link.store(null_mut(), Release);
                    leaves.put(leaf);
                }
            }
            // Each of its leaves went with the last region in it.
            if !in_use(whole(*part.start(), ZONE)) {
                bucket.number.store(NO_ZONE, Release);
                zones.put(NonNull::new(bucket.zone.load(Relaxed)).expect("the bucket had a zone"));
            }
        }
    }

    #[inline]
    fn head(&self, address: usize) -> &Bucket {
        &self.buckets[hash(address / ZONE, BUCKET_BITS)]
    }

    #[inline]
    fn shortcut(&self, address: usize) -> &AtomicPtr<Leaf> {
        &self.shortcuts[hash(address / LEAF, SHORTCUT_BITS)]
    }

    #[inline]
    fn bucket(&self, address: usize) -> Option<&Bucket> {
        let mut bucket = self.head(address);
        while bucket.number.load(Acquire) != address / ZONE {
            collision();
            bucket = bucket.next.get()?;
        }
        Some(bucket)
    }

    #[inline]
    fn zone(&self, address: usize) -> Option<&Zone> {
        self.bucket(address).map(Bucket::zone)
    }

    #[inline]
    fn zone_to_write(&self, address: usize) -> &Zone {
        self.zone(address).unwrap_or_else(|| self.add_zone(address))
    }

    #[inline]
    fn leaf_to_write(&self, address: usize) -> &Leaf {
        let zone = self.zone_to_write(address);
        let leaf = zone.leaf(address).unwrap_or_else(|| self.add_leaf(zone, address));
        let (shortcut, target) = (self.shortcut(address), ptr::from_ref(leaf).cast_mut());
        if shortcut.load(Relaxed) != target {
            shortcut.store(target, Release);
        }
        leaf
    }

    #[cold]
    fn add_zone(&self, address: usize) -> &Zone {
        let (zones, _) = &mut *self.nodes.lock();
        self.zone(address).unwrap_or_else(|| {
            let mut bucket = self.head(address);
            while bucket.number.load(Relaxed) != NO_ZONE {
                bucket = bucket.next.get_or_set(Box::default);
            }
            bucket.zone.store(zones.take(Box::default).as_ptr(), Release);
            bucket.number.store(address / ZONE, Release);
            bucket.zone()
        })
    }

    #[cold]
    fn add_leaf<'a>(&self, zone: &'a Zone, address: usize) -> &'a Leaf {
        let (_, leaves) = &mut *self.nodes.lock();
        if zone.leaf(address).is_none() {
            let leaf = leaves.take(|| Leaf::of(self.nowhere.get()));
            zone.leaf_link(address).store(leaf.as_ptr(), Release);
        }
        zone.leaf(address).expect("the leaf was just linked")
    }
}

/// Spreads a run of numbers evenly over `bits` bits.
#[inline]
fn hash(number: usize, bits: usize) -> usize {
    ((number as u32).wrapping_mul(0x9e37_79b9) >> (32 - bits)) as usize
}

/// Marks the path on which two zones share a bucket as rare.
#[cold]
#[inline]
fn collision() {}

/// Cuts `addresses` at each multiple of `step`, a power of two.
#[inline]
fn parts(
    addresses: RangeInclusive<usize>,
    step: usize,
) -> impl Iterator<Item = RangeInclusive<usize>> {
    let (first, last) = addresses.into_inner();
    (first / step..last / step + 1)
        .map(move |n| (n * step).max(first)..=(n * step + (step - 1)).min(last))
}

impl Leaf {
    fn of(span: SpanRef) -> Box<Self> {
        Box::new(Self(std::array::from_fn(|_| Link::to(span))))
    }

    #[inline]
    fn link(&self, address: usize) -> &Link {
        &self.0[address % LEAF / PAGE]
    }
}

impl Bucket {
    /// The zone of a bucket that has had a number.
    #[inline]
    fn zone(&self) -> &Zone {
        // SAFETY: the zone is stored before the number and never cleared, and the table's recycler
        // keeps it alive.
        unsafe { &*self.zone.load(Acquire) }
    }
}

impl Zone {
    #[inline]
    fn leaf_link(&self, address: usize) -> &AtomicPtr<Leaf> {
        &self.leaves[address % ZONE / LEAF]
    }

    #[inline]
    fn leaf(&self, address: usize) -> Option<&Leaf> {
        // SAFETY: null, or a leaf of the recycler that also keeps this zone alive.
        unsafe { self.leaf_link(address).load(Acquire).as_ref() }
    }

    #[inline]
    fn by_page(&self, address: usize) -> Option<SpanRef> {
        self.leaf(address)?.link(address).get()
    }

    /// The marks of a tier; none, if it has not been made.
    #[inline(always)]
    fn tier(&self, tier: usize) -> &[Link] {
        match tier {
            0 => self.fine.get().map_or(&[], |fine| fine),
            _ => self.coarse.get().map_or(&[], |coarse| &coarse[coarse_marks(tier)]),
        }
    }

    /// Enters `span` under the marks of this zone from `first`, which is in it, to `last`.
    #[inline(always)]
    fn insert_marks(&self, tier: usize, first: usize, last: usize, span: SpanRef) {
        let links = match tier {
            0 => &self.fine.get_or_set(|| boxed_array(Link::default))[..],
            _ => &self.coarse.get_or_set(|| boxed_array(Link::default))[coarse_marks(tier)],
        };
        let high = (last - first / ZONE * ZONE).min(ZONE) >> TIERS[tier];
        links[mark_from(first, tier)..high + 1].iter().for_each(|link| link.set(Some(span)));
    }

    /// The marks after the address come first: a span always covers the one after its start.
    #[inline(always)]
    fn probe_marks<T>(
        &self,
        address: usize,
        mut accept: impl FnMut(SpanRef) -> Option<T>,
    ) -> Option<T> {
        for is_after in [true, false] {
            for (tier, bits) in TIERS.into_iter().enumerate() {
                let mark =
                    if is_after { mark_from(address, tier) } else { (address % ZONE) >> bits };
                if let Some(span) = self.tier(tier).get(mark).and_then(Link::get)
                    && let Some(found) = accept(span)
                {
                    return Some(found);
                }
            }
        }
        None
    }
}

impl Default for Zone {
    fn default() -> Self {
        Self {
            leaves: std::array::from_fn(|_| AtomicPtr::new(null_mut())),
            fine: OnceBox::default(),
            coarse: OnceBox::default(),
        }
    }
}

impl Default for Bucket {
    fn default() -> Self {
        Self {
            number: AtomicUsize::new(NO_ZONE),
            zone: AtomicPtr::new(null_mut()),
            next: OnceBox::default(),
        }
    }
}
