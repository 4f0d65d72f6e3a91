//! Private pools: sub-pools that keep their memory, and can bring back an earlier set of live blocks.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

use super::fixed::{Fixed, Pin};
use crate::contract::capabilities::VirtualMemory;
use crate::contract::span::Span;
use crate::contract::strategy::Plan;
use crate::error::{Error, ErrorKind};
use crate::pool::{Blueprint, Depth, Drain, Pool, Request, Scope, SlowPath};
use crate::state::Operation;

/// The heap and the span of each block, by address.
pub(crate) type Layout = BTreeMap<NonZero<usize>, (usize, Span)>;

type Pointers = Vec<NonNull<u8>>;

/// A private pool on the provider of `blueprint`. Its pages move if that one's do.
pub(crate) fn private_blueprint(blueprint: Blueprint, is_virtual: bool) -> (Blueprint, Pin) {
    let (capabilities, pin) = (&blueprint.capabilities, Pin::default());
    let page = capabilities.virtual_memory().filter(|_| is_virtual).map(VirtualMemory::page_size);
    let (largest_shared, theirs) = (capabilities.largest_shared_region(), pin.clone());
    let new_strategy =
        Arc::new(move || Box::new(Fixed::new(page, largest_shared, theirs.clone())) as _);
    let plan = Plan { keeps_memory: true, slack: blueprint.plan.slack, ..Plan::new() };
    // A graph uses its blocks long after they were freed.
    (Blueprint { plan, new_strategy, sanitizer: None, ..blueprint }, pin)
}

/// The blocks that are live, and those that are put off.
pub(crate) fn layouts(pool: &Pool) -> (Layout, Layout) {
    let (mut live, mut put_off) = (Layout::new(), Layout::new());
    for (index, heap) in pool.heaps.iter().enumerate() {
        for (span, address, is_live) in heap.spans() {
            if is_live { &mut live } else { &mut put_off }.insert(address, (index, span));
        }
    }
    (live, put_off)
}

/// Frees the live blocks that are not in `wanted`, and makes live those that are. Returns both.
///
/// # Safety
///
/// `wanted` is a layout of this pool, on which no other call is in flight. The blocks that go are the
/// caller's to free.
pub(crate) unsafe fn restore(pool: &Pool, wanted: &Layout) -> Result<(Pointers, Pointers), Error> {
    pool.state.check(Operation::Allocate)?;
    Drain::new(pool).gather(Depth::All);
    let (mut live, put_off) = layouts(pool);
    let mut missing = wanted.clone();
    missing.retain(|address, place| live.get(address) != Some(place));
    live.retain(|address, place| wanted.get(address) != Some(place));

    let map = &pool.backing.map;
    let views: Vec<_> = live.keys().filter_map(|address| map.find(address.get())).collect();
    let blocks = views.iter().map(|view| (view.base.addr(), view.size));
    let exported = blocks.filter(|(start, _)| pool.deferred.is_guarded(start.get()));
    let is_needed = |(start, size): (NonZero<usize>, usize)| {
        let before = missing.range(..start.saturating_add(size)).next_back();
        before.is_some_and(|(other, (_, span))| other.get() + span.size > start.get())
    };
    let taken = || {
        let message =
            "cannot restore: a block that waits for a fence, or is exported, is in the way";
        Error::new(ErrorKind::Unsupported, message)
    };
    if put_off.iter().map(|(&start, (_, span))| (start, span.size)).chain(exported).any(is_needed) {
        return Err(taken());
    }

    let freed: Pointers = views.iter().map(|view| view.base).collect();
    // SAFETY: the caller's promise.
    freed.iter().try_for_each(|&ptr| unsafe { Scope { map, manager: None }.free(ptr) })?;
    let place = |&(heap, span): &(usize, Span)| {
        let block = pool.heaps.at(heap).place_at(span).ok_or_else(taken)?.first_block();
        let request = Request { size: span.size, align: 1, stream: None };
        SlowPath { pool, request }.report(Some(block));
        Ok(block.ptr())
    };
    Ok((freed, missing.values().map(place).collect::<Result<_, Error>>()?))
}
