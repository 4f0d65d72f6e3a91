//! The conformance suites fail on providers and streams that are wrong.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use subpool::providers::Buffer;
use subpool::strategies::Arena;
use subpool::testing::{Conformance, SimulatedFence, SimulatedStream, StreamConformance};
use subpool::{Capabilities, Error, Fence, Provider, RegionRequest, Stream};

#[track_caller]
fn fails_with(rule: &str, suite: impl FnOnce()) {
    let panic = catch_unwind(AssertUnwindSafe(suite)).expect_err(rule);
    let message = panic
        .downcast_ref::<String>()
        .map_or_else(|| *panic.downcast_ref::<&str>().unwrap(), String::as_str);
    assert!(message.contains(rule), "{message}");
}

struct Unclean {
    memory: Buffer,
    claims_fresh_is_zero: bool,
}

// SAFETY: it is not sound, but nothing relies on its zeros except the suite's assertions.
unsafe impl Provider for Unclean {
    fn capabilities(&self) -> Capabilities {
        self.memory.capabilities().with_fresh_is_zero(self.claims_fresh_is_zero)
    }

    fn allocate(&self, request: RegionRequest) -> Result<NonNull<u8>, Error> {
        self.memory.allocate(request)
    }

    unsafe fn free(&self, base: NonNull<u8>, request: RegionRequest) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.memory.free(base, request) }
    }

    unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        if self.claims_fresh_is_zero { unsafe { self.memory.zero(start, size) } } else { Ok(()) }
    }
}

#[test]
fn providers_that_do_not_zero() {
    for (claims_fresh_is_zero, rule) in
        [(true, "as the provider claims"), (false, "`zero` has left")]
    {
        let memory = Buffer::new(vec![std::mem::MaybeUninit::new(0); 256 << 20].into());
        fails_with(rule, || {
            Conformance::<Arena>::new(Unclean { memory, claims_fresh_is_zero }).run()
        });
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    CompletesEarly,
    NeverCompletes,
    WaitReturnsEarly,
    RecordWaits,
    DropWaits,
    IgnoresWaitFor,
    WaitForBlocks,
    TakesForeignFences,
    /// It gives its last fence again, unless it has seen work since.
    FenceSkipsTheWait,
}

struct Faulty {
    inner: SimulatedStream,
    fault: Fault,
    last: Mutex<Option<SimulatedFence>>,
}

struct FaultyFence(SimulatedFence, Fault);

// SAFETY: it is not sound, but no memory depends on it.
unsafe impl Stream for Faulty {
    fn record(&self) -> Result<Box<dyn Fence>, Error> {
        let mut last = self.last.lock().unwrap();
        last.take_if(|_| self.fault != Fault::FenceSkipsTheWait);
        let fence = last.get_or_insert_with(|| self.inner.submit()).clone();
        if self.fault == Fault::RecordWaits {
            fence.wait()?;
        }
        Ok(Box::new(FaultyFence(fence, self.fault)))
    }

    fn wait_for(&self, fence: &dyn Fence) -> Result<(), Error> {
        match (fence.downcast_ref::<FaultyFence>(), self.fault) {
            (None, Fault::TakesForeignFences) | (Some(_), Fault::IgnoresWaitFor) => Ok(()),
            (None, _) => self.inner.wait_for(fence),
            (Some(fence), Fault::WaitForBlocks) => fence.0.wait(),
            (Some(fence), _) => self.inner.wait_for(&fence.0),
        }
    }
}

// SAFETY: as for the stream.
unsafe impl Fence for FaultyFence {
    fn is_complete(&self) -> Result<bool, Error> {
        Ok(self.1 == Fault::CompletesEarly || (self.1 != Fault::NeverCompletes && self.0.is_done()))
    }

    fn wait(&self) -> Result<(), Error> {
        if self.1 == Fault::WaitReturnsEarly { Ok(()) } else { self.0.wait() }
    }
}

impl Drop for FaultyFence {
    fn drop(&mut self) {
        if self.1 == Fault::DropWaits {
            self.0.wait().unwrap();
        }
    }
}

struct Stall(SimulatedStream);

impl Stall {
    fn new(stream: &SimulatedStream) -> Self {
        stream.stall();
        stream.submit();
        Self(stream.clone())
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.0.resume();
    }
}

fn check_streams(fault: Fault) {
    let new = || Faulty { inner: SimulatedStream::new(), fault, last: Mutex::default() };
    let stall = |stream: &Faulty| {
        stream.last.lock().unwrap().take();
        Stall::new(&stream.inner)
    };
    StreamConformance::new(new, stall).patience(Duration::from_secs(2)).run();
}

#[test]
fn right_streams_pass() {
    check_streams(Fault::None);
    StreamConformance::new(SimulatedStream::new, Stall::new).run();
    StreamConformance::new(|| SimulatedStream::new().thread_bound(), Stall::new).run();
}

#[test]
fn wrong_streams_fail() {
    let cases = [
        (Fault::CompletesEarly, "completed before its work"),
        (Fault::NeverCompletes, "does not complete"),
        (Fault::WaitReturnsEarly, "`wait` has returned before"),
        (Fault::RecordWaits, "dropping a fence has waited"),
        (Fault::DropWaits, "dropping a fence has waited"),
        (Fault::IgnoresWaitFor, "does not cover"),
        (Fault::WaitForBlocks, "`wait_for` has waited"),
        (Fault::TakesForeignFences, "foreign fence"),
        (Fault::FenceSkipsTheWait, "does not cover"),
    ];
    std::thread::scope(|scope| {
        for (fault, rule) in cases {
            scope.spawn(move || fails_with(rule, || check_streams(fault)));
        }
    });
}
