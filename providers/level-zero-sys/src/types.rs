//! Handles and structures.

use std::ffi::{c_char, c_void};

use crate::constants::*;

/// What every call returns: one of the `ZE_RESULT_` codes.
pub type ze_result_t = u32;

/// A driver.
pub type ze_driver_handle_t = *mut c_void;
/// A device or sub-device.
pub type ze_device_handle_t = *mut c_void;
/// A context.
pub type ze_context_handle_t = *mut c_void;
/// A command list.
pub type ze_command_list_handle_t = *mut c_void;
/// A pool of events.
pub type ze_event_pool_handle_t = *mut c_void;
/// An event.
pub type ze_event_handle_t = *mut c_void;
/// Physical memory, for mapping.
pub type ze_physical_mem_handle_t = *mut c_void;

structs! {
    /// Which drivers to initialise.
    ze_init_driver_type_desc_t = ZE_STRUCTURE_TYPE_INIT_DRIVER_TYPE_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
    }

    /// An extension that a driver has.
    ze_driver_extension_properties_t {
        name: [c_char; 256],
        version: u32,
    }

    /// What a device is.
    ze_device_properties_t = ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        r#type: u32,
        vendorId: u32,
        deviceId: u32,
        flags: u32,
        subdeviceId: u32,
        coreClockRate: u32,
        maxMemAllocSize: u64,
        maxHardwareContexts: u32,
        maxCommandQueuePriority: u32,
        numThreadsPerEU: u32,
        physicalEUSimdWidth: u32,
        numEUsPerSubslice: u32,
        numSubslicesPerSlice: u32,
        numSlices: u32,
        timerResolution: u64,
        timestampValidBits: u32,
        kernelTimestampValidBits: u32,
        uuid: [u8; 16],
        name: [c_char; 256],
    }

    /// A device's place on the PCI bus.
    ze_pci_address_ext_t {
        domain: u32,
        bus: u32,
        device: u32,
        function: u32,
    }

    /// The speed of a PCI link.
    ze_pci_speed_ext_t {
        genVersion: i32,
        width: i32,
        maxBandwidth: i64,
    }

    /// How a device is attached.
    ze_pci_ext_properties_t = ZE_STRUCTURE_TYPE_PCI_EXT_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        address: ze_pci_address_ext_t,
        maxSpeed: ze_pci_speed_ext_t,
    }

    /// One of a device's memories.
    ze_device_memory_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        flags: u32,
        maxClockRate: u32,
        maxBusWidth: u32,
        totalSize: u64,
        name: [c_char; 256],
    }

    /// How a device may use each kind of memory.
    ze_device_memory_access_properties_t = ZE_STRUCTURE_TYPE_DEVICE_MEMORY_ACCESS_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        hostAllocCapabilities: u32,
        deviceAllocCapabilities: u32,
        sharedSingleDeviceAllocCapabilities: u32,
        sharedCrossDeviceAllocCapabilities: u32,
        sharedSystemAllocCapabilities: u32,
    }

    /// One of a device's groups of engines.
    ze_command_queue_group_properties_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        flags: u32,
        maxMemoryFillPatternSize: usize,
        numQueues: u32,
    }

    /// The context to create.
    ze_context_desc_t = ZE_STRUCTURE_TYPE_CONTEXT_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
    }

    /// The device's side of an allocation.
    ze_device_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
        ordinal: u32,
    }

    /// The host's side of an allocation.
    ze_host_mem_alloc_desc_t = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
    }

    /// Lets an allocation pass `maxMemAllocSize`.
    ze_relaxed_allocation_limits_exp_desc_t = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
    }

    /// How to free memory that may be in use.
    ze_memory_free_ext_desc_t = ZE_STRUCTURE_TYPE_MEMORY_FREE_EXT_DESC {
        stype: u32,
        pNext: *const c_void,
        freePolicy: u32,
    }

    /// What a pointer points to.
    ze_memory_allocation_properties_t = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES {
        stype: u32,
        pNext: *mut c_void,
        r#type: u32,
        id: u64,
        pageSize: u64,
    }

    /// The physical memory to create.
    ze_physical_mem_desc_t = ZE_STRUCTURE_TYPE_PHYSICAL_MEM_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
        size: usize,
    }

    /// The immediate command list to create.
    ze_command_queue_desc_t = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC {
        stype: u32,
        pNext: *const c_void,
        ordinal: u32,
        index: u32,
        flags: u32,
        mode: u32,
        priority: u32,
    }

    /// Names an allocation to another process.
    ze_ipc_mem_handle_t {
        data: [u8; 64],
    }

    /// The event pool to create.
    ze_event_pool_desc_t = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC {
        stype: u32,
        pNext: *const c_void,
        flags: u32,
        count: u32,
    }

    /// The event to create.
    ze_event_desc_t = ZE_STRUCTURE_TYPE_EVENT_DESC {
        stype: u32,
        pNext: *const c_void,
        index: u32,
        signal: u32,
        wait: u32,
    }
}

/// Chained to [`ze_device_properties_t`], it says how much of the device's memory is free.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ze_device_usablemem_size_ext_properties_t {
    /// [`ZE_STRUCTURE_TYPE_DEVICE_USABLEMEM_SIZE_EXT_PROPERTIES`]
    pub stype: u32,
    /// The next structure in the chain.
    pub pNext: *mut c_void,
    /// The bytes that are free.
    pub currUsableMemSize: u64,
}
