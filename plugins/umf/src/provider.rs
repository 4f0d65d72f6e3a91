//! A UMF provider as one of ours.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, null, null_mut};
use std::sync::OnceLock;
use std::sync::mpsc::Sender;

use libloading::os::unix::Library;
use subpool::placement::PAGE;
use subpool::{Capabilities, Error, ErrorKind, MemoryType, Provider, RegionRequest};

use crate::codes::{
    Code, DEPENDENCY_UNAVAILABLE, OUT_OF_HOST_MEMORY, OUT_OF_RESOURCES, PROVIDER_SPECIFIC, SUCCESS,
};

/// The names of UMF's provider for Level Zero, and of the first adapter's own.
const LEVEL_ZERO: [&CStr; 2] = [c"LEVEL_ZERO", c"Level Zero"];
const CUDA: &CStr = c"CUDA";

/// The native errors that mean a lack of memory: Level Zero's, Unified Runtime's, CUDA's, `ENOMEM`,
/// and those of UMF's providers for the system, a DAX device and a file.
const NATIVE_SHORTAGES: [i32; 10] = [0x7000_0002, 0x7000_0003, 38, 39, 40, 2, 12, 1001, 2001, 3001];

/// `UMF_MEMORY_PROPERTY_POINTER_TYPE`.
const POINTER_TYPE: c_int = 20;

type Handle = *mut c_void;

#[derive(Debug)]
struct Functions {
    alloc: unsafe extern "C" fn(Handle, usize, usize, *mut *mut u8) -> Code,
    free: unsafe extern "C" fn(Handle, *mut u8, usize) -> Code,
    min_page_size: unsafe extern "C" fn(Handle, *const u8, *mut usize) -> Code,
    name: unsafe extern "C" fn(Handle, *mut *const c_char) -> Code,
    native_error: unsafe extern "C" fn(Handle, *mut *const c_char, *mut i32) -> Code,
    /// Since UMF 1.2.
    cache_line: Option<unsafe extern "C" fn(Handle, *mut usize) -> Code>,
    /// These two since UMF 1.1.
    properties: Option<unsafe extern "C" fn(*const u8, *mut Handle) -> Code>,
    property: Option<unsafe extern "C" fn(Handle, c_int, *mut c_int, usize) -> Code>,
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
        // SAFETY: these are the types in UMF's headers, and the library stays loaded.
        unsafe {
            Some(Self {
                alloc: *library.get("umfMemoryProviderAlloc").ok()?,
                free: *library.get("umfMemoryProviderFree").ok()?,
                min_page_size: *library.get("umfMemoryProviderGetMinPageSize").ok()?,
                name: *library.get("umfMemoryProviderGetName").ok()?,
                native_error: *library.get("umfMemoryProviderGetLastNativeError").ok()?,
                cache_line: library.get("umfMemoryProviderGetCacheLineSize").ok().map(|it| *it),
                properties: library.get("umfGetMemoryPropertiesHandle").ok().map(|it| *it),
                property: library.get("umfGetMemoryProperty").ok().map(|it| *it),
                _library: library,
            })
        }
    }
}

/// A provider of UMF's.
#[derive(Clone, Copy, Debug)]
pub struct Backend {
    handle: Handle,
    functions: &'static Functions,
}

// SAFETY: UMF's providers may be called from any thread.
unsafe impl Send for Backend {}
// SAFETY: as for `Send`.
unsafe impl Sync for Backend {}

impl Backend {
    /// # Safety
    ///
    /// `handle` is a provider, which lasts until every pool that is made from this has finished.
    pub unsafe fn new(handle: *mut c_void) -> Result<Self, Code> {
        Ok(Self { handle, functions: Functions::get().ok_or(DEPENDENCY_UNAVAILABLE)? })
    }

    /// The size of the memory's cache line, as a class: from 8 bytes to a page.
    pub fn cache_line(self) -> usize {
        let mut bytes = 0;
        // SAFETY: the handle is valid. A provider that will not say leaves the zero.
        self.functions.cache_line.inspect(|ask| _ = unsafe { ask(self.handle, &mut bytes) });
        bytes.clamp(8, PAGE).next_power_of_two()
    }

    /// The type of a GPU's memory. UMF tells that only of a pointer, so this makes a region.
    pub(crate) fn memory_type(self) -> Option<MemoryType> {
        let (properties, property) = self.functions.properties.zip(self.functions.property)?;
        let request = RegionRequest::new(PAGE, 0);
        let base = (self.is_level_zero() || self.name() == CUDA).then(|| self.allocate(request))?;
        let (base, mut handle, mut kind) = (base.ok()?, null_mut(), 0);
        // SAFETY: the region is ours, and the answers have these types.
        unsafe {
            if properties(base.as_ptr(), &mut handle) == SUCCESS {
                property(handle, POINTER_TYPE, &mut kind, size_of_val(&kind));
            }
            let _ = self.free(base, request);
        }
        match kind {
            1 => Some(MemoryType::Host),
            2 => Some(MemoryType::Device),
            3 => Some(MemoryType::Shared),
            _ => None,
        }
    }

