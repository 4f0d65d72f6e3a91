//! A stream's progress, in epochs.
//!
//! A free on a stream only notes the open epoch. A fence is recorded when someone else wants the
//! memory; it closes the epoch, and covers every free up to it.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::progress::{Progress, Watch};
use crate::contract::stream::{Fence, Stream};
use crate::error::{Error, ErrorKind, contain};
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use crate::sync::atomic::{AtomicBool, AtomicU64};
use crate::sync::{Condvar, Deadline, Mutex, push_pruning, unique_id};

/// How long a new fence is polled before the caller goes elsewhere. One on an idle stream
/// completes in a few microseconds, and growing a pool costs more than this.
const GRACE: Duration = Duration::from_micros(50);
/// How many device-side waits a stream remembers. Forgetting one only means waiting again.
const REMEMBERED_WAITS: usize = 64;

/// What a stream tells the sub-pools that it has used.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Event {
    Synchronized,
    Retired,
}

pub(crate) trait Listener: Send + Sync {
    fn notify(&self, stream: &Timeline, event: Event) -> Result<(), Error>;
}

/// A point on a timeline: the free that holds one is done once the epoch is complete.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) epoch: u64,
}

pub(crate) type Tickets = SmallVec<[Ticket; 2]>;

/// Keeps one ticket for each timeline in `tickets`: the latest.
#[inline(always)]
pub(crate) fn keep_latest(tickets: &mut Tickets, timeline: &Arc<Timeline>, epoch: u64) {
    match tickets.iter_mut().rfind(|ticket| ticket.is_on(Some(timeline))) {
        Some(ticket) => ticket.epoch = ticket.epoch.max(epoch),
        None => tickets.push(Ticket { timeline: timeline.clone(), epoch }),
    }
}

impl Ticket {
    /// A ticket for a fence that belongs to no registered stream.
    pub(crate) fn for_fence(fence: Box<dyn Fence>) -> Self {
        let timeline = Timeline::new(None);
        timeline.state.lock().fences.push_back(Recorded::new(1, fence));
        Self { timeline: Arc::new(timeline), epoch: 1 }
    }

    #[cfg(target_os = "linux")]
    /// A ticket that only [`Timeline::complete`] completes.
    pub(crate) fn by_hand() -> Self {
        Self { timeline: Arc::new(Timeline::new(None)), epoch: 1 }
    }

    /// A ticket that the next fence on `timeline` completes.
    pub(crate) fn for_work_so_far(timeline: &Arc<Timeline>) -> Self {
        Self { timeline: timeline.clone(), epoch: timeline.open.load(Acquire) }
    }

    /// The part of the ticket that waiting could see complete. That is all of it, unless its stream is
    /// being captured.
    pub(crate) fn within_reach(self) -> Option<Self> {
        let fenced = self.timeline.state.lock().capture.as_ref().map(|capture| capture.fenced);
        match fenced.filter(|&fenced| fenced < self.epoch) {
            Some(epoch) => Some(Self { epoch, ..self }).filter(|part| !part.is_complete()),
            None => Some(self),
        }
    }

    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.timeline.has_completed(self.epoch)
    }

    #[inline]
    pub(crate) fn is_on(&self, stream: Option<&Timeline>) -> bool {
        stream.is_some_and(|stream| stream.id == self.timeline.id)
    }

    /// Whether work on `stream`, or on the CPU, may use the memory that this ticket guards.
    #[inline]
    pub(crate) fn admits(&self, stream: Option<&Timeline>) -> bool {
        self.is_covered_by(stream, u64::MAX)
    }

    /// Whether this ticket is sure to be complete once `stream` has completed `epoch`, if that is
    /// the stream's latest.
    #[inline]
    pub(crate) fn is_covered_by(&self, stream: Option<&Timeline>, epoch: u64) -> bool {
        self.is_on(stream)
            || self.is_complete()
            || stream.is_some_and(|stream| stream.has_awaited(self, epoch))
    }

    /// Asks the device whether the ticket is complete. Waits no longer than [`GRACE`].
    pub(crate) fn poll(&self) -> bool {
        self.timeline.poll(self.epoch)
    }
}

#[derive(Clone)]
struct Recorded {
    epoch: u64,
    fence: Arc<dyn Fence>,
    at: Instant,
}

