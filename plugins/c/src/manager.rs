//! Managers.

use std::ffi::{OsStr, c_char, c_void};
use std::fs::File;
use std::io;
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use subpool::strategies::AnyStrategy;
use subpool::{CacheLimit, Error, ErrorKind, PoolManager};

use crate::arguments::{
    Opaque, Owned, Versioned, check_flags, create, given, invalid, read_struct, required, string,
    write_struct,
};
use crate::context::Context;
use crate::key::Key;
use crate::mapping::{AnyProvider, PoolDesc, SUBPOOL_DIRECT};
use crate::provider::Provider;
use crate::stats::{Shortage, Stats};
use crate::status::{Status, check_mapping, end, guard};
use crate::stream::Stream;

/// A sub-pool for each key, under common limits.
pub struct Manager(pub(crate) PoolManager<Key, AnyStrategy, AnyProvider>);

/// Newly reserved memory is zeroed. Reused memory is not.
pub const SUBPOOL_ZEROED: u32 = 1;
/// A stream may be made to wait for another, on the device, just so that the pool need not grow.
pub const SUBPOOL_DEVICE_WAITS: u32 = 2;
/// Sub-pools with virtual memory can sleep.
pub const SUBPOOL_MAY_SLEEP: u32 = 4;
/// Lookup gives the size that was asked for.
pub const SUBPOOL_REQUESTED_SIZES: u32 = 8;
/// Each block has a backtrace, and can have a name, for `subpool_manager_close_with`. That is slow.
pub const SUBPOOL_ORIGINS: u32 = 16;
/// AddressSanitizer, Valgrind and compute-sanitizer are not told of blocks. If they are, a block has a red zone,
/// and its usable size is what was asked for.
pub const SUBPOOL_NO_SANITIZERS: u32 = 32;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ManagerDesc {
    struct_size: usize,
    /// For every key, unless the mapping names another.
    provider: *const Provider,
    /// `SUBPOOL_ARENA`, or another strategy.
    strategy: u32,
    /// Any from `SUBPOOL_ZEROED` to `SUBPOOL_NO_SANITIZERS`.
    flags: u32,
    /// Changes a key's sub-pool on its first use, or refuses the key. May be null.
    mapping: Option<extern "C" fn(user: *mut c_void, key: Key, pool: &mut PoolDesc) -> Status>,
    /// Called before a request fails for lack of memory. It may free blocks and allocate under other
    /// keys, and returns whether to try again. May be null.
    on_shortage: Option<extern "C" fn(user: *mut c_void, key: Key, shortage: &Shortage) -> bool>,
    /// The last call with `user`, once the manager and its blocks have gone. May be null.
    release: Option<extern "C" fn(user: *mut c_void)>,
    user: *mut c_void,
    /// What lookup reports for the manager's blocks.
    tag: *mut c_void,
    /// Reserved bytes never pass this.
    max_size: usize,
    /// The most idle bytes kept; 1 keeps none. By default the context's limit.
    cache_limit: usize,
    /// Automatic release never goes below this.
    release_threshold: usize,
    /// A larger request goes straight to the provider. By default the USM settings' or the strategy's.
    largest_pooled: usize,
    /// The least that an arena or a buddy pool grows by, while memory is not short.
    smallest_region: usize,
    /// How long a request that would otherwise fail waits for pending frees. 1000 by default.
    pending_timeout_ms: u64,
    /// A file to record every call in, for `subpool replay`. May be null. No other manager may be writing it.
    log_path: *const c_char,
    /// Leaves this many bytes of each device free. A request that would take them is as one on a full device.
    headroom: usize,
}

impl Versioned for ManagerDesc {
    fn least_size() -> usize {
        offset_of!(Self, headroom)
    }
}

