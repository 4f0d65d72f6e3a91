//! One step of getting memory from a provider, and making room for it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::backing::{Among, Backing, MANY_HANDLES, Member, Waiter};
use crate::error::{Error, ErrorKind};
use crate::order::Ticket;

/// How often one step is repeated, as other processes take the room that has been made for it.
const STEP_RETRIES: usize = 64;

/// A step's error, and how many bytes it still needs.
type Failure = (Error, usize);

/// A sub-pool that has pending frees.
pub(super) struct Debtor {
    pub(super) member: Arc<dyn Member>,
    /// For those that waiting can see complete.
    pub(super) tickets: Vec<Ticket>,
}

pub(crate) struct Pressure<'a> {
    pub(super) backing: &'a Backing,
    /// The request's place in the queue, once it has been short.
    pub(super) waiter: Option<Waiter<'a>>,
    /// Whether it lets earlier requests have a full device's memory first.
    pub(super) gives_way: bool,
    /// From the last time that it made room: the pending frees in its way, by their sub-pool's address,
    /// and how many bytes it still lacked.
    pub(super) debtors: RefCell<BTreeMap<usize, Debtor>>,
    pub(super) lack: Cell<usize>,
    /// The most that the device lets its sub-pools have, if filling it page by page has shown that, and
    /// what it said then. Finding it out again would take thousands of driver calls.
    pub(super) ceiling: RefCell<Option<(usize, Error)>>,
}

/// Those whose idle memory could end the shortage that `error` reports.
pub(super) fn competitors(error: &Error) -> &'static [Among] {
    match error.kind() {
        ErrorKind::LimitExceeded => &[Among::Manager],
        _ => &[Among::Device, Among::Manager],
    }
}

impl<'a> Pressure<'a> {
    /// For a request that has not been short yet. It costs nothing.
    #[inline]
    pub(crate) fn new(backing: &'a Backing) -> Self {
        let (debtors, lack, ceiling) = Default::default();
        Self { backing, waiter: None, gives_way: true, debtors, lack, ceiling }
    }

    /// Whether the request is in the queue, and so should take no more memory than it must.
    #[inline]
    pub(crate) fn is_short(&self) -> bool {
        self.waiter.is_some()
    }

    /// Gets `bytes` of memory by `step`. Once the request is short, it tries again for as long as
    /// releasing idle memory helps. A step that `keeps_part` needs only the rest on its next try.
    #[inline]
    pub(crate) fn get<T>(
        &self,
        mut bytes: usize,
        keeps_part: bool,
        mut step: impl FnMut(Option<&Waiter<'_>>) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let (mut retries, mut released) = (0..STEP_RETRIES, 0);
        loop {
            let (error, missing) = match self.objection(bytes, released) {
                Some(error) => (error, bytes),
                None => match self.take_step(bytes, &mut step) {
                    Ok(memory) => return Ok(memory),
                    Err(failure) => failure,
                },
            };
            let may_retry = error.is_shortage() && retries.next().is_some();
            let waiter = self.waiter.as_ref().filter(|_| may_retry);
            bytes = if keeps_part { missing } else { bytes };
            match waiter.and_then(|waiter| self.make_room(&error, missing, waiter)) {
                Some(more) => released += more,
                None => return Err(error),
            }
        }
    }

    /// Why the provider should not even be asked for `bytes`, by a request that has had `released` go.
    ///
    /// Nobody knows how much room a device has. So while an earlier request is short of it, a later one
    /// may only replace what it has released: otherwise many small ones could starve a large one.
    #[inline]
    fn objection(&self, bytes: usize, released: usize) -> Option<Error> {
        let device = self.backing.group(Among::Device);
        if self.gives_way && bytes > released && device.claimed_before(self.waiter.as_ref()) > 0 {
            let message = "an earlier request is waiting for the device's memory";
            return Some(Error::new(ErrorKind::OutOfMemory, message));
        }
        let ceiling = self.ceiling.borrow();
        let (ceiling, error) = ceiling.as_ref().filter(|_| bytes > 0)?;
        (device.reserved() + bytes > *ceiling).then(|| error.clone())
    }

    #[inline]
    fn take_step<T>(
        &self,
        bytes: usize,
        step: impl FnOnce(Option<&Waiter<'_>>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let device = self.backing.group(Among::Device);
        let before = device.reserved();
        step(self.waiter.as_ref()).inspect_err(|(error, missing)| {
            if error.kind() != ErrorKind::OutOfMemory {
                return;
            }
            self.waiter.iter().for_each(|waiter| waiter.claim(Among::Device, *missing));
            let got = bytes.saturating_sub(*missing);
            if let Some(handle) = self.backing.pages.largest_handle()
                && got / self.backing.page_size() >= MANY_HANDLES
            {
                let ceiling = device.reserved().max(before + got) + handle;
                self.ceiling.replace(Some((ceiling, error.clone())));
            }
        })
    }

    /// Releases idle memory so that `bytes` fit. Returns how much, if another try is worthwhile.
    #[cold]
    fn make_room(&self, error: &Error, bytes: usize, waiter: &Waiter<'_>) -> Option<usize> {
        let is_limit = error.kind() == ErrorKind::LimitExceeded;
        waiter.claim(Among::Manager, bytes);
        self.debtors.take();
        // A full device does not say how much it lacks.
        let on_device = (!is_limit).then(|| self.backing.lack_of_headroom(bytes).unwrap_or(bytes));
        let wanted = |released: usize| match on_device {
            Some(lack) => lack.saturating_sub(released),
            None => self.backing.shortfall(bytes, waiter),
        };
        let mut released = self.take_from(self.backing.member.upgrade()?, wanted(0), None);
        for &among in competitors(error) {
            let mut candidates = self.backing.group(among).take_candidates();
            while wanted(released) > 0
                && let Some(member) = candidates.next()
            {
                released += self.take_from(member, wanted(released), Some(among));
            }
        }
        self.lack.set(wanted(released));
        (if is_limit { wanted(released) == 0 } else { released > 0 }).then_some(released)
    }

    fn take_from(&self, member: Arc<dyn Member>, wanted: usize, among: Option<Among>) -> usize {
        let (released, tickets) = member.give_up(wanted, among);
        if !tickets.is_empty() {
            let tickets = tickets.into_iter().filter_map(Ticket::within_reach);
            let address = Arc::as_ptr(&member).addr();
            let debtor = Debtor { member, tickets: tickets.collect() };
            let _dropped_after_the_borrow = self.debtors.borrow_mut().insert(address, debtor);
        }
        released
    }
}
