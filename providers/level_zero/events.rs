//! A context's pool of events.
//!
//! Nothing here waits for the device. An event is reset only once it has fired and its last
//! [`Arc`] has gone, and whatever still needs it holds one: a fence, a queued device-side wait, or
//! a command list that was dropped with work ahead of it.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use level_zero_sys::*;

use super::native::{Handle, Native, call, check, create, is_device_lost};
use crate::sync::{leave_errand, lock_std as lock};
use crate::{Error, ErrorKind};

const EVENTS_PER_POOL: u32 = 32;

/// One use of a native event, from the command that signals it to its reset.
pub(super) struct Event {
    /// [`Events`] neither resets nor destroys it while this value is shared.
    handle: Handle,
    native: Arc<Native>,
    fired: AtomicBool,
}

impl Event {
    pub(super) fn handle(&self) -> Handle {
        self.handle
    }

    pub(super) fn has_fired(&self) -> Result<bool, Error> {
        if self.fired.load(Ordering::Acquire) {
            return Ok(true);
        }
        // SAFETY: the event is not reset or destroyed while this value is shared.
        match unsafe { self.native.loader.zeEventQueryStatus(self.handle.0) } {
            ZE_RESULT_NOT_READY => Ok(false),
            code => {
                check("zeEventQueryStatus", code)?;
                self.fired.store(true, Ordering::Release);
                Ok(true)
            }
        }
    }

    /// Waits for the event, or until the time is up; `u64::MAX` is no limit. A driver that ends the
    /// wait with the event unfired runs no work, which is [`ErrorKind::Unsupported`].
    pub(super) fn wait(&self, nanoseconds: u64) -> Result<(), Error> {
        if self.fired.load(Ordering::Acquire) {
            return Ok(());
        }
        // SAFETY: as in `has_fired`.
        match unsafe { self.native.loader.zeEventHostSynchronize(self.handle.0, nanoseconds) } {
            ZE_RESULT_NOT_READY if nanoseconds != u64::MAX => return Ok(()),
            code => check("zeEventHostSynchronize", code)?,
        }
        if self.has_fired()? { Ok(()) } else { Err(runs_no_work()) }
    }

    /// Stops expecting an event that the device will never touch.
    pub(super) fn write_off(&self) {
        self.fired.store(true, Ordering::Release);
    }

    /// Whether the device has finished with the event, one way or the other.
    fn is_over(&self) -> bool {
        self.has_fired().unwrap_or_else(|error| is_device_lost(&error))
    }
}

pub(super) fn runs_no_work() -> Error {
    Error::new(ErrorKind::Unsupported, "this Level Zero driver runs no work on the device")
}

pub(super) struct Events {
    pub(super) native: Arc<Native>,
    devices: Vec<Handle>,
    /// The lock also serves the native pools, which are not thread-safe.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pools: Vec<Handle>,
    all: Vec<Handle>,
    ready: Vec<Handle>,
    in_use: Vec<Arc<Event>>,
    /// What the device still needs, each with the event that ends the need.
    held: Vec<(Held, Arc<Event>)>,
}

pub(super) enum Held {
    /// An event that a queued command waits for.
    Awaited(#[expect(dead_code, reason = "only kept alive")] Arc<Event>),
    /// A command list, to be destroyed.
    List(Handle),
}

impl Events {
    pub(super) fn new(native: Arc<Native>, devices: Vec<Handle>) -> Self {
        Self { native, devices, state: Mutex::default() }
    }

    /// Gives `append` an unsignalled event, for a command that signals it.
    pub(super) fn signal(
        &self,
        append: impl FnOnce(Handle) -> Result<(), Error>,
    ) -> Result<Arc<Event>, Error> {
        let handle = self.take()?;
        append(handle).inspect_err(|_| lock(&self.state).ready.push(handle))?;
        let event = Arc::new(Event { handle, native: self.native.clone(), fired: false.into() });
        lock(&self.state).in_use.push(event.clone());
        Ok(event)
    }

