//! What `Backing` holds.

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::budget::Budget;
use super::cache_limit::CacheLimit;
use super::counters::Account;
use super::driver::Driver;
use super::group::{Among, Group, Groups, Member, Releasing, Transit, announce};
use super::pages::Pages;
use super::paging::Paging;
use super::queue::Waiter;
use super::unreleased::Unreleased;
use crate::contract::PAGE;
use crate::contract::capabilities::{Capabilities, VirtualMemory};
use crate::contract::provider::Provider;
use crate::contract::sanitizer::Sanitizer;
use crate::error::{Error, ErrorKind};
use crate::map::AddressMap;
use crate::state::State;
use crate::sync::Mutex;
use crate::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::sync::atomic::{AtomicBool, AtomicUsize};

/// What a provider can do if each of its regions is pages in a range of addresses, so that it can sleep.
/// `None` if it has no virtual memory.
pub(crate) fn capabilities_in_pages(own: &Capabilities) -> Option<Capabilities> {
    let page_size = own.virtual_memory()?.page_size();
    let in_pages = own.clone().with_granularity(page_size).with_max_align(page_size);
    Some(in_pages.with_exact_sizes(false))
}

/// Where a sub-pool's memory comes from.
pub(crate) struct Source {
    pub(crate) provider: Arc<dyn Provider>,
    pub(crate) capabilities: Capabilities,
    pub(crate) keeps_memory: bool,
    pub(crate) sanitizer: Option<&'static dyn Sanitizer>,
}

/// What a sub-pool shares with others.
#[derive(Clone)]
pub(crate) struct Commons {
    pub(crate) map: Arc<AddressMap>,
    pub(crate) budget: Arc<Budget>,
    /// By [`Among`].
    pub(crate) groups: [Arc<Group>; 2],
}

/// Invariants: every reserved byte is charged to the budget, and is in a region that is out, in a
/// mapping in progress, or unreleased. A region is in the address map while it is out.
pub(crate) struct Backing {
    pub(crate) state: Arc<State>,
    pub(crate) driver: Driver,
    /// Whether the strategy gives nothing back until the sub-pool is retired.
    pub(crate) keeps_memory: bool,
    pub(crate) capabilities: Capabilities,
    pub(crate) map: Arc<AddressMap>,
    pub(crate) pages: Pages,
    /// How many regions are out.
    pub(super) regions: AtomicUsize,
    pub(super) unreleased: Mutex<Unreleased>,
    /// Whether anything ever was, which spares most sub-pools the lock.
    pub(super) may_have_unreleased: AtomicBool,
    groups: [Arc<Group>; 2],
    pub(crate) member: Weak<dyn Member>,
    /// Whether the sub-pool is among each group's candidates.
    is_candidate: [AtomicBool; 2],
}

