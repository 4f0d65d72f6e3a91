//! What managers share, and the calls that need a pointer alone.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use subpool::sharing::Exporter;
use subpool::usm::UsmSettings;
use subpool::{CacheLimit, Error, ErrorKind, IdleRelease, Registry};

use crate::arguments::{
    Opaque, Versioned, check_flags, create, given, invalid, read_struct, required, slice, string,
    write_struct,
};
use crate::key::Key;
use crate::status::{Status, end, guard};
use crate::stream::{FenceOps, Stream, StreamOps};

/// Managers whose blocks are found and freed together, and that give up idle memory for each other.
pub struct Context {
    idle_release: Mutex<Option<IdleRelease>>,
    pub(crate) registry: Registry,
    pub(crate) usm: Option<UsmSettings>,
    pub(crate) cache_limit: Option<CacheLimit>,
    /// Started by the first export.
    pub(crate) exporter: Mutex<Option<Exporter>>,
}

/// Use Unified Runtime's settings, as its environment variables have them.
pub const SUBPOOL_USM_FROM_ENVIRONMENT: u32 = 1;

#[derive(Default)]
#[repr(C)]
pub struct ContextDesc {
    struct_size: usize,
    /// `SUBPOOL_USM_FROM_ENVIRONMENT`.
    flags: u32,
    /// Or use them as this string has them, in the form of `UR_L0_USM_ALLOCATOR`; "" for their defaults.
    usm_limits: *const c_char,
    /// The most idle bytes that the managers keep together; 1 keeps none. By default the USM settings'.
    cache_limit: usize,
}

impl Versioned for ContextDesc {}

/// `desc` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_context_create(
    desc: *const ContextDesc,
    out: Option<&mut MaybeUninit<Box<Context>>>,
) -> Status {
    guard(|| {
        let desc = if desc.is_null() {
            ContextDesc::default()
        } else {
            // SAFETY: the struct is as long as it says.
            unsafe { read_struct(desc, "desc") }?
        };
        check_flags(desc.flags, SUBPOOL_USM_FROM_ENVIRONMENT)?;
        // SAFETY: it is a string.
        let usm = match (unsafe { string(desc.usm_limits) }, desc.flags) {
            (None, 0) => None,
            (None, _) => Some(UsmSettings::from_env()?),
            (Some(limits), 0) => Some(limits.to_string_lossy().parse()?),
            _ => {
                return Err(invalid(
                    "the USM settings are to come from a string and from the environment".into(),
                ));
            }
        };
        let cache_limit = given(desc.cache_limit)
            .or(usm.as_ref().and_then(|usm| usm.cache_limit))
            .map(CacheLimit::new);
        let (idle_release, registry, exporter) = Default::default();
        create(out, || Ok(Context { idle_release, registry, usm, cache_limit, exporter }))
    })
}

/// Ends the handle. Its managers and their blocks stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_context_destroy(context: Option<Box<Context>>) {
    end(context);
}

/// Does what a background thread would: lets idle memory decay, takes back what streams have finished
/// with, also for managers that have ended.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_context_maintain(context: Option<&Context>) -> Status {
    guard(|| required(context, "context")?.registry.maintain())
}

/// Has a thread maintain the managers, and release memory that stays idle for `seconds` or up to twice that.
/// It calls providers and streams, but not during a capture. Zero stops it, as does the end of the context's
/// handle: it makes no call after either.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_context_release_when_idle(
    context: Option<&Context>,
    seconds: u32,
) -> Status {
    guard(|| {
        let Context { idle_release, registry, .. } = required(context, "context")?;
        let new =
            (seconds > 0).then(|| registry.release_when_idle(Duration::from_secs(seconds.into())));
        let old = std::mem::replace(
            &mut *idle_release.lock().unwrap_or_else(PoisonError::into_inner),
            new,
        );
        drop(old);
        Ok(())
    })
}

/// Frees a block whose work is done or, if `stream` is not null, is ordered before that stream's later
/// work. That stream can reuse it at once. A null `ptr` does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_free(
    context: Option<&Context>,
    ptr: *mut c_void,
    stream: Option<&Stream>,
) -> Status {
    guard(|| {
        let registry = &required(context, "context")?.registry;
        // SAFETY: the caller's promise.
        unsafe {
            match (NonNull::new(ptr.cast()), stream) {
                (None, _) => Ok(()),
                (Some(ptr), None) => registry.free(ptr),
                (Some(ptr), Some(stream)) => registry.free_async(ptr, &stream.0),
            }
        }
    })
}

/// Frees a block once the work now on each of the streams is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_free_after_streams(
    context: Option<&Context>,
    ptr: *mut c_void,
    streams: *const Option<&Stream>,
    count: usize,
) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let streams = slice(streams, count, "streams")?
            .iter()
            .map(|stream| required(*stream, "a stream").map(|stream| &stream.0));
        let (context, streams) =
            (required(context, "context")?, streams.collect::<Result<Vec<_>, _>>()?);
        NonNull::new(ptr.cast())
            .map_or(Ok(()), |ptr| context.registry.free_after_streams(ptr, streams))
    })
}

/// Frees a block once all the fences have completed, as for an out-of-order queue. Of `ops`, only the
/// fences' callbacks count. The fences are the library's to release, unless the result is
/// `SUBPOOL_INVALID_ARGUMENT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_free_after_fences(
    context: Option<&Context>,
    ptr: *mut c_void,
    ops: *const StreamOps,
    fences: *const *mut c_void,
    count: usize,
) -> Status {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (context, ops) =
            (required(context, "context")?, FenceOps::new(&read_struct(ops, "ops")?)?);
        let fences: Vec<_> =
            slice(fences, count, "fences")?.iter().map(|&fence| ops.adopt(fence)).collect();
        NonNull::new(ptr.cast()).map_or(Ok(()), |ptr| context.registry.free_after(ptr, fences))
    })
}

/// A block, as it was when it was looked up.
#[repr(C)]
pub struct Info {
    struct_size: usize,
    base: *mut c_void,
    /// The usable size.
    size: usize,
    /// Zero, unless the manager has `SUBPOOL_REQUESTED_SIZES`.
    requested_size: usize,
    /// What the provider gave: an address, or the handle of memory without pointers.
    region: *mut c_void,
    region_size: usize,
    /// Of `base`, in the region.
    offset: usize,
    key: Key,
    /// The manager's.
    tag: *mut c_void,
    is_imported: bool,
}

impl Versioned for Info {}

/// Describes the live block that contains `ptr`, or returns `SUBPOOL_INVALID_POINTER`. Any address may be
/// asked about at any time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_lookup(
    context: Option<&Context>,
    ptr: *const c_void,
    out: *mut Info,
) -> Status {
    let describe = || {
        let none = || Error::new(ErrorKind::InvalidPointer, "no live block contains the pointer");
        let found = required(context, "context")?.registry.lookup(ptr.cast()).ok_or_else(none)?;
        Ok(Info {
            struct_size: size_of::<Info>(),
            base: found.base().as_ptr().cast(),
            size: found.size(),
            requested_size: found.requested_size().unwrap_or(0),
            region: found
                .attachment::<Opaque>()
                .map_or(found.region_base().as_ptr().cast(), |handle| handle.0),
            region_size: found.region_size(),
            offset: found.offset(),
            key: *found.key().ok_or_else(none)?,
            tag: found.tag::<Opaque>().map_or(null_mut(), |tag| tag.0),
            is_imported: found.is_imported(),
        })
    };
    // SAFETY: the struct is as long as it says.
    guard(|| unsafe { write_struct(out, describe) })
}