impl Recorded {
    fn new(epoch: u64, fence: Box<dyn Fence>) -> Self {
        Self { epoch, fence: fence.into(), at: Instant::now() }
    }
}

pub(crate) struct Timeline {
    pub(crate) id: u64,
    /// No fence can be recorded on demand, so each free closes its own epoch.
    eager: bool,
    open: AtomicU64,
    completed: AtomicU64,
    /// A fence failed: `completed` never moves again, which quarantines what is still pending.
    failed: AtomicBool,
    /// Never held while stream or fence code runs.
    state: Mutex<State>,
    no_calls: Condvar,
}

#[derive(Default)]
struct State {
    /// `None` once retired.
    stream: Option<Arc<dyn Stream>>,
    /// Calls into the stream that are in progress.
    calls: usize,
    capture: Option<Capture>,
    /// Not yet seen complete, by rising epoch.
    fences: VecDeque<Recorded>,
    failure: Option<Error>,
    /// The latest first.
    awaited: VecDeque<Wait>,
    /// For each kind of [`Event`].
    listeners: [VecDeque<Weak<dyn Listener>>; 2],
    watches: Vec<Weak<Watch>>,
}

/// Work goes into a graph, so the stream must not be called.
struct Capture {
    /// The epoch of the fence before it. No later one can complete meanwhile.
    fenced: u64,
    /// Whether the stream is to be retired at the end.
    must_retire: bool,
}

/// A wait on the device for an epoch of another timeline.
struct Wait {
    timeline: u64,
    epoch: u64,
    /// The waiter's first epoch whose fence is recorded after the wait.
    since: u64,
}

impl Timeline {
    pub(crate) fn new(stream: Option<Arc<dyn Stream>>) -> Self {
        Self {
            id: unique_id().get(),
            eager: stream.as_ref().is_none_or(|stream| !stream.records_from_any_thread()),
            open: AtomicU64::new(1),
            completed: AtomicU64::new(0),
            failed: AtomicBool::new(false),
            state: Mutex::new(State { stream, ..State::default() }),
            no_calls: Condvar::default(),
        }
    }

    /// The epoch of a free that is made now, from a call that names this stream.
    #[inline]
    pub(crate) fn epoch_now(&self) -> u64 {
        if self.eager { self.fence_now() } else { self.open.load(Acquire) }
    }

    #[cold]
    fn fence_now(&self) -> u64 {
        // Nobody else may ever poll, so this is what keeps the queue of fences short.
        while self.oldest().is_some_and(|oldest| self.query(&oldest)) {}
        if self.state.lock().capture.is_some() {
            // The end of the capture records the fence.
            return self.open.load(Acquire);
        }
        self.record().map(|recorded| recorded.epoch).unwrap_or_else(|error| {
            self.fail(error);
            u64::MAX
        })
    }

    #[inline]
    pub(crate) fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    #[inline]
    pub(crate) fn has_completed(&self, epoch: u64) -> bool {
        self.completed() >= epoch
    }

    /// The error of a fence that has failed.
    #[inline]
    pub(crate) fn health(&self) -> Result<(), Error> {
        if self.failed.load(Acquire) { self.failure() } else { Ok(()) }
    }

    #[cold]
    fn failure(&self) -> Result<(), Error> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    /// Whether it holds none of the user's objects, and never will again.
    pub(crate) fn is_finished(&self) -> bool {
        let state = self.state.lock();
        state.stream.is_none() && state.fences.is_empty()
    }

    /// Asks the device whether `epoch` is complete, and records a fence if none is on its way.
    pub(crate) fn poll(&self, epoch: u64) -> bool {
        let mut may_record = !self.eager;
        while !self.has_completed(epoch) && !self.failed.load(Acquire) {
            match self.oldest() {
                Some(oldest) => {
                    let mut deadline = Deadline::since(oldest.at, GRACE);
                    while !self.query(&oldest) {
                        if self.eager || self.failed.load(Acquire) || !deadline.pause() {
                            return self.has_completed(epoch);
                        }
                    }
                }
                None if std::mem::take(&mut may_record) && self.record().is_ok() => {}
                None => break,
            }
        }
        self.has_completed(epoch)
    }

    pub(crate) fn is_retired(&self) -> bool {
        self.state.lock().stream.is_none()
    }

