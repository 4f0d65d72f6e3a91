//! The table through which UMF calls a pool.
//!
//! UMF calls these functions with the pool that `initialize` made, and with pointers as its headers
//! describe them. No panic leaves them.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ptr::null_mut;

use crate::codes::{Code, INVALID_ARGUMENT, SUCCESS, status};
use crate::pool::Pool;
use crate::query::Query;

/// What UMF has a handle to: a [`Pool`], and whatever its maker keeps with it.
pub trait UmfPool: Sized {
    /// Makes a pool.
    ///
    /// # Safety
    ///
    /// `provider` lasts until the pool has finished, and `params` is null or this pool's kind.
    unsafe fn new(provider: *mut c_void, params: *const c_void) -> Result<Self, Code>;

    /// The name of a pool, or of pools of this kind.
    fn name(pool: Option<&Self>) -> &CStr;

    /// The pool that serves the calls.
    fn pool(&self) -> &Pool;

    /// The same, for UMF to destroy.
    fn into_pool(self) -> Pool;

    /// Allocates. An alignment of zero is `malloc`'s.
    #[inline(always)]
    fn allocate(&self, size: usize, align: usize) -> Result<*mut u8, Code> {
        self.pool().allocate(size, align)
    }

    /// Frees.
    ///
    /// # Safety
    ///
    /// As for [`Pool::free`].
    #[inline(always)]
    unsafe fn free(&self, ptr: *mut u8) -> Result<(), Code> {
        // SAFETY: the caller's promise.
        unsafe { self.pool().free(ptr) }
    }

    /// Answers a query.
    ///
    /// # Safety
    ///
    /// `pool` is live. Other threads may be using it, once UMF has handed it to the program.
    unsafe fn control(pool: *mut Self, query: &Query<'_>) -> Result<(), Code> {
        // SAFETY: the caller's promise.
        unsafe { &*pool }.pool().control(query)
    }
}

/// `umf_memory_pool_ops_t`, version 1.1.
#[derive(Debug)]
#[repr(C)]
pub struct Ops<P> {
    version: u32,
    initialize: unsafe extern "C" fn(*mut c_void, *const c_void, &mut *mut P) -> Code,
    finalize: unsafe extern "C" fn(*mut P) -> Code,
    malloc: extern "C" fn(&P, usize) -> *mut u8,
    calloc: extern "C" fn(&P, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(&P, *mut u8, usize) -> *mut u8,
    aligned_malloc: extern "C" fn(&P, usize, usize) -> *mut u8,
    malloc_usable_size: extern "C" fn(&P, *const u8, Option<&mut usize>) -> Code,
    free: unsafe extern "C" fn(&P, *mut u8) -> Code,
    get_last_allocation_error: extern "C" fn(*mut P) -> Code,
    get_name: extern "C" fn(Option<&P>, Option<&mut *const c_char>) -> Code,
    ext_ctl: unsafe extern "C" fn(
        *mut P,
        c_uint,
        *const c_char,
        *mut c_void,
        usize,
        c_uint,
        *mut c_void,
    ) -> Code,
    ext_trim_memory: extern "C" fn(&P, usize) -> Code,
}

impl<P: UmfPool> Ops<P> {
    /// The table of `P`.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self {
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
}

thread_local!(static LAST_ERROR: Cell<Code> = const { Cell::new(SUCCESS) });

#[inline(always)]
fn allocation(call: impl FnOnce() -> Result<*mut u8, Code>) -> *mut u8 {
    let mut ptr = null_mut();
    let code = status(|| call().map(|allocated| ptr = allocated));
    if ptr.is_null() {
        LAST_ERROR.set(code);
    }
    ptr
}

unsafe extern "C" fn initialize<P: UmfPool>(
    provider: *mut c_void,
    params: *const c_void,
    pool: &mut *mut P,
) -> Code {
    // SAFETY: UMF keeps the provider until `finalize`, and passes on the user's parameters.
    status(|| unsafe { P::new(provider, params) }.map(|new| *pool = Box::into_raw(Box::new(new))))
}

unsafe extern "C" fn finalize<P: UmfPool>(pool: *mut P) -> Code {
    // SAFETY: `initialize` boxed it, and destroying a pool ends all use of its memory.
    status(|| unsafe { Box::from_raw(pool).into_pool().finish() })
}

extern "C" fn malloc<P: UmfPool>(pool: &P, size: usize) -> *mut u8 {
    allocation(|| pool.allocate(size, 0))
}

extern "C" fn calloc<P: UmfPool>(pool: &P, count: usize, size: usize) -> *mut u8 {
    allocation(|| pool.pool().calloc(count, size))
}

unsafe extern "C" fn realloc<P: UmfPool>(pool: &P, ptr: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the user gives up the block.
    allocation(|| unsafe { pool.pool().realloc(ptr, size) })
}

extern "C" fn aligned_malloc<P: UmfPool>(pool: &P, size: usize, align: usize) -> *mut u8 {
    allocation(|| pool.allocate(size, align))
}

extern "C" fn malloc_usable_size<P: UmfPool>(
    pool: &P,
    ptr: *const u8,
    size: Option<&mut usize>,
) -> Code {
    status(|| {
        *size.ok_or(INVALID_ARGUMENT)? = pool.pool().usable_size(ptr)?;
        Ok(())
    })
}

unsafe extern "C" fn free<P: UmfPool>(pool: &P, ptr: *mut u8) -> Code {
    // SAFETY: the user gives up the block.
    status(|| unsafe { pool.free(ptr) })
}

extern "C" fn get_last_allocation_error<P>(_: *mut P) -> Code {
    LAST_ERROR.get()
}

extern "C" fn get_name<P: UmfPool>(pool: Option<&P>, name: Option<&mut *const c_char>) -> Code {
    status(|| name.map(|name| *name = P::name(pool).as_ptr()).ok_or(INVALID_ARGUMENT))
}

unsafe extern "C" fn ext_ctl<P: UmfPool>(
    pool: *mut P,
    source: c_uint,
    path: *const c_char,
    value: *mut c_void,
    size: usize,
    action: c_uint,
    rest: *mut c_void,
) -> Code {
    // SAFETY: these are UMF's arguments.
    status(|| unsafe { P::control(pool, &Query::new(source, path, (value, size), action, rest)?) })
}

extern "C" fn ext_trim_memory<P: UmfPool>(pool: &P, keep: usize) -> Code {
    status(|| pool.pool().trim(keep))
}
