//! The calls of the CUDA driver that the provider needs, loaded at run time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use libloading::Library;

use crate::{Error, ErrorKind};

type Code = c_uint;
const ERROR_INVALID_VALUE: Code = 1;
pub(super) const ERROR_OUT_OF_MEMORY: Code = 2;
const ERROR_NO_DEVICE: Code = 100;
const ERROR_NOT_SUPPORTED: Code = 801;
pub(super) const ERROR_NOT_READY: Code = 600;
const ERROR_CAPTURED_EVENT: Code = 907;

pub(super) const ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: c_uint = 89;
pub(super) const ATTRIBUTE_REGISTERED_AT_HOST_ADDRESS: c_uint = 91;
pub(super) const ATTRIBUTE_HOST_REGISTER: c_uint = 99;
pub(super) const ATTRIBUTE_VIRTUAL_MEMORY: c_uint = 102;
pub(super) const ATTRIBUTE_POSIX_DESCRIPTORS: c_uint = 103;
pub(super) const ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY: c_uint = 110;
pub(super) const ATTRIBUTE_NEAREST_NODE: c_uint = 134;
pub(super) const ATTRIBUTE_HOST_PAGES: c_uint = 141;
pub(super) const CAPTURE_MODE_RELAXED: c_uint = 2;
pub(super) const HANDLE_POSIX_DESCRIPTOR: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const HOST_ALLOC_PORTABLE: c_uint = 1;
pub(super) const HOST_REGISTER_PORTABLE: c_uint = 1;
pub(super) const HOST_REGISTER_DEVICE_MAP: c_uint = 2;
pub(super) const ATTACH_GLOBAL: c_uint = 1;
pub(super) const GRANULARITY_MINIMUM: c_uint = 0;
pub(super) const IPC_LAZY_PEER_ACCESS: c_uint = 1;
const ALLOCATION_PINNED: c_uint = 1;
const LOCATION_DEVICE: c_uint = 1;
const LOCATION_HOST_NODE: c_uint = 3;
const ACCESS_READ_WRITE: c_uint = 3;

/// A context, stream or event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Handle(pub(super) *mut c_void);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Default for Handle {
    fn default() -> Self {
        Self(null_mut())
    }
}

/// `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct IpcHandle(pub(super) [u8; 64]);

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct AllocationProperties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
    windows_metadata: *mut c_void,
    compression: u8,
    is_rdma_capable: u8,
    reserved: [u8; 6],
}

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: c_uint,
    id: c_int,
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct Access {
    location: Location,
    flags: c_uint,
}

impl AllocationProperties {
    /// For memory on `device` that can be exported, and that network cards can reach, if so told.
    pub(super) fn on(device: c_int, has_descriptors: bool, has_rdma: bool) -> Self {
        let location = Location { kind: LOCATION_DEVICE, id: device };
        Self {
            kind: ALLOCATION_PINNED,
            handle_types: if has_descriptors { HANDLE_POSIX_DESCRIPTOR } else { 0 },
            location,
            windows_metadata: null_mut(),
            compression: 0,
            is_rdma_capable: has_rdma.into(),
            reserved: [0; 6],
        }
    }

    /// For the host's memory on a NUMA node.
    pub(super) fn on_node(node: u32) -> Self {
        Self { location: Location::of_node(node), ..Self::on(0, false, false) }
    }
}

impl Location {
    fn of_node(node: u32) -> Self {
        Self { kind: LOCATION_HOST_NODE, id: node as c_int }
    }
}

impl Access {
    /// Lets `device` read and write, or do neither.
    pub(super) fn new(device: c_int, is_allowed: bool) -> Self {
        let flags = if is_allowed { ACCESS_READ_WRITE } else { 0 };
        Self { location: Location { kind: LOCATION_DEVICE, id: device }, flags }
    }

    /// Lets the CPU read and write the host's memory on `node`.
    pub(super) fn for_cpu(node: u32) -> Self {
        Self { location: Location::of_node(node), flags: ACCESS_READ_WRITE }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $($name: unsafe extern "system" fn($($type),*) -> Code,)*
            describe: unsafe extern "system" fn(Code, *mut *const c_char) -> Code,
            _library: Library,
        }

        /// Each has the safety requirements of the driver's function of its name.
        #[allow(non_snake_case)]
        impl Driver {
            fn bind(library: Library) -> Result<Self, Error> {
                // SAFETY: these are the functions' types, and the library stays loaded.
                unsafe {
                    Ok(Self {
                        $($name: function(&library, stringify!($name))?,)*
                        describe: function(&library, "cuGetErrorString")?,
                        _library: library,
                    })
                }
            }

