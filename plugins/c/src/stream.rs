//! Streams and fences.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use subpool::providers::cuda::CudaStream;
use subpool::providers::level_zero::LevelZeroStream;
use subpool::{DeviceId, Error, ErrorKind, Fence, StreamHandle};

use crate::arguments::{Owned, Versioned, check_flags, create, read_struct, required};
use crate::provider::Provider;
use crate::status::{Status, check, guard};

/// A queue whose work runs in order. Register each queue once.
pub struct Stream(pub(crate) StreamHandle);

/// `record` may only be called within calls that name the stream, so each free records a fence.
pub const SUBPOOL_STREAM_THREAD_BOUND: u32 = 1;

/// The callbacks of a kind of stream, and of its fences.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct StreamOps {
    struct_size: usize,
    /// `SUBPOOL_STREAM_THREAD_BOUND`.
    flags: u32,
    /// Gives a fence that completes after all the work and the waits so far. It does not wait, and the
    /// fence may outlive the stream. `SUBPOOL_UNSUPPORTED` declines for now, and what the stream has freed
    /// stays its own; not when it is synchronised or destroyed, nor with `SUBPOOL_STREAM_THREAD_BOUND`.
    record: Option<extern "C" fn(stream: *mut c_void, fence: &mut *mut c_void) -> Status>,
    /// Makes later work wait for a fence of this table, on the device, even if the fence is released
    /// first. May be null.
    wait_for: Option<extern "C" fn(stream: *mut c_void, fence: *mut c_void) -> Status>,
    /// May be null.
    release_stream: Option<extern "C" fn(stream: *mut c_void)>,
    query: Option<extern "C" fn(fence: *mut c_void, is_complete: &mut bool) -> Status>,
    /// Blocks until the fence is complete.
    wait: Option<extern "C" fn(fence: *mut c_void) -> Status>,
    /// The fence may not be complete, and this must not wait. May be null.
    release_fence: Option<extern "C" fn(fence: *mut c_void)>,
}

impl Versioned for StreamOps {}

/// The part of a table that fences need.
#[derive(Clone, Copy)]
pub(crate) struct FenceOps {
    query: extern "C" fn(*mut c_void, &mut bool) -> Status,
    wait: extern "C" fn(*mut c_void) -> Status,
    release: Option<extern "C" fn(*mut c_void)>,
}

impl FenceOps {
    pub(crate) fn new(ops: &StreamOps) -> Result<Self, Error> {
        Ok(Self {
            query: required(ops.query, "query")?,
            wait: required(ops.wait, "wait")?,
            release: ops.release_fence,
        })
    }

    pub(crate) fn adopt(self, fence: *mut c_void) -> Box<dyn Fence> {
        Box::new(CallbackFence { ops: self, fence: Owned::new(fence, self.release) })
    }
}

struct CallbackFence {
    ops: FenceOps,
    fence: Owned,
}

// SAFETY: the header asks the same of the callbacks.
unsafe impl Fence for CallbackFence {
    fn is_complete(&self) -> Result<bool, Error> {
        let mut is_complete = false;
        check("query", (self.ops.query)(self.fence.get(), &mut is_complete)).map(|()| is_complete)
    }

    fn wait(&self) -> Result<(), Error> {
        check("wait", (self.ops.wait)(self.fence.get()))
    }
}

struct CallbackStream {
    ops: StreamOps,
    fences: FenceOps,
    stream: Owned,
}

// SAFETY: as for the fence.
unsafe impl subpool::Stream for CallbackStream {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        let mut fence = null_mut();
        check("record", required(self.ops.record, "record")?(self.stream.get(), &mut fence))?;
        Ok(self.fences.adopt(fence))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        let is_ours =
            |fence: &&CallbackFence| std::ptr::fn_addr_eq(fence.ops.query, self.fences.query);
        match self.ops.wait_for.zip(fence.downcast_ref().filter(is_ours)) {
            Some((wait_for, fence)) => {
                check("wait_for", wait_for(self.stream.get(), fence.fence.get()))
            }
            None => {
                Err(Error::new(ErrorKind::Unsupported, "the stream cannot wait for this fence"))
            }
        }
    }

    fn records_from_any_thread(&self) -> bool {
        self.ops.flags & SUBPOOL_STREAM_THREAD_BOUND == 0
    }
}

/// Registers a queue of the caller's own kind. The table is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_stream_create(
    ops: *const StreamOps,
    stream: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Stream>>>,
) -> Status {
    guard(|| {
        // SAFETY: the table is as long as it says.
        let ops = unsafe { read_struct(ops, "ops") }?;
        check_flags(ops.flags, SUBPOOL_STREAM_THREAD_BOUND)?;
        required(ops.record, "record")?;
        let fences = FenceOps::new(&ops)?;
        create(out, || {
            Ok(Stream(StreamHandle::register(CallbackStream {
                ops,
                fences,
                stream: Owned::new(stream, ops.release_stream),
            })))
        })
    })
}

/// Registers a `CUstream` of a CUDA provider, which may be null. Or, with its `device`, an in-order
/// immediate command list of a Level Zero provider, which nothing else uses during a call that names it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_stream_wrap(
    provider: Option<&Provider>,
    device: u64,
    native: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Stream>>>,
) -> Status {
    // SAFETY: the caller's promise.
    let wrap = || unsafe {
        match required(provider, "provider")? {
            Provider::Cuda(context) => {
                CudaStream::wrap(context, native).map(StreamHandle::register)
            }
            Provider::LevelZero(context) => {
                LevelZeroStream::wrap(context, DeviceId::new(device), native)
                    .map(StreamHandle::register)
            }
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "only CUDA and Level Zero streams can be wrapped",
            )),
        }
    };
    guard(|| create(out, || wrap().map(Stream)))
}

/// Waits for the stream's work, and releases idle memory down to each manager's release threshold.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_stream_synchronize(stream: Option<&Stream>) -> Status {
    guard(|| required(stream, "stream")?.0.synchronize())
}

/// Records a last fence and ends the handle, even if that fails. Call it before the queue is destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_stream_destroy(stream: Option<Box<Stream>>) -> Status {
    guard(|| stream.map_or(Ok(()), |stream| stream.0.retire()))
}
