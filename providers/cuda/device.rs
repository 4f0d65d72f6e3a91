//! What a CUDA device can do.

use std::ffi::{CStr, c_int};

use super::driver::{self, AllocationProperties, Driver, output};
use crate::Error;
use crate::providers::numa::{self, Node};

pub(super) struct Device {
    pub(super) ordinal: c_int,
    pub(super) name: String,
    pub(super) total_memory: usize,
    /// `None` without virtual memory.
    pub(super) page_size: Option<usize>,
    /// Whether the CPU may touch managed memory while kernels run.
    pub(super) shares_managed: bool,
    /// Whether pages can be exported as file descriptors.
    pub(super) has_descriptors: bool,
    has_rdma: bool,
    pub(super) nearest_node: Node,
    /// The size of the driver's pages of host memory, if every device can use those.
    pub(super) host_page_size: Option<usize>,
    /// Whether the program's own memory can be pinned, and then has the same address on the device.
    pub(super) can_register: bool,
    /// How many devices there are.
    pub(super) count: c_int,
}

impl Device {
    pub(super) fn page_properties(&self) -> AllocationProperties {
        AllocationProperties::on(self.ordinal, self.has_descriptors, self.has_rdma)
    }

    pub(super) fn query(driver: &Driver, ordinal: c_int) -> Result<Self, Error> {
        let mut name = [0_u8; 256];
        // SAFETY: each pointer is to a value of the type and length that the driver reads or writes.
        unsafe {
            let value = |attribute, device| {
                output(|value| driver.cuDeviceGetAttribute(value, attribute, device))
            };
            let has = |attribute| value(attribute, ordinal).map(|value| value != 0);
            // An old driver does not know all attributes.
            let may_have = |attribute| has(attribute).unwrap_or(false);
            let page_size = |properties: AllocationProperties| {
                let least = driver::GRANULARITY_MINIMUM;
                output(|bytes| driver.cuMemGetAllocationGranularity(bytes, &properties, least))
            };
            let count = output(|count| driver.cuDeviceGetCount(count))?;
            let has_host_pages = (0..count)
                .all(|device| matches!(value(driver::ATTRIBUTE_HOST_PAGES, device), Ok(1)));
            let nearest_node = value(driver::ATTRIBUTE_NEAREST_NODE, ordinal).unwrap_or(-1);
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal)?;
            Ok(Self {
                ordinal,
                name: CStr::from_bytes_until_nul(&name)
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned(),
                total_memory: output(|bytes| driver.cuDeviceTotalMem_v2(bytes, ordinal))?,
                page_size: has(driver::ATTRIBUTE_VIRTUAL_MEMORY)?
                    .then(|| page_size(AllocationProperties::on(ordinal, false, false)))
                    .transpose()?,
                shares_managed: has(driver::ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?,
                has_descriptors: may_have(driver::ATTRIBUTE_POSIX_DESCRIPTORS),
                has_rdma: may_have(driver::ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY),
                nearest_node: nearest_node.try_into().map_or(Node::Any, Node::Preferred),
                host_page_size: has_host_pages
                    .then(|| page_size(AllocationProperties::on_node(numa::nodes()[0])).ok())
                    .flatten(),
                can_register: may_have(driver::ATTRIBUTE_HOST_REGISTER)
                    && may_have(driver::ATTRIBUTE_REGISTERED_AT_HOST_ADDRESS),
                count,
            })
        }
    }
}