impl Backing {
    pub(crate) fn new(
        Source { provider, capabilities, keeps_memory, sanitizer }: Source,
        Commons { map, budget, groups }: Commons,
        state: Arc<State>,
        member: Weak<dyn Member>,
    ) -> Self {
        let on_device = groups[Among::Device as usize].reserved.clone();
        let account = Account::new(budget.totals.clone(), on_device);
        let in_pages = capabilities_in_pages(&capabilities).filter(|_| budget.settings.may_sleep);
        let driver = Driver::new(provider, sanitizer, budget, account);
        let pages = Pages::new(
            driver.ask(Paging::of).unwrap_or(Paging::OneByOne),
            capabilities.virtual_memory().map_or(PAGE, VirtualMemory::page_size),
            in_pages.is_some(),
        );
        Self {
            state,
            driver,
            keeps_memory,
            capabilities: in_pages.unwrap_or(capabilities),
            map,
            pages,
            regions: AtomicUsize::new(0),
            unreleased: Mutex::default(),
            may_have_unreleased: AtomicBool::new(false),
            groups,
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

    /// The limit on its idle memory. What cannot be released does not count.
    pub(crate) fn cache_limit(&self) -> Option<&CacheLimit> {
        self.budget().settings.cache_limit.as_ref().filter(|_| !self.keeps_memory)
    }

    pub(crate) fn page_size(&self) -> usize {
        self.pages.size
    }

    pub(super) fn may_sleep(&self) -> bool {
        self.pages.gate.is_some()
    }

    pub(crate) fn has_page_handles(&self) -> bool {
        self.pages.paging.has_handles()
    }

    pub(crate) fn maps_twice(&self) -> bool {
        matches!(self.pages.paging, Paging::Handles { maps_twice: true, .. })
    }

    /// Whether moving pages has taken less than its share of the time.
    pub(crate) fn has_time_to_move(&self) -> bool {
        self.pages.has_time_to_move(&self.driver)
    }

    pub(crate) fn has_regions(&self) -> bool {
        self.regions.load(SeqCst) > 0
    }

    pub(crate) fn supports_streams(&self) -> bool {
        self.driver.ask(|provider| provider.supports_streams()).unwrap_or(false)
    }

    #[inline]
    pub(crate) fn groups(&self) -> Groups<'_> {
        [&self.groups[0], &self.groups[1]]
    }

    #[inline]
    pub(crate) fn group(&self, among: Among) -> &Group {
        &self.groups[among as usize]
    }

    /// The caller still holds the lock of the owner that the memory leaves.
    #[inline]
    pub(crate) fn begin_transit(&self) -> Transit {
        Transit::new(&self.member)
    }

    /// Takes `bytes` of the room under the maximum size, leaving what earlier requests have claimed, unless
    /// they would come out of the headroom.
    #[inline]
    pub(super) fn charge(&self, bytes: usize, waiter: Option<&Waiter<'_>>) -> Result<(), Error> {
        self.budget().charge(bytes, self.group(Among::Manager).claimed_before(waiter))?;
        waiter.inspect(|waiter| waiter.claim(Among::Manager, 0));
        let Some(lack) = self.lack_of_headroom(bytes) else { return Ok(()) };
        self.budget().refund(bytes);
        let headroom = self.budget().settings.headroom;
        let message =
            format!("the device would be {lack} bytes short of its headroom of {headroom}");
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// How many bytes the device would lack of the headroom, if any, once it has given `bytes` more.
    #[inline]
    pub(crate) fn lack_of_headroom(&self, bytes: usize) -> Option<usize> {
        let headroom = Some(self.budget().settings.headroom).filter(|&headroom| headroom > 0)?;
        let free = self.driver.call(|provider| Ok(provider.free_memory())).ok()??;
        headroom.saturating_add(bytes).checked_sub(free).filter(|&lack| lack > 0)
    }

    fn spoken_for(&self, waiter: Option<&Waiter<'_>>) -> usize {
        self.budget().charged().saturating_add(self.group(Among::Manager).claimed_before(waiter))
    }

    /// How many more bytes fit under the maximum size.
    pub(crate) fn room(&self) -> usize {
        self.budget().max_size().saturating_sub(self.spoken_for(None))
    }

    /// How many bytes must go before `waiter` can have `bytes` more.
    pub(crate) fn shortfall(&self, bytes: usize, waiter: &Waiter<'_>) -> usize {
        self.spoken_for(Some(waiter)).saturating_add(bytes).saturating_sub(self.budget().max_size())
    }

    /// Whether a graph is being captured in this manager, or on this device.
    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.groups.iter().any(|group| group.is_capturing())
    }

    /// Admits calls that would end such a capture, unless there is one.
    #[inline]
    pub(super) fn begin_release(&self) -> Option<[Releasing<'_>; 2]> {
        Some([self.groups[0].begin_release()?, self.groups[1].begin_release()?])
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

    /// Notes that the sub-pool has been taken from the candidates of one group.
    pub(crate) fn clear_candidate(&self, among: Among) {
        self.is_candidate[among as usize].swap(false, SeqCst);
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
