//! A tiny manager, and what every model checks of it:
//!
//! - no block has two owners, and each owner's use of it happens before the next one's;
//! - no memory is handed out or released while a block or a stream's work is in it;
//! - nothing on the heap is used once it has been freed;
//! - by the time the last thread has ended, every sub-pool has gone.

mod memory;
mod paged;
mod poison;
mod queue;
mod strategy;
mod threads;

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::Arc;

use subpool::placement::PAGE;
use subpool::testing::{Simulated, check_invariants};
use subpool::{Builder, Error, PoolManager, SubPool};

pub use memory::Memory;
pub use paged::{BIG, PagedRig};
pub use queue::Queue;
pub use strategy::{EIGHTH, HALF, QUARTER, Tiny};
pub use threads::{Thread, check, check_long};

/// The key that [`Rig::allocate`] uses.
pub const KEY: char = 'a';

type Settings = Builder<char, Tiny, Simulated>;

pub struct Rig {
    pub manager: PoolManager<char, Tiny, Simulated>,
    pub device: Simulated,
    pub memory: Arc<Memory>,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(|settings| settings)
    }

    pub fn with(configure: impl FnOnce(Settings) -> Settings) -> Self {
        Self::with_mapping(configure, || Ok(()))
    }

    /// A rig whose mapping starts by calling `on_mapping`.
    pub fn with_mapping(
        configure: impl FnOnce(Settings) -> Settings,
        on_mapping: impl Fn() -> Result<(), Error> + Send + Sync + 'static,
    ) -> Self {
        let device = Simulated::new().with_granularity(PAGE).with_base(Memory::BASE);
        let (memory, provider) = (Memory::watch(&device), device.clone());
        let mapping = move |_: &char| on_mapping().map(|()| SubPool::new(provider.clone()));
        Self { manager: configure(PoolManager::builder(mapping)).build().unwrap(), device, memory }
    }

    pub fn try_allocate(&self, key: char, size: usize) -> Result<Address, Error> {
        let block = self.manager.allocate_raw(&key, size, 8)?.addr();
        self.memory.acquire(block, size);
        Ok(block)
    }

    pub fn allocate(&self, size: usize) -> Address {
        self.try_allocate(KEY, size).unwrap()
    }

    pub fn allocate_on(&self, size: usize, queue: &Queue) -> Address {
        let block = self.manager.allocate_async(&KEY, size, 8, queue.handle()).unwrap().addr();
        self.memory.acquire_on(block, size, queue.stream());
        block
    }

    pub fn allocate_many<const N: usize>(&self, size: usize) -> [Address; N] {
        std::array::from_fn(|_| self.allocate(size))
    }

    pub fn free(&self, block: Address) {
        self.memory.give_up(block, None);
        // SAFETY: the memory has checked that the block was owned, and it has no work.
        unsafe { self.manager.free(pointer(block)) }.unwrap();
    }

    pub fn free_all(&self, blocks: impl IntoIterator<Item = Address>) {
        blocks.into_iter().for_each(|block| self.free(block));
    }

    /// Queues work on `block`, and frees it behind that work.
    pub fn use_and_free_on(&self, block: Address, queue: &Queue) {
        self.memory.give_up(block, Some(queue.submit()));
        // SAFETY: the memory has checked that the block was owned, and its work is on this stream.
        unsafe { self.manager.free_async(pointer(block), queue.handle()) }.unwrap();
    }

    /// Gives this thread a cache, so that it frees other threads' blocks in batches.
    pub fn attach_cache(&self) {
        self.free(self.allocate(EIGHTH));
    }

    /// Checks the manager's records, frees the blocks that are still `live`, and checks that all
    /// the memory can then go back.
    pub fn finish(self, live: impl IntoIterator<Item = Address>) {
        check_invariants(&self.manager);
        self.free_all(live);
        self.manager.trim(0).unwrap();
        let stats = self.manager.stats();
        assert_eq!((stats.used, stats.pending, stats.reserved), (0, 0, 0));
        assert_eq!(self.device.bytes_held(), 0);
        let report = self.manager.close();
        assert!(report.is_clean(), "{report:?}");
    }
}

/// Where a block starts. Unlike a pointer, it can go to another thread.
pub type Address = NonZero<usize>;

pub fn pointer(address: Address) -> NonNull<u8> {
    NonNull::dangling().with_addr(address)
}
