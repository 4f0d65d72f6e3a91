//! subpool through its shared C library, with a key.

use std::ffi::c_void;
use std::hint::black_box;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libloading::Library;

use super::{ALIGN, Contender, Pointer};

type Handle = *mut c_void;

/// `subpool_key`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Key(u32, u32, u64);

pub struct ThroughC {
    context: Handle,
    manager: Handle,
    allocate: unsafe extern "C" fn(Handle, Key, usize, usize, Handle, &mut *mut u8) -> i32,
    free: unsafe extern "C" fn(Handle, *mut u8, Handle) -> i32,
    _library: Library,
}

// SAFETY: any thread may use the handles.
unsafe impl Sync for ThroughC {}

impl ThroughC {
    pub fn new(path: &Path) -> Result<Self> {
        let [mut context, mut host, mut manager] = [null_mut(); 3];
        // SAFETY: the functions have these types. A description is its size, a provider, and zeros.
        unsafe {
            let library = Library::new(path)?;
            let new_context = *library
                .get::<extern "C" fn(Handle, &mut Handle) -> i32>("subpool_context_create")?;
            let new_host =
                *library.get::<extern "C" fn(&mut Handle) -> i32>("subpool_provider_host")?;
            let new_manager = *library
                .get::<extern "C" fn(Handle, &[Handle; 32], &mut Handle) -> i32>(
                    "subpool_manager_create",
                )?;
            ensure!(new_context(null_mut(), &mut context) == 0 && new_host(&mut host) == 0);
            let mut desc: [Handle; 32] = [null_mut(); 32];
            (desc[0], desc[1]) = (std::ptr::without_provenance_mut(size_of_val(&desc)), host);
            ensure!(new_manager(context, &desc, &mut manager) == 0);
            let (allocate, free) =
                (*library.get("subpool_allocate")?, *library.get("subpool_free")?);
            Ok(Self { context, manager, allocate, free, _library: library })
        }
    }
}

impl Contender for ThroughC {
    type Block = Pointer;

    #[inline]
    fn allocate(&self, size: usize) -> Pointer {
        let (key, mut ptr) = (black_box(Key(1, 0, 0x55d0_c0de_0000)), null_mut());
        // SAFETY: the manager is live.
        unsafe { (self.allocate)(self.manager, key, size, ALIGN, null_mut(), &mut ptr) };
        Pointer::new(ptr)
    }

    #[inline]
    fn free(&self, block: Pointer) {
        // SAFETY: the block is this context's, and ours.
        assert_eq!(unsafe { (self.free)(self.context, block.0, null_mut()) }, 0);
    }
}
