//! What `Backing` holds.

use std::ptr::NonNull;
use std::sync::Arc;

use super::budget::Budget;
use super::cache_limit::CacheLimit;
use super::counters::Account;
use super::driver::Driver;
use super::group::{Busy, Group, Groups, Member, Rivals, Turn, announce};
use super::leftovers::Leftovers;
use super::sleeper::Sleeper;
use crate::contract::PAGE;
use crate::contract::capabilities::{Capabilities, VirtualMemory};
use crate::contract::provider::Provider;
use crate::error::Error;
use crate::map::AddressMap;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicUsize};

/// How a provider puts memory behind addresses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Paging {
    /// A page goes back only if it was mapped by itself.
    OneByOne,
    Runs,
    Handles {
        maps_twice: bool,
    },
}

/// Where a sub-pool's memory comes from.
pub(crate) struct Source {
    pub(crate) provider: Arc<dyn Provider>,
    /// Stands in front of the provider, if the sub-pool may sleep.
    pub(crate) sleeper: Option<Arc<Sleeper>>,
    pub(crate) capabilities: Capabilities,
    pub(crate) is_private: bool,
}

/// Invariants: every reserved byte is charged to the budget, and is in a region that is out, in a
/// mapping in progress, or among the leftovers. A region is in the address map while it is out.
pub(crate) struct Backing {
    pub(crate) driver: Driver,
    /// Its idle memory stays where it is until it is retired.
    pub(crate) is_private: bool,
    pub(crate) capabilities: Capabilities,
    pub(crate) map: Arc<AddressMap>,
    pub(super) paging: Paging,
    /// How many regions are out.
    pub(super) regions: AtomicUsize,
    pub(super) leftovers: Mutex<Leftovers>,
    /// Whether there ever were any, which spares most sub-pools the lock.
    pub(super) has_had_leftovers: AtomicBool,
    pub(crate) device: Arc<Group>,
    pub(super) member: Member,
    /// Whether the sub-pool is among each group's candidates.
    is_candidate: [AtomicBool; 2],
}

impl Backing {
    pub(crate) fn new(
        source: Source,
        map: Arc<AddressMap>,
        budget: Arc<Budget>,
        device: Arc<Group>,
        member: Member,
    ) -> Self {
        let Source { provider, sleeper, capabilities, is_private } = source;
        let driver = Driver::new(provider, sleeper, budget);
        let paging = driver.ask(|provider| match provider.page_handles() {
            Some(handles) => Paging::Handles { maps_twice: handles.maps_twice() },
            None if provider.unmaps_any_pages() => Paging::Runs,
            None => Paging::OneByOne,
        });
        Self {
            driver,
            is_private,
            capabilities,
            map,
            paging: paging.unwrap_or(Paging::OneByOne),
            regions: AtomicUsize::new(0),
            leftovers: Mutex::default(),
            has_had_leftovers: AtomicBool::new(false),
            device,
            member,
            is_candidate: Default::default(),
        }
    }

    #[inline]
    pub(crate) fn budget(&self) -> &Budget {
        &self.driver.budget
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        &self.driver.account
    }

    /// The limit on its idle memory. A private pool's cannot be released, and so does not count.
    pub(crate) fn cache_limit(&self) -> Option<&CacheLimit> {
        self.budget().settings.cache_limit.as_ref().filter(|_| !self.is_private)
    }

    pub(crate) fn page_size(&self) -> usize {
        self.capabilities.virtual_memory().map_or(PAGE, VirtualMemory::page_size)
    }

    pub(crate) fn has_page_handles(&self) -> bool {
        matches!(self.paging, Paging::Handles { .. })
    }

    pub(crate) fn maps_twice(&self) -> bool {
        self.paging == Paging::Handles { maps_twice: true }
    }

    pub(crate) fn has_regions(&self) -> bool {
        self.regions.load(SeqCst) > 0
    }

    pub(crate) fn supports_streams(&self) -> bool {
        self.driver.ask(|provider| provider.supports_streams()).unwrap_or(false)
    }

    #[inline]
    pub(super) fn groups(&self) -> Groups<'_> {
        [&self.budget().group, &self.device]
    }

    pub(crate) fn group(&self, rivals: Rivals) -> &Group {
        self.groups()[rivals as usize]
    }

    #[inline]
    pub(crate) fn busy(&self) -> Busy<'_> {
        Busy::new(self.groups())
    }

    pub(crate) fn take_turn(&self) -> Turn<'_> {
        Turn::new(self.groups())
    }

    /// Says that the sub-pool may have idle or pending memory. The caller holds the lock of the
    /// owner that has it, so a drain either finds that memory, or has cleared the mark before.
    #[inline(always)]
    pub(crate) fn note_idle(&self) {
        if !(self.is_candidate[0].load(Relaxed) && self.is_candidate[1].load(Relaxed)) {
            self.become_candidate();
        }
    }

    #[cold]
    fn become_candidate(&self) {
        self.keep_candidate();
        announce(self.groups());
    }

    /// The same for memory that was idle or pending before, which is no reason to try again.
    pub(crate) fn keep_candidate(&self) {
        for (group, is_candidate) in self.groups().into_iter().zip(&self.is_candidate) {
            if !is_candidate.swap(true, SeqCst) {
                group.add_candidate(self.member.clone());
            }
        }
    }

    /// Notes that the sub-pool has been taken from the candidates among `rivals`.
    pub(crate) fn clear_candidate(&self, rivals: Rivals) {
        self.is_candidate[rivals as usize].swap(false, SeqCst);
    }

    /// Zeroes memory that the provider has just given, if the settings ask for that.
    #[inline]
    pub(super) fn zero(&self, start: NonNull<u8>, size: usize) -> Result<(), Error> {
        if !self.budget().settings.zeroed || self.capabilities.fresh_is_zero() || size == 0 {
            return Ok(());
        }
        // SAFETY: the provider has just given these bytes, and no block is in them yet.
        let zeroed = self.driver.call(|provider| unsafe { provider.zero(start, size) });
        zeroed.map_err(|error| error.context("cannot zero new memory"))
    }
}
