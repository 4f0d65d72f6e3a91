//! The arena: its size classes, how it grows, and what it keeps.

use std::ops::Range;

use super::config::ArenaConfig;
use super::decay::Decay;
use super::extents::Id;
use super::space::Space;
use crate::placement::{Cause, Growth, PAGE, Placement, Plan, Reclaim, Region, Span, SpanRequest};
use crate::strategies::common::{check_power_of_two, slab_for};
use crate::{Capabilities, Error, ErrorKind, Strategy, VirtualMemory};

const SLAB: usize = 64 << 10;
/// Larger blocks are whole pages, and have an extent each.
const LARGEST_CLASS: usize = 32 << 10;
const SMALLEST_REGION: usize = 2 << 20;

/// A span's token is its extent's id, the index of its space from this bit on, and a flag for pages
/// that are on their way out, and no block.
const SPACE_BIT: usize = 32;
const LEAVING: usize = 1 << 34;

/// Medium spans get a space of their own once holes that have no whole handle come to this part of
/// the reserved bytes, and to this many pages. Until then they share the large ones' holes, which saves a
/// real job up to a third of its driver time.
const STUCK_SHARE: usize = 50;
const STUCK_PAGES: usize = 8;
/// They are those below this many pages, or below this part of the reserved bytes: a few handles.
const MEDIUM_PAGES: usize = 4;
const MEDIUM_SHARE: usize = 64;

/// Best fit with splitting and merging, after jemalloc.
///
/// To keep blocks out of each other's 128-byte cache lines:
///
/// ```
/// use subpool::strategies::{Arena, ArenaConfig};
/// # use subpool::{PoolManager, SubPool, providers::Host};
///
/// let config = ArenaConfig::default().smallest_class(128);
/// let mapping = move |(): &()| Ok(SubPool::with(config.clone(), Host::new()));
/// let manager = PoolManager::<(), Arena, _>::builder(mapping).build()?;
/// assert_eq!(manager.allocate(&(), 8, 8)?.size(), 128);
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// Blocks of up to 32 KiB come from slabs, with several classes for each doubling. Slabs and larger
/// blocks are carved from extents. Where the provider has virtual memory, an arena grows in place,
/// and idle pages go back from the middle of it, or move to where a block needs them.
#[derive(Debug)]
pub struct Arena {
    /// For large, medium and small spans. One that lies between larger ones keeps all of each handle
    /// that it touches, however long after they have gone.
    spaces: [Space; 3],
    /// Spans below these sizes are medium, and small.
    medium: usize,
    small: usize,
    /// The size of the latest span that no hole had room for.
    last_miss: usize,
    granularity: usize,
    decay: Decay,
    virtual_memory: bool,
}

impl Arena {
    #[inline(always)]
    fn space(&mut self, flags: usize) -> &mut Space {
        &mut self.spaces[((flags >> SPACE_BIT) & 3).min(2)]
    }

    #[inline(always)]
    fn flags_for(&self, request: SpanRequest) -> usize {
        (usize::from(request.size() < self.medium) + usize::from(request.size() < self.small))
            << SPACE_BIT
    }

    #[inline(always)]
    fn hand_out(&mut self, (id, span): (Id, Span), flags: usize) -> Span {
        self.decay.add(span.size());
        span.with_token(id as usize | flags)
    }

    /// Places a span that no hole of its own space has room for.
    #[cold]
    fn after_miss(&mut self, request: SpanRequest, own: usize) -> Placement {
        self.last_miss = request.size();
        let reuse = |flags| Some((self.space(flags).reuse(request)?, flags));
        let elsewhere =
            request.is_last_try().then(|| (0..3).map(|index| index << SPACE_BIT).find_map(reuse));
        let placed = elsewhere.flatten().or_else(|| {
            request.may_grow().then(|| Some((self.space(own).extend(request)?, own))).flatten()
        });
        if let Some((placed, flags)) = placed {
            return Placement::Span(self.hand_out(placed, flags));
        }
        let growth =
            Growth::new(request.size()).with_any_size(true).with_virtual(self.virtual_memory);
        Placement::Grow(growth.with_preferred(self.region_size_for(request.size())))
    }

    /// After a round that has found too few pages to move.
    fn note_stuck_holes(&mut self, reclaim: &Reclaim<'_>) {
        let (reserved, page) = (reclaim.reserved(), 2 * self.small);
        let stuck = (reserved + reclaim.wanted()).saturating_sub(self.decay.in_use());
        let medium = (MEDIUM_PAGES * page).max(reserved / MEDIUM_SHARE);
        // It would not help a span that is about as large as those that are in its way.
        if stuck > (reserved / STUCK_SHARE).max(STUCK_PAGES * page) && self.last_miss > 2 * medium {
            self.medium = self.medium.max(medium);
        }
    }

    /// A region that spans of `size` would fill, but for a sixteenth that the provider may round up.
    fn region_size_for(&self, size: usize) -> usize {
        let held: usize = self.spaces.iter().map(|space| space.held).sum();
        let least = ((held / 32).max(SMALLEST_REGION) / size).max(1);
        let wastes_little =
            |&bytes: &usize| bytes.next_multiple_of(self.granularity) % size <= bytes / 16;
        (least..least + 16).map(|count| count * size).find(wastes_little).unwrap_or(least * size)
    }
}