            $(pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Error> {
                // SAFETY: the caller's promise.
                self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
            })*
        }
    };
}

// A device pointer is a 64-bit integer in C, which is passed just as a pointer is.
functions! {
    cuInit(flags: c_uint);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int);
    cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    cuDeviceCanAccessPeer(answer: *mut c_int, device: c_int, peer: c_int);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuCtxGetDevice(device: *mut c_int);
    cuMemAlloc_v2(base: *mut *mut u8, size: usize);
    cuMemAllocManaged(base: *mut *mut u8, size: usize, flags: c_uint);
    cuMemFree_v2(base: *mut u8);
    cuMemHostAlloc(base: *mut *mut u8, size: usize, flags: c_uint);
    cuMemFreeHost(base: *mut u8);
    cuMemHostRegister_v2(start: *mut u8, size: usize, flags: c_uint);
    cuMemHostUnregister(start: *mut u8);
    cuMemsetD8Async(start: *mut u8, byte: u8, size: usize, stream: Handle);
    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const AllocationProperties, option: c_uint);
    cuMemAddressReserve(base: *mut *mut u8, size: usize, align: usize, hint: *mut u8, flags: u64);
    cuMemAddressFree(base: *mut u8, size: usize);
    cuMemCreate(memory: *mut u64, size: usize, properties: *const AllocationProperties, flags: u64);
    cuMemRelease(memory: u64);
    cuMemMap(start: *mut u8, size: usize, offset: usize, memory: u64, flags: u64);
    cuMemUnmap(start: *mut u8, size: usize);
    cuMemSetAccess(start: *mut u8, size: usize, access: *const Access, count: usize);
    cuMemcpyDtoHAsync_v2(host: *mut u8, start: *mut u8, size: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(start: *mut u8, host: *const u8, size: usize, stream: Handle);
    cuMemGetAddressRange_v2(base: *mut *mut u8, size: *mut usize, address: *mut u8);
    cuMemRetainAllocationHandle(memory: *mut u64, address: *mut u8);
    cuMemExportToShareableHandle(descriptor: *mut c_int, memory: u64, kind: c_uint, flags: u64);
    cuMemImportFromShareableHandle(memory: *mut u64, descriptor: usize, kind: c_uint);
    cuIpcGetMemHandle(handle: *mut IpcHandle, base: *mut u8);
    cuIpcOpenMemHandle_v2(base: *mut *mut u8, handle: IpcHandle, flags: c_uint);
    cuIpcCloseMemHandle(base: *mut u8);
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut c_uint);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventDestroy_v2(event: Handle);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventQuery(event: Handle);
    cuEventSynchronize(event: Handle);
}

impl Driver {
    /// The driver, loaded and initialised on first use, and never unloaded.
    pub(super) fn get() -> Result<&'static Self, Error> {
        static DRIVER: OnceLock<Result<Driver, Error>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self, Error> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: the driver's initialisers are meant to run when it is loaded.
        let library = unsafe { Library::new(name) }.map_err(|_| {
            Error::new(
                ErrorKind::Unsupported,
                format!("cannot load {name}: install NVIDIA's display driver"),
            )
        })?;
        let driver = Self::bind(library)?;
        // SAFETY: it takes no pointer.
        unsafe { driver.cuInit(0) }?;
        Ok(driver)
    }

    fn check(&self, call: &'static str, code: Code) -> Result<(), Error> {
        let kind = match code {
            0 => return Ok(()),
            // An answer that comes all the time, so it gets no text.
            ERROR_NOT_READY => {
                return Err(Error::new(ErrorKind::Provider, call).with_code(code.into()));
            }
            ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            ERROR_NO_DEVICE | ERROR_NOT_SUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::Provider,
        };
        let mut text = null();
        // SAFETY: the driver writes null, or a pointer to a string that lasts.
        let text = unsafe {
            (self.describe)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        Err(Error::new(kind, format!("{call} failed: {}", text.to_string_lossy()))
            .with_code(code.into()))
    }
}

/// # Safety
///
/// `F` is the function's type, and it is not called once the library is dropped.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F, Error> {
    let too_old = |_| {
        Error::new(
            ErrorKind::Unsupported,
            format!("the CUDA driver has no {name}: install one for CUDA 11.1 or later"),
        )
    };
    // SAFETY: the caller's promise.
    unsafe { library.get::<F>(name) }.map(|symbol| *symbol).map_err(too_old)
}

/// Whether a query has failed because its event was last recorded in a capture.
pub(super) fn is_captured_event(error: &Error) -> bool {
    [ERROR_INVALID_VALUE, ERROR_CAPTURED_EVENT]
        .map(|code| Some(code.into()))
        .contains(&error.code())
}

