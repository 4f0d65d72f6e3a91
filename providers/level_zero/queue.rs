//! An immediate command list that runs its work in order.

use std::ffi::c_void;
use std::mem;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};

use level_zero_sys::*;

use super::device::Device;
use super::events::{Event, Events, Held};
use super::native::{Handle, call, create, is_device_lost};
use crate::sync::lock_std as lock;
use crate::{Error, ErrorKind};

pub(super) struct Queue {
    pub(super) list: Handle,
    owned: bool,
    /// Whether the driver orders the commands. If not, barriers do.
    in_order: bool,
    /// Locked for every append: a list is not thread-safe.
    tail: Mutex<Tail>,
    /// Dropped after `tail`, so that it can destroy the event there.
    pub(super) events: Arc<Events>,
}

/// What the list ends with.
enum Tail {
    Nothing,
    /// Work that no event covers and no barrier follows.
    Work,
    /// An event that fires after all its work.
    Event(Arc<Event>),
}

impl Queue {
    /// `try_in_order` says that the driver is new enough to know the flag of that name.
    pub(super) fn new(
        events: Arc<Events>,
        device: &Device,
        try_in_order: bool,
    ) -> Result<Self, Error> {
        let (loader, context) = (events.native.loader, events.native.context.0);
        let create_list = |flags| {
            let desc = ze_command_queue_desc_t {
                ordinal: device.compute_group,
                flags,
                mode: ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS,
                ..Default::default()
            };
            // SAFETY: the handles are valid, and the ordinal is one of the device's.
            create(|list| unsafe {
                call!(loader, zeCommandListCreateImmediate(context, device.as_raw(), &desc, list))
            })
        };
        let (list, in_order) =
            match try_in_order.then(|| create_list(ZE_COMMAND_QUEUE_FLAG_IN_ORDER)) {
                Some(Ok(list)) => (list, true),
                Some(Err(error)) if error.kind() == ErrorKind::OutOfMemory => return Err(error),
                // An old validation layer refuses the flag even over a new driver.
                _ => (create_list(0)?, false),
            };
        Ok(Self { events, list: list.into(), owned: true, in_order, tail: Tail::Nothing.into() })
    }

    /// # Safety
    ///
    /// `list` is an in-order immediate list of the context, which outlives the result, and which
    /// nobody else uses during a call to it.
    pub(super) unsafe fn wrap(events: Arc<Events>, list: Handle) -> Self {
        Self { events, list, owned: false, in_order: true, tail: Tail::Work.into() }
    }

    /// Lends the list to `append`, whose commands start after all earlier ones have finished.
    pub(super) fn with_list<R>(&self, append: impl FnOnce(*mut c_void) -> R) -> Result<R, Error> {
        let mut tail = lock(&self.tail);
        if !self.in_order && matches!(*tail, Tail::Work) {
            self.barrier(&mut tail, Handle(null_mut()), None)?;
        }
        *tail = Tail::Work;
        Ok(append(self.list.0))
    }

    /// An event that fires after all the work so far.
    pub(super) fn record(&self) -> Result<Arc<Event>, Error> {
        let mut tail = lock(&self.tail);
        let event = self.events.signal(|signal| self.barrier(&mut tail, signal, None))?;
        *tail = Tail::Event(event.clone());
        Ok(event)
    }

    /// Holds later work back until `awaited`, an event of this context, has fired.
    pub(super) fn wait_for(&self, awaited: &Arc<Event>) -> Result<(), Error> {
        let mut tail = lock(&self.tail);
        // Were `awaited` reset before the device got here, the wait would hang. This tells when.
        let passed = self.events.signal(|signal| self.barrier(&mut tail, signal, Some(awaited)))?;
        self.events.hold(Held::Awaited(awaited.clone()), passed.clone());
        // A barrier that waits for events need not wait for earlier work.
        if self.in_order || !matches!(*tail, Tail::Work) {
            *tail = Tail::Event(passed);
        }
        Ok(())
    }

    /// Zeroes memory, and keeps the list locked until that is done.
    ///
    /// # Safety
    ///
    /// The device can reach the bytes, nothing else uses them, and the list has no other work.
    pub(super) unsafe fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        static ZERO: u8 = 0;
        let loader = self.events.native.loader;
        let (start, zero) = (start.as_ptr().cast(), (&raw const ZERO).cast());
        // SAFETY: the list is locked, and the caller vouches for the bytes.
        self.run(|list, signal| unsafe {
            call!(
                loader,
                zeCommandListAppendMemoryFill(list, start, zero, 1, size, signal, 0, null_mut())
            )
        })
    }

    /// Copies memory, and keeps the list locked until that is done.
    ///
    /// # Safety
    ///
    /// As for [`Self::zero`], at both ends.
    pub(super) unsafe fn copy(
        &self,
        from: *const u8,
        to: *mut u8,
        size: usize,
    ) -> Result<(), Error> {
        let (loader, from, to) = (self.events.native.loader, from.cast(), to.cast());
        // SAFETY: the list is locked, and the caller vouches for the bytes.
        self.run(|list, signal| unsafe {
            call!(
                loader,
                zeCommandListAppendMemoryCopy(list, to, from, size, signal, 0, null_mut())
            )
        })
    }

    /// Gives `append` the locked list and an event to signal, and waits for that.
    fn run(
        &self,
        append: impl FnOnce(*mut c_void, *mut c_void) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut tail = lock(&self.tail);
        let done = self.events.signal(|Handle(signal)| append(self.list.0, signal))?;
        *tail = Tail::Event(done.clone());
        done.wait(u64::MAX)
    }

    fn barrier(
        &self,
        _locked: &mut Tail,
        signal: Handle,
        after: Option<&Event>,
    ) -> Result<(), Error> {
        let (loader, list) = (self.events.native.loader, self.list.0);
        let mut after = after.map(|event| event.handle().0);
        let (count, waits) = after.as_mut().map_or((0, null_mut()), |event| (1, &raw mut *event));
        // SAFETY: the list is locked, and the events are of its context.
        unsafe { call!(loader, zeCommandListAppendBarrier(list, signal.0, count, waits)) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if !self.owned {
            return;
        }
        let tail = mem::replace(&mut *lock(&self.tail), Tail::Nothing);
        let end = match tail {
            Tail::Nothing => Ok(None),
            Tail::Work => self.record().map(Some),
            Tail::Event(event) => Ok(Some(event)),
        };
        match end {
            Ok(Some(end)) => self.events.hold(Held::List(self.list), end),
            // Nothing will tell when the work is done, so the list stays, and its context too.
            Err(error) if !is_device_lost(&error) => mem::forget(self.events.native.clone()),
            // SAFETY: the list is ours, and no work of it can still run.
            _ => _ = unsafe { self.events.native.loader.zeCommandListDestroy(self.list.0) },
        }
        self.events.release_held();
    }
}
