//! How to check a manager type of your own with loom. This file stands alone: copy it.
//!
//! 1. Add `loom = "0.7"` under `[target.'cfg(loom)'.dependencies]`, and turn on subpool's `testing`
//!    feature for tests.
//! 2. Under `cfg(loom)`, take your own locks and atomics from `loom::sync`. Subpool does the same,
//!    so loom sees your code and the pool's as one program.
//! 3. Run `RUSTFLAGS="--cfg loom" cargo test --release --test adapter`. In such a build, subpool
//!    works only inside a model.

#![cfg(loom)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

// A standard mutex that is held across a call into the pool would hang the model.
use loom::sync::Mutex;
use subpool::strategies::Arena;
use subpool::testing::{Simulated, SimulatedStream, model, spawn};
use subpool::{Error, PoolManager, Provider, StreamHandle, SubPool};

/// Four of these make a slab, so threads meet in each other's caches. Each block of a slab is an atomic, so
/// smaller ones make a model slow.
const SMALL: usize = 16 << 10;
/// These have spans of their own, so threads meet in a heap.
const LARGE: usize = 64 << 10;

/// The type under test: a manager that also keeps a name for each block. It is generic over the
/// provider, so that a model needs no driver.
struct Adapter<P> {
    manager: PoolManager<(), Arena, P>,
    names: Mutex<BTreeMap<usize, &'static str>>,
}

impl<P: Provider + Clone> Adapter<P> {
    fn new(provider: P) -> Result<Self, Error> {
        let manager = PoolManager::builder(move |()| Ok(SubPool::new(provider.clone()))).build()?;
        Ok(Self { manager, names: Mutex::default() })
    }

    fn allocate(
        &self,
        size: usize,
        name: &'static str,
        stream: &StreamHandle,
    ) -> Result<NonNull<u8>, Error> {
        let ptr = self.manager.allocate_async(&(), size, 64, stream)?;
        self.names.lock().unwrap().insert(ptr.addr().get(), name);
        Ok(ptr)
    }

    /// # Safety
    ///
    /// As for [`PoolManager::free_async`].
    unsafe fn free(&self, ptr: NonNull<u8>, stream: &StreamHandle) -> Result<(), Error> {
        // The name goes first: once the block is free, another thread can get its address. Swap
        // the two steps, and both models find that.
        self.names.lock().unwrap().remove(&ptr.addr().get());
        // SAFETY: the caller's promise.
        unsafe { self.manager.free_async(ptr, stream) }
    }

    fn name(&self, ptr: NonNull<u8>) -> Option<&'static str> {
        self.names.lock().unwrap().get(&ptr.addr().get()).copied()
    }
}

/// One thread frees a block on a stream, while another allocates on that stream.
fn a_reused_address_keeps_its_new_name(size: usize) {
    // A fixed base gives every run the same addresses.
    let adapter = Arc::new(Adapter::new(Simulated::new().with_base(1 << 40)).unwrap());
    let queue = SimulatedStream::new();
    let stream = Arc::new(StreamHandle::register(queue.clone()));
    let old = adapter.allocate(size, "old", &stream).unwrap();
    queue.stall();

    let shared = (adapter.clone(), stream.clone());
    let other = spawn(move || {
        let (adapter, stream) = shared;
        let new = adapter.allocate(size, "new", &stream).unwrap();
        assert_eq!(adapter.name(new), Some("new"));
        // SAFETY: the block is this thread's, and has no work.
        unsafe { adapter.free(new, &stream) }.unwrap();
    });
    // SAFETY: as above.
    unsafe { adapter.free(old, &stream) }.unwrap();
    other.join().unwrap();

    // `join` returns before the thread has given up its caches. So `used` is exact here, but
    // `reserved` need not be zero even after a trim.
    assert_eq!(adapter.manager.stats().used, 0);
    queue.resume();
}

#[test]
fn in_a_slab() {
    model(|| a_reused_address_keeps_its_new_name(SMALL));
}

#[test]
fn in_a_heap() {
    model(|| a_reused_address_keeps_its_new_name(LARGE));
}

/// The manager and a block are dropped outside the model here, with a thread that never started.
#[test]
#[should_panic = "the model's own message"]
fn a_model_that_fails_does_so_with_its_message() {
    model(|| {
        let adapter = Adapter::new(Simulated::new().with_base(1 << 40)).unwrap();
        let block = adapter.manager.allocate(&(), LARGE, 64).unwrap();
        spawn(move || drop((adapter, block)));
        panic!("the model's own message");
    });
}
