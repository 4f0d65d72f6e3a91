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
use loom::thread::JoinHandle;
use subpool::strategies::Bucket;
use subpool::testing::Simulated;
use subpool::{Error, PoolManager, Provider, SubPool};

#[derive(Clone, PartialEq, Eq, Hash)]
enum Access {
    ReadWrite,
}

/// The type under test: a manager that also keeps a name for each block. It is generic over the
/// provider, so that a model needs no driver.
struct Adapter<P> {
    manager: PoolManager<Access, Bucket, P>,
    names: Mutex<BTreeMap<usize, &'static str>>,
}

impl<P: Provider + Clone> Adapter<P> {
    fn new(provider: P) -> Result<Self, Error> {
        let manager = PoolManager::builder(move |_| Ok(SubPool::new(provider.clone()))).build()?;
        Ok(Self { manager, names: Mutex::default() })
    }

    fn allocate(&self, size: usize, name: &'static str) -> Result<NonNull<u8>, Error> {
        let ptr = self.manager.allocate_raw(&Access::ReadWrite, size, 64)?;
        self.names.lock().unwrap().insert(ptr.addr().get(), name);
        Ok(ptr)
    }

    /// # Safety
    ///
    /// As for [`PoolManager::free`].
    unsafe fn free(&self, ptr: NonNull<u8>) -> Result<(), Error> {
        // The name goes first: once the block is free, another thread can get its address. Swap
        // the two steps, and the model finds that.
        self.names.lock().unwrap().remove(&ptr.addr().get());
        // SAFETY: the caller's promise.
        unsafe { self.manager.free(ptr) }
    }

    fn name(&self, ptr: NonNull<u8>) -> Option<&'static str> {
        self.names.lock().unwrap().get(&ptr.addr().get()).copied()
    }
}

/// Loom's own stacks are too small for a sub-pool. The size is in words.
fn spawn(body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(body).unwrap()
}

#[test]
fn a_reused_address_keeps_its_new_name() {
    let mut builder = loom::model::Builder::new();
    // Each further preemption multiplies the time, and two find most bugs.
    builder.preemption_bound.get_or_insert(2);
    // Every atomic operation counts as a branch, and a pool makes more than the default allows.
    builder.max_branches = 20_000;
    // The first thread's stack cannot be set, so the model runs on a second.
    builder.check(|| spawn(model).join().unwrap());
}

/// Runs once for each order of events, so it makes everything anew and does the same every time.
fn model() {
    // Every block of a slab is an atomic. One of this size has a region to itself, which is quick.
    const SIZE: usize = 64 << 10;

    // A fixed base gives every run the same addresses.
    let adapter = Arc::new(Adapter::new(Simulated::new().with_base(1 << 40)).unwrap());
    let old = adapter.allocate(SIZE, "old").unwrap();

    let shared = adapter.clone();
    let other = spawn(move || {
        let new = shared.allocate(SIZE, "new").unwrap();
        assert_eq!(shared.name(new), Some("new"));
        // SAFETY: the block is this thread's, and has no work.
        unsafe { shared.free(new) }.unwrap();
    });
    // SAFETY: as above.
    unsafe { adapter.free(old) }.unwrap();
    other.join().unwrap();

    // `join` returns before the thread has given up its caches. So `used` is exact here, but
    // `reserved` need not be zero even after a trim.
    assert_eq!(adapter.manager.stats().used, 0);
}

/// The manager and a block are dropped outside the model here, with a thread that never started.
#[test]
#[should_panic = "the model's own message"]
fn a_model_that_fails_does_so_with_its_message() {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 20_000;
    let model = || {
        let adapter = Adapter::new(Simulated::new().with_base(1 << 40)).unwrap();
        let block = adapter.manager.allocate(&Access::ReadWrite, 64 << 10, 64).unwrap();
        spawn(move || drop((adapter, block)));
        panic!("the model's own message");
    };
    builder.check(move || spawn(model).join().unwrap());
}
