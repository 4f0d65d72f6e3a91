//! Running a test of an adapter under loom.

#[cfg(not(loom))]
use std::thread;

#[cfg(loom)]
use loom::thread;

/// Loom's own stacks are too small for a sub-pool. It counts in words, and the standard library in bytes.
const STACK: usize = if cfg!(loom) { 1 << 16 } else { 1 << 20 };

/// Runs `body` once for each order in which its threads can meet, in a build with `--cfg loom`. In any other
/// build it runs once.
///
/// To check that two threads never get the same block:
///
/// ```
/// use subpool::testing::{Simulated, model, spawn};
/// use subpool::{PoolManager, SubPool, strategies::Arena};
///
/// model(|| {
///     let mapping = |(): &()| Ok(SubPool::new(Simulated::new().with_base(1 << 40)));
///     let manager = PoolManager::<(), Arena, _>::builder(mapping).build().unwrap();
///     let theirs = manager.clone();
///     let other = spawn(move || theirs.allocate(&(), 64 << 10, 8).unwrap());
///     let ours = manager.allocate(&(), 64 << 10, 8).unwrap();
///     assert_ne!(ours.as_ptr(), other.join().unwrap().as_ptr());
/// });
/// ```
///
/// `body` must make everything anew, and do the same each time. Threads are preempted up to twice, which finds
/// most faults, unless `LOOM_MAX_PREEMPTIONS` says otherwise. Each further time multiplies the cost.
pub fn model(body: impl Fn() + Send + Sync + 'static) {
    #[cfg(not(loom))]
    body();
    #[cfg(loom)]
    {
        let (mut builder, body) = (loom::model::Builder::new(), std::sync::Arc::new(body));
        builder.preemption_bound.get_or_insert(2);
        // Every atomic operation is a branch, and a pool makes more than loom's default allows.
        builder.max_branches = builder.max_branches.max(100_000);
        builder.check(move || {
            // The stack of loom's first thread cannot be set.
            let body = body.clone();
            spawn(move || body()).join().expect("loom passes a panic on");
        });
    }
}

/// Starts a thread in a [`model`].
pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(STACK).spawn(body).expect("a test can start a thread")
}
