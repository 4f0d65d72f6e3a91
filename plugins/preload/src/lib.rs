//! The functions of UMF's disjoint pool, answered by subpool. Preloaded, they replace the pools of
//! Unified Runtime's adapters.
//!
//! Their arguments are as UMF's `pool_disjoint.h` describes them.

#![allow(non_snake_case)]

mod control;
mod disjoint;
mod exit;
mod log;
mod settings;
mod trace;

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use subpool::CacheLimit;
use subpool_umf::{Code, INVALID_ARGUMENT, Ops, status};

use disjoint::Disjoint;
use settings::Settings;

/// Gives each function the version that it has in UMF 1. `build.rs` says why.
macro_rules! versioned {
    ($($name:ident)*) => {$(
        #[cfg(target_os = "linux")]
        std::arch::global_asm!(".symver {0}, {0}@@@UMF_1.0", sym $name);
    )*};
}

versioned! {
    umfDisjointPoolOps
    umfDisjointPoolParamsCreate
    umfDisjointPoolParamsDestroy
    umfDisjointPoolParamsSetCapacity
    umfDisjointPoolParamsSetMaxPoolableSize
    umfDisjointPoolParamsSetMinBucketSize
    umfDisjointPoolParamsSetName
    umfDisjointPoolParamsSetSharedLimits
    umfDisjointPoolParamsSetSlabMinSize
    umfDisjointPoolParamsSetTrace
    umfDisjointPoolSharedLimitsCreate
    umfDisjointPoolSharedLimitsDestroy
}

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolOps() -> &'static Ops<Disjoint> {
    const { &Ops::new() }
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
    set(settings.filter(|_| bytes.is_power_of_two()), |settings| {
        settings.smallest_class = Some(bytes)
    })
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

#[unsafe(no_mangle)]
extern "C" fn umfDisjointPoolParamsSetTrace(settings: Option<&mut Settings>, level: c_int) -> Code {
    set(settings, |settings| settings.trace = level)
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
