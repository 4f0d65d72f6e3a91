//! The exports through which the loader finds the calls. Slots are counted in `ze_ddi.h`.

use level_zero_sys::*;

use crate::calls::{devices::*, memory::*, queues::*};

/// A slot is written only if the loader's version of the table, 1.`minor`, has it.
macro_rules! tables {
    ($($export:ident { $($slot:literal: $call:ident $(since $minor:literal)?),* $(,)? })*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $export(version: u32, table: *mut *const ()) -> ze_result_t {
            // SAFETY: the loader passes a table of the version that it names.
            unsafe { fill(version, table, &[$(($slot, $call as *const (), 0 $(+ $minor)?)),*]) }
        }
    )*};
}

unsafe fn fill(
    version: u32,
    table: *mut *const (),
    slots: &[(usize, *const (), u32)],
) -> ze_result_t {
    for &(slot, call, minor) in slots {
        if version >= 0x1_0000 + minor {
            // SAFETY: a table of this version has the slot.
            unsafe { table.add(slot).write(call) };
        }
    }
    ZE_RESULT_SUCCESS
}

tables! {
    zeGetGlobalProcAddrTable { 0: zeInit, 1: zeInitDrivers since 10 }
    zeGetDriverProcAddrTable {
        0: zeDriverGet,
        1: zeDriverGetApiVersion,
        2: zeDriverGetProperties,
        4: zeDriverGetExtensionProperties,
    }
    zeGetDeviceProcAddrTable {
        0: zeDeviceGet,
        2: zeDeviceGetProperties,
        5: zeDeviceGetCommandQueueGroupProperties,
        6: zeDeviceGetMemoryProperties,
        7: zeDeviceGetMemoryAccessProperties,
        12: zeDeviceCanAccessPeer,
    }
    zeGetContextProcAddrTable {
        0: zeContextCreate,
        1: zeContextDestroy,
        4: zeContextMakeMemoryResident,
        5: zeContextEvictMemory,
    }
    zeGetCommandListProcAddrTable {
        1: zeCommandListCreateImmediate,
        2: zeCommandListDestroy,
        6: zeCommandListAppendBarrier,
        8: zeCommandListAppendMemoryCopy,
        9: zeCommandListAppendMemoryFill,
    }
    zeGetEventPoolProcAddrTable { 0: zeEventPoolCreate, 1: zeEventPoolDestroy }
    zeGetEventProcAddrTable {
        0: zeEventCreate,
        1: zeEventDestroy,
        2: zeEventHostSignal,
        3: zeEventHostSynchronize,
        4: zeEventQueryStatus,
        5: zeEventHostReset,
    }
    zeGetMemProcAddrTable {
        0: zeMemAllocShared,
        1: zeMemAllocDevice,
        2: zeMemAllocHost,
        3: zeMemFree,
        4: zeMemGetAllocProperties,
        6: zeMemGetIpcHandle,
        7: zeMemOpenIpcHandle,
        8: zeMemCloseIpcHandle,
        9: zeMemFreeExt since 3,
        10: zeMemPutIpcHandle since 6,
    }
    zeGetPhysicalMemProcAddrTable { 0: zePhysicalMemCreate, 1: zePhysicalMemDestroy }
    zeGetVirtualMemProcAddrTable {
        0: zeVirtualMemReserve,
        1: zeVirtualMemFree,
        2: zeVirtualMemQueryPageSize,
        3: zeVirtualMemMap,
        4: zeVirtualMemUnmap,
    }
}

// The loader refuses a driver that lacks any of these, but they may stay empty.
tables! {
    zeGetCommandQueueProcAddrTable {}
    zeGetImageProcAddrTable {}
    zeGetFenceProcAddrTable {}
    zeGetModuleProcAddrTable {}
    zeGetModuleBuildLogProcAddrTable {}
    zeGetKernelProcAddrTable {}
    zeGetSamplerProcAddrTable {}
    zetGetDeviceProcAddrTable {}
    zetGetContextProcAddrTable {}
    zetGetCommandListProcAddrTable {}
    zetGetModuleProcAddrTable {}
    zetGetKernelProcAddrTable {}
    zetGetMetricGroupProcAddrTable {}
    zetGetMetricProcAddrTable {}
    zetGetMetricStreamerProcAddrTable {}
    zetGetMetricQueryPoolProcAddrTable {}
    zetGetMetricQueryProcAddrTable {}
    zetGetTracerExpProcAddrTable {}
    zetGetDebugProcAddrTable {}
    zesGetDriverProcAddrTable {}
    zesGetDeviceProcAddrTable {}
    zesGetSchedulerProcAddrTable {}
    zesGetPerformanceFactorProcAddrTable {}
    zesGetPowerProcAddrTable {}
    zesGetFrequencyProcAddrTable {}
    zesGetEngineProcAddrTable {}
    zesGetStandbyProcAddrTable {}
    zesGetFirmwareProcAddrTable {}
    zesGetMemoryProcAddrTable {}
    zesGetFabricPortProcAddrTable {}
    zesGetTemperatureProcAddrTable {}
    zesGetPsuProcAddrTable {}
    zesGetFanProcAddrTable {}
    zesGetLedProcAddrTable {}
    zesGetRasProcAddrTable {}
    zesGetDiagnosticsProcAddrTable {}
}
