//! A manager, and a model of what it should be holding.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use subpool::sharing::Export;
use subpool::strategies::*;
use subpool::testing::SimulatedStream;
use subpool::{
    Block, Checkpoint, PoolAllocator, PoolManager, PrivatePool, Route, StreamHandle, SubPool,
    SubPoolHandle,
};

use crate::device::{Device, PAGE, Paging};
use crate::growable::Grown;
use crate::operations::Op;

pub const LIMIT: usize = 48 * PAGE;
/// The key that the abilities work on, and that of the block which the shortage callback frees.
pub const KEY: u8 = 0;
pub const OTHER_KEY: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Strategy {
    Arena,
    Bucket,
    Buddy,
    Direct,
}

/// What keeps the manager to [`LIMIT`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    MaxSize,
    Device,
    /// Of a device that has twice as much.
    Headroom,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub strategy: Strategy,
    pub paging: Paging,
    pub limit: Limit,
}

impl Setup {
    pub const ALL: [Self; 13] = {
        const fn setup(strategy: Strategy, paging: Paging, limit: Limit) -> Setup {
            Setup { strategy, paging, limit }
        }
        [
            setup(Strategy::Arena, Paging::MapsTwice, Limit::MaxSize),
            setup(Strategy::Bucket, Paging::Plain, Limit::Device),
            setup(Strategy::Arena, Paging::MapsOnce, Limit::Device),
            setup(Strategy::Buddy, Paging::MapsTwice, Limit::MaxSize),
            setup(Strategy::Arena, Paging::MapsTwice, Limit::Headroom),
            setup(Strategy::Arena, Paging::Plain, Limit::MaxSize),
            setup(Strategy::Direct, Paging::MapsOnce, Limit::Device),
            setup(Strategy::Arena, Paging::None, Limit::Device),
            setup(Strategy::Arena, Paging::MapsTwice, Limit::Device),
            setup(Strategy::Bucket, Paging::None, Limit::MaxSize),
            setup(Strategy::Buddy, Paging::None, Limit::Device),
            setup(Strategy::Bucket, Paging::None, Limit::Headroom),
            setup(Strategy::Direct, Paging::None, Limit::MaxSize),
        ]
    };
}

/// Which sub-pool a block is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Key,
    Private,
    /// One that the test can no longer reach, and so is awake for good.
    Retired,
}

pub struct Live {
    pub ptr: NonNull<u8>,
    pub size: usize,
    pub home: Home,
    /// What its bytes are.
    pub mark: u8,
    /// `None` for a block that is freed by its pointer.
    pub vector: Option<allocator_api2::vec::Vec<u8, PoolAllocator>>,
}

impl Live {
    pub fn range(&self) -> Range<usize> {
        self.ptr.addr().get()..self.ptr.addr().get() + self.size
    }

    /// Its first and last byte, and one in each half page.
    pub fn probes(&self) -> impl Iterator<Item = *mut u8> {
        let offsets = (0..self.size).step_by(PAGE / 2).chain([self.size - 1]);
        offsets.map(|offset| self.ptr.as_ptr().wrapping_add(offset))
    }
}

/// A block's start and size.
type Extent = (NonNull<u8>, usize);

pub struct World {
    pub setup: Setup,
    pub device: Device,
    pub manager: PoolManager<u8, AnyStrategy, Device>,
    /// It is stalled, but for the calls that wait for it.
    pub stream: SimulatedStream,
    pub handle: StreamHandle,
    pub private: Option<PrivatePool>,
    pub route: Option<Route>,
    pub capture: Option<Route>,
    /// Whether the captured stream is the present one.
    pub is_stream_captured: bool,
    pub checkpoint: Option<(Checkpoint, Vec<Extent>)>,
    pub export: Option<(Export, Range<usize>, Home)>,
    /// After a close, the only way to the sub-pool.
    pub closed: Option<SubPoolHandle>,
    pub spill: Arc<Mutex<Option<Block>>>,

    pub live: Vec<Live>,
    pub grown: Option<Grown>,
    /// Freed on a stream and not known to be seen complete, and whether the work has run.
    pub pending: Vec<(Range<usize>, bool)>,
    /// Whether the key's sub-pool, and the private pool, are asleep.
    pub asleep: [bool; 2],
    /// What the private pool has had, awake or asleep.
    pub private_bytes: usize,
    pub size_seed: usize,
    pub shortages: usize,
    pub history: Vec<Op>,
}

impl World {
    pub fn new(setup: Setup) -> Self {
        let (max_size, headroom, capacity) = match setup.limit {
            Limit::MaxSize => (LIMIT, 0, usize::MAX),
            Limit::Device => (usize::MAX, 0, LIMIT),
            Limit::Headroom => (usize::MAX, LIMIT, 2 * LIMIT),
        };
        let device = Device::new(setup.paging, capacity);
        let config: AnyConfig = match setup.strategy {
            Strategy::Arena => ArenaConfig::default().into(),
            Strategy::Bucket => BucketConfig::default().into(),
            Strategy::Buddy => BuddyConfig::default().into(),
            Strategy::Direct => DirectConfig::default().into(),
        };
        let (theirs, spill) = (device.clone(), Arc::<Mutex<Option<Block>>>::default());
        let to_spill = spill.clone();
        let manager =
            PoolManager::builder(move |_| Ok(SubPool::with(config.clone(), theirs.clone())))
                .max_size(max_size)
                .headroom(headroom)
                .may_sleep(true)
                .pending_timeout(Duration::ZERO)
                .on_shortage(move |_, _| to_spill.lock().unwrap().take().is_some());
        let stream = SimulatedStream::new();
        stream.stall();
        Self {
            setup,
            device,
            manager: manager.build().unwrap(),
            handle: StreamHandle::register(stream.clone()),
            stream,
            private: None,
            route: None,
            capture: None,
            is_stream_captured: false,
            checkpoint: None,
            export: None,
            closed: None,
            spill,
            live: Vec::new(),
            grown: None,
            pending: Vec::new(),
            asleep: [false; 2],
            private_bytes: 0,
            size_seed: 0,
            shortages: 0,
            history: Vec::new(),
        }
    }

    /// The test keeps no handle that it does not need, as one would hide a sub-pool that is lost.
    pub fn pool(&self, home: Home) -> Option<SubPoolHandle> {
        match home {
            Home::Key => self.closed.clone().or_else(|| Some(self.manager.sub_pool(&KEY).unwrap())),
            Home::Private => self.private.as_ref().map(|private| private.sub_pool().clone()),
            Home::Retired => None,
        }
    }

    pub fn is_asleep(&self, home: Home) -> bool {
        self.asleep.get(home as usize) == Some(&true)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{:?} after {:?}", self.setup, self.history);
            // What is left may be too broken to drop.
            std::mem::forget(std::mem::take(&mut self.live));
            std::mem::forget(self.grown.take());
        }
    }
}
