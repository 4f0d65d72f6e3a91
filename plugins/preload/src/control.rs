//! The disjoint pool's CTL paths.

use std::sync::atomic::AtomicUsize;

use subpool_umf::{Code, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED, Query, UmfPool};

use crate::disjoint::Disjoint;
use crate::settings::Settings;
use crate::trace::{Counts, bucket_sizes, total};

pub(crate) fn read(pool: &Disjoint, query: &Query<'_>) -> Result<(), Code> {
    let settings = &pool.settings;
    let smallest_class = settings.smallest_class_on(pool.backend);
    let counts = pool.counter.as_ref().map(|counter| counter.buckets.as_slice());
    match *query.path.split('.').collect::<Vec<_>>() {
        ["params", "slab_min_size"] => query.answer(settings.slab_size),
        ["params", "max_poolable_size"] => query.answer(settings.largest_pooled),
        ["params", "capacity"] => query.answer(settings.capacity),
        ["params", "min_bucket_size"] => query.answer(smallest_class),
        ["params", "pool_trace"] => query.answer(settings.trace),
        ["stats", "used_memory" | "reserved_memory"] => pool.pool().control(query),
        ["stats", name] => query.answer(count(name, counts)?),
        ["buckets", "count"] => query.answer(bucket_sizes(smallest_class).len()),
        ["buckets", index, ref rest @ ..] => {
            // SAFETY: it is the path's one index.
            let index = unsafe { query.index(index) }?;
            let size = *bucket_sizes(smallest_class).get(index).ok_or(INVALID_ARGUMENT)?;
            match *rest {
                ["size"] => query.answer(size),
                ["stats", name] => {
                    query.answer(count(name, counts.map(|all| &all[index..=index]))?)
                }
                _ => Err(INVALID_CTL_PATH),
            }
        }
        _ => Err(INVALID_CTL_PATH),
    }
}

/// The sum of a counter over `buckets`, which are `None` unless calls are counted.
fn count(name: &str, buckets: Option<&[Counts]>) -> Result<usize, Code> {
    let counter: fn(&Counts) -> &AtomicUsize = match name {
        "alloc_num" => |counts| &counts.allocations,
        "alloc_pool_num" => |counts| &counts.from_pool,
        "free_num" => |counts| &counts.frees,
        // Our regions are not a bucket's slabs. This is also the disjoint pool's answer when it has not counted.
        "curr_slabs_in_use" | "curr_slabs_in_pool" | "max_slabs_in_use" | "max_slabs_in_pool" => {
            return Err(NOT_SUPPORTED);
        }
        _ => return Err(INVALID_CTL_PATH),
    };
    Ok(total(buckets.ok_or(NOT_SUPPORTED)?, counter))
}

/// `settings`, after a query that writes one of them.
pub(crate) fn changed(mut settings: Settings, query: &Query<'_>) -> Result<Settings, Code> {
    // SAFETY: any bytes are an integer.
    let size = || unsafe { query.number::<usize>() };
    match query.path {
        "params.slab_min_size" => settings.slab_size = size()?,
        "params.max_poolable_size" => settings.largest_pooled = size()?,
        "params.capacity" => settings.capacity = size()?,
        "params.min_bucket_size" => settings.smallest_class = Some(size()?),
        // SAFETY: as above.
        "params.pool_trace" => settings.trace = unsafe { query.number() }?,
        _ => return Err(INVALID_CTL_PATH),
    }
    Ok(settings)
}