    /// The epoch of a retired stream's last fence, until that is seen complete.
    pub(crate) fn last_epoch(&self) -> Option<u64> {
        let state = self.state.lock();
        state.fences.back().filter(|_| state.stream.is_none()).map(|last| last.epoch)
    }

    /// Blocks until `epoch` is complete.
    pub(crate) fn wait(&self, epoch: u64) -> Result<(), Error> {
        self.covering(epoch)?.map_or(Ok(()), |recorded| self.wait_on(&recorded))
    }

    /// Blocks until all the work so far is complete.
    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        self.health()?;
        self.wait_on(&self.record()?)
    }

    /// Makes this stream wait for `ticket` on the device, and returns whether it could.
    pub(crate) fn wait_behind(&self, ticket: &Ticket) -> bool {
        if ticket.admits(Some(self)) {
            return true;
        }
        let recorded = match ticket.timeline.covering(ticket.epoch) {
            Ok(Some(recorded)) => recorded,
            Ok(None) => return true,
            Err(_) => return false,
        };
        if self.call(|stream| stream.wait_for(&*recorded.fence)).is_err() {
            return false;
        }
        let since = self.open.load(Acquire);
        let awaited = &mut self.state.lock().awaited;
        awaited.truncate(REMEMBERED_WAITS - 1);
        awaited.push_front(Wait { timeline: ticket.timeline.id, epoch: recorded.epoch, since });
        true
    }

    fn has_awaited(&self, ticket: &Ticket, by_epoch: u64) -> bool {
        let covers = |wait: &Wait| {
            wait.timeline == ticket.timeline.id
                && wait.epoch >= ticket.epoch
                && wait.since <= by_epoch
        };
        !ticket.timeline.failed.load(Acquire) && self.state.lock().awaited.iter().any(covers)
    }

    /// Records a last fence and lets go of the stream, now or at the end of its capture. No call into
    /// it outlasts that.
    pub(crate) fn retire(&self) -> Result<(), Error> {
        if let Some(capture) = &mut self.state.lock().capture {
            capture.must_retire = true;
            return Ok(());
        }
        if !self.eager
            && let Err(error) = self.record()
        {
            self.fail(error);
        }
        self.let_go();
        self.health().and(self.announce(Event::Retired))
    }

    fn let_go(&self) {
        let mut state = self.state.lock();
        let stream = state.stream.take();
        while state.calls > 0 {
            state = self.no_calls.wait(state);
        }
        drop(state);
        drop(stream);
    }

    /// Makes no call into the stream from the time that this returns, until [`Self::end_capture`].
    pub(crate) fn begin_capture(&self) -> Result<(), Error> {
        // So that the frees so far can complete meanwhile.
        let fenced = self.record()?.epoch;
        let mut state = self.state.lock();
        if state.capture.is_some() {
            return Err(Error::new(ErrorKind::Unsupported, "the stream is being captured"));
        }
        state.capture = Some(Capture { fenced, must_retire: false });
        while state.calls > 0 {
            state = self.no_calls.wait(state);
        }
        Ok(())
    }

    pub(crate) fn end_capture(&self) -> Result<(), Error> {
        let capture = self.state.lock().capture.take();
        if self.eager {
            self.fence_now();
        }
        if capture.is_some_and(|capture| capture.must_retire) { self.retire() } else { Ok(()) }
    }

    pub(crate) fn add_listener(&self, event: Event, listener: Weak<dyn Listener>) {
        let listeners = &mut self.state.lock().listeners[event as usize];
        push_pruning(listeners, listener, |other| other.strong_count() > 0);
    }

    /// Tells `watch` of the progress so far and from now on, unless it is being told already.
    pub(crate) fn add_watch(&self, watch: &Arc<Watch>) {
        let mut state = self.state.lock();
        if !state.watches.iter().any(|other| other.as_ptr() == Arc::as_ptr(watch)) {
            state.watches.retain(|other| other.strong_count() > 0);
            state.watches.push(Arc::downgrade(watch));
            self.report(&state);
        }
    }

    fn report(&self, state: &State) {
        for watch in state.watches.iter().filter_map(Weak::upgrade) {
            let completed = self.completed();
            let fenced = state.fences.back().map_or(completed, |last| last.epoch);
            let is_eager = self.eager && state.stream.is_some();
            watch.lock().insert(self.id, Progress { fenced, completed, is_eager });
        }
    }

    /// Tells every listener, and returns the first error.
    pub(crate) fn announce(&self, event: Event) -> Result<(), Error> {
        let listeners = self.state.lock().listeners[event as usize].clone();
        let alive = listeners.iter().filter_map(Weak::upgrade);
        alive.map(|listener| listener.notify(self, event)).fold(Ok(()), Result::and)
    }

    /// Calls into the stream with no lock held.
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Stream) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let stream = {
            let mut state = self.state.lock();
            let retired = || Error::new(ErrorKind::Unsupported, "the stream is retired");
            let stream = state.stream.clone().ok_or_else(retired)?;
            if state.capture.is_some() {
                return Err(Error::new(ErrorKind::Unsupported, "the stream is being captured"));
            }
            state.calls += 1;
            stream
        };
        let result = contain(ErrorKind::Provider, move || call(&*stream));
        self.state.lock().calls -= 1;
        self.no_calls.notify_all();
        result?
    }

    /// Closes the open epoch with a fence.
    fn record(&self) -> Result<Recorded, Error> {
        // The epoch closes first, so a free that read it had its work queued before the fence.
        let epoch = self.open.fetch_add(1, AcqRel);
        self.call(|stream| {
            let recorded = Recorded::new(epoch, stream.record()?);
            let mut state = self.state.lock();
            // A later epoch may have been closed and completed meanwhile. Nobody would ask again.
            if !self.has_completed(epoch) {
                let place = state.fences.partition_point(|other| other.epoch < epoch);
                state.fences.insert(place, recorded.clone());
                self.report(&state);
            }
            Ok(recorded)
        })
    }

    /// A fence that covers `epoch`, or `None` if that is complete.
    fn covering(&self, epoch: u64) -> Result<Option<Recorded>, Error> {
        if self.has_completed(epoch) {
            return Ok(None);
        }
        self.health()?;
        let state = self.state.lock();
        let found =
            state.fences.get(state.fences.partition_point(|fence| fence.epoch < epoch)).cloned();
        drop(state);
        match found {
            None if self.has_completed(epoch) => Ok(None),
            None if !self.eager => self.record().map(Some).or_else(|error| {
                // It may have been retired since, with a last fence.
                let last =
                    self.state.lock().fences.back().filter(|last| last.epoch >= epoch).cloned();
                last.map(Some).ok_or(error)
            }),
            None => self.health().and(Err(Error::new(
                ErrorKind::Provider,
                "a freed block is still exported, or no fence covers its free",
            ))),
            found => Ok(found),
        }
    }

    fn oldest(&self) -> Option<Recorded> {
        self.state.lock().fences.front().cloned()
    }

    fn query(&self, recorded: &Recorded) -> bool {
        matches!(self.observe(recorded, |fence| fence.is_complete()), Ok(true))
    }

    fn wait_on(&self, recorded: &Recorded) -> Result<(), Error> {
        self.observe(recorded, |fence| fence.wait().map(|()| true)).and_then(|_| self.health())
    }

    /// Asks a fence whether it is complete, and takes note of the answer.
    fn observe(
        &self,
        recorded: &Recorded,
        ask: impl FnOnce(&dyn Fence) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let answer =
            contain(ErrorKind::Provider, || ask(&*recorded.fence)).and_then(|answer| answer);
        match &answer {
            Ok(true) => self.complete(recorded.epoch),
            Ok(false) => {}
            Err(error) => self.fail(error.clone()),
        }
        answer
    }

    pub(crate) fn complete(&self, epoch: u64) {
        let mut state = self.state.lock();
        if state.failure.is_none() {
            self.completed.fetch_max(epoch, Release);
        }
        let passed = state.fences.partition_point(|fence| fence.epoch <= epoch);
        let _dropped_after_the_lock: SmallVec<[Recorded; 2]> =
            state.fences.drain(..passed).collect();
        self.report(&state);
        drop(state);
    }

    fn fail(&self, error: Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(error.context("a fence failed, so its memory is quarantined"));
        self.failed.store(true, Release);
        let _dropped_after_the_lock = std::mem::take(&mut state.fences);
        drop(state);
    }
}
