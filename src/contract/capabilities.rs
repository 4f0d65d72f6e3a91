//! What a provider says of itself.

use super::sizes::PAGE;
use crate::error::{Error, ErrorKind};

/// Where a block lives, in the terms of unified shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryType {
    /// In the host's memory, pinned if a driver gave it.
    Host,
    /// On one device.
    Device,
    /// Migrates between the host and a device. CUDA calls this managed memory.
    Shared,
}

/// Names a device, by a number of the provider's choice such as its native handle.
///
/// When a device is full, a manager takes idle memory from the registry's other sub-pools with
/// the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DeviceId(u64);

impl DeviceId {
    /// The id with this number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// What a [`Provider`](crate::Provider) can do. A sub-pool reads it once, when it is made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    memory_type: MemoryType,
    device: Option<DeviceId>,
    granularity: usize,
    max_align: usize,
    max_size: usize,
    smallest_class: usize,
    largest_shared_region: usize,
    exact_sizes: bool,
    cpu_access: bool,
    concurrent_access: bool,
    background_calls: bool,
    fork_copies: bool,
    fresh_is_zero: bool,
    virtual_memory: Option<VirtualMemory>,
}

impl Capabilities {
    /// The least that a provider can promise: regions of any size in 4 KiB steps, aligned to
    /// 4 KiB, on no device, that the CPU must not touch.
    pub const fn new(memory_type: MemoryType) -> Self {
        Self {
            memory_type,
            device: None,
            granularity: PAGE,
            max_align: PAGE,
            max_size: usize::MAX,
            smallest_class: 1,
            largest_shared_region: usize::MAX,
            exact_sizes: false,
            cpu_access: false,
            concurrent_access: false,
            background_calls: true,
            fork_copies: true,
            fresh_is_zero: false,
            virtual_memory: None,
        }
    }

    /// Sets the device that the memory belongs to.
    #[must_use]
    pub const fn with_device(mut self, device: DeviceId) -> Self {
        self.device = Some(device);
        self
    }

    /// Sets the step of region sizes: a power of two, 4 KiB or more.
    #[must_use]
    pub const fn with_granularity(mut self, bytes: usize) -> Self {
        self.granularity = bytes;
        self
    }

    /// Sets the largest alignment that the provider honours: any power of two. For larger ones,
    /// and to reach 4 KiB, the manager asks for a longer region and aligns within it.
    #[must_use]
    pub const fn with_max_align(mut self, bytes: usize) -> Self {
        self.max_align = bytes;
        self
    }

    /// Sets the size of the largest region.
    #[must_use]
    pub const fn with_max_size(mut self, bytes: usize) -> Self {
        self.max_size = bytes;
        self
    }

    /// Sets the smallest unit that no two blocks may share, such as a device's unit of compression:
    /// a power of two up to 4 KiB. A strategy's classes that are no multiple of it are left out.
    #[must_use]
    pub const fn with_smallest_class(mut self, bytes: usize) -> Self {
        self.smallest_class = bytes;
        self
    }

    /// Sets the size of the largest region that blocks may share, for a device that cannot address
    /// far into an allocation. A block that needs a larger region has it to itself.
    #[must_use]
    pub const fn with_largest_shared_region(mut self, bytes: usize) -> Self {
        self.largest_shared_region = bytes;
        self
    }

    /// Says whether the region of a block that is not pooled is asked for at the block's own size,
    /// in place of a multiple of the granularity.
    #[must_use]
    pub const fn with_exact_sizes(mut self, wanted: bool) -> Self {
        self.exact_sizes = wanted;
        self
    }

    /// Says whether the CPU may use one part of a region of [shared](MemoryType::Shared) memory
    /// while a kernel uses another. If not, such memory is not pooled by default.
    #[must_use]
    pub const fn with_concurrent_access(mut self, allowed: bool) -> Self {
        self.concurrent_access = allowed;
        self
    }

    /// Says whether the provider, and the fences of its blocks, may be called outside the calls on their
    /// own manager, as by default: to finish a dropped manager's frees. Say no if the driver can go while
    /// the provider is alive.
    #[must_use]
    pub const fn with_background_calls(mut self, allowed: bool) -> Self {
        self.background_calls = allowed;
        self
    }

    /// Says whether a forked child gets a copy of the memory, as is the default for memory of no device.
    /// If not, a child can neither allocate from the sub-pools that it inherits nor release their memory.
    #[must_use]
    pub const fn with_fork_copies(mut self, copies: bool) -> Self {
        self.fork_copies = copies;
        self
    }