impl ManagerDesc {
    /// # Safety
    ///
    /// Its pointers are as the header says.
    unsafe fn build(self, context: &Context) -> Result<Manager, Error> {
        check_flags(self.flags, 2 * SUBPOOL_NO_SANITIZERS - 1)?;
        if self.strategy > SUBPOOL_DIRECT {
            return Err(invalid(format!("the strategy {} is unknown", self.strategy)));
        }
        // SAFETY: the caller's promise.
        let (provider, path) = unsafe { (self.provider.as_ref().cloned(), string(self.log_path)) };
        required((provider.is_some() || self.mapping.is_some()).then_some(()), "provider")?;
        let log = path.map(|path| {
            let failed = |error| {
                Error::new(ErrorKind::Io, format!("cannot create the log {path:?}: {error}"))
            };
            create_log(OsStr::from_bytes(path.to_bytes())).map_err(failed)
        });
        let log = log.transpose()?;

        let (Self { strategy, mapping, .. }, usm) = (self, context.usm.clone());
        let user = Arc::new(Owned::new(self.user, self.release));
        let for_mapping = user.clone();
        let mut builder = PoolManager::builder(move |&key: &Key| {
            let mut pool = PoolDesc::new(provider.as_ref(), strategy);
            mapping.map_or(Ok(()), |mapping| {
                check_mapping(mapping(for_mapping.get(), key, &mut pool))
            })?;
            // SAFETY: the provider is ours, or one that the mapping vouches for.
            unsafe { pool.sub_pool(key, usm.as_ref()) }
        })
        .registry(&context.registry)
        .tag(Opaque(self.tag))
        .max_size(given(self.max_size).unwrap_or(usize::MAX))
        .headroom(self.headroom)
        .release_threshold(self.release_threshold)
        .smallest_region(self.smallest_region)
        .zeroed(self.flags & SUBPOOL_ZEROED != 0)
        .device_waits(self.flags & SUBPOOL_DEVICE_WAITS != 0)
        .may_sleep(self.flags & SUBPOOL_MAY_SLEEP != 0)
        .origins(self.flags & SUBPOOL_ORIGINS != 0)
        .sanitizers(self.flags & SUBPOOL_NO_SANITIZERS == 0)
        .requested_sizes(self.flags & SUBPOOL_REQUESTED_SIZES != 0);
        if let Some(limit) =
            given(self.cache_limit).map(CacheLimit::new).or(context.cache_limit.clone())
        {
            builder = builder.cache_limit(limit);
        }
        if let Some(bytes) = given(self.largest_pooled) {
            builder = builder.largest_pooled(bytes);
        }
        if self.pending_timeout_ms != 0 {
            builder = builder.pending_timeout(Duration::from_millis(self.pending_timeout_ms));
        }
        if let Some(callback) = self.on_shortage {
            builder = builder
                .on_shortage(move |&key, shortage| callback(user.get(), key, &shortage.into()));
        }
        log.into_iter().fold(builder, subpool::Builder::log).build().map(Manager)
    }
}

/// Empties or makes the file, unless another manager is writing it: their rows would be mixed up.
fn create_log(path: &OsStr) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    if file.metadata()?.is_file() {
        // SAFETY: the file is open. The lock lasts until it is closed.
        let is_locked =
            unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } == 0;
        // Some file systems have no locks.
        if !is_locked && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock {
            return Err(io::Error::other("another manager is writing it"));
        }
        file.set_len(0)?;
    }
    Ok(file)
}

/// It reserves nothing until a key is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_manager_create(
    context: Option<&Context>,
    desc: *const ManagerDesc,
    out: Option<&mut MaybeUninit<Box<Manager>>>,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        create(out, || unsafe { read_struct(desc, "desc")?.build(required(context, "context")?) })
    })
}

/// Ends the handle, and never waits. Idle memory goes now, and the rest as it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_destroy(manager: Option<Box<Manager>>) {
    end(manager);
}

/// Ends the handle, and never calls a provider or a fence again: for a driver that is already unloaded.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_abandon(manager: Option<Box<Manager>>) {
    manager.as_ref().inspect(|manager| manager.0.clone().abandon());
    end(manager);
}

