//! What the tests share.

mod hooks;
mod work;

use std::ffi::c_void;
use std::process::{Command, Output};
use std::ptr::{self, NonNull};

use level_zero_sys::*;
use subpool::providers::LevelZero;
use subpool::providers::level_zero::Context;
use subpool::strategies::{AnyConfig, AnyStrategy};
use subpool::{DeviceId, MemoryType, PoolManager, Provider, RegionRequest, SubPool};

pub use hooks::Soft;
pub use work::{Stall, copy, fill, read_back, synchronize};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
pub const MEMORY_TYPES: [MemoryType; 3] =
    [MemoryType::Host, MemoryType::Device, MemoryType::Shared];

/// The rig that the tests run on, or none for a real GPU.
pub fn name() -> Option<String> {
    std::env::var("SUBPOOL_RIG").ok()
}

/// Whether the device is expected to run fills, copies and barriers.
pub fn runs_work() -> bool {
    matches!(name().as_deref(), None | Some("soft-streams"))
}

pub fn loader() -> &'static Loader {
    Loader::get().unwrap()
}

/// A new context, and its first device.
pub fn open() -> (Context, DeviceId) {
    let context = Context::open().unwrap();
    let device = context.devices()[0].id();
    (context, device)
}

/// A provider on the context's first device.
pub fn provider(context: &Context, memory_type: MemoryType) -> LevelZero {
    context.provider(memory_type, Some(context.devices()[0].id())).unwrap()
}

/// A provider of device memory that offers virtual memory where it works.
pub fn paged_provider(context: &Context) -> LevelZero {
    // SAFETY: the tests that break the rule do so on the software driver, which reports it.
    unsafe { provider(context, MemoryType::Device).with_virtual_memory(true) }
}

pub fn manager_on(
    provider: LevelZero,
    config: AnyConfig,
) -> PoolManager<(), AnyStrategy, LevelZero> {
    let mapping = move |(): &()| Ok(SubPool::with(config.clone(), provider.clone()));
    PoolManager::builder(mapping).build().unwrap()
}

pub fn request(size: usize) -> RegionRequest {
    RegionRequest::new(size, 4 * KIB)
}

#[track_caller]
pub fn succeed(code: ze_result_t) {
    assert_eq!(code, ZE_RESULT_SUCCESS, "the driver gave {code:#x}");
}

/// What the driver itself says about an address: its type and device, if it is allocated.
pub fn ask_driver(
    context: &Context,
    address: NonNull<u8>,
) -> Option<(MemoryType, Option<DeviceId>)> {
    let (mut properties, mut device) = (Default::default(), ptr::null_mut::<c_void>());
    let (context, address) = (context.as_raw(), address.as_ptr().cast());
    // SAFETY: any address may be asked about.
    succeed(unsafe {
        loader().zeMemGetAllocProperties(context, address, &mut properties, &mut device)
    });
    let memory_type = match properties.r#type {
        ZE_MEMORY_TYPE_HOST => MemoryType::Host,
        ZE_MEMORY_TYPE_DEVICE => MemoryType::Device,
        ZE_MEMORY_TYPE_SHARED => MemoryType::Shared,
        _ => return None,
    };
    Some((memory_type, (!device.is_null()).then(|| DeviceId::new(device.addr() as u64))))
}

/// Runs `body` in a process of its own, as the test `test`. The parent gets that process's output.
pub fn in_child_process(test: &str, body: impl FnOnce()) -> Option<Output> {
    const MARK: &str = "SUBPOOL_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        body();
        return None;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child.args(["--ignored", "--exact", test]).env(MARK, "1").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("running 1 test"), "{output:?}");
    Some(output)
}

/// A region that is freed on drop.
pub struct Region {
    pub base: NonNull<u8>,
    provider: LevelZero,
    request: RegionRequest,
}

// SAFETY: a region may be freed on any thread.
unsafe impl Send for Region {}

impl Region {
    #[track_caller]
    pub fn new(provider: &LevelZero, size: usize) -> Self {
        Self::aligned(provider, size, 4 * KIB)
    }

    #[track_caller]
    pub fn aligned(provider: &LevelZero, size: usize, align: usize) -> Self {
        let request = RegionRequest::new(size, align);
        Self { base: provider.allocate(request).unwrap(), provider: provider.clone(), request }
    }

    pub fn address(&self) -> usize {
        self.base.addr().get()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is this provider's region, and tests finish their work on it first.
        let freed = unsafe { self.provider.free(self.base, self.request) };
        assert!(freed.is_ok() || std::thread::panicking(), "{freed:?}");
    }
}

/// The address `bytes` after `base`, in memory that the CPU need not have.
pub fn offset(base: NonNull<u8>, bytes: usize) -> NonNull<u8> {
    NonNull::new(base.as_ptr().wrapping_add(bytes)).unwrap()
}
