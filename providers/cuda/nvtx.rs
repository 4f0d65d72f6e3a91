//! Telling compute-sanitizer of blocks, through NVTX's memory extension.
//!
//! NVTX is no library, but a protocol: a tool is given tables, and fills them with its functions. An
//! allocation of the driver's is registered as a heap, all of which is out of bounds but for its regions, which
//! are our blocks. The tool takes no mapping of pages as a heap, and checks only kernels against regions.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::ops::Range;
use std::ptr::{self, null, null_mut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::Sanitizer;
use crate::sync::lock_std as lock;

const VERSION: u16 = 3;
const MEMORY_MODULE: u16 = 1;
const COMPATIBILITY: u16 = 0x0102;
const VIRTUAL_ADDRESS: u32 = 1;
const SUB_ALLOCATOR: u32 = 1;
const BY_POINTER: u32 = 1;

/// A domain or a heap.
type Handle = usize;
/// A size, and an address.
type Bytes = [usize; 2];

#[repr(C)]
struct Module {
    /// The protocol's version, the struct's size, the module, and the module's version.
    header: [u16; 4],
    segment_count: usize,
    /// An id, a count of slots, and the slots.
    segments: *const [usize; 3],
    unused: [usize; 2],
}

#[repr(C)]
struct HeapDescription {
    header: [u16; 2],
    reserved: u32,
    usage: u32,
    kind: u32,
    bytes_size: usize,
    bytes: *const Bytes,
    /// A category and a name.
    unused: [usize; 2],
}

#[repr(C)]
struct NewRegions {
    header: [u16; 2],
    kind: u32,
    heap: Handle,
    count: usize,
    bytes_size: usize,
    bytes: *const Bytes,
    handles: *mut Handle,
}

#[repr(C)]
struct OldRegions {
    header: [u16; 2],
    kind: u32,
    count: usize,
    address_size: usize,
    addresses: *const usize,
}

fn header<T>() -> [u16; 2] {
    [COMPATIBILITY, size_of::<T>() as u16]
}

pub(super) struct ComputeSanitizer {
    domain: Handle,
    add_heap: unsafe extern "C" fn(Handle, *const HeapDescription) -> Handle,
    add_regions: unsafe extern "C" fn(Handle, *const NewRegions),
    remove_regions: unsafe extern "C" fn(Handle, *const OldRegions),
    /// By address.
    allocations: Mutex<BTreeMap<usize, Allocation>>,
}

struct Allocation {
    size: usize,
    /// From its first guarded block on. The tool ends it when the memory is freed.
    heap: Option<Handle>,
}

/// Where the tool puts its functions: a table for each of NVTX's core modules, and then the memory module's.
static SLOTS: [[AtomicUsize; 64]; 8] = [const { [const { AtomicUsize::new(0) }; 64] }; 8];
const CORE_MODULES: Range<usize> = 1..7;
const MEMORY_SLOTS: usize = 7;

/// Gives the tool a list of pointers to a core module's slots, which ends in null.
extern "C" fn core_table(module: c_int, table: *mut *const *mut usize, size: *mut c_uint) -> c_int {
    const SIZE: usize = 32;
    if !CORE_MODULES.contains(&(module as usize)) {
        return 0;
    }
    let slots = SLOTS[module as usize][..SIZE].iter().map(AtomicUsize::as_ptr);
    let pointers = Vec::from_iter(slots.chain([null_mut()])).leak();
    // SAFETY: each output is null, or is the tool's to be written.
    unsafe {
        table.as_mut().into_iter().for_each(|table| *table = pointers.as_ptr());
        size.as_mut().into_iter().for_each(|size| *size = SIZE as c_uint);
    }
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    #[repr(C)]
    struct Callbacks(usize, extern "C" fn(c_int, *mut *const *mut usize, *mut c_uint) -> c_int);
    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), core_table);
    if id == 1 { ptr::from_ref(&CALLBACKS).cast() } else { null() }
}

/// # Safety
///
/// `F` is the type of the function that belongs in that slot.
unsafe fn function<F>(table: usize, slot: usize) -> Option<F> {
    let address = Some(SLOTS[table][slot].load(Relaxed)).filter(|&address| address != 0)?;
    // SAFETY: the caller's promise.
    Some(unsafe { std::mem::transmute_copy(&ptr::with_exposed_provenance::<()>(address)) })
}

