//! Making a simulated call fail or pause.

use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind};

/// A kind of call into a simulated device or stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CallKind {
    /// Getting a region.
    Allocate,
    /// Giving a region back.
    Free,
    /// Zeroing.
    Zero,
    /// Reserving addresses.
    Reserve,
    /// Giving addresses back.
    Unreserve,
    /// Mapping pages.
    Map,
    /// Unmapping pages.
    Unmap,
    /// Recording a fence.
    Record,
    /// Asking about a fence, or blocking on it.
    Query,
    /// Making a stream wait for a fence.
    Wait,
    /// Making a page that has no address yet.
    Create,
    /// Destroying such a page.
    Destroy,
    /// Copying to or from the host.
    Copy,
    /// Exporting memory to another process.
    Export,
}

/// A call into a simulated device or stream, as an interceptor sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Call {
    /// What is being done.
    pub kind: CallKind,
    /// The first address, or zero where the call has none.
    pub address: usize,
    /// The size in bytes, or zero where the call has none.
    pub size: usize,
    /// About how long CUDA's driver takes for such a call. Adding these up gives a test a
    /// [clock](crate::Builder::clock).
    pub cost: Duration,
}

impl Call {
    pub(super) fn new(kind: CallKind, address: usize, size: usize) -> Self {
        // As seen on an H200, where the size matters little.
        let nanoseconds = match kind {
            CallKind::Allocate | CallKind::Free => 60_000,
            CallKind::Map => 40_000,
            CallKind::Unmap => 25_000,
            CallKind::Create | CallKind::Export => 15_000,
            CallKind::Destroy => 15_000 + size as u64 / 2400,
            CallKind::Reserve | CallKind::Unreserve => 5_000,
            CallKind::Zero | CallKind::Copy => 5_000 + size as u64 / 50,
            CallKind::Record | CallKind::Query | CallKind::Wait => 250,
        };
        Self { kind, address, size, cost: Duration::from_nanos(nanoseconds) }
    }
}

type Interceptor = Arc<dyn Fn(Call) -> Result<(), Error> + Send + Sync>;

/// The kind of call to hold, where to say that one is held, and what it then waits on.
type Trap = (CallKind, Sender<()>, Receiver<()>);

#[derive(Default)]
pub(super) struct Faults {
    interceptor: Mutex<Option<Interceptor>>,
    pause: Mutex<Option<Trap>>,
}

impl Faults {
    pub(super) fn intercept(
        &self,
        interceptor: impl Fn(Call) -> Result<(), Error> + Send + Sync + 'static,
    ) {
        let _dropped_after_the_lock = lock(&self.interceptor).replace(Arc::new(interceptor));
    }

    pub(super) fn fail(&self, kind: CallKind, times: usize, error: ErrorKind) {
        let left = AtomicUsize::new(times);
        self.intercept(move |call| {
            if call.kind == kind
                && left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
            {
                return Err(Error::new(error, format!("the simulated {kind:?} call failed"))
                    .with_code(0xbad));
            }
            Ok(())
        });
    }

    pub(super) fn pause_after(&self, kind: CallKind) -> Pause {
        let ((reach, reached), (resume, resumed)) = (channel(), channel());
        *lock(&self.pause) = Some((kind, reach, resumed));
        Pause { reached, _resume: resume }
    }

    /// Makes a call, unless the interceptor refuses it.
    pub(super) fn around<T>(
        &self,
        call: Call,
        effect: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let interceptor = lock(&self.interceptor).clone();
        interceptor.map_or(Ok(()), |interceptor| interceptor(call))?;
        let result = effect();
        let pause = lock(&self.pause).take_if(|pause| pause.0 == call.kind);
        if let Some((_, reach, resumed)) = pause {
            // Either fails only once the pause is dropped, which is what ends it.
            let _ = (reach.send(()), resumed.recv());
        }
        result
    }
}

/// Holds one call after it has taken effect and before it returns. Dropping this lets it go on.
#[must_use = "dropping it ends the pause"]
pub struct Pause {
    reached: Receiver<()>,
    _resume: Sender<()>,
}

impl Pause {
    /// Blocks until a call is being held.
    pub fn wait_until_reached(&self) {
        let _ = self.reached.recv();
    }
}

impl fmt::Debug for Pause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pause").finish_non_exhaustive()
    }
}
