//! What the tests share.

use std::num::NonZero;
use std::ptr::NonNull;
use std::time::Duration;

use subpool::strategies::*;
use subpool::testing::{Paging, Simulated, SimulatedStream};
use subpool::{Builder, Error, ErrorKind, PoolManager, StreamHandle, SubPool};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub type Manager = PoolManager<u32, AnyStrategy, Simulated>;

/// A strategy on a device of its own.
pub struct Rig {
    pub config: AnyConfig,
    pub device: Simulated,
}

impl Rig {
    pub fn new(config: impl Into<AnyConfig>) -> Self {
        Self { config: config.into(), device: Simulated::new() }
    }

    pub fn virtual_arena() -> Self {
        Self { config: AnyConfig::default(), device: Simulated::new().with_virtual_memory(2 * MIB) }
    }

    pub fn paged(paging: Paging) -> Self {
        let rig = Self::virtual_arena();
        Self { device: rig.device.with_paging(paging), ..rig }
    }

    /// Every strategy that pools, and `Arena` also with each kind of virtual memory. Each is printed, for when a test fails.
    pub fn pooling() -> impl Iterator<Item = Self> {
        let rigs = [
            Self::new(BucketConfig::default()),
            Self::new(BuddyConfig::default()),
            Self::new(ArenaConfig::default()),
            Self::virtual_arena(),
            Self::paged(Paging::MapsOnce),
            Self::paged(Paging::Plain),
        ];
        rigs.into_iter().inspect(|rig| println!("{:?}, virtual: {}", rig.config, rig.is_virtual()))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::pooling().chain(
            std::iter::once(Self::new(DirectConfig::default())).inspect(|_| println!("Direct")),
        )
    }

    pub fn is_virtual(&self) -> bool {
        subpool::Provider::capabilities(&self.device).virtual_memory().is_some()
    }

    pub fn with_capacity(self, bytes: usize) -> Self {
        Self { device: self.device.with_capacity(bytes), ..self }
    }

    /// It does not wait for pending frees, so a test that would wait fails instead.
    pub fn builder(&self) -> Builder<u32, AnyStrategy, Simulated> {
        let (config, device) = (self.config.clone(), self.device.clone());
        Manager::builder(move |_| Ok(SubPool::with(config.clone(), device.clone())))
            .pending_timeout(Duration::ZERO)
    }

    pub fn manager(&self) -> Manager {
        self.builder().build().unwrap()
    }

    #[track_caller]
    pub fn assert_all_returned(&self) {
        assert_eq!((self.device.bytes_held(), self.device.regions()), (0, 0));
    }
}

pub fn kind<T>(result: Result<T, Error>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

pub fn free(manager: &Manager, ptr: NonNull<u8>) -> Result<(), Error> {
    // SAFETY: tests free only their own blocks, and simulated memory is never used.
    unsafe { manager.free(ptr) }
}

/// The pointer to a simulated address, which unlike a pointer can pass between threads.
pub fn pointer(address: NonZero<usize>) -> NonNull<u8> {
    NonNull::dangling().with_addr(address)
}

pub fn overlap(a: NonNull<u8>, b: NonNull<u8>, size: usize) -> bool {
    a.addr().get().abs_diff(b.addr().get()) < size
}

/// A simulated stream, as the test steers it and as a manager knows it.
pub struct Queue {
    pub stream: SimulatedStream,
    pub handle: StreamHandle,
}

impl Queue {
    pub fn running() -> Self {
        Self::of(SimulatedStream::new())
    }

    pub fn of(stream: SimulatedStream) -> Self {
        Self { handle: StreamHandle::register(stream.clone()), stream }
    }

    pub fn stalled() -> Self {
        let queue = Self::running();
        queue.stream.stall();
        queue
    }

    pub fn allocate(&self, manager: &Manager, size: usize) -> Result<NonNull<u8>, Error> {
        manager.allocate_async(&0, size, 8, &self.handle)
    }

    pub fn free(&self, manager: &Manager, ptr: NonNull<u8>) -> Result<(), Error> {
        // SAFETY: as for `free`.
        unsafe { manager.free_async(ptr, &self.handle) }
    }

    /// Allocates a block and frees it again, on this stream.
    pub fn cycle(&self, manager: &Manager, size: usize) -> NonNull<u8> {
        self.allocate(manager, size).and_then(|ptr| self.free(manager, ptr).map(|()| ptr)).unwrap()
    }
}
