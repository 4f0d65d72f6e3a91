//! What a device is.

use std::ffi::c_void;

use level_zero_sys::*;

use super::native::{Handle, call, enumerate, text};
use crate::{DeviceId, Error};

/// One device of a [`Context`](super::Context).
#[derive(Clone, Debug)]
pub struct Device {
    pub(super) handle: Handle,
    name: String,
    total_memory: usize,
    max_allocation: usize,
    /// How many memories it has, for an ordinal to pick from.
    pub(super) memories: usize,
    /// Whether the CPU may use a shared allocation while a kernel does.
    pub(super) has_concurrent_access: bool,
    /// The ordinal of the engines that run kernels and fills.
    pub(super) compute_group: u32,
}

impl Device {
    /// # Safety
    ///
    /// `handle` is a device.
    pub(super) unsafe fn describe(loader: &Loader, handle: *mut c_void) -> Result<Self, Error> {
        let mut properties = ze_device_properties_t::default();
        // SAFETY: the caller vouches for the handle, and the structure is initialised.
        unsafe { call!(loader, zeDeviceGetProperties(handle, &mut properties)) }?;
        let mut access = ze_device_memory_access_properties_t::default();
        // SAFETY: likewise. A driver that will not say leaves the flags clear.
        let _ = unsafe { loader.zeDeviceGetMemoryAccessProperties(handle, &mut access) };
        // SAFETY: likewise, and `enumerate` passes an array of the length that it says.
        let memories = enumerate(Default::default(), |count, array| unsafe {
            call!(loader, zeDeviceGetMemoryProperties(handle, count, array))
        })?;
        // SAFETY: as for the memories.
        let groups = enumerate(Default::default(), |count, array| unsafe {
            call!(loader, zeDeviceGetCommandQueueGroupProperties(handle, count, array))
        })?;

        let bytes = |bytes: u64| usize::try_from(bytes).unwrap_or(usize::MAX);
        let sizes = memories.iter().map(|memory| bytes(memory.totalSize));
        let compute = (0..)
            .zip(&groups)
            .find(|(_, group)| group.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0);
        Ok(Self {
            handle: Handle(handle),
            name: text(&properties.name),
            total_memory: sizes.fold(0, usize::saturating_add),
            max_allocation: bytes(properties.maxMemAllocSize),
            memories: memories.len(),
            has_concurrent_access: access.sharedSingleDeviceAllocCapabilities
                & ZE_MEMORY_ACCESS_CAP_FLAG_CONCURRENT
                != 0,
            compute_group: compute.map_or(0, |(ordinal, _)| ordinal),
        })
    }

    /// The device's id: the address of its native handle.
    pub fn id(&self) -> DeviceId {
        DeviceId::new(self.handle.0.addr() as u64)
    }

    /// The name that the driver gives it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The bytes in all its memories.
    pub fn total_memory(&self) -> usize {
        self.total_memory
    }

    /// The driver's usual limit on one allocation. Providers lift it for larger regions.
    pub fn max_allocation(&self) -> usize {
        self.max_allocation
    }

    /// The `ze_device_handle_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.0
    }
}
