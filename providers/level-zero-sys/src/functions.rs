//! The calls.

use std::ffi::c_void;

use libloading::Library;

use crate::constants::{ZE_RESULT_ERROR_UNINITIALIZED, ZE_RESULT_ERROR_UNSUPPORTED_FEATURE};
use crate::loader::{LoadError, optional, required};
use crate::types::*;

functions! {
    required zeInit(flags: u32);
    optional zeInitDrivers(
        count: *mut u32,
        drivers: *mut ze_driver_handle_t,
        desc: *mut ze_init_driver_type_desc_t,
    );
    required zeDriverGet(count: *mut u32, drivers: *mut ze_driver_handle_t);
    required zeDriverGetApiVersion(driver: ze_driver_handle_t, version: *mut u32);
    required zeDriverGetExtensionProperties(
        driver: ze_driver_handle_t,
        count: *mut u32,
        properties: *mut ze_driver_extension_properties_t,
    );

    required zeDeviceGet(
        driver: ze_driver_handle_t,
        count: *mut u32,
        devices: *mut ze_device_handle_t,
    );
    required zeDeviceGetProperties(
        device: ze_device_handle_t,
        properties: *mut ze_device_properties_t,
    );
    required zeDeviceGetMemoryProperties(
        device: ze_device_handle_t,
        count: *mut u32,
        properties: *mut ze_device_memory_properties_t,
    );
    required zeDeviceGetMemoryAccessProperties(
        device: ze_device_handle_t,
        properties: *mut ze_device_memory_access_properties_t,
    );
    required zeDeviceGetCommandQueueGroupProperties(
        device: ze_device_handle_t,
        count: *mut u32,
        properties: *mut ze_command_queue_group_properties_t,
    );
    optional zeDevicePciGetPropertiesExt(
        device: ze_device_handle_t,
        properties: *mut ze_pci_ext_properties_t,
    );
    required zeDeviceCanAccessPeer(
        device: ze_device_handle_t,
        peer: ze_device_handle_t,
        answer: *mut u8,
    );

    required zeContextCreate(
        driver: ze_driver_handle_t,
        desc: *const ze_context_desc_t,
        context: *mut ze_context_handle_t,
    );
    required zeContextDestroy(context: ze_context_handle_t);
    required zeContextMakeMemoryResident(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        ptr: *mut c_void,
        size: usize,
    );
    required zeContextEvictMemory(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        ptr: *mut c_void,
        size: usize,
    );

    optional zeMemGetIpcHandle(
        context: ze_context_handle_t,
        ptr: *const c_void,
        handle: *mut ze_ipc_mem_handle_t,
    );
    optional zeMemPutIpcHandle(context: ze_context_handle_t, handle: ze_ipc_mem_handle_t);
    optional zeMemOpenIpcHandle(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        handle: ze_ipc_mem_handle_t,
        flags: u32,
        ptr: *mut *mut c_void,
    );
    optional zeMemCloseIpcHandle(context: ze_context_handle_t, ptr: *const c_void);

    required zeMemAllocHost(
        context: ze_context_handle_t,
        host_desc: *const ze_host_mem_alloc_desc_t,
        size: usize,
        alignment: usize,
        ptr: *mut *mut c_void,
    );
    required zeMemAllocDevice(
        context: ze_context_handle_t,
        device_desc: *const ze_device_mem_alloc_desc_t,
        size: usize,
        alignment: usize,
        device: ze_device_handle_t,
        ptr: *mut *mut c_void,
    );
    required zeMemAllocShared(
        context: ze_context_handle_t,
        device_desc: *const ze_device_mem_alloc_desc_t,
        host_desc: *const ze_host_mem_alloc_desc_t,
        size: usize,
        alignment: usize,
        device: ze_device_handle_t,
        ptr: *mut *mut c_void,
    );
    required zeMemFree(context: ze_context_handle_t, ptr: *mut c_void);
    optional zeMemFreeExt(
        context: ze_context_handle_t,
        desc: *const ze_memory_free_ext_desc_t,
        ptr: *mut c_void,
    );
    required zeMemGetAllocProperties(
        context: ze_context_handle_t,
        ptr: *const c_void,
        properties: *mut ze_memory_allocation_properties_t,
        device: *mut ze_device_handle_t,
    );

    optional zeVirtualMemQueryPageSize(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        size: usize,
        page_size: *mut usize,
    );
    optional zeVirtualMemReserve(
        context: ze_context_handle_t,
        start: *const c_void,
        size: usize,
        ptr: *mut *mut c_void,
    );
    optional zeVirtualMemFree(context: ze_context_handle_t, ptr: *const c_void, size: usize);
    optional zeVirtualMemMap(
        context: ze_context_handle_t,
        ptr: *const c_void,
        size: usize,
        physical: ze_physical_mem_handle_t,
        offset: usize,
        access: u32,
    );
    optional zeVirtualMemUnmap(context: ze_context_handle_t, ptr: *const c_void, size: usize);
    optional zePhysicalMemCreate(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        desc: *mut ze_physical_mem_desc_t,
        physical: *mut ze_physical_mem_handle_t,
    );
    optional zePhysicalMemDestroy(context: ze_context_handle_t, physical: ze_physical_mem_handle_t);

    required zeCommandListCreateImmediate(
        context: ze_context_handle_t,
        device: ze_device_handle_t,
        desc: *const ze_command_queue_desc_t,
        list: *mut ze_command_list_handle_t,
    );
    required zeCommandListDestroy(list: ze_command_list_handle_t);
    required zeCommandListAppendBarrier(
        list: ze_command_list_handle_t,
        signal: ze_event_handle_t,
        wait_count: u32,
        waits: *mut ze_event_handle_t,
    );
    required zeCommandListAppendMemoryFill(
        list: ze_command_list_handle_t,
        ptr: *mut c_void,
        pattern: *const c_void,
        pattern_size: usize,
        size: usize,
        signal: ze_event_handle_t,
        wait_count: u32,
        waits: *mut ze_event_handle_t,
    );
    required zeCommandListAppendMemoryCopy(
        list: ze_command_list_handle_t,
        destination: *mut c_void,
        source: *const c_void,
        size: usize,
        signal: ze_event_handle_t,
        wait_count: u32,
        waits: *mut ze_event_handle_t,
    );

    required zeEventPoolCreate(
        context: ze_context_handle_t,
        desc: *const ze_event_pool_desc_t,
        device_count: u32,
        devices: *mut ze_device_handle_t,
        pool: *mut ze_event_pool_handle_t,
    );
    required zeEventPoolDestroy(pool: ze_event_pool_handle_t);
    required zeEventCreate(
        pool: ze_event_pool_handle_t,
        desc: *const ze_event_desc_t,
        event: *mut ze_event_handle_t,
    );
    required zeEventDestroy(event: ze_event_handle_t);
    required zeEventHostSignal(event: ze_event_handle_t);
    required zeEventHostSynchronize(event: ze_event_handle_t, timeout: u64);
    required zeEventQueryStatus(event: ze_event_handle_t);
    required zeEventHostReset(event: ze_event_handle_t);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loader_that_is_tearing_down_is_not_called() {
        extern "C" fn destroy(_: ze_context_handle_t) -> ze_result_t {
            0
        }
        extern "C" fn answer<const YES: bool>() -> bool {
            YES
        }
        let results = [None, Some(answer::<false> as _), Some(answer::<true> as _)].map(|ask| {
            let loader = Loader {
                is_tearing_down: ask,
                zeContextDestroy: Some(destroy),
                ..Loader::with_no_calls()
            };
            // SAFETY: the function above ignores its argument.
            unsafe { loader.zeContextDestroy(std::ptr::null_mut()) }
        });
        assert_eq!(results, [0, 0, ZE_RESULT_ERROR_UNINITIALIZED]);
    }
}