impl ComputeSanitizer {
    /// The tool, if the driver has loaded it.
    pub(super) fn get() -> Option<&'static Self> {
        static TOOL: OnceLock<Option<ComputeSanitizer>> = OnceLock::new();
        TOOL.get_or_init(Self::attach).as_ref()
    }

    fn attach() -> Option<Self> {
        type Core = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
        type Extension = unsafe extern "C" fn(*const Module) -> c_int;
        type NewDomain = unsafe extern "C" fn(*const c_char) -> Handle;

        let segment = [1, 63, SLOTS[MEMORY_SLOTS].as_ptr().expose_provenance()];
        let header = [VERSION, size_of::<Module>() as u16, MEMORY_MODULE, COMPATIBILITY];
        let module = Module { header, segment_count: 1, segments: &segment, unused: [0; 2] };
        // SAFETY: nothing is loaded here, and nothing is unloaded. The names, the slots and the types are NVTX's.
        unsafe {
            let name = Some("libsanitizer-collection.so");
            let tool =
                Box::leak(Box::new(Library::open(name, RTLD_LAZY | libc::RTLD_NOLOAD).ok()?));
            let has_attached = tool.get::<Core>("InitializeInjectionNvtx2").ok()?(export_table)
                != 0
                && tool.get::<Extension>("InitializeInjectionNvtxExtension").ok()?(&module) != 0;
            has_attached.then_some(())?;
            Some(Self {
                domain: function::<NewDomain>(5, 12).map_or(0, |new| new(c"subpool".as_ptr())),
                add_heap: function(MEMORY_SLOTS, 0)?,
                add_regions: function(MEMORY_SLOTS, 3)?,
                remove_regions: function(MEMORY_SLOTS, 5)?,
                allocations: Mutex::default(),
            })
        }
    }

    /// Notes that the driver has allocated these bytes.
    pub(super) fn add(&self, start: usize, size: usize) {
        lock(&self.allocations).insert(start, Allocation { size, heap: None });
    }

    /// The heap that has `address`, unless that is in no allocation of the driver's.
    fn heap_at(&self, address: usize) -> Option<Handle> {
        let mut allocations = lock(&self.allocations);
        let (&start, Allocation { size, heap }) = allocations.range_mut(..=address).next_back()?;
        let description = HeapDescription {
            header: header::<HeapDescription>(),
            reserved: 0,
            usage: SUB_ALLOCATOR,
            kind: VIRTUAL_ADDRESS,
            bytes_size: size_of::<Bytes>(),
            bytes: &[*size, start],
            unused: [0; 2],
        };
        // SAFETY: the tool only reads the description.
        let register = || unsafe { (self.add_heap)(self.domain, &description) };
        (address - start < *size).then(|| *heap.get_or_insert_with(register))
    }

    /// Notes that the allocation at `start` is about to be freed.
    pub(super) fn remove(&self, start: usize) {
        lock(&self.allocations).remove(&start);
    }
}

// The tool checks a kernel against the regions that there were at its launch, so stream order needs no care.
impl Sanitizer for ComputeSanitizer {
    fn sees_pages(&self) -> bool {
        false
    }

    fn allocated(&self, block: Range<usize>, size: usize, _: bool) {
        let Some(heap) = self.heap_at(block.start) else { return };
        let regions = NewRegions {
            header: header::<NewRegions>(),
            kind: VIRTUAL_ADDRESS,
            heap,
            count: 1,
            bytes_size: size_of::<Bytes>(),
            bytes: &[size, block.start],
            handles: null_mut(),
        };
        // SAFETY: the tool only reads the description.
        unsafe { (self.add_regions)(self.domain, &regions) };
    }

    fn freed(&self, block: Range<usize>, _: bool) {
        let (header, address_size) = (header::<OldRegions>(), size_of::<usize>());
        let addresses = &block.start;
        let regions = OldRegions { header, kind: BY_POINTER, count: 1, address_size, addresses };
        if self.heap_at(block.start).is_some() {
            // SAFETY: as above.
            unsafe { (self.remove_regions)(self.domain, &regions) };
        }
    }

    fn forget(&self, _: Range<usize>) {}
}
