//! Keys.

use subpool::usm::UsmKey;
use subpool::{DeviceId, Error, MemoryType};

use crate::arguments::invalid;

pub const SUBPOOL_MEMORY_HOST: u32 = 0;
pub const SUBPOOL_MEMORY_DEVICE: u32 = 1;
pub const SUBPOOL_MEMORY_SHARED: u32 = 2;

/// The bit of `access` that the USM settings read as "devices only read it".
pub const SUBPOOL_READ_ONLY: u32 = 1;

/// Picks a sub-pool. Keys that differ in any field get different ones.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Key {
    /// One of `SUBPOOL_MEMORY_*`.
    memory_type: u32,
    /// A class of the caller's choice. It only selects, and protects nothing.
    access: u32,
    /// A number of the caller's choice, or zero for none. For Level Zero, the `ze_device_handle_t`.
    device: u64,
}

impl Key {
    pub(crate) fn memory_type(self) -> Result<MemoryType, Error> {
        match self.memory_type {
            SUBPOOL_MEMORY_HOST => Ok(MemoryType::Host),
            SUBPOOL_MEMORY_DEVICE => Ok(MemoryType::Device),
            SUBPOOL_MEMORY_SHARED => Ok(MemoryType::Shared),
            other => Err(invalid(format!("the memory type {other} is unknown"))),
        }
    }

    pub(crate) fn device(self) -> Option<DeviceId> {
        (self.device != 0).then(|| DeviceId::new(self.device))
    }

    pub(crate) fn usm(self) -> Result<UsmKey, Error> {
        Ok(UsmKey::new(self.memory_type()?, self.device(), self.access & SUBPOOL_READ_ONLY != 0))
    }
}

/// The key that Unified Runtime would use: host memory has no device, and read-only counts for shared
/// memory only.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_usm_key(memory_type: u32, device: u64, read_only: bool) -> Key {
    let access = u32::from(read_only && memory_type == SUBPOOL_MEMORY_SHARED);
    Key { memory_type, access, device: if memory_type == SUBPOOL_MEMORY_HOST { 0 } else { device } }
}
