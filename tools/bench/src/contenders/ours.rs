//! subpool over the host provider, called in each of its ways.

use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::Mutex;

use anyhow::Result;
use subpool::providers::Host;
use subpool::strategies::Arena;
use subpool::testing::SimulatedStream;
use subpool::usm::UsmKey;
use subpool::{Block, DeviceId, PoolManager, Strategy, StreamHandle, SubPool, SubPoolHandle};

use super::{ALIGN, Contender, Pointer};

/// A key as an adapter would have it.
const KEY: UsmKey = UsmKey::on_device(DeviceId::new(0x55d0_c0de_0000));

pub struct Keyed<S>(PoolManager<UsmKey, S, Host>);

impl<S: Strategy> Keyed<S> {
    pub fn new() -> Result<Self> {
        Self::with(S::Config::default())
    }

    pub fn with(config: S::Config) -> Result<Self> {
        let config = Mutex::new(Some(config));
        let once = move || config.lock().ok()?.take();
        Ok(Self(
            PoolManager::builder(move |_| {
                Ok(SubPool::with(once().expect("there is one key"), Host::new()))
            })
            .build()?,
        ))
    }
}

impl<S: Strategy> Contender for Keyed<S> {
    type Block = Pointer;

    #[inline]
    fn allocate(&self, size: usize) -> Pointer {
        Pointer(
            self.0.allocate_raw(black_box(&KEY), size, ALIGN).expect("there is memory").as_ptr(),
        )
    }

    #[inline]
    fn free(&self, block: Pointer) {
        // SAFETY: the block is ours, and its pointer is not null.
        unsafe { self.0.free(NonNull::new_unchecked(block.0)) }.expect("the block is live");
    }

    fn peak_reserved(&self) -> Option<usize> {
        Some(self.0.stats().peak_reserved)
    }
}

pub struct Handle<S>(Keyed<S>, SubPoolHandle);

impl<S: Strategy> Handle<S> {
    pub fn new() -> Result<Self> {
        Self::with(S::Config::default())
    }

    pub fn with(config: S::Config) -> Result<Self> {
        let keyed = Keyed::with(config)?;
        let handle = keyed.0.sub_pool(&KEY)?;
        Ok(Self(keyed, handle))
    }
}

impl<S: Strategy> Contender for Handle<S> {
    type Block = Pointer;

    #[inline]
    fn allocate(&self, size: usize) -> Pointer {
        Pointer(self.1.allocate_raw(size, ALIGN).expect("there is memory").as_ptr())
    }

    #[inline]
    fn free(&self, block: Pointer) {
        // SAFETY: the block is ours, and its pointer is not null.
        unsafe { self.1.free(NonNull::new_unchecked(block.0)) }.expect("the block is live");
    }

    fn address(block: &Pointer) -> *const u8 {
        block.0
    }

    #[inline]
    fn owns(&self, ptr: *const u8) -> bool {
        self.0.0.registry().lookup(ptr).is_some_and(|found| found.manager_id() == self.0.0.id())
    }

    fn peak_reserved(&self) -> Option<usize> {
        self.0.peak_reserved()
    }
}

pub struct Owned<S>(pub Handle<S>);

impl<S: Strategy> Contender for Owned<S> {
    type Block = Block;

    #[inline]
    fn allocate(&self, size: usize) -> Block {
        self.0.1.allocate(size, ALIGN).expect("there is memory")
    }

    #[inline]
    fn free(&self, block: Block) {
        drop(block);
    }

    fn peak_reserved(&self) -> Option<usize> {
        self.0.peak_reserved()
    }
}

/// With a key, in the order of a stream that each thread has to itself.
pub struct Streamed(pub Keyed<Arena>);

thread_local!(static STREAM: StreamHandle = StreamHandle::register(SimulatedStream::new()));

impl Contender for Streamed {
    type Block = Pointer;

    #[inline]
    fn allocate(&self, size: usize) -> Pointer {
        let ptr =
            STREAM.with(|stream| self.0.0.allocate_async(black_box(&KEY), size, ALIGN, stream));
        Pointer(ptr.expect("there is memory").as_ptr())
    }

    #[inline]
    fn free(&self, block: Pointer) {
        // SAFETY: the block is ours, its pointer is not null, and no work uses it.
        let free =
            |stream: &_| unsafe { self.0.0.free_async(NonNull::new_unchecked(block.0), stream) };
        STREAM.with(free).expect("the block is live");
    }

    fn peak_reserved(&self) -> Option<usize> {
        self.0.peak_reserved()
    }
}
