//! Runs a model. Loom explores only its race, not what sets that up or checks it afterwards.

use loom::sync::mpsc::{Sender, channel};

/// In words. Loom's default is too small for a sub-pool.
const STACK: usize = 1 << 16;

/// Runs `model` once for each way in which its race can go with two preemptions, unless
/// `LOOM_MAX_PREEMPTIONS` says otherwise.
pub fn check(model: fn()) {
    check_to(2, model);
}

/// The same with one preemption, for a model that takes minutes with two.
pub fn check_long(model: fn()) {
    check_to(1, model);
}

fn check_to(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 20_000;
    builder.expect_explicit_explore = true;
    builder.check(move || spawn(model));
}

fn spawn(body: impl FnOnce() + Send + 'static) {
    loom::thread::Builder::new().stack_size(STACK).spawn(body).unwrap();
}

type Job<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Another thread. It keeps its caches between jobs, and ends when this is dropped.
///
/// Loom's `join` returns before a thread has given up its caches, so a thread that was joined would
/// still be at work during the model's last checks.
pub struct Thread {
    jobs: Sender<Option<Job<'static>>>,
}

impl Thread {
    pub fn spawn() -> Self {
        let (jobs, inbox) = channel::<Option<Job<'static>>>();
        spawn(move || std::iter::from_fn(|| inbox.recv().unwrap()).for_each(|job| job()));
        Self { jobs }
    }

    /// Runs `job` on that thread, and waits for it.
    pub fn run<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        self.run_beside(job, || ()).0
    }

    /// Races `theirs`, on that thread, against `ours`, on this one.
    pub fn race<A: Send, B>(
        &self,
        theirs: impl FnOnce() -> A + Send,
        ours: impl FnOnce() -> B,
    ) -> (A, B) {
        loom::explore();
        let results = self.run_beside(theirs, ours);
        loom::stop_exploring();
        results
    }

    /// Races the end of that thread against `ours`, and against the rest of the model.
    pub fn race_to_exit(self, ours: impl FnOnce()) {
        loom::explore();
        drop(self);
        ours();
        // Otherwise the first run drops the manager before the thread ends. Loom then sees nothing
        // that both touch, and tries no other order.
        loom::thread::yield_now();
    }

    fn run_beside<A: Send, B>(
        &self,
        theirs: impl FnOnce() -> A + Send,
        ours: impl FnOnce() -> B,
    ) -> (A, B) {
        let (reply, result) = channel();
        let job: Job<'_> = Box::new(move || reply.send(theirs()).unwrap());
        // SAFETY: this waits for the job, and after a panic loom runs no thread again.
        let job = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        self.jobs.send(Some(job)).unwrap();
        let ours = ours();
        (result.recv().unwrap(), ours)
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        self.jobs.send(None).unwrap();
    }
}
