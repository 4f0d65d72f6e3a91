//! Memory that is a handle and an offset.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroUsize;
use std::ptr::{NonNull, without_provenance_mut};
use std::sync::{Arc, LazyLock, Mutex};

use crate::holes::Holes;
use crate::sync::lock_std as lock;
use crate::sync::process::between_forks;
use crate::{Attachment, Capabilities, Error, ErrorKind, Provider, RegionRequest};

/// The largest alignment that a block can have.
const LARGEST_ALIGN: usize = 1 << 30;

/// Addresses that no CPU or device has, so that any providers can share a registry.
static ADDRESSES: LazyLock<Mutex<Holes>> =
    LazyLock::new(|| Mutex::new(Holes::new(0x6100 << 48, 1 << 55)));

/// Makes regions that have no address, such as Vulkan's `VkDeviceMemory`. For [`Pointerless`].
pub trait RegionFactory: Send + Sync + 'static {
    /// What blocks and lookups give as their attachment. A lookup can keep it after it is destroyed.
    type Region: Send + Sync + 'static;

    /// What the memory is. Its alignment, CPU access and virtual memory do not count.
    fn capabilities(&self) -> Capabilities;

    /// Makes a region. Report a full device as [`ErrorKind::OutOfMemory`].
    fn create(&self, size: usize) -> Result<Self::Region, Error>;

    /// Destroys a region of `size` bytes that has no blocks. After a failure it is offered again.
    fn destroy(&self, region: &Self::Region, size: usize) -> Result<(), Error>;

    /// As [`Provider::free_memory`].
    fn free_memory(&self) -> Option<usize> {
        None
    }
}

/// A provider of memory that is a handle and an offset, as in Vulkan, Direct3D and OpenCL's buffers.
///
/// A block's [`attachment`](crate::Block::attachment) is its region, and its
/// [`offset`](crate::Block::offset) has the alignment that was asked for. Its pointer only names it.
///
/// ```
/// use subpool::providers::{Pointerless, RegionFactory};
/// use subpool::{Capabilities, Error, MemoryType, PoolManager, SubPool, strategies::Arena};
///
/// struct Device;
/// struct Buffer { size: usize }
///
/// impl RegionFactory for Device {
///     type Region = Buffer;
///
///     fn capabilities(&self) -> Capabilities {
///         Capabilities::new(MemoryType::Device)
///     }
///
///     fn create(&self, size: usize) -> Result<Buffer, Error> {
///         Ok(Buffer { size })
///     }
///
///     fn destroy(&self, _: &Buffer, _: usize) -> Result<(), Error> {
///         Ok(())
///     }
/// }
///
/// let manager = PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Pointerless::new(Device)))).build()?;
/// let block = manager.allocate(&(), 1000, 256)?;
/// let (buffer, offset) = (block.attachment::<Buffer>().unwrap(), block.offset());
/// assert!(offset % 256 == 0 && offset + 1000 <= buffer.size);
/// # Ok::<(), Error>(())
/// ```
pub struct Pointerless<F: RegionFactory> {
    factory: F,
    regions: Mutex<BTreeMap<NonZeroUsize, Arc<F::Region>>>,
}

impl<F: RegionFactory> Pointerless<F> {
    /// The provider of `factory`'s regions.
    pub fn new(factory: F) -> Self {
        Self { factory, regions: Mutex::default() }
    }

    fn region(&self, base: NonNull<u8>) -> Option<Arc<F::Region>> {
        lock(&self.regions).get(&base.addr()).cloned()
    }
}

// SAFETY: the addresses are distinct and aligned, and nothing is ever read or written through them.
unsafe impl<F: RegionFactory> Provider for Pointerless<F> {
    fn capabilities(&self) -> Capabilities {
        let theirs = self.factory.capabilities();
        theirs.with_max_align(LARGEST_ALIGN).with_cpu_access(false).with_virtual_memory(None)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let length = length_for(request);
        let none =
            || Error::new(ErrorKind::OutOfMemory, "there are no addresses left to name it by");
        let address = between_forks(|| lock(&ADDRESSES).take(length, length.min(LARGEST_ALIGN)))
            .ok_or_else(none)?;
        let base = NonNull::new(without_provenance_mut(address)).ok_or_else(none)?;
        let region = self.factory.create(request.size());
        let region =
            region.inspect_err(|_| between_forks(|| lock(&ADDRESSES).put(address, length)))?;
        lock(&self.regions).insert(base.addr(), Arc::new(region));
        Ok(base)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        let foreign = || Error::new(ErrorKind::InvalidPointer, "the region is not this provider's");
        let region = self.region(base).ok_or_else(foreign)?;
        self.factory.destroy(&region, request.size())?;
        lock(&self.regions).remove(&base.addr());
        between_forks(|| lock(&ADDRESSES).put(base.addr().get(), length_for(request)));
        Ok(())
    }

    fn attachment(&self, base: NonNull<u8>, _: RegionRequest) -> Option<Attachment> {
        self.region(base).map(|region| region as _)
    }

    fn free_memory(&self) -> Option<usize> {
        self.factory.free_memory()
    }
}

/// How many addresses a region takes. It is aligned to that too, so an address in it that is aligned has
/// an offset that is.
fn length_for(request: RegionRequest) -> usize {
    request.size().max(request.align()).checked_next_power_of_two().unwrap_or(usize::MAX)
}

impl<F: RegionFactory> fmt::Debug for Pointerless<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pointerless").finish_non_exhaustive()
    }
}