/// Allocates at least `size` bytes at a multiple of `align`. If `stream` is not null, the block is for that
/// stream's later work, and its earlier work may still be using it.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_allocate(
    manager: Option<&Manager>,
    key: Key,
    size: usize,
    align: usize,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guard(|| {
        let (manager, out) = (required(manager, "manager")?, required(out, "out")?);
        let ptr = match stream {
            None => manager.0.allocate_raw(&key, size, align),
            Some(stream) => manager.allocate_on(key, size, align, stream),
        };
        out.write(ptr?.as_ptr().cast());
        Ok(())
    })
}

impl Manager {
    /// Apart, so that a call with no stream saves few registers.
    #[inline(never)]
    fn allocate_on(
        &self,
        key: Key,
        size: usize,
        align: usize,
        stream: &Stream,
    ) -> Result<NonNull<u8>, Error> {
        self.0.allocate_async(&key, size, align, &stream.0)
    }
}

/// Retires the sub-pool of `key`, if it has one. Its live blocks stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_remove(manager: Option<&Manager>, key: Key) -> Status {
    guard(|| required(manager, "manager")?.0.remove(&key).map(drop))
}

/// Releases idle memory, as far as it can without leaving fewer than `keep` bytes reserved, and flushes
/// the log.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_trim(manager: Option<&Manager>, keep: usize) -> Status {
    guard(|| {
        required(manager, "manager")
            .and_then(|manager| manager.0.trim(keep).and(manager.0.flush_log()))
    })
}

/// Writes out what the log has buffered, and returns its first failure.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_flush_log(manager: Option<&Manager>) -> Status {
    guard(|| required(manager, "manager")?.0.flush_log())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_manager_stats(
    manager: Option<&Manager>,
    out: *mut Stats,
) -> Status {
    // SAFETY: the struct is as long as it says.
    guard(|| unsafe { write_struct(out, || Ok(required(manager, "manager")?.0.stats().into())) })
}

/// Calls `visit` for each run of addresses that has memory behind it, or will once its pool wakes.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_extents(
    manager: Option<&Manager>,
    visit: Option<extern "C" fn(user: *mut c_void, key: Key, address: usize, size: usize)>,
    user: *mut c_void,
) -> Status {
    guard(|| {
        let visit = required(visit, "visit")?;
        for pool in required(manager, "manager")?.0.snapshot() {
            let extents = pool.regions.iter().flat_map(|region| &region.backed);
            extents.for_each(|extent| visit(user, pool.key, extent.address, extent.size));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_reset_peaks(manager: Option<&Manager>) -> Status {
    guard(|| required(manager, "manager").map(|manager| manager.0.reset_peaks()))
}

/// Gives the maximum size, which is `SIZE_MAX` if there is none, and the release threshold. Either
/// output may be null.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_limits(
    manager: Option<&Manager>,
    max_size: Option<&mut MaybeUninit<usize>>,
    release_threshold: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let manager = &required(manager, "manager")?.0;
        max_size.map(|out| out.write(manager.max_size()));
        release_threshold.map(|out| out.write(manager.release_threshold()));
        Ok(())
    })
}

/// Zero is for none. Refused if more than `bytes` stay reserved once idle memory has gone.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_set_max_size(manager: Option<&Manager>, bytes: usize) -> Status {
    guard(|| required(manager, "manager")?.0.set_max_size(given(bytes).unwrap_or(usize::MAX)))
}

/// The same, but never refused: the manager takes no more memory until it is below `bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_set_soft_max_size(
    manager: Option<&Manager>,
    bytes: usize,
) -> Status {
    guard(|| required(manager, "manager")?.0.set_soft_max_size(given(bytes).unwrap_or(usize::MAX)))
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_set_release_threshold(
    manager: Option<&Manager>,
    bytes: usize,
) -> Status {
    guard(|| required(manager, "manager").map(|manager| manager.0.set_release_threshold(bytes)))
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_set_tag(manager: Option<&Manager>, tag: *mut c_void) -> Status {
    guard(|| required(manager, "manager").map(|manager| drop(manager.0.set_tag(Opaque(tag)))))
}