impl Strategy for Arena {
    type Config = ArenaConfig;

    fn plan(config: &ArenaConfig, _: &Capabilities) -> Result<Plan, Error> {
        check_power_of_two("smallest class", config.smallest_class, 8, PAGE)?;
        check_power_of_two("number of classes per doubling", config.classes_per_doubling, 1, 16)?;
        if config.arenas == 0 {
            return Err(Error::new(ErrorKind::InvalidConfig, "the number of arenas is zero"));
        }
        let step = |class: usize| {
            ((1 << class.ilog2()) / config.classes_per_doubling).max(config.smallest_class)
        };
        let classes =
            std::iter::successors(Some(config.smallest_class), |&class| Some(class + step(class)));
        let bad_slack = || Error::new(ErrorKind::InvalidConfig, "the slack is not from 0 to 1000");
        let slack = f64::from(config.slack.ok_or_else(bad_slack)?) / 1e6;
        let plan = Plan::new()
            .with_instances(config.arenas)
            .with_parking(config.parking)
            .with_short_slabs(true);
        let plan = if config.moving_pages { plan.with_moving_pages(slack) } else { plan };
        // Whole blocks only, so that no slab ends in a page that it cannot use.
        let slab = |class: usize| slab_for(class, SLAB / class * class);
        Ok(classes
            .take_while(|&class| class <= LARGEST_CLASS)
            .fold(plan, |plan, class| plan.with_class(class, slab(class))))
    }

    fn new(config: &ArenaConfig, provider: &Capabilities) -> Self {
        let pages = provider.virtual_memory().filter(|_| config.virtual_memory);
        let page = pages.map_or(PAGE, VirtualMemory::page_size);
        Self {
            spaces: [(); 3].map(|()| Space::new(page)),
            medium: page / 2,
            last_miss: 0,
            small: page / 2,
            granularity: provider.granularity(),
            decay: Decay::new(config.decay),
            virtual_memory: pages.is_some(),
        }
    }

    #[inline(always)]
    fn allocate(&mut self, request: SpanRequest) -> Placement {
        let flags = self.flags_for(request);
        match self.space(flags).reuse(request) {
            Some(placed) => Placement::Span(self.hand_out(placed, flags)),
            None => self.after_miss(request, flags),
        }
    }

    fn add_region(&mut self, region: Region, request: SpanRequest) -> Span {
        let flags = self.flags_for(request);
        let placed = self.space(flags).add_region(region, request);
        self.hand_out(placed, flags)
    }

    #[inline]
    fn free(&mut self, span: Span) -> bool {
        self.space(span.token()).free(span.token() as Id);
        span.token() & LEAVING == 0 && self.decay.subtract(span.size())
    }

    fn free_unmapped(&mut self, span: Span, gaps: &[Range<usize>]) {
        self.space(span.token()).free_unmapped(span.token() as Id, gaps);
        if span.token() & LEAVING == 0 {
            self.decay.subtract(span.size());
        }
    }

    fn reclaim(&mut self, reclaim: &mut Reclaim<'_>) {
        let (cause, reserved) = (reclaim.cause(), reclaim.reserved());
        // What the recent peak took, with room for the holes between its blocks.
        let needed = self.decay.tick(reclaim.now()).saturating_mul(3) / 2;
        let needed = if needed == 0 { 0 } else { needed + SMALLEST_REGION };
        let target = reserved.saturating_sub(reclaim.wanted());
        let target = if cause == Cause::Move { target } else { target.min(needed) };
        if target >= reserved && cause != Cause::Growth && reclaim.wanted() == 0 {
            return;
        }
        let excess = |reclaim: &Reclaim<'_>| reclaim.reserved().saturating_sub(target);
        for (index, space) in self.spaces.iter_mut().enumerate() {
            if cause != Cause::Move {
                // Before growth, no idle region can serve the request: each would add to the peak.
                space.release_regions(reclaim, |reclaim| {
                    cause == Cause::Growth || excess(reclaim) > 0
                });
                // Addresses cost nothing, so they stay unless everything is to go.
                if target == 0 {
                    space.release_addresses(reclaim);
                }
            }
            if excess(reclaim) > 0 {
                space.release_pages(reclaim, cause == Cause::Move, excess, |id| {
                    id as usize | index << SPACE_BIT | LEAVING
                });
            }
        }
        // Holes that only wait for a stream are not stuck.
        if cause == Cause::Move && reclaim.wanted() > 0 && !reclaim.has_met_pending() {
            self.note_stuck_holes(reclaim);
        }
    }

    fn resize(&mut self, span: Span, size: usize) -> Option<Span> {
        let resized = self.space(span.token()).resize(span.token() as Id, size)?;
        self.decay.subtract(span.size());
        self.decay.add(size);
        Some(resized.with_token(span.token()))
    }

    fn largest_hole(&self) -> usize {
        self.spaces.iter().map(Space::largest_hole).max().unwrap_or(0)
    }
}
