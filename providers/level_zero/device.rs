//! What a device is.

use std::ffi::c_void;

use level_zero_sys::*;

use super::native::{Handle, call, enumerate, text};
use crate::providers::numa::Node;
use crate::{DeviceId, Error};

/// One device of a [`Context`](super::Context).
#[derive(Clone, Debug)]
pub struct Device {
    pub(super) handle: Handle,
    name: String,
    total_memory: usize,
    max_allocation: usize,
    nearest_node: Node,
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
        let mut pci = ze_pci_ext_properties_t::default();
        // SAFETY: as for the properties.
        let is_on_pci =
            unsafe { loader.zeDevicePciGetPropertiesExt(handle, &mut pci) } == ZE_RESULT_SUCCESS;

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
            nearest_node: is_on_pci.then(|| node_at(pci.address)).flatten().unwrap_or_default(),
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

    /// A preference for the host's node that is nearest to it, if the system names one.
    pub fn nearest_node(&self) -> Node {
        self.nearest_node
    }

    /// The `ze_device_handle_t`.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.0
    }
}

fn node_at(
    ze_pci_address_ext_t { domain, bus, device, function }: ze_pci_address_ext_t,
) -> Option<Node> {
    let path =
        format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function:x}/numa_node");
    // It says -1 for none.
    std::fs::read_to_string(path).ok()?.trim().parse().ok().map(Node::Preferred)
}
