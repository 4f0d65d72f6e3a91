//! What a CUDA device can do.

use std::ffi::{CStr, c_int};

use super::driver::{self, AllocationProperties, Driver, output};
use crate::Error;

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
}

impl Device {
    pub(super) fn page_properties(&self) -> AllocationProperties {
        AllocationProperties::on(self.ordinal, self.has_descriptors, self.has_rdma)
    }

    pub(super) fn query(driver: &Driver, ordinal: c_int) -> Result<Self, Error> {
        let (mut name, properties) = ([0_u8; 256], AllocationProperties::on(ordinal, false, false));
        // SAFETY: each pointer is to a value of the type and length that the driver reads or writes.
        unsafe {
            let has = |attribute| {
                output(|value| driver.cuDeviceGetAttribute(value, attribute, ordinal))
                    .map(|value| value != 0)
            };
            let page_size = || {
                output(|bytes| {
                    driver.cuMemGetAllocationGranularity(
                        bytes,
                        &properties,
                        driver::GRANULARITY_MINIMUM,
                    )
                })
            };
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal)?;
            Ok(Self {
                ordinal,
                name: CStr::from_bytes_until_nul(&name)
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into_owned(),
                total_memory: output(|bytes| driver.cuDeviceTotalMem_v2(bytes, ordinal))?,
                page_size: has(driver::ATTRIBUTE_VIRTUAL_MEMORY)?.then(page_size).transpose()?,
                shares_managed: has(driver::ATTRIBUTE_CONCURRENT_MANAGED_ACCESS)?,
                // An old driver does not know these.
                has_descriptors: has(driver::ATTRIBUTE_POSIX_DESCRIPTORS).unwrap_or(false),
                has_rdma: has(driver::ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY).unwrap_or(false),
            })
        }
    }
}