    /// Keeps `held` until `end` has fired.
    pub(super) fn hold(&self, held: Held, end: Arc<Event>) {
        lock(&self.state).held.push((held, end));
    }

    /// Lets go of what the device no longer needs.
    pub(super) fn release_held(&self) {
        lock(&self.state).release_held(&self.native);
    }

    fn take(&self) -> Result<Handle, Error> {
        let mut state = lock(&self.state);
        loop {
            if let Some(handle) = state.ready.pop() {
                return Ok(handle);
            }
            state.release_held(&self.native);
            self.recycle(&mut state);
            // A sweep asks about every event in use, so get enough to pay for the next one.
            while state.ready.len() <= state.in_use.len() / 2 {
                if let Err(error) = self.grow(&mut state) {
                    return state.ready.pop().ok_or(error);
                }
            }
        }
    }

    fn recycle(&self, state: &mut State) {
        let is_unused = |event: &mut Arc<Event>| Arc::get_mut(event).is_some_and(|e| e.is_over());
        for event in state.in_use.extract_if(.., is_unused) {
            // SAFETY: neither the device nor any other thread has a use for the event.
            if unsafe { call!(self.native.loader, zeEventHostReset(event.handle.0)) }.is_ok() {
                state.ready.push(event.handle);
            }
        }
    }

    fn grow(&self, state: &mut State) -> Result<(), Error> {
        let (loader, context) = (self.native.loader, self.native.context.0);
        let desc = ze_event_pool_desc_t {
            flags: ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
            count: EVENTS_PER_POOL,
            ..Default::default()
        };
        let mut devices: Vec<_> = self.devices.iter().map(|device| device.0).collect();
        let count = devices.len() as u32;
        // SAFETY: the handles are valid, and the array has that length.
        let pool = Handle::from(create(|pool| unsafe {
            call!(loader, zeEventPoolCreate(context, &desc, count, devices.as_mut_ptr(), pool))
        })?);
        state.pools.push(pool);

        for index in 0..EVENTS_PER_POOL {
            // The widest scope: whoever gets the memory next may be the host or another device.
            let scope = ZE_EVENT_SCOPE_FLAG_HOST;
            let desc = ze_event_desc_t { index, signal: scope, wait: scope, ..Default::default() };
            // SAFETY: the pool is locked, and this index of it is unused.
            let event =
                create(|event| unsafe { call!(loader, zeEventCreate(pool.0, &desc, event)) });
            if index == 0 && event.is_err() {
                state.pools.pop();
                // SAFETY: the pool has no events.
                unsafe { loader.zeEventPoolDestroy(pool.0) };
            }
            let event = Handle::from(event?);
            state.all.push(event);
            state.ready.push(event);
        }
        Ok(())
    }
}

impl State {
    /// Lets go of what the device no longer needs.
    fn release_held(&mut self, native: &Native) {
        for (held, _) in self.held.extract_if(.., |(_, end)| end.is_over()) {
            if let Held::List(list) = held {
                // SAFETY: the list's owner has gone, and its last command has run.
                unsafe { native.loader.zeCommandListDestroy(list.0) };
            }
        }
    }

    /// Destroys everything, unless the device will still write to an event.
    fn try_destroy(&mut self, native: &Native) -> bool {
        self.release_held(native);
        if !self.in_use.iter_mut().all(|event| Arc::get_mut(event).is_some_and(|e| e.is_over())) {
            return false;
        }
        for event in &self.all {
            // SAFETY: nothing has a use for any event.
            unsafe { native.loader.zeEventDestroy(event.0) };
        }
        for pool in &self.pools {
            // SAFETY: its events are gone.
            unsafe { native.loader.zeEventPoolDestroy(pool.0) };
        }
        true
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let (mut state, native) = (mem::take(&mut *lock(&self.state)), self.native.clone());
        if state.try_destroy(&native) {
            return;
        }
        // A drop must not wait, so this is left for later. The owner of a borrowed context may
        // destroy it at any time from now on, and our events with it.
        if native.owned {
            leave_errand(move || state.try_destroy(&native));
        }
    }
}
