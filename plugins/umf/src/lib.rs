//! A `umf_memory_pool_ops_t` for each strategy. See `include/subpool_umf.h`.
//!
//! UMF calls these functions with the pool that `initialize` made, and with pointers as its headers
//! describe them. No panic leaves them.

mod pool;
mod umf;

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use subpool::strategies::{AnyConfig, ArenaConfig, BucketConfig, BuddyConfig};

pub use pool::{Manager, Params, Pool};
pub use umf::{Code, INVALID_ARGUMENT};
use umf::{INVALID_CTL_PATH, SUCCESS, UNKNOWN};

/// Makes a pool from a provider and parameters, as a box.
pub type Initialize = unsafe extern "C" fn(*mut c_void, *const c_void, &mut *mut Pool) -> Code;
/// Gives the name of a pool, which may be null.
pub type GetName = extern "C" fn(*mut Pool, Option<&mut *const c_char>) -> Code;

/// `umf_memory_pool_ops_t`, version 1.1.
#[derive(Debug)]
#[repr(C)]
pub struct Ops {
    version: u32,
    initialize: Initialize,
    finalize: unsafe extern "C" fn(*mut Pool) -> Code,
    malloc: extern "C" fn(&Pool, usize) -> *mut u8,
    calloc: extern "C" fn(&Pool, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(&Pool, *mut u8, usize) -> *mut u8,
    aligned_malloc: extern "C" fn(&Pool, usize, usize) -> *mut u8,
    malloc_usable_size: extern "C" fn(&Pool, *const u8, Option<&mut usize>) -> Code,
    free: unsafe extern "C" fn(&Pool, *mut u8) -> Code,
    get_last_allocation_error: extern "C" fn(*mut Pool) -> Code,
    get_name: GetName,
    ext_ctl: unsafe extern "C" fn(
        &Pool,
        c_uint,
        *const c_char,
        *mut usize,
        usize,
        c_uint,
        *mut c_void,
    ) -> Code,
    ext_trim_memory: extern "C" fn(&Pool, usize) -> Code,
}

/// A strategy's name, and its settings for a smallest class.
type Flavour = (&'static CStr, fn(usize) -> AnyConfig);

const FLAVOURS: [Flavour; 3] = [
    (c"subpool_arena", |class| ArenaConfig::default().smallest_class(class).into()),
    (c"subpool_bucket", |class| BucketConfig::default().smallest_class(class).into()),
    (c"subpool_buddy", |class| BuddyConfig::default().smallest_class(class).into()),
];

/// The table of `Arena`.
#[unsafe(no_mangle)]
pub extern "C" fn subpoolArenaPoolOps() -> &'static Ops {
    const { &ops(initialize::<0>, get_name::<0>) }
}

/// The table of `Bucket`.
#[unsafe(no_mangle)]
pub extern "C" fn subpoolBucketPoolOps() -> &'static Ops {
    const { &ops(initialize::<1>, get_name::<1>) }
}

/// The table of `Buddy`.
#[unsafe(no_mangle)]
pub extern "C" fn subpoolBuddyPoolOps() -> &'static Ops {
    const { &ops(initialize::<2>, get_name::<2>) }
}

/// The table of the pools that `initialize` makes.
pub const fn ops(initialize: Initialize, get_name: GetName) -> Ops {
    Ops {
        version: 0x1_0001,
        initialize,
        finalize,
        malloc,
        calloc,
        realloc,
        aligned_malloc,
        malloc_usable_size,
        free,
        get_last_allocation_error,
        get_name,
        ext_ctl,
        ext_trim_memory,
    }
}

thread_local!(static LAST_ERROR: Cell<Code> = const { Cell::new(SUCCESS) });

/// Runs the body of a function that UMF calls.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result<(), Code>) -> Code {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(UNKNOWN)).err().unwrap_or(SUCCESS)
}

#[inline(always)]
fn allocation(call: impl FnOnce() -> Result<*mut u8, Code>) -> *mut u8 {
    let mut ptr = null_mut();
    let code = status(|| call().map(|allocated| ptr = allocated));
    if ptr.is_null() {
        LAST_ERROR.set(code);
    }
    ptr
}

unsafe extern "C" fn initialize<const FLAVOUR: usize>(
    provider: *mut c_void,
    params: *const c_void,
    pool: &mut *mut Pool,
) -> Code {
    status(|| {
        // SAFETY: UMF keeps the provider until `finalize`, and passes on the user's parameters.
        let new = unsafe {
            Pool::new(provider, Params::read(params.cast())?, FLAVOURS[FLAVOUR].1, |builder| {
                builder
            })
        }?;
        *pool = Box::into_raw(Box::new(new));
        Ok(())
    })
}

unsafe extern "C" fn finalize(pool: *mut Pool) -> Code {
    // SAFETY: `initialize` boxed it, and destroying a pool ends all use of its memory.
    status(|| unsafe { Box::from_raw(pool).finish() })
}

extern "C" fn malloc(pool: &Pool, size: usize) -> *mut u8 {
    allocation(|| pool.allocate(size, 0))
}

extern "C" fn calloc(pool: &Pool, count: usize, size: usize) -> *mut u8 {
    allocation(|| pool.calloc(count, size))
}

unsafe extern "C" fn realloc(pool: &Pool, ptr: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the user gives up the block.
    allocation(|| unsafe { pool.realloc(ptr, size) })
}

extern "C" fn aligned_malloc(pool: &Pool, size: usize, align: usize) -> *mut u8 {
    allocation(|| pool.allocate(size, align))
}

extern "C" fn malloc_usable_size(pool: &Pool, ptr: *const u8, size: Option<&mut usize>) -> Code {
    status(|| {
        *size.ok_or(INVALID_ARGUMENT)? = pool.usable_size(ptr)?;
        Ok(())
    })
}

unsafe extern "C" fn free(pool: &Pool, ptr: *mut u8) -> Code {
    // SAFETY: the user gives up the block.
    status(|| unsafe { pool.free(ptr) })
}

extern "C" fn get_last_allocation_error(_: *mut Pool) -> Code {
    LAST_ERROR.get()
}

extern "C" fn get_name<const FLAVOUR: usize>(
    _: *mut Pool,
    name: Option<&mut *const c_char>,
) -> Code {
    status(|| name.map(|name| *name = FLAVOURS[FLAVOUR].0.as_ptr()).ok_or(INVALID_ARGUMENT))
}

/// Answers the two counters that the disjoint pool has.
unsafe extern "C" fn ext_ctl(
    pool: &Pool,
    _source: c_uint,
    name: *const c_char,
    value: *mut usize,
    size: usize,
    query: c_uint,
    _rest: *mut c_void,
) -> Code {
    const READ: c_uint = 0;
    status(|| {
        // SAFETY: the name is a string.
        let bytes = match unsafe { CStr::from_ptr(name) }.to_bytes() {
            b"stats.used_memory" => pool.stats().used,
            b"stats.reserved_memory" => pool.stats().reserved,
            _ => return Err(INVALID_CTL_PATH),
        };
        if query != READ || value.is_null() || size < size_of::<usize>() {
            return Err(INVALID_ARGUMENT);
        }
        // SAFETY: the user's buffer is `size` bytes long.
        unsafe { value.write_unaligned(bytes) };
        Ok(())
    })
}

extern "C" fn ext_trim_memory(pool: &Pool, keep: usize) -> Code {
    status(|| pool.trim(keep))
}
