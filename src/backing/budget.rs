//! A manager's limits and totals, which all its sub-pools share.

use std::any::Any;
use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::cache_limit::CacheLimit;
use super::counters::Counters;
use crate::error::{Error, ErrorKind, Shortage};
use crate::order::{Ticket, Timeline};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::process::Maker;
use crate::sync::{Mutex, ThreadId, thread_id, unique_id, wait_until};

/// A function of the user's.
pub(crate) struct Hook<F: ?Sized>(pub(crate) Arc<F>);

/// It is given a key.
type OnShortage = dyn Fn(&dyn Any, &Shortage) -> bool + Send + Sync;
type Clock = dyn Fn() -> Instant + Send + Sync;

impl<F: ?Sized> fmt::Debug for Hook<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// What a manager is built with.
#[derive(Debug)]
pub(crate) struct Settings {
    /// At the start.
    pub(crate) max_size: usize,
    pub(crate) headroom: usize,
    pub(crate) cache_limit: Option<CacheLimit>,
    pub(crate) release_threshold: usize,
    pub(crate) largest_pooled: Option<usize>,
    pub(crate) smallest_region: usize,
    pub(crate) requested_sizes: bool,
    pub(crate) zeroed: bool,
    pub(crate) sanitizers: bool,
    pub(crate) origins: bool,
    pub(crate) device_waits: bool,
    pub(crate) pending_timeout: Duration,
    pub(crate) may_sleep: bool,
    pub(crate) on_shortage: Option<Hook<OnShortage>>,
    pub(crate) clock: Option<Hook<Clock>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_size: usize::MAX,
            headroom: 0,
            cache_limit: None,
            release_threshold: 0,
            largest_pooled: None,
            smallest_region: 0,
            requested_sizes: false,
            zeroed: false,
            sanitizers: true,
            origins: false,
            device_waits: false,
            pending_timeout: Duration::from_secs(1),
            may_sleep: false,
            on_shortage: None,
            clock: None,
        }
    }
}

impl Settings {
    pub(crate) fn now(&self) -> Instant {
        self.clock.as_ref().map_or_else(Instant::now, |Hook(now)| now())
    }

    pub(crate) fn check_max_size(bytes: usize) -> Result<(), Error> {
        let message = "the maximum size is zero; leave it unset for no maximum";
        if bytes > 0 { Ok(()) } else { Err(Error::new(ErrorKind::InvalidConfig, message)) }
    }
}

pub(crate) struct Budget {
    pub(crate) id: NonZero<u64>,
    pub(crate) settings: Settings,
    pub(crate) totals: Arc<Counters>,
    max_size: AtomicUsize,
    /// Held while that is changed.
    resizing: Mutex<()>,
    threshold: AtomicUsize,
    /// Reserved bytes, and those that a provider is being asked for. It never grows past the maximum size.
    charged: AtomicUsize,
    /// Reserved bytes that have not been named for release.
    kept: AtomicUsize,
    /// Twice the driver calls in progress, and one more once the manager is abandoned.
    calls: AtomicUsize,
    maker: Maker,
    /// Until the manager is dropped. Its sub-pools can outlive it.
    has_manager: AtomicBool,
    /// The threads that are in the shortage callback.
    in_callback: Mutex<Vec<ThreadId>>,
    /// Errors that no caller was there to receive.
    unreported: Mutex<Vec<Error>>,
}

