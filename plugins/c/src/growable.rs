//! Growable blocks.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, PoisonError};

use subpool::Error;

use crate::arguments::{create, required};
use crate::pool::Pool;
use crate::status::{Status, end, guard};
use crate::stream::Stream;

/// A range of addresses that never moves, and has memory only where it is committed. The shortage
/// callback of a commit must make no call on the same block.
pub struct Growable(Mutex<subpool::Growable>);

fn locked(block: Option<&Growable>) -> Result<MutexGuard<'_, subpool::Growable>, Error> {
    Ok(required(block, "block")?.0.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Reserves `capacity` bytes of addresses in a pool that has virtual memory, and is not private.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_growable_create(
    pool: Option<&Pool>,
    capacity: usize,
    out: Option<&mut MaybeUninit<Box<Growable>>>,
) -> Status {
    let new = || required(pool, "pool")?.handle.growable(capacity);
    guard(|| create(out, || new().map(|block| Growable(Mutex::new(block)))))
}

/// Gives the block's first byte, and how many bytes are committed. Either output may be null.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_growable_get(
    block: Option<&Growable>,
    ptr: Option<&mut MaybeUninit<*mut c_void>>,
    committed: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let block = locked(block)?;
        ptr.map(|out| out.write(block.as_ptr().cast()));
        committed.map(|out| out.write(block.committed()));
        Ok(())
    })
}

/// Puts memory behind each 4 KiB that the range touches and that has none, for the later work of `stream`
/// or, if that is null, for anyone. If it fails, nothing has changed.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_growable_commit(
    block: Option<&Growable>,
    offset: usize,
    size: usize,
    stream: Option<&Stream>,
) -> Status {
    guard(|| locked(block)?.commit(offset..offset.saturating_add(size), stream.map(|it| &it.0)))
}

/// Gives up the memory of each whole 4 KiB in the range, after the work that is now on `stream`. If that is
/// null, all work on those bytes must be done.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_growable_decommit(
    block: Option<&Growable>,
    offset: usize,
    size: usize,
    stream: Option<&Stream>,
) -> Status {
    guard(|| locked(block)?.decommit(offset..offset.saturating_add(size), stream.map(|it| &it.0)))
}

/// All work on what is still committed must be done.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_growable_destroy(block: Option<Box<Growable>>) {
    end(block);
}
