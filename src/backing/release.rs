//! Giving memory back, and keeping what cannot go yet.

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::memory::{Place, ProviderRegion, Release};
use super::owner::Backing;
use crate::error::{Error, ErrorKind};
use crate::order::Ticket;
use crate::sync::atomic::Ordering::SeqCst;

/// How many things that cannot go yet are looked at in passing. Each may cost a driver call.
const MISSES_IN_PASSING: usize = 4;
/// How many times the reserved bytes may stay mapped at old addresses. A stream that gives no fence
/// would otherwise use up the address space. Each such GiB later takes a driver 12 ms to unmap, and
/// the shipped logs of one stream leave behind at most a fifth of their memory in a pass.
const MOST_OLD_ADDRESSES: usize = 16;

/// What came of giving things back.
#[derive(Default)]
#[must_use]
pub(crate) struct Released {
    /// The addresses that heaps can have again.
    pub(crate) places: SmallVec<[Place; 1]>,
    /// Whether anything has gone.
    pub(crate) has_gone: bool,
    /// How many reserved bytes have.
    pub(crate) bytes: usize,
    /// The first failure.
    pub(crate) error: Option<Error>,
}

impl Released {
    #[inline]
    fn note(&mut self, result: Result<(), Error>) -> bool {
        result.map_err(|error| self.error.get_or_insert(error)).is_ok()
    }
}

impl Backing {
    /// Gives back what has been named for release. A region leaves the address map first.
    #[inline]
    pub(crate) fn release(&self, release: Release, released: &mut Released) {
        let Release::Region(region) = &release else {
            self.offer(release, released);
            return;
        };
        self.map.remove_region(region.base.addr().get());
        self.driver.unguard(NonNull::slice_from_raw_parts(region.base, region.bytes()));
        self.offer(release, released);
        self.regions.fetch_sub(1, SeqCst);
    }

    /// Offers again what is unreleased: `all`, or what a short look finds ready.
    pub(crate) fn release_again(&self, all: bool, may_poll: bool, released: &mut Released) {
        if !self.may_have_unreleased.load(SeqCst) {
            return;
        }
        self.release_kept(released);
        if self.keeps_memory && self.state.is_retired() {
            self.unreleased.lock().note_retired();
        }
        let (count, mut misses) = (self.unreleased.lock().iter().len(), 0);
        for release in std::iter::from_fn(|| self.unreleased.lock().pop()).take(count) {
            if let Release::Pages(_, Some(ticket)) = &release
                && may_poll
            {
                self.budget().poll(ticket);
            }
            misses += usize::from(!self.offer(release, released));
            if !all && misses == MISSES_IN_PASSING {
                break;
            }
        }
    }

    /// What the unreleased pages wait for.
    pub(crate) fn tickets(&self) -> Vec<Ticket> {
        let ticket = |release: &Release| match release {
            Release::Pages(_, ticket) => ticket.clone(),
            _ => None,
        };
        self.unreleased.lock().iter().filter_map(ticket).collect()
    }

    /// Whether a page may move and leave its old address mapped, as one must that a stream is still using.
    pub(crate) fn may_leave_addresses(&self) -> bool {
        let most = MOST_OLD_ADDRESSES.saturating_mul(self.account().reserved());
        self.maps_twice() && self.unreleased.lock().old_addresses() < most
    }

    pub(crate) fn has_unreleased(&self) -> bool {
        self.may_have_unreleased.load(SeqCst) && self.unreleased.lock().iter().len() > 0
    }

