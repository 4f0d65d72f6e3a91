//! Size classes that each keep a few regions, as in Unified Runtime.

use std::collections::VecDeque;

use static_assertions::{const_assert, const_assert_eq};

use super::common::{check_power_of_two, slab_for};
use crate::placement::{Cause, Growth, PAGE, Placement, Plan, Reclaim, Region, Span, SpanRequest};
use crate::{Capabilities, Error, ErrorKind, Strategy};

/// From this capacity on, a class keeps about all that it has, so the manager may as well park it.
const AMPLE_CAPACITY: usize = 256;
/// Each thread has a slab of each class that it uses, so larger ones would multiply what is reserved.
const LARGEST_SLAB: usize = 16 << 20;

/// The powers of two from 8 bytes to 4 TiB, and their midpoints.
const CLASSES: [usize; 79] = {
    let mut classes = [0; 79];
    let mut index = 0;
    while index < classes.len() {
        classes[index] = (8 + 4 * (index % 2)) << (index / 2);
        index += 1;
    }
    classes
};

/// The index of the smallest class that holds `size`.
const fn class_index(size: usize) -> usize {
    if size <= CLASSES[0] {
        return 0;
    }
    let log = (size - 1).ilog2() as usize;
    2 * (log - 3) + 1 + ((size - 1) >> (log - 1) & 1)
}

#[allow(dead_code, reason = "Rust 1.88 does not see the use in an assertion")]
const fn is_consistent() -> bool {
    let mut index = 1;
    while index < CLASSES.len() {
        let (below, class) = (CLASSES[index - 1], CLASSES[index]);
        let wastes_a_third_at_most = 2 * class <= 3 * below;
        if !wastes_a_third_at_most || class_index(below + 1) != index || class_index(class) != index
        {
            return false;
        }
        index += 1;
    }
    true
}

const_assert!(is_consistent());
const_assert_eq!(CLASSES[CLASSES.len() - 1], 1 << 42);
const_assert_eq!(CLASSES[class_index(1025)], 1536);

/// The settings of [`Bucket`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketConfig {
    smallest_class: usize,
    slab_size: usize,
    capacity: usize,
    largest_pooled: usize,
}

impl Default for BucketConfig {
    fn default() -> Self {
        Self { smallest_class: 8, slab_size: 64 << 10, capacity: 4, largest_pooled: 4 << 20 }
    }
}

impl BucketConfig {
    /// Every class is a multiple of this power of two, so that blocks share no smaller unit, such
    /// as a GPU's cache line. 8 by default.
    #[must_use]
    pub fn smallest_class(mut self, bytes: usize) -> Self {
        self.smallest_class = bytes;
        self
    }

    /// The smallest slab; the provider's granularity if that is more. 64 KiB by default. It may be up to
    /// 1 GiB, and more than 16 MiB counts as that, since each thread has slabs of its own.
    #[must_use]
    pub fn slab_size(mut self, bytes: usize) -> Self {
        self.slab_size = bytes;
        self
    }

    /// How many idle regions a class of more than half a slab keeps. A smaller class keeps one
    /// empty slab. 4 by default. From 256 on, it can keep more while use is steady, which is faster.
    #[must_use]
    pub fn capacity(mut self, regions: usize) -> Self {
        self.capacity = regions;
        self
    }

    /// A larger request goes straight to the provider. 4 MiB by default.
    #[must_use]
    pub fn largest_pooled(mut self, bytes: usize) -> Self {
        self.largest_pooled = bytes;
        self
    }

    fn slab_size_on(&self, provider: &Capabilities) -> usize {
        self.slab_size.min(LARGEST_SLAB).next_multiple_of(provider.granularity()).max(PAGE)
    }
}

/// Size classes that each have regions of their own, as in Unified Runtime's disjoint pool.
///
/// To pool blocks of up to 64 MiB, and keep 16 idle ones of each class:
///
/// ```
/// use subpool::strategies::{Bucket, BucketConfig};
/// # use subpool::{PoolManager, SubPool, providers::Host};
///
/// let config = BucketConfig::default().largest_pooled(64 << 20).capacity(16);
/// let mapping = move |(): &()| Ok(SubPool::with(config.clone(), Host::new()));
/// let manager = PoolManager::<(), Bucket, _>::builder(mapping).build()?;
/// assert_eq!(manager.allocate(&(), 5 << 20, 8)?.size(), 6 << 20);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// The classes are the powers of two and their midpoints. Up to half a slab, a region is one slab
/// of equal blocks; above that, it is one block. Nothing is split or merged.
#[derive(Debug)]
pub struct Bucket {
    smallest_class: usize,
    slab_size: usize,
    capacity: usize,
    /// By class index: those of slabs, and then those of single blocks.
    buckets: Vec<Shelf>,
    /// The buckets that may hold more than they keep.
    overfull: Vec<usize>,
    /// By region id.
    regions: Vec<Option<Region>>,
}

#[derive(Debug, Default)]
struct Shelf {
    /// The most recently freed last.
    idle: VecDeque<Region>,
    in_use: usize,
}

impl Bucket {
    /// The bucket that serves `request`, and the size of its spans.
    fn bucket_for(&self, request: SpanRequest) -> (usize, usize) {
        if let Some(class) = request.block_size() {
            return (class_index(class + 1) - 1, request.size());
        }
        let index = class_index(request.size().next_multiple_of(self.smallest_class));
        (CLASSES.len() + index, CLASSES[index].next_multiple_of(self.smallest_class.max(PAGE)))
    }

