//! The checks of a stream and its fences.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, ErrorKind, Fence, Stream};

/// How long a wrong fence gets to complete early.
const MOMENT: Duration = Duration::from_millis(30);

/// The checks that every [`Stream`] and its [`Fence`]s must pass, as the library's own do.
///
/// It needs a way to make streams of one device, and a way to hold up a stream's later work until a
/// value is dropped, on another thread: a kernel that spins on a flag, or a wait for an event.
///
/// ```
/// use subpool::testing::{SimulatedStream, StreamConformance};
///
/// struct Stall(SimulatedStream);
///
/// impl Drop for Stall {
///     fn drop(&mut self) {
///         self.0.resume();
///     }
/// }
///
/// StreamConformance::new(SimulatedStream::new, |stream| {
///     stream.stall();
///     stream.submit();
///     Stall(stream.clone())
/// })
/// .run();
/// ```
pub struct StreamConformance<'a, S, H> {
    new_stream: Box<dyn Fn() -> S + 'a>,
    stall: Box<dyn Fn(&S) -> H + 'a>,
    patience: Duration,
}

fn record(stream: &impl Stream) -> Box<dyn Fence> {
    stream.record().expect("a fence can be recorded")
}

fn completes_within(fence: &dyn Fence, time: Duration) -> bool {
    let start = Instant::now();
    while !fence.is_complete().expect("a fence can be asked") {
        if start.elapsed() > time {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}

struct Foreign;

// SAFETY: it never says that it is complete.
unsafe impl Fence for Foreign {
    fn is_complete(&self) -> Result<bool, Error> {
        Ok(false)
    }

    fn wait(&self) -> Result<(), Error> {
        Err(Error::new(ErrorKind::Unsupported, "the fence never completes"))
    }
}

impl<'a, S: Stream, H: Send> StreamConformance<'a, S, H> {
    /// A suite for the streams that `new_stream` makes.
    pub fn new(new_stream: impl Fn() -> S + 'a, stall: impl Fn(&S) -> H + 'a) -> Self {
        Self {
            new_stream: Box::new(new_stream),
            stall: Box::new(stall),
            patience: Duration::from_secs(10),
        }
    }

    /// Sets how long a call may take before it counts as waiting, or a fence before it counts as stuck.
    /// Ten seconds by default.
    #[must_use]
    pub fn patience(mut self, time: Duration) -> Self {
        self.patience = time;
        self
    }

    /// Runs every check.
    ///
    /// # Panics
    ///
    /// At the first that fails, with the rule that was broken.
    pub fn run(&self) {
        self.fences_follow_work();
        self.waiting_blocks();
        self.fences_outlive_their_stream();
        self.device_waits();
        self.other_threads();
    }

    /// Runs `calls`, and then ends `stall`; or earlier, after `time`. Returns whether it was earlier.
    fn outlasts<T>(stall: H, time: Duration, calls: impl FnOnce() -> T) -> (bool, T) {
        let (has_ended, (running, done)) = (&AtomicBool::new(false), channel::<()>());
        thread::scope(|scope| {
            let _running = running;
            scope.spawn(move || {
                let _ = done.recv_timeout(time);
                has_ended.store(true, SeqCst);
                drop(stall);
            });
            let result = calls();
            (has_ended.load(SeqCst), result)
        })
    }

    /// Makes `calls` while `stall` lasts. Returns what they have found wrong, or else their result.
    fn during<T>(
        &self,
        stall: H,
        what: &str,
        calls: impl FnOnce() -> Result<T, &'static str>,
    ) -> T {
        let (has_waited, result) = Self::outlasts(stall, self.patience, calls);
        assert!(!has_waited, "{what} has waited for the device");
        result.unwrap_or_else(|rule| panic!("{rule}"))
    }

    fn must_complete(&self, fence: &dyn Fence) {
        assert!(completes_within(fence, self.patience), "a fence does not complete after its work");
        fence.wait().expect("a complete fence can be waited for");
    }

    fn fences_follow_work(&self) {
        let stream = (self.new_stream)();
        // The second round gets the first's events, if they are reused.
        for _ in 0..2 {
            self.must_complete(&*record(&stream));
            let fences =
                self.during((self.stall)(&stream), "recording, asking or dropping a fence", || {
                    let fences: Vec<_> = (0..200).map(|_| record(&stream)).step_by(10).collect();
                    thread::sleep(MOMENT);
                    let is_early =
                        fences.iter().any(|fence| completes_within(&**fence, Duration::ZERO));
                    if is_early { Err("a fence has completed before its work") } else { Ok(fences) }
                });
            fences.iter().rev().for_each(|fence| self.must_complete(&**fence));
        }
    }

    fn waiting_blocks(&self) {
        let stream = (self.new_stream)();
        let (stall, fence) = ((self.stall)(&stream), record(&stream));
        let (has_waited, result) = Self::outlasts(stall, 3 * MOMENT, || fence.wait());
        result.expect("a fence can be waited for");
        assert!(has_waited, "`wait` has returned before the fence's work");
        assert!(completes_within(&*fence, Duration::ZERO), "a fence is not complete after `wait`");
    }

    fn fences_outlive_their_stream(&self) {
        let stream = (self.new_stream)();
        let (stall, fence) = ((self.stall)(&stream), record(&stream));
        // Dropping a stream may wait for its work.
        let (has_waited, is_complete) = Self::outlasts(stall, 10 * MOMENT, || {
            drop(stream);
            completes_within(&*fence, MOMENT)
        });
        assert!(has_waited || !is_complete, "dropping a stream has completed its fence");
        self.must_complete(&*fence);
    }

    fn device_waits(&self) {
        let [first, second] = [(); 2].map(|()| (self.new_stream)());
        let foreign = second.wait_for(&Foreign).map_err(|error| error.kind());
        assert_eq!(
            foreign,
            Err(ErrorKind::Unsupported),
            "a foreign fence is not refused as unsupported"
        );
        // A stream may think that nothing has happened since this one.
        self.must_complete(&*record(&second));
        let after = self.during((self.stall)(&first), "`wait_for`", || {
            match second.wait_for(&*record(&first)) {
                Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
                waited => waited.expect("a stream can wait for a fence"),
            }
            // These get the awaited fence's event, if that is reused too soon.
            let idle = (self.new_stream)();
            (0..200).for_each(|_| _ = record(&idle).is_complete());
            let after = record(&second);
            let is_early = completes_within(&*after, MOMENT);
            if is_early {
                Err("a fence does not cover an earlier `wait_for`")
            } else {
                Ok(Some((after, idle)))
            }
        });
        after.inspect(|(fence, _)| self.must_complete(&**fence));
    }

    fn other_threads(&self) {
        let stream = (self.new_stream)();
        let fence = self.during((self.stall)(&stream), "a call on another thread", || {
            let own = (!stream.records_from_any_thread()).then(|| record(&stream));
            let ask = || {
                let fence = own.unwrap_or_else(|| record(&stream));
                (!completes_within(&*fence, MOMENT)).then_some(fence)
            };
            let fence = thread::scope(|scope| scope.spawn(ask).join());
            fence.ok().flatten().ok_or("a fence does not work on another thread")
        });
        self.must_complete(&*fence);
    }
}

impl<S, H> fmt::Debug for StreamConformance<'_, S, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamConformance").finish_non_exhaustive()
    }
}