    fn name(&self) -> &CStr {
        let mut name = null();
        // SAFETY: the handle is valid, and its name lasts as long.
        unsafe {
            (self.functions.name)(self.handle, &mut name);
            if name.is_null() { c"" } else { CStr::from_ptr(name) }
        }
    }

    fn is_level_zero(self) -> bool {
        LEVEL_ZERO.contains(&self.name())
    }

    fn capabilities(self, memory: Memory) -> Capabilities {
        let mut page_size = 0;
        // SAFETY: the handle is valid. A provider that will not say leaves the zero.
        unsafe { (self.functions.min_page_size)(self.handle, null(), &mut page_size) };
        let granularity = if page_size.is_power_of_two() { page_size.max(PAGE) } else { PAGE };
        let usual = if memory.cpu_access { MemoryType::Host } else { MemoryType::Device };
        // No more than 4 KiB of alignment is asked for: some providers ignore more without a word.
        let capabilities = Capabilities::new(memory.memory_type.unwrap_or(usual))
            .with_granularity(granularity)
            .with_exact_sizes(true)
            .with_cpu_access(memory.cpu_access);
        if !self.is_level_zero() {
            return capabilities;
        }
        // UMF does not pass on what the device needs, so this is what the most demanding one does.
        capabilities
            .with_max_align(64 << 10)
            .with_smallest_class(if memory.memory_type == Some(MemoryType::Host) {
                256
            } else {
                512
            })
            .with_largest_shared_region((4 << 30) - (64 << 10))
    }

    pub(crate) fn allocate(self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        let mut base = null_mut();
        // SAFETY: the handle is valid, and the pointer is to a pointer.
        let code = unsafe {
            (self.functions.alloc)(self.handle, request.size(), request.align(), &mut base)
        };
        self.check("umfMemoryProviderAlloc failed", code)?;
        NonNull::new(base).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, "umfMemoryProviderAlloc gave a null pointer")
        })
    }

    /// # Safety
    ///
    /// The region is this provider's, and nothing uses it.
    pub(crate) unsafe fn free(
        self,
        base: NonNull<u8>,
        request: RegionRequest,
    ) -> Result<(), Error> {
        // SAFETY: the handle is valid, and the caller vouches for the region.
        let code = unsafe { (self.functions.free)(self.handle, base.as_ptr(), request.size()) };
        self.check("umfMemoryProviderFree failed", code)
    }

    fn check(self, call: &'static str, code: Code) -> Result<(), Error> {
        let kind = match code {
            SUCCESS => return Ok(()),
            OUT_OF_HOST_MEMORY | OUT_OF_RESOURCES => ErrorKind::OutOfMemory,
            PROVIDER_SPECIFIC if self.may_be_short_of_memory() => ErrorKind::OutOfMemory,
            _ => ErrorKind::Provider,
        };
        Err(Error::new(kind, call).with_code(code.into()))
    }

    /// Providers report a full device and a lost one alike, as specific to themselves. If one does
    /// not say which it was, giving back idle memory is worth a try.
    fn may_be_short_of_memory(self) -> bool {
        let (mut message, mut native) = (null(), 0);
        // SAFETY: the handle is valid, and the answers have these types.
        unsafe { (self.functions.native_error)(self.handle, &mut message, &mut native) };
        native == 0 || NATIVE_SHORTAGES.contains(&native)
    }
}

/// What is known of a provider's memory, beside what the provider says.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// Its type, if it is a GPU's.
    pub memory_type: Option<MemoryType>,
    /// Whether the CPU may read and write it.
    pub cpu_access: bool,
    /// The largest pooled size, if the user has chosen one.
    pub largest_pooled: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct UmfProvider {
    backend: Backend,
    capabilities: Capabilities,
    /// Its receiver hears when the last clone has gone.
    _in_use: Sender<()>,
}

impl UmfProvider {
    /// # Safety
    ///
    /// The backend outlives every clone, and `memory` is true of the CPU's access.
    pub(crate) unsafe fn new(backend: Backend, memory: Memory, in_use: Sender<()>) -> Self {
        Self { backend, capabilities: backend.capabilities(memory), _in_use: in_use }
    }
}

// SAFETY: UMF's provider contract is ours, and the creator has vouched for the CPU's access.
unsafe impl Provider for UmfProvider {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.backend.allocate(request)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.backend.free(base, request) }
    }
}