impl Budget {
    const MAX_UNREPORTED: usize = 16;

    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            id: unique_id(),
            max_size: AtomicUsize::new(settings.max_size),
            resizing: Mutex::default(),
            threshold: AtomicUsize::new(settings.release_threshold),
            settings,
            totals: Arc::default(),
            charged: AtomicUsize::new(0),
            kept: AtomicUsize::new(0),
            calls: AtomicUsize::new(0),
            maker: Maker::this_process(),
            has_manager: AtomicBool::new(true),
            in_callback: Mutex::default(),
            unreported: Mutex::default(),
        }
    }

    pub(crate) fn has_manager(&self) -> bool {
        self.has_manager.load(SeqCst)
    }

    /// Notes that the manager has been dropped, and returns whether this process made it.
    pub(crate) fn end_manager(&self) -> bool {
        self.has_manager.store(false, SeqCst);
        !self.maker.is_parent()
    }

    pub(crate) fn max_size(&self) -> usize {
        self.max_size.load(SeqCst)
    }

    /// Refuses a maximum that is below what is charged.
    pub(crate) fn set_max_size(&self, bytes: usize) -> Result<(), Error> {
        let _alone = self.resizing.lock();
        let mut charged = self.charged.load(SeqCst);
        if charged <= bytes {
            let old = self.max_size.swap(bytes, SeqCst);
            // A charge that this misses sees the new maximum, when it looks again.
            charged = self.charged.fetch_add(0, SeqCst);
            if charged <= bytes {
                return Ok(());
            }
            self.max_size.store(old, SeqCst);
        }
        let message =
            format!("the maximum size cannot be {bytes}, as {charged} bytes are reserved");
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }

    /// What is charged may then be above it.
    pub(crate) fn force_max_size(&self, bytes: usize) {
        let _alone = self.resizing.lock();
        self.max_size.store(bytes, SeqCst);
    }

    pub(crate) fn threshold(&self) -> usize {
        self.threshold.load(Relaxed)
    }

    pub(crate) fn set_threshold(&self, bytes: usize) {
        self.threshold.store(bytes, Relaxed);
    }

    pub(crate) fn raise_threshold(&self, bytes: usize) {
        self.threshold.fetch_max(bytes, Relaxed);
    }

    /// Takes `bytes` of the room under the maximum size, leaving what earlier requests have `claimed`.
    #[inline]
    pub(super) fn charge(&self, bytes: usize, claimed: usize) -> Result<(), Error> {
        let max = self.max_size();
        let allowed = max.saturating_sub(claimed);
        let fits = |charged: usize| charged.checked_add(bytes).filter(|&sum| sum <= allowed);
        self.charged.fetch_update(SeqCst, SeqCst, fits).map_err(|charged| {
            let message = format!(
                "{charged} bytes are reserved, and {bytes} more would pass the maximum size of {max}"
            );
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
        if self.max_size() < max {
            self.refund(bytes);
            return self.charge(bytes, claimed);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn refund(&self, bytes: usize) {
        self.charged.fetch_sub(bytes, SeqCst);
    }

    pub(super) fn charged(&self) -> usize {
        self.charged.load(SeqCst)
    }

    #[inline]
    pub(super) fn keep(&self, bytes: usize) {
        self.kept.fetch_add(bytes, Relaxed);
    }

    /// The reserved bytes that have not been named for release.
    pub(crate) fn kept(&self) -> usize {
        self.kept.load(Relaxed)
    }

    /// Names `bytes` for release, unless that would leave fewer than `floor`.
    #[inline]
    pub(crate) fn let_go(&self, bytes: usize, floor: usize) -> bool {
        let allowed = |kept: usize| kept.checked_sub(bytes).filter(|&rest| rest >= floor);
        bytes == 0 || self.kept.fetch_update(Relaxed, Relaxed, allowed).is_ok()
    }

    /// Calls into a provider, a stream or a fence, unless the driver is gone.
    #[inline]
    pub(crate) fn call<T>(&self, call: impl FnOnce() -> T) -> Option<T> {
        let result = self.calls.fetch_add(2, SeqCst).is_multiple_of(2).then(call);
        self.calls.fetch_sub(2, SeqCst);
        result
    }

    /// Asks the device about `ticket`.
    pub(crate) fn poll(&self, ticket: &Ticket) -> bool {
        ticket.is_complete() || self.call(|| ticket.poll()) == Some(true)
    }

    /// Whether `ticket` is complete, or `waiter` now waits for it on the device.
    pub(crate) fn pass(&self, ticket: &Ticket, waiter: Option<&Timeline>) -> bool {
        self.poll(ticket)
            || waiter.is_some_and(|waiter| self.call(|| waiter.wait_behind(ticket)) == Some(true))
    }

    /// Lets no driver call begin, and waits for those that have.
    pub(crate) fn abandon(&self) {
        self.calls.fetch_or(1, SeqCst);
        // In a forked child, the threads that were making those no longer exist.
        wait_until(|| self.calls.load(SeqCst) == 1 || self.maker.is_parent());
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        self.calls.load(SeqCst) % 2 == 1
    }

    /// Whether the user's function asks for another try. It is not called from within itself.
    pub(crate) fn ask_for_retry(&self, key: &dyn Any, shortage: &Shortage) -> bool {
        struct Inside<'a>(&'a Budget, ThreadId);

        impl Drop for Inside<'_> {
            fn drop(&mut self) {
                self.0.in_callback.lock().retain(|&thread| thread != self.1);
            }
        }

        let Some(Hook(callback)) = &self.settings.on_shortage else { return false };
        let (thread, mut inside) = (thread_id(), self.in_callback.lock());
        if inside.contains(&thread) {
            return false;
        }
        inside.push(thread);
        drop(inside);
        let _inside = Inside(self, thread);
        callback(key, shortage)
    }

    /// Keeps an error for `close` to report.
    #[inline]
    pub(crate) fn note<T>(&self, result: Result<T, Error>) {
        if let Err(error) = result {
            let mut unreported = self.unreported.lock();
            if unreported.len() < Self::MAX_UNREPORTED {
                unreported.push(error);
            }
        }
    }

    pub(crate) fn take_unreported(&self) -> Vec<Error> {
        std::mem::take(&mut self.unreported.lock())
    }
}
