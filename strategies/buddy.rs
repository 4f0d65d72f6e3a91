//! Power-of-two splitting and merging.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::common::{check_power_of_two, slab_for, would_pin};
use crate::placement::{
    Cause, Growth, PAGE, Placement, Plan, Reclaim, Region, RegionId, Span, SpanRequest,
};
use crate::{Capabilities, Error, Strategy};

/// A region that has been seen idle for this long goes, as an arena's memory does by default.
const DECAY: Duration = Duration::from_secs(10);
const SLAB: usize = 64 << 10;
/// Smaller blocks come from slabs, through the thread caches.
const LARGEST_CLASS: usize = 32 << 10;

/// The settings of [`Buddy`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BuddyConfig {
    smallest_class: usize,
    region_size: usize,
    idle_regions: usize,
    parking: bool,
}

impl Default for BuddyConfig {
    fn default() -> Self {
        Self { smallest_class: 8, region_size: 64 << 20, idle_regions: 4, parking: true }
    }
}

impl BuddyConfig {
    /// The smallest block, a power of two. 8 by default.
    #[must_use]
    pub fn smallest_class(mut self, bytes: usize) -> Self {
        self.smallest_class = bytes;
        self
    }

    /// The size that regions double up to as the pool grows, a power of two. A larger block gets
    /// a larger region. 64 MiB by default.
    #[must_use]
    pub fn region_size(mut self, bytes: usize) -> Self {
        self.region_size = bytes;
        self
    }

    /// How many regions with no blocks are kept. 4 by default.
    #[must_use]
    pub fn idle_regions(mut self, regions: usize) -> Self {
        self.idle_regions = regions;
        self
    }

    /// Whether, while use is steady, a freed block of over 32 KiB is kept whole for the next request of
    /// its size. On by default.
    #[must_use]
    pub fn parking(mut self, enabled: bool) -> Self {
        self.parking = enabled;
        self
    }
}

/// The buddy system: every block is a power of two, made by halving a larger one, and merges with
/// its other half when both are free.
///
/// To cut blocks from regions of 16 MiB:
///
/// ```
/// use subpool::strategies::{Buddy, BuddyConfig};
/// # use subpool::{PoolManager, SubPool, providers::Host};
///
/// let config = BuddyConfig::default().region_size(16 << 20);
/// let mapping = move |(): &()| Ok(SubPool::with(config.clone(), Host::new()));
/// let manager = PoolManager::<(), Buddy, _>::builder(mapping).build()?;
/// assert_eq!(manager.allocate(&(), 3 << 20, 8)?.size(), 4 << 20);
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Debug)]
pub struct Buddy {
    config: BuddyConfig,
    /// By order, the logarithm of the size. The lowest region and offset are used first.
    free: [BTreeSet<(RegionId, usize)>; 64],
    /// A bit for each order that has a free span.
    orders: u64,
    /// By region id, each with the order of the part that is used.
    regions: Vec<Option<(Region, u32)>>,
    /// The regions that are wholly free, the most recently freed last.
    idle: Vec<(RegionId, Option<Instant>)>,
    /// It wraps around, and the clock is read then.
    frees: u8,
    held: usize,
}

impl Buddy {
    fn order_of(&self, size: usize) -> u32 {
        size.max(self.config.smallest_class).next_power_of_two().ilog2()
    }

    fn region(&self, id: RegionId) -> (Region, u32) {
        self.regions[id.index()].expect("a span's region exists")
    }

    fn insert(&mut self, order: u32, region: RegionId, offset: usize) {
        self.free[order as usize].insert((region, offset));
        self.orders |= 1 << order;
    }

    fn remove(&mut self, order: u32, region: RegionId, offset: usize) -> bool {
        let spans = &mut self.free[order as usize];
        let was_free = spans.remove(&(region, offset));
        self.orders &= !(u64::from(spans.is_empty()) << order);
        was_free
    }

    /// Halves the span of order `from` at `start` down to order `to`, keeping the half with `target`.
    fn split(&mut self, region: RegionId, target: usize, from: u32, to: u32) -> Span {
        for order in to..from {
            self.insert(order, region, (target >> order ^ 1) << order);
        }
        Span::new(region, target, 1 << to)
    }

    /// The smallest free span with room for `order` as `request` wants it, and where in it that is.
    fn find(&self, order: u32, request: SpanRequest) -> Option<(u32, RegionId, usize, usize)> {
        let mut orders = self.orders >> order << order;
        // For a large alignment, a quick search looks at a few of each order.
        let looks = if request.is_thorough() { usize::MAX } else { 8 };
        while orders != 0 {
            let found = orders.trailing_zeros();
            for &(id, start) in self.free[found as usize].iter().take(looks) {
                let (region, top) = self.region(id);
                let target = start + region.padding(start, request.align());
                if target.is_multiple_of(1 << order)
                    && target - start < 1 << found
                    && !(found == top && would_pin(1 << top, request))
                {
                    return Some((found, id, start, target));
                }
            }
            orders &= orders - 1;
        }
        None
    }