    /// Checks that every reserved byte that the heaps do not have is unreleased.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self, in_heaps: usize) -> Result<(), String> {
        let bytes = |release: &Release| match release {
            Release::Region(region) if region.is_virtual => self.pages.bytes_in(region.whole()),
            Release::Region(region) => region.size(),
            Release::Pages(run, _) => self.pages.bytes_in(run.pages),
        };
        // A page that has moved is in a heap and, at its old address, also here.
        let unreleased = self.unreleased.lock();
        let kept = unreleased.kept.values().map(ProviderRegion::size);
        let left = unreleased
            .iter()
            .chain(&unreleased.until_retired)
            .map(bytes)
            .chain(kept)
            .sum::<usize>();
        let reserved = self.account().reserved() + self.account().asleep();
        (in_heaps..=in_heaps + left).contains(&reserved).then_some(()).ok_or_else(|| {
            format!("{reserved} bytes are reserved, with {in_heaps} in heaps and {left} unreleased")
        })
    }

    /// Returns whether it has gone. What has not is kept as unreleased.
    #[inline]
    pub(super) fn offer(&self, release: Release, released: &mut Released) -> bool {
        // Freeing a region can wait for the device, which would end a capture.
        let is_region = matches!(&release, Release::Region(region) if !region.is_virtual);
        let admitted = is_region.then(|| self.begin_release());
        let mut release = match (&admitted, release) {
            (Some(None), Release::Region(region)) => {
                self.keep_for_captures(region, released);
                return false;
            }
            (_, Release::Pages(run, ticket))
                if self.keeps_memory && run.place.is_kept && !self.state.is_retired() =>
            {
                self.may_have_unreleased.store(true, SeqCst);
                self.unreleased.lock().push_until_retired(Release::Pages(run, ticket));
                return false;
            }
            (_, release) => release,
        };
        let is_gone = match &mut release {
            Release::Region(region) => self.free_region(region, released),
            Release::Pages(run, ticket) => {
                let is_gone = ticket.as_ref().is_none_or(Ticket::is_complete)
                    && self.remove_pages(run.pages, released);
                released.places.extend(is_gone.then_some(run.place));
                is_gone
            }
        };
        released.has_gone |= is_gone;
        if !is_gone {
            self.may_have_unreleased.store(true, SeqCst);
            self.unreleased.lock().push(release);
            self.keep_candidate();
        }
        is_gone
    }

    #[cold]
    fn keep_for_captures(&self, region: ProviderRegion, released: &mut Released) {
        self.may_have_unreleased.store(true, SeqCst);
        self.unreleased.lock().keep(region);
        // It goes at once if the captures have ended meanwhile.
        self.release_kept(released);
    }

    /// Keeps the sub-pool alive, and has it told, until the captures end. Returns whether there are any.
    pub(crate) fn outlast_captures(&self) -> bool {
        self.groups().iter().any(|group| group.add_keeper(&self.member))
    }

    /// Releases the regions that were kept for captures, or else has the sub-pool told when those end.
    fn release_kept(&self, released: &mut Released) {
        let has_any = !self.unreleased.lock().kept.is_empty();
        if has_any && !self.outlast_captures() {
            let kept = std::mem::take(&mut self.unreleased.lock().kept);
            for region in kept.into_values() {
                self.offer(Release::Region(region), released);
            }
        }
    }

    #[inline]
    fn free_region(&self, region: &mut ProviderRegion, released: &mut Released) -> bool {
        // One that could sleep is from now on only what it is made of: addresses, with some pages.
        region.is_virtual |= self.may_sleep();
        if region.is_virtual && !self.remove_pages(region.whole(), released) {
            return false;
        }
        // SAFETY: this is the region as it came, and it has no spans, pending frees or pages.
        let freed = self.driver.call_to_release(|provider| unsafe {
            match region.is_virtual {
                true => provider.unreserve(region.base, region.request),
                false => provider.free(region.base, region.request),
            }
        });
        if freed.is_ok() && !region.is_virtual {
            self.driver.returned(region.size());
            released.bytes += region.size();
        }
        released.note(freed)
    }

    fn remove_pages(&self, pages: NonNull<[u8]>, released: &mut Released) -> bool {
        // SAFETY: a heap names only pages that no span touches, and no work uses these addresses any longer.
        let removed = unsafe { self.pages.remove(&self.driver, pages, &mut released.bytes) };
        released.note(removed)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let mut last_try = Released::default();
        self.release_again(true, false, &mut last_try);
        if !self.unreleased.lock().kept.is_empty() {
            let message =
                "cannot release memory: a graph is being captured, and the sub-pool has ended";
            last_try.note(Err(Error::new(ErrorKind::Unsupported, message)));
        }
        self.budget().note(last_try.error.map_or(Ok(()), Err));
    }
}
