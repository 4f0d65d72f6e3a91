//! Memory that the user already has.

use std::fmt;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::holes::Holes;
use crate::placement::PAGE;
use crate::sync::lock_std as lock;
use crate::{Capabilities, Error, ErrorKind, MemoryType, Provider, RegionRequest};

/// A provider that hands out the whole 4 KiB pages of one buffer. Clones share the buffer, so
/// several keys can draw on it.
///
/// ```
/// use subpool::{PoolManager, SubPool, providers::Buffer, strategies::Arena};
///
/// let buffer = Buffer::new(Box::new_uninit_slice(1 << 20));
/// let manager = PoolManager::<(), Arena, _>::builder(move |()| Ok(SubPool::new(buffer.clone()))).build()?;
/// assert!(manager.allocate(&(), 1000, 8).is_ok());
/// assert!(manager.allocate(&(), 2 << 20, 8).is_err());
/// # Ok::<(), subpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer(Arc<Shared>);

struct Shared {
    start: NonNull<u8>,
    capabilities: Capabilities,
    holes: Mutex<Holes>,
    _owner: Box<dyn Send>,
}

// SAFETY: the pointer is only offset, and the owner is only dropped.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

/// A box that is kept as a pointer, since moving a box would invalidate pointers into it.
struct Boxed(NonNull<[MaybeUninit<u8>]>);

// SAFETY: it owns plain bytes.
unsafe impl Send for Boxed {}

impl Drop for Boxed {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the last region in it has gone with the provider.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Buffer {
    /// A provider over host memory, which it owns.
    pub fn new(memory: Box<[MaybeUninit<u8>]>) -> Self {
        let memory = NonNull::from(Box::leak(memory));
        let capabilities = Capabilities::new(MemoryType::Host).with_cpu_access(true);
        // SAFETY: the bytes are the provider's alone until `Boxed` is dropped.
        unsafe { Self::from_raw_parts(memory.cast(), memory.len(), &capabilities, Boxed(memory)) }
    }

    /// A provider over `size` bytes at `start`, of any kind: a device's memory, say, or a
    /// [`Block`](crate::Block) of another pool. It takes the memory type, the device and the CPU's
    /// access from `like`, and drops `owner` when the last clone goes.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the bytes are valid, nothing else uses them, and the CPU may read
    /// and write them if `like` says so.
    pub unsafe fn from_raw_parts(
        start: NonNull<u8>,
        size: usize,
        like: &Capabilities,
        owner: impl Send + 'static,
    ) -> Self {
        let padding = start.addr().get().wrapping_neg() % PAGE;
        let usable = size.saturating_sub(padding) / PAGE * PAGE;
        let capabilities = Capabilities::new(like.memory_type())
            .with_cpu_access(like.cpu_access())
            .with_fork_copies(like.fork_copies());
        let capabilities = like.device().into_iter().fold(capabilities, Capabilities::with_device);
        Self(Arc::new(Shared {
            start,
            capabilities: capabilities.with_max_align(1 << 30).with_max_size(usable),
            holes: Mutex::new(Holes::new(start.addr().get().wrapping_add(padding), usable)),
            _owner: Box::new(owner),
        }))
    }

    fn holes(&self) -> MutexGuard<'_, Holes> {
        lock(&self.0.holes)
    }
}

// SAFETY: regions are distinct parts of a buffer that lives as long as the provider.
unsafe impl Provider for Buffer {
    fn capabilities(&self) -> Capabilities {
        self.0.capabilities.clone()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let address = self.holes().take(request.size().max(1), request.align());
        let full = || {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("the buffer has no run of {} free bytes", request.size()),
            )
        };
        address
            .and_then(|address| NonNull::new(self.0.start.as_ptr().with_addr(address)))
            .ok_or_else(full)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        self.holes().put(base.addr().get(), request.size().max(1));
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("start", &self.0.start)
            .field("size", &self.0.capabilities.max_size())
            .finish()
    }
}
