//! UMF's result codes, and a UMF provider as one of ours.

use std::ffi::{c_uint, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::OnceLock;
use std::sync::mpsc::Sender;

use libloading::os::unix::Library;
use subpool::placement::PAGE;
use subpool::{Capabilities, Error, ErrorKind, MemoryType, Provider, RegionRequest};

/// `umf_result_t`.
pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const OUT_OF_HOST_MEMORY: Code = 1;
const PROVIDER_SPECIFIC: Code = 2;
/// `UMF_RESULT_ERROR_INVALID_ARGUMENT`.
pub const INVALID_ARGUMENT: Code = 3;
const INVALID_ALIGNMENT: Code = 4;
pub const NOT_SUPPORTED: Code = 5;
const DEPENDENCY_UNAVAILABLE: Code = 7;
const OUT_OF_RESOURCES: Code = 8;
pub const INVALID_CTL_PATH: Code = 9;
pub const UNKNOWN: Code = 0x7fff_fffe;

/// The provider's own code if it failed, and else the nearest one.
#[cold]
pub fn code_of(error: Error) -> Code {
    let nearest = match error.kind() {
        ErrorKind::InvalidPointer | ErrorKind::InvalidConfig => INVALID_ARGUMENT,
        ErrorKind::InvalidAlignment => INVALID_ALIGNMENT,
        ErrorKind::InvalidSize | ErrorKind::OutOfMemory | ErrorKind::LimitExceeded => {
            OUT_OF_HOST_MEMORY
        }
        ErrorKind::Unsupported => NOT_SUPPORTED,
        _ => UNKNOWN,
    };
    error.code().map_or(nearest, |code| code as Code)
}

#[derive(Debug)]
struct Functions {
    alloc: unsafe extern "C" fn(*mut c_void, usize, usize, *mut *mut u8) -> Code,
    free: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> Code,
    min_page_size: unsafe extern "C" fn(*mut c_void, *const u8, *mut usize) -> Code,
    _library: Library,
}

impl Functions {
    /// Those of the UMF that the program uses, which it may have loaded privately.
    fn get() -> Option<&'static Self> {
        static FUNCTIONS: OnceLock<Option<Functions>> = OnceLock::new();
        let load = || {
            Self::bind(Library::this())
                // SAFETY: UMF has called us, so it is loaded and initialised already.
                .or_else(|| Self::bind(unsafe { Library::new("libumf.so.1") }.ok()?))
        };
        FUNCTIONS.get_or_init(load).as_ref()
    }

    fn bind(library: Library) -> Option<Self> {
        // SAFETY: these are the types in `memory_provider.h`, and the library stays loaded.
        unsafe {
            Some(Self {
                alloc: *library.get("umfMemoryProviderAlloc").ok()?,
                free: *library.get("umfMemoryProviderFree").ok()?,
                min_page_size: *library.get("umfMemoryProviderGetMinPageSize").ok()?,
                _library: library,
            })
        }
    }
}

#[derive(Clone, Debug)]
pub struct UmfProvider {
    handle: *mut c_void,
    functions: &'static Functions,
    capabilities: Capabilities,
    /// Its receiver hears when the last clone has gone.
    _in_use: Sender<()>,
}

// SAFETY: UMF's providers may be called from any thread.
unsafe impl Send for UmfProvider {}
// SAFETY: as for `Send`.
unsafe impl Sync for UmfProvider {}

impl UmfProvider {
    /// # Safety
    ///
    /// `handle` is a provider that outlives every clone, and `cpu_access` is true of its memory.
    pub unsafe fn new(
        handle: *mut c_void,
        cpu_access: bool,
        in_use: Sender<()>,
    ) -> Result<Self, Code> {
        let (functions, mut page_size) = (Functions::get().ok_or(DEPENDENCY_UNAVAILABLE)?, 0);
        // SAFETY: the caller vouches for the handle. A provider that will not say leaves the zero.
        unsafe { (functions.min_page_size)(handle, null(), &mut page_size) };
        let granularity = if page_size.is_power_of_two() { page_size.max(PAGE) } else { PAGE };
        // No more than 4 KiB of alignment is asked for: some providers ignore more without a word.
        let memory_type = if cpu_access { MemoryType::Host } else { MemoryType::Device };
        let capabilities = Capabilities::new(memory_type)
            .with_granularity(granularity)
            .with_cpu_access(cpu_access);
        Ok(Self { handle, functions, capabilities, _in_use: in_use })
    }
}

fn check(call: &'static str, code: Code) -> Result<(), Error> {
    let kind = match code {
        SUCCESS => return Ok(()),
        // UMF's providers report a full device, or a failed `mmap`, as specific to themselves.
        OUT_OF_HOST_MEMORY | OUT_OF_RESOURCES | PROVIDER_SPECIFIC => ErrorKind::OutOfMemory,
        _ => ErrorKind::Provider,
    };
    Err(Error::new(kind, call).with_code(code.into()))
}

// SAFETY: UMF's provider contract is ours, and the creator has vouched for the CPU's access.
unsafe impl Provider for UmfProvider {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let mut base = null_mut();
        // SAFETY: the handle is valid, and the pointer is to a pointer.
        let code = unsafe {
            (self.functions.alloc)(self.handle, request.size(), request.align(), &mut base)
        };
        check("umfMemoryProviderAlloc failed", code)?;
        NonNull::new(base).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, "umfMemoryProviderAlloc gave a null pointer")
        })
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the handle is valid, and the caller vouches for the region.
        check("umfMemoryProviderFree failed", unsafe {
            (self.functions.free)(self.handle, base.as_ptr(), request.size())
        })
    }
}
