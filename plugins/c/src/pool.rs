//! Sub-pools, private pools and sleep.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use subpool::sharing::Importer;
use subpool::{Contents, Error, PrivateConfig, PrivatePool, SubPoolHandle};

use crate::arguments::{check_flags, create, invalid, required, write_struct};
use crate::key::Key;
use crate::manager::Manager;
use crate::mapping::{PoolDesc, SUBPOOL_ARENA, SUBPOOL_POOL_REGIONS};
use crate::provider::Provider;
use crate::stats::Stats;
use crate::status::{Status, end, guard};
use crate::stream::Stream;

/// A handle to a key's sub-pool, or to a private pool.
pub struct Pool {
    pub(crate) handle: SubPoolHandle,
    private: Option<PrivatePool>,
    pub(crate) importer: Importer,
}

/// Sends a stream or a thread to a private pool.
pub struct Route {
    _route: subpool::Route,
}

/// Which blocks of a private pool were live at one time.
pub struct Checkpoint(subpool::Checkpoint);

impl Pool {
    fn new(handle: SubPoolHandle, private: Option<PrivatePool>) -> Self {
        Self { importer: Importer::new(handle.clone()), handle, private }
    }
}

fn private(pool: Option<&Pool>) -> Result<&PrivatePool, Error> {
    required(pool, "pool")?
        .private
        .as_ref()
        .ok_or_else(|| invalid("the pool is not private".into()))
}

/// The sub-pool of `key`, which is made if need be.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_get(
    manager: Option<&Manager>,
    key: Key,
    out: Option<&mut MaybeUninit<Box<Pool>>>,
) -> Status {
    guard(|| create(out, || Ok(Pool::new(required(manager, "manager")?.0.sub_pool(&key)?, None))))
}

/// A new private pool, with the provider of `key`. Its memory stays mapped where it is, and no other pool
/// gets it, until its handle, its routes and its blocks have gone. Several graphs may share one.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_create_private(
    manager: Option<&Manager>,
    key: Key,
    out: Option<&mut MaybeUninit<Box<Pool>>>,
) -> Status {
    subpool_pool_create_private_with(manager, key, None, 0, out)
}

/// The same with memory from `provider`, unless that is null. With `SUBPOOL_POOL_REGIONS` in `flags`, each
/// growth is a region of its own.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_create_private_with(
    manager: Option<&Manager>,
    key: Key,
    provider: Option<&Provider>,
    flags: u32,
    out: Option<&mut MaybeUninit<Box<Pool>>>,
) -> Status {
    let new = || {
        check_flags(flags, SUBPOOL_POOL_REGIONS)?;
        let mut config = PrivateConfig::default().virtual_memory(flags == 0);
        if let Some(provider) = provider {
            config = config.provider(PoolDesc::new(None, SUBPOOL_ARENA).open(provider, key, None)?);
        }
        let private = required(manager, "manager")?.0.private_pool_with(&key, config)?;
        Ok(Pool::new(private.sub_pool().clone(), Some(private)))
    };
    guard(|| create(out, new))
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_destroy(pool: Option<Box<Pool>>) {
    end(pool);
}

/// As `subpool_allocate`, without the search for the key.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_allocate(
    pool: Option<&Pool>,
    size: usize,
    align: usize,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guard(|| {
        let (handle, out) = (&required(pool, "pool")?.handle, required(out, "out")?);
        let ptr = match stream {
            None => handle.allocate_raw(size, align),
            Some(stream) => handle.allocate_async(size, align, &stream.0),
        };
        out.write(ptr?.as_ptr().cast());
        Ok(())
    })
}

/// The same, only from memory that the pool has ready. It gives null where the pool would have to grow or
/// to move pages.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_reuse(
    pool: Option<&Pool>,
    size: usize,
    align: usize,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    guard(|| {
        let (handle, out) = (&required(pool, "pool")?.handle, required(out, "out")?);
        let ptr = handle.reuse(size, align, stream.map(|stream| &stream.0))?;
        out.write(ptr.map_or(std::ptr::null_mut(), |ptr| ptr.as_ptr().cast()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_pool_stats(pool: Option<&Pool>, out: *mut Stats) -> Status {
    // SAFETY: the struct is as long as it says.
    guard(|| unsafe { write_struct(out, || Ok(required(pool, "pool")?.handle.stats().into())) })
}

/// Gives back the pool's memory while its blocks keep their addresses. Nothing may use them until it has
/// woken. Meanwhile allocating fails, and freeing works.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_pool_sleep(pool: Option<&Pool>, keep_contents: bool) -> Status {
    let contents = if keep_contents { Contents::Keep } else { Contents::Discard };
    // SAFETY: the caller's promise.
    guard(|| unsafe { required(pool, "pool")?.handle.sleep(contents) })
}

/// If there is no room, the pool sleeps on, and can be woken later.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_pool_wake(pool: Option<&Pool>) -> Status {
    guard(|| required(pool, "pool")?.handle.wake())
}

/// Serves in a private pool what is allocated under its key on `stream` or, if that is null, by this thread.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_route_begin(
    pool: Option<&Pool>,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<Box<Route>>>,
) -> Status {
    let route = |pool: &PrivatePool| {
        stream.map_or_else(|| pool.route_thread(), |stream| pool.route_stream(&stream.0))
    };
    guard(|| create(out, || Ok(Route { _route: route(private(pool)?) })))
}

/// The same for a stream that is about to be captured into a graph. Until the route ends, after the
/// capture, no call is made that would be illegal in it.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_route_capture(
    pool: Option<&Pool>,
    stream: Option<&Stream>,
    out: Option<&mut MaybeUninit<Box<Route>>>,
) -> Status {
    guard(|| {
        create(out, || {
            Ok(Route { _route: private(pool)?.capture(&required(stream, "stream")?.0)? })
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_route_end(route: Option<Box<Route>>) {
    end(route);
}

/// From a pool's first checkpoint on, none of its pages moves.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_checkpoint_create(
    pool: Option<&Pool>,
    out: Option<&mut MaybeUninit<Box<Checkpoint>>>,
) -> Status {
    guard(|| create(out, || Ok(Checkpoint(private(pool)?.checkpoint()))))
}

/// Makes exactly the checkpoint's blocks live, at their old addresses. No other call on the pool may be in
/// flight, and all work on the blocks that go must be ordered before any later use. `changed`, which may be
/// null, hears of each block that has gone, and then of each that is back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_checkpoint_restore(
    pool: Option<&Pool>,
    checkpoint: Option<&Checkpoint>,
    changed: Option<extern "C" fn(user: *mut c_void, ptr: *mut c_void, is_live: bool)>,
    user: *mut c_void,
) -> Status {
    guard(|| {
        // SAFETY: the caller's promise.
        let restored = unsafe { private(pool)?.restore(&required(checkpoint, "checkpoint")?.0) }?;
        for (blocks, is_live) in [(restored.freed, false), (restored.allocated, true)] {
            changed.inspect(|changed| {
                blocks.iter().for_each(|ptr| changed(user, ptr.as_ptr().cast(), is_live))
            });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn subpool_checkpoint_destroy(checkpoint: Option<Box<Checkpoint>>) {
    end(checkpoint);
}