    fn release(&mut self, id: RegionId, reclaim: &mut Reclaim<'_>) -> bool {
        let is_released = reclaim.release_region(id);
        if is_released {
            let order = self.region(id).1;
            self.remove(order, id, 0);
            self.held -= 1 << order;
        }
        is_released
    }
}

impl Strategy for Buddy {
    type Config = BuddyConfig;

    fn plan(config: &BuddyConfig, _: &Capabilities) -> Result<Plan, Error> {
        check_power_of_two("smallest class", config.smallest_class, 8, 1 << 30)?;
        check_power_of_two("region size", config.region_size, PAGE, 1 << 40)?;
        let classes = std::iter::successors(Some(config.smallest_class), |class| Some(2 * class));
        let classes = classes.take_while(|&class| class <= LARGEST_CLASS);
        let plan = Plan::new()
            .with_short_slabs(true)
            .with_parking(config.parking)
            .with_span_sizes_per_doubling(1);
        Ok(classes
            .fold(plan, |plan, class| plan.with_class(class, slab_for(class, SLAB.max(4 * class)))))
    }

    fn new(config: &BuddyConfig, _: &Capabilities) -> Self {
        Self {
            config: config.clone(),
            free: std::array::from_fn(|_| BTreeSet::new()),
            orders: 0,
            regions: Vec::new(),
            idle: Vec::new(),
            frees: 0,
            held: 0,
        }
    }

    fn allocate(&mut self, request: SpanRequest) -> Placement {
        let order = self.order_of(request.size());
        let Some((found, region, start, target)) = self.find(order, request) else {
            let step = self.held.next_power_of_two().max(2 << 20).min(self.config.region_size);
            return Placement::Grow(
                Growth::new(1 << order).with_preferred(step).with_any_size(true),
            );
        };
        self.remove(found, region, start);
        if found == self.region(region).1 {
            self.idle.retain(|&(idle, _)| idle != region);
        }
        Placement::Span(self.split(region, target, found, order))
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        let (index, top) = (region.id().index(), region.size().ilog2());
        self.regions.resize(self.regions.len().max(index + 1), None);
        self.regions[index] = Some((region, top));
        self.held += 1 << top;
        self.split(region.id(), 0, top, self.order_of(request.size()))
    }

    fn free(&mut self, span: Span) -> bool {
        let (region, top) = (span.region(), self.region(span.region()).1);
        let (mut offset, mut order) = (span.offset(), span.size().ilog2());
        while order < top && self.remove(order, region, offset ^ 1 << order) {
            offset &= !(1 << order);
            order += 1;
        }
        self.insert(order, region, offset);
        if order == top {
            self.idle.push((region, None));
        }
        self.frees = self.frees.wrapping_add(1);
        (order == top && self.idle.len() > self.config.idle_regions)
            || (self.frees == 0 && !self.idle.is_empty())
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        // An idle region that could not serve a request is only in the way of the next one.
        let keeps = if reclaim.cause() == Cause::Growth { 0 } else { self.config.idle_regions };
        let mut idle = std::mem::take(&mut self.idle);
        let mut surplus = idle.len().saturating_sub(keeps);
        idle.retain_mut(|(id, since)| {
            let is_stale =
                reclaim.now().duration_since(*since.get_or_insert(reclaim.now())) >= DECAY;
            let is_unwanted = surplus > 0 || reclaim.wanted() > 0 || is_stale;
            let is_released = is_unwanted && self.release(*id, reclaim);
            surplus = surplus.saturating_sub(is_released.into());
            !is_released
        });
        self.idle = idle;
    }

    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        let (region, offset) = (span.region(), span.offset());
        let (old, new) = (span.size().ilog2(), self.order_of(size));
        let is_free =
            |order: u32| self.free[order as usize].contains(&(region, offset + (1 << order)));
        if !offset.is_multiple_of(1 << new) || !(old..new).all(is_free) {
            return None;
        }
        for order in old..new {
            self.remove(order, region, offset + (1 << order));
        }
        Some(self.split(region, offset, old, new))
    }

    fn largest_hole(&self) -> usize {
        self.orders.checked_ilog2().map_or(0, |order| 1 << order)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strategies::driver::*;

    #[test]
    fn only_the_halves_of_one_span_merge() {
        let mut buddy = Driver::<Buddy>::new(&BuddyConfig::default(), false);
        let quarters = [(); 4].map(|()| buddy.allocate(300 * KIB));
        assert_eq!(quarters.map(|span| span.offset() / KIB), [0, 512, 1024, 1536]);
        quarters[1..3].iter().for_each(|&span| _ = buddy.strategy.free(span));
        assert_eq!(buddy.reuse(MIB, true), None);
        buddy.strategy.free(quarters[3]);
        assert_eq!(buddy.reuse(MIB, false).map(Span::offset), Some(MIB));
    }

    #[test]
    fn a_huge_idle_region_is_cut_up_only_on_a_last_try() {
        let mut buddy = Driver::<Buddy>::new(&BuddyConfig::default(), false);
        let huge = buddy.allocate(1024 * MIB);
        buddy.strategy.free(huge);
        assert_eq!([false, true].map(|is_last| buddy.reuse(MIB, is_last).is_some()), [false, true]);
    }
}