/// Makes a call that writes its result through a pointer.
pub(super) fn output<T: Default>(
    call: impl FnOnce(*mut T) -> Result<(), Error>,
) -> Result<T, Error> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::*;

    use super::*;

    #[test]
    fn layouts_match_the_generated_bindings() {
        assert_eq!(size_of::<AllocationProperties>(), size_of::<CUmemAllocationProp>());
        assert_eq!(
            offset_of!(AllocationProperties, handle_types),
            offset_of!(CUmemAllocationProp, requestedHandleTypes)
        );
        assert_eq!(
            offset_of!(AllocationProperties, location),
            offset_of!(CUmemAllocationProp, location)
        );
        assert_eq!(
            offset_of!(AllocationProperties, windows_metadata),
            offset_of!(CUmemAllocationProp, win32HandleMetaData)
        );
        assert_eq!(
            offset_of!(AllocationProperties, compression),
            offset_of!(CUmemAllocationProp, allocFlags)
        );
        assert_eq!(
            offset_of!(AllocationProperties, is_rdma_capable),
            offset_of!(CUmemAllocationProp, allocFlags.gpuDirectRDMACapable)
        );
        assert_eq!(size_of::<IpcHandle>(), size_of::<CUipcMemHandle>());
        assert_eq!(size_of::<Location>(), size_of::<CUmemLocation>());
        assert_eq!(offset_of!(Location, id), offset_of!(CUmemLocation, id));
        assert_eq!(size_of::<Access>(), size_of::<CUmemAccessDesc>());
        assert_eq!(offset_of!(Access, flags), offset_of!(CUmemAccessDesc, flags));
    }

    #[test]
    fn constants_match_the_generated_bindings() {
        use CUdevice_attribute::*;
        for (ours, theirs) in [
            (ERROR_OUT_OF_MEMORY, CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32),
            (ERROR_INVALID_VALUE, CUresult::CUDA_ERROR_INVALID_VALUE as u32),
            (ERROR_CAPTURED_EVENT, CUresult::CUDA_ERROR_CAPTURED_EVENT as u32),
            (ERROR_NO_DEVICE, CUresult::CUDA_ERROR_NO_DEVICE as u32),
            (ERROR_NOT_SUPPORTED, CUresult::CUDA_ERROR_NOT_SUPPORTED as u32),
            (ERROR_NOT_READY, CUresult::CUDA_ERROR_NOT_READY as u32),
            (
                ATTRIBUTE_CONCURRENT_MANAGED_ACCESS,
                CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS as u32,
            ),
            (
                ATTRIBUTE_VIRTUAL_MEMORY,
                CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED as u32,
            ),
            (
                ATTRIBUTE_POSIX_DESCRIPTORS,
                CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as u32,
            ),
            (
                ATTRIBUTE_RDMA_WITH_VIRTUAL_MEMORY,
                CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as u32,
            ),
            (CAPTURE_MODE_RELAXED, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED as u32),
            (
                HANDLE_POSIX_DESCRIPTOR,
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR.0,
            ),
            (EVENT_DISABLE_TIMING, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32),
            (STREAM_NON_BLOCKING, CUstream_flags::CU_STREAM_NON_BLOCKING as u32),
            (HOST_ALLOC_PORTABLE, CU_MEMHOSTALLOC_PORTABLE),
            (HOST_REGISTER_PORTABLE, CU_MEMHOSTREGISTER_PORTABLE),
            (HOST_REGISTER_DEVICE_MAP, CU_MEMHOSTREGISTER_DEVICEMAP),
            (ATTRIBUTE_HOST_REGISTER, CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED as u32),
            (
                ATTRIBUTE_REGISTERED_AT_HOST_ADDRESS,
                CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM as u32,
            ),
            (ATTRIBUTE_NEAREST_NODE, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID as u32),
            (
                ATTRIBUTE_HOST_PAGES,
                CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED as u32,
            ),
            (LOCATION_HOST_NODE, CUmemLocationType::CU_MEM_LOCATION_TYPE_HOST_NUMA as u32),
            (ATTACH_GLOBAL, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32),
            (
                GRANULARITY_MINIMUM,
                CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM as u32,
            ),
            (IPC_LAZY_PEER_ACCESS, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32),
            (ALLOCATION_PINNED, CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32),
            (LOCATION_DEVICE, CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32),
            (ACCESS_READ_WRITE, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32),
        ] {
            assert_eq!(ours, theirs);
        }
    }
}