    /// Says whether the CPU may read and write the memory at any time.
    #[must_use]
    pub const fn with_cpu_access(mut self, allowed: bool) -> Self {
        self.cpu_access = allowed;
        self
    }

    /// Says whether new regions and newly mapped pages always read as zero.
    #[must_use]
    pub const fn with_fresh_is_zero(mut self, zero: bool) -> Self {
        self.fresh_is_zero = zero;
        self
    }

    /// Says whether, and how, the provider reserves addresses and maps pages in them.
    #[must_use]
    pub const fn with_virtual_memory(mut self, virtual_memory: Option<VirtualMemory>) -> Self {
        self.virtual_memory = virtual_memory;
        self
    }

    /// The type of the memory.
    pub const fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// The device that the memory belongs to.
    pub const fn device(&self) -> Option<DeviceId> {
        self.device
    }

    /// The step of region sizes.
    pub const fn granularity(&self) -> usize {
        self.granularity
    }

    /// The largest alignment that the provider honours.
    pub const fn max_align(&self) -> usize {
        self.max_align
    }

    /// The size of the largest region.
    pub const fn max_size(&self) -> usize {
        self.max_size
    }

    /// The smallest unit that no two blocks may share.
    pub const fn smallest_class(&self) -> usize {
        self.smallest_class
    }

    /// The size of the largest region that blocks may share.
    pub const fn largest_shared_region(&self) -> usize {
        self.largest_shared_region
    }

    /// Whether the region of a block that is not pooled has the block's own size.
    pub const fn exact_sizes(&self) -> bool {
        self.exact_sizes
    }

    /// Whether the CPU and a kernel may use one region of shared memory at once.
    pub const fn concurrent_access(&self) -> bool {
        self.concurrent_access
    }

    /// Whether the provider may be called outside the calls on its own manager.
    pub const fn background_calls(&self) -> bool {
        self.background_calls
    }

    /// Whether a forked child gets a copy of the memory. It never does of a device's.
    pub const fn fork_copies(&self) -> bool {
        self.fork_copies && self.device.is_none()
    }

    /// Whether the CPU may read and write the memory.
    pub const fn cpu_access(&self) -> bool {
        self.cpu_access
    }

    /// Whether new memory always reads as zero.
    pub const fn fresh_is_zero(&self) -> bool {
        self.fresh_is_zero
    }

    /// How the provider maps pages, if it can.
    pub const fn virtual_memory(&self) -> Option<VirtualMemory> {
        self.virtual_memory
    }

    /// Whether one block's use would fault on another's in the same region.
    pub(crate) fn is_unsafe_to_pool(&self) -> bool {
        self.memory_type == MemoryType::Shared && !self.concurrent_access
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_smallest_class(self.smallest_class)?;
        let page_size = self.virtual_memory.map_or(PAGE, |pages| pages.page_size);
        let steps = [
            ("granularity", self.granularity, PAGE),
            ("largest alignment", self.max_align, 1),
            ("page size", page_size, PAGE),
        ];
        match steps.into_iter().find(|&(_, bytes, least)| !bytes.is_power_of_two() || bytes < least)
        {
            None => Ok(()),
            Some((name, bytes, least)) => Err(Error::new(
                ErrorKind::InvalidConfig,
                format!("the provider's {name} is {bytes}, not a power of two of {least} or more"),
            )),
        }
    }
}

/// Spans are whole pages, so only classes need care.
pub(crate) fn check_smallest_class(bytes: usize) -> Result<(), Error> {
    if bytes.is_power_of_two() && bytes <= PAGE {
        return Ok(());
    }
    let message = format!("the smallest class is {bytes}, not a power of two up to {PAGE}");
    Err(Error::new(ErrorKind::InvalidConfig, message))
}

/// How a provider reserves addresses and maps pages in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualMemory {
    page_size: usize,
    range_size: usize,
}

impl VirtualMemory {
    /// Pages of `page_size` bytes (a power of two, 4 KiB or more), in address ranges that are
    /// reserved up to `range_size` bytes at a time. Twice the device's memory is a good range.
    pub const fn new(page_size: usize, range_size: usize) -> Self {
        Self { page_size, range_size }
    }

    /// The step in which memory is mapped.
    pub const fn page_size(self) -> usize {
        self.page_size
    }

    /// The most bytes of addresses to reserve at a time, unless one block needs more.
    pub const fn range_size(self) -> usize {
        self.range_size
    }
}
