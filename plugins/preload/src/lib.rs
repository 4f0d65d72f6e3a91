//! The functions of UMF's disjoint pool, answered by subpool. Preloaded, they replace the pools of
//! Unified Runtime's adapters.
//!
//! Their arguments are as UMF's `pool_disjoint.h` describes them.

#![allow(non_snake_case)]

mod log;
mod settings;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;

use subpool::CacheLimit;
use subpool_umf::{Code, INVALID_ARGUMENT, Ops, Pool, ops, status};

use settings::Settings;

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolOps() -> &'static Ops {
    const { &ops(initialize, get_name) }
}

unsafe extern "C" fn initialize(
    provider: *mut c_void,
    settings: *const c_void,
    pool: &mut *mut Pool,
) -> Code {
    status(|| {
        // SAFETY: these are what `umfDisjointPoolParamsCreate` made, or null.
        let settings = unsafe { settings.cast::<Settings>().as_ref() }.cloned().unwrap_or_default();
        // SAFETY: UMF keeps the provider for as long as the pool.
        *pool = Box::into_raw(Box::new(unsafe { settings.into_pool(provider) }?));
        Ok(())
    })
}

extern "C" fn get_name(_: *mut Pool, name: Option<&mut *const c_char>) -> Code {
    status(|| name.map(|name| *name = c"subpool".as_ptr()).ok_or(INVALID_ARGUMENT))
}

fn give<T>(out: Option<&mut MaybeUninit<T>>, make: impl FnOnce() -> T) -> Code {
    status(|| out.map(|out| _ = out.write(make())).ok_or(INVALID_ARGUMENT))
}

fn end<T>(handle: Option<Box<T>>) -> Code {
    status(|| {
        drop(handle);
        Ok(())
    })
}

fn set(settings: Option<&mut Settings>, change: impl FnOnce(&mut Settings)) -> Code {
    status(|| settings.map(change).ok_or(INVALID_ARGUMENT))
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsCreate(out: Option<&mut MaybeUninit<Box<Settings>>>) -> Code {
    give(out, Box::default)
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsDestroy(settings: Option<Box<Settings>>) -> Code {
    end(settings)
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetMinBucketSize(
    settings: Option<&mut Settings>,
    bytes: usize,
) -> Code {
    set(settings.filter(|_| bytes.is_power_of_two()), |settings| settings.smallest_class = bytes)
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetMaxPoolableSize(
    settings: Option<&mut Settings>,
    bytes: usize,
) -> Code {
    set(settings, |settings| settings.largest_pooled = bytes)
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetSlabMinSize(
    settings: Option<&mut Settings>,
    bytes: usize,
) -> Code {
    set(settings, |settings| settings.slab_size = bytes)
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetCapacity(
    settings: Option<&mut Settings>,
    slabs: usize,
) -> Code {
    set(settings, |settings| settings.capacity = slabs)
}

/// Tracing is the disjoint pool's own. A log takes its place.
#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetTrace(
    settings: Option<&mut Settings>,
    _level: c_int,
) -> Code {
    set(settings, |_| ())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn umfDisjointPoolParamsSetName(
    settings: Option<&mut Settings>,
    name: *const c_char,
) -> Code {
    set(settings.filter(|_| !name.is_null()), |settings| {
        // SAFETY: the name is a string.
        settings.set_name(unsafe { CStr::from_ptr(name) })
    })
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetSharedLimits(
    settings: Option<&mut Settings>,
    limit: Option<&Option<CacheLimit>>,
) -> Code {
    set(settings, |settings| settings.cache_limit = limit.cloned().flatten())
}

/// The adapters pass `SIZE_MAX` for no limit.
#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolSharedLimitsCreate(
    bytes: usize,
    out: Option<&mut MaybeUninit<Box<Option<CacheLimit>>>>,
) -> Code {
    give(out, || Box::new((bytes < usize::MAX).then(|| CacheLimit::new(bytes))))
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolSharedLimitsDestroy(limit: Option<Box<Option<CacheLimit>>>) -> Code {
    end(limit)
}