    fn surplus(&self, bucket: usize) -> usize {
        let shelf = &self.buckets[bucket];
        // While a class has slabs out, a thread's cache keeps its one empty slab.
        let keeps =
            if bucket < CLASSES.len() { usize::from(shelf.in_use == 0) } else { self.capacity };
        shelf.idle.len().saturating_sub(keeps)
    }

    #[inline]
    fn reuse(&mut self, bucket: usize, size: usize, align: usize) -> Option<Span> {
        let idle = &mut self.buckets[bucket].idle;
        let fits = |region: &Region| region.size() >= size && region.padding(0, align) == 0;
        let region = idle.remove(idle.iter().rposition(fits)?)?;
        Some(self.take(bucket, region, size))
    }

    fn take(&mut self, bucket: usize, region: Region, size: usize) -> Span {
        self.buckets[bucket].in_use += 1;
        Span::new(region.id(), 0, size).with_token(bucket)
    }

    /// Offers a bucket's regions, the oldest first, until it is within its capacity.
    fn release_surplus(&mut self, bucket: usize, reclaim: &mut Reclaim<'_>) -> bool {
        while self.surplus(bucket) > 0 {
            let idle = &mut self.buckets[bucket].idle;
            if !reclaim.release_region(idle[0].id()) {
                return false;
            }
            idle.pop_front();
        }
        true
    }
}

impl Strategy for Bucket {
    type Config = BucketConfig;

    fn plan(config: &BucketConfig, provider: &Capabilities) -> Result<Plan, Error> {
        check_power_of_two("smallest class", config.smallest_class, 8, 1 << 30)?;
        if config.slab_size > 1 << 30 {
            let message =
                format!("the slab size is {}, which is more than 1 GiB", config.slab_size);
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        let slab_size = config.slab_size_on(provider);
        let classes = CLASSES.into_iter().filter(|class| class % config.smallest_class == 0);
        let plan = Plan::new().with_largest_pooled(config.largest_pooled).with_short_slabs(true);
        let plan =
            plan.with_parking(config.capacity >= AMPLE_CAPACITY).with_span_sizes_per_doubling(2);
        Ok(classes
            .take_while(|&class| class <= slab_size / 2)
            .fold(plan, |plan, class| plan.with_class(class, slab_for(class, slab_size))))
    }

    fn new(config: &BucketConfig, provider: &Capabilities) -> Self {
        Self {
            smallest_class: config.smallest_class,
            slab_size: config.slab_size_on(provider),
            capacity: config.capacity,
            buckets: (0..2 * CLASSES.len()).map(|_| Shelf::default()).collect(),
            overfull: Vec::new(),
            regions: Vec::new(),
        }
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        let (bucket, size) = self.bucket_for(request);
        let mut span = self.reuse(bucket, size, request.align());
        if span.is_none() && request.is_last_try() {
            // Any class's region will do, and goes back to that class.
            span = (0..self.buckets.len())
                .find_map(|other| self.reuse(other, request.size(), request.align()));
        }
        match span {
            Some(span) => Placement::Span(span),
            None if request.block_size().is_some() => Placement::Grow(Growth::new(size)),
            None => Placement::Grow(Growth::new(size).with_preferred(self.slab_size)),
        }
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        let index = region.id().index();
        self.regions.resize(self.regions.len().max(index + 1), None);
        self.regions[index] = Some(region);
        let (bucket, size) = self.bucket_for(request);
        self.take(bucket, region, size)
    }

    fn free(&mut self, span: Span) -> bool {
        let bucket = span.token();
        let shelf = &mut self.buckets[bucket];
        shelf.in_use -= 1;
        shelf.idle.extend(self.regions[span.region().index()]);
        let is_overfull = self.surplus(bucket) > 0;
        if is_overfull && !self.overfull.contains(&bucket) {
            self.overfull.push(bucket);
        }
        is_overfull
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        let mut overfull = std::mem::take(&mut self.overfull);
        overfull.retain(|&bucket| !self.release_surplus(bucket, reclaim));
        self.overfull = overfull;
        if reclaim.cause() == Cause::Pressure {
            for shelf in self.buckets.iter_mut().rev() {
                shelf
                    .idle
                    .retain(|region| reclaim.wanted() == 0 || !reclaim.release_region(region.id()));
            }
        }
    }

    fn largest_hole(&self) -> usize {
        let latest = self.buckets.iter().filter_map(|shelf| shelf.idle.back());
        latest.map(|region| region.size()).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strategies::driver::*;

    #[test]
    fn a_class_keeps_its_capacity_and_the_oldest_go() {
        let mut bucket = Driver::<Bucket>::new(&BucketConfig::default().capacity(2), false);
        let spans = [(); 3].map(|()| bucket.allocate(MIB + 1));
        assert_eq!(spans.map(|span| bucket.strategy.free(span)), [false, false, true]);
        bucket.reclaim(Cause::Routine, 0);
        assert_eq!(bucket.books.regions, [0, 1536 * KIB, 1536 * KIB]);
    }

    #[test]
    fn another_class_serves_only_a_last_try_and_gets_its_region_back() {
        let mut bucket = Driver::<Bucket>::new(&BucketConfig::default(), false);
        let large = bucket.allocate(2 * MIB);
        bucket.strategy.free(large);
        assert_eq!((bucket.reuse(MIB, false), bucket.reuse(3 * MIB, true)), (None, None));
        let small = bucket.reuse(MIB, true).unwrap();
        bucket.strategy.free(small);
        assert_eq!(bucket.reuse(2 * MIB, false), Some(large));
    }
}
