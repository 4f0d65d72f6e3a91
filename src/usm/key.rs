//! The key of unified shared memory.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::contract::capabilities::{DeviceId, MemoryType};

/// The four kinds of memory that have settings of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum UsmKind {
    /// Host memory.
    Host,
    /// Device memory.
    Device,
    /// Shared memory.
    Shared,
    /// Shared memory that devices only read.
    ReadOnlyShared,
}

impl UsmKind {
    /// Every kind.
    pub const ALL: &[Self] = &[Self::Host, Self::Device, Self::Shared, Self::ReadOnlyShared];

    /// The type of the memory.
    pub const fn memory_type(self) -> MemoryType {
        match self {
            Self::Host => MemoryType::Host,
            Self::Device => MemoryType::Device,
            Self::Shared | Self::ReadOnlyShared => MemoryType::Shared,
        }
    }

    pub(super) const fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Device => "device",
            Self::Shared => "shared",
            Self::ReadOnlyShared => "read_only_shared",
        }
    }
}

/// Displays as it is spelled in the limits string.
impl fmt::Display for UsmKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Picks a sub-pool by device, memory type and access class.
///
/// Host memory has no device, and in [`new`](Self::new) read-only counts for shared memory only.
/// Sub-devices that have one native handle share a sub-pool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UsmKey {
    // Two plain words, because every allocation hashes and compares a key.
    device: u64,
    /// Twice the kind's index, plus one if there is a device, plus eight for read-only device memory.
    class: u64,
}

impl UsmKey {
    /// The key for a request as an adapter gets it. What does not count is dropped.
    pub const fn new(memory_type: MemoryType, device: Option<DeviceId>, read_only: bool) -> Self {
        let kind = match memory_type {
            MemoryType::Host => return Self::host(),
            MemoryType::Device => UsmKind::Device,
            MemoryType::Shared if read_only => UsmKind::ReadOnlyShared,
            MemoryType::Shared => UsmKind::Shared,
        };
        match device {
            Some(device) => Self { device: device.get(), class: 2 * kind as u64 + 1 },
            None => Self { device: 0, class: 2 * kind as u64 },
        }
    }

    /// Host memory.
    pub const fn host() -> Self {
        Self { device: 0, class: 2 * UsmKind::Host as u64 }
    }

    /// Memory on `device`.
    pub const fn on_device(device: DeviceId) -> Self {
        Self::new(MemoryType::Device, Some(device), false)
    }

    /// Memory on `device` that it only reads: a sub-pool of its own, with the settings of device memory.
    pub const fn read_only_on_device(device: DeviceId) -> Self {
        let key = Self::on_device(device);
        Self { class: key.class + 8, ..key }
    }

    /// Whether devices only read the memory.
    pub const fn is_read_only(self) -> bool {
        self.class >= 2 * UsmKind::ReadOnlyShared as u64
    }

    /// Memory shared with `device`.
    pub const fn shared(device: DeviceId) -> Self {
        Self::new(MemoryType::Shared, Some(device), false)
    }

    /// Memory shared with `device`, which only reads it.
    pub const fn read_only_shared(device: DeviceId) -> Self {
        Self::new(MemoryType::Shared, Some(device), true)
    }

    /// The kind of memory.
    pub const fn kind(self) -> UsmKind {
        UsmKind::ALL[self.class as usize % 8 / 2]
    }

    /// The type of the memory.
    pub const fn memory_type(self) -> MemoryType {
        self.kind().memory_type()
    }

    /// The device.
    pub const fn device(self) -> Option<DeviceId> {
        if self.class % 2 == 1 { Some(DeviceId::new(self.device)) } else { None }
    }
}

impl Hash for UsmKey {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.device ^ self.class.rotate_right(4));
    }
}

impl fmt::Debug for UsmKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UsmKey")
            .field("kind", &self.kind())
            .field("device", &self.device())
            .field("is_read_only", &self.is_read_only())
            .finish()
    }
}

impl fmt::Display for UsmKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.class >= 8 { "read_only_" } else { "" }, self.kind())?;
        self.device().map_or(Ok(()), |device| write!(f, " on {:#x}", device.get()))
    }
}
