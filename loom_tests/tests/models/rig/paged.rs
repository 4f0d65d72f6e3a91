//! An arena with virtual memory. The device itself checks each use of a page.

use loom::sync::Mutex;
use subpool::strategies::{Arena, ArenaConfig};
use subpool::testing::{Simulated, check_invariants};
use subpool::{PoolManager, SubPool, SubPoolHandle};

use super::{Address, Memory, Queue, pointer};

/// The size of a page. A block of this size, or of over half of it, has a span to itself.
pub const BIG: usize = 128 << 10;

pub struct PagedRig {
    pub manager: PoolManager<(), Arena, Simulated>,
    pub pool: SubPoolHandle,
    pub device: Simulated,
}

impl PagedRig {
    pub fn new(config: ArenaConfig) -> Self {
        Self::with(config, false)
    }

    pub fn that_may_sleep() -> Self {
        Self::with(ArenaConfig::default().parking(false), true)
    }

    fn with(config: ArenaConfig, may_sleep: bool) -> Self {
        let device = Simulated::new().with_virtual_memory(BIG).with_base(Memory::BASE);
        let driver = Mutex::new(());
        // The device's own lock is one that loom cannot see.
        device.intercept(move |_| {
            drop(driver.lock());
            Ok(())
        });
        let (provider, config) = (device.clone(), config.arenas(1).smallest_class(4096));
        let mapping = move |(): &()| Ok(SubPool::with(config.clone(), provider.clone()));
        let manager = PoolManager::builder(mapping).may_sleep(may_sleep).build().unwrap();
        Self { pool: manager.sub_pool(&()).unwrap(), manager, device }
    }

    /// An arena that moves a page whenever it has an idle one.
    pub fn moving() -> Self {
        Self::new(ArenaConfig::default().parking(false).slack(0.0))
    }

    /// Allocates a block, and uses it.
    pub fn allocate(&self, size: usize, queue: Option<&Queue>) -> Address {
        let ptr = match queue {
            Some(queue) => self.pool.allocate_async(size, 8, queue.handle()),
            None => self.pool.allocate_raw(size, 8),
        };
        let ptr = ptr.unwrap();
        self.device.touch(ptr, size, queue.map(Queue::stream)).unwrap();
        ptr.addr()
    }

    pub fn free(&self, block: Address, queue: Option<&Queue>) {
        // SAFETY: the models free their own blocks, behind their work.
        let freed = unsafe {
            match queue {
                Some(queue) => self.pool.free_async(pointer(block), queue.handle()),
                None => self.pool.free(pointer(block)),
            }
        };
        freed.unwrap();
    }

    /// As [`Rig::finish`](super::Rig::finish).
    pub fn finish(self, live: impl IntoIterator<Item = Address>) {
        check_invariants(&self.manager);
        assert_eq!(self.manager.stats().reserved, self.device.bytes_held());
        live.into_iter().for_each(|block| self.free(block, None));
        self.manager.trim(0).unwrap();
        assert_eq!((self.device.bytes_held(), self.device.regions()), (0, 0));
        let report = self.manager.close();
        assert!(report.is_clean(), "{report:?}");
    }
}
