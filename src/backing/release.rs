//! Giving memory back, and keeping what cannot go yet.

use std::sync::Arc;

use smallvec::SmallVec;

use super::driver::handles_of;
use super::memory::{Page, PageRun, Place, ProviderRegion, Release, offset_by};
use super::owner::{Backing, Paging};
use crate::contract::provider::RegionRequest;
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
        let Release::Region(region, _) = &release else {
            self.offer(release, released);
            return;
        };
        self.map.remove_region(region.base.addr().get());
        self.offer(release, released);
        self.regions.fetch_sub(1, SeqCst);
    }

    /// Offers again what is unreleased: `all`, or what a short look finds ready.
    pub(crate) fn release_again(&self, all: bool, may_poll: bool, released: &mut Released) {
        if !self.may_have_unreleased.load(SeqCst) {
            return;
        }
        self.release_kept(released);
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

    /// Whether a page may move while a stream is still using it, which leaves its old address mapped.
    pub(crate) fn may_move_pending_pages(&self) -> bool {
        let most = MOST_OLD_ADDRESSES.saturating_mul(self.account().reserved());
        self.maps_twice() && self.unreleased.lock().old_addresses() < most
    }

    pub(crate) fn has_unreleased(&self) -> bool {
        self.may_have_unreleased.load(SeqCst) && self.unreleased.lock().iter().len() > 0
    }

    /// Checks that every reserved byte that the heaps do not have is unreleased.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self, in_heaps: usize) -> Result<(), String> {
        let in_runs = |runs: &[PageRun]| runs.iter().map(|run| run.size).sum::<usize>();
        let bytes = |release: &Release| match release {
            Release::Region(region, runs) => region.bytes() + in_runs(runs),
            Release::Pages(run, _) => run.size,
            Release::Page(_) => self.page_size(),
        };
        // A page that has moved is in a heap and, at its old address, also here.
        let unreleased = self.unreleased.lock();
        let kept = unreleased.kept.values().map(ProviderRegion::size);
        let left = unreleased.iter().map(bytes).chain(kept).sum::<usize>();
        let reserved = self.account().reserved() + self.account().own.asleep.now() as usize;
        (in_heaps..=in_heaps + left).contains(&reserved).then_some(()).ok_or_else(|| {
            format!("{reserved} bytes are reserved, with {in_heaps} in heaps and {left} unreleased")
        })
    }

    /// Returns whether it has gone. What has not is kept as unreleased.
    #[inline]
    pub(super) fn offer(&self, release: Release, released: &mut Released) -> bool {
        // Freeing a region can wait for the device, which would end a capture.
        let is_region = matches!(&release, Release::Region(region, _) if !region.is_virtual);
        let admitted = is_region.then(|| self.begin_release());
        let mut release = match (&admitted, release) {
            (Some(None), Release::Region(region, _)) => {
                self.keep_for_captures(region, released);
                return false;
            }
            (Some(_), Release::Region(region, _)) if self.driver.sleeper.is_some() => {
                let size = region.size();
                self.as_pages(region, size)
            }
            (_, release) => release,
        };
        let is_gone = match &mut release {
            Release::Region(region, runs) => {
                runs.retain_mut(|run| !self.unmap(run, released));
                runs.is_empty() && self.free_region(region, released)
            }
            Release::Pages(run, ticket) => {
                ticket.as_ref().is_none_or(Ticket::is_complete) && self.unmap(run, released)
            }
            Release::Page(page) => {
                // SAFETY: the last address of the page has let go of it.
                let destroy = |provider: &_| unsafe { handles_of(provider)?.destroy_page(*page) };
                let destroyed = self.driver.call_to_release(destroy);
                destroyed
                    .iter()
                    .for_each(|()| released.bytes += self.driver.returned(self.page_size()));
                released.note(destroyed)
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

    /// A region that can sleep, as the range of addresses that it is, with pages in its first `size` bytes.
    pub(super) fn as_pages(&self, region: ProviderRegion, size: usize) -> Release {
        let start = region.base;
        let run = PageRun { start, size, pages: Vec::new(), place: None, is_pending: false };
        let request = RegionRequest::new(region.size(), self.page_size());
        Release::Region(ProviderRegion { request, is_virtual: true, ..region }, vec![run])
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
                self.offer(Release::Region(region, Vec::new()), released);
            }
        }
    }

    #[inline]
    fn free_region(&self, region: &ProviderRegion, released: &mut Released) -> bool {
        // SAFETY: this is the region as it came, and it has no spans, pending frees or pages.
        let freed = self.driver.call_to_release(|provider| unsafe {
            match region.is_virtual {
                true => provider.unreserve(region.base, region.request),
                false => provider.free(region.base, region.request),
            }
        });
        if freed.is_ok() && !region.is_virtual {
            released.bytes += self.driver.returned(region.size());
        }
        released.note(freed)
    }

    /// Unmaps a run from its end, as far as it can, and returns whether that was all of it.
    fn unmap(&self, run: &mut PageRun, released: &mut Released) -> bool {
        while run.size > 0 {
            let size = if self.paging == Paging::Runs { run.size } else { self.page_size() };
            let start = offset_by(run.start, run.size - size);
            // SAFETY: a heap names only mapped pages that no span touches, and no work uses these
            // addresses any longer. They go back in the steps that the provider allows.
            let unmapped = self.driver.call_to_release(|provider| unsafe {
                match run.pages.last() {
                    Some(page) => handles_of(provider)?.unmap_page(start, **page),
                    None => provider.unmap(start, size),
                }
            });
            if !released.note(unmapped) {
                return false;
            }
            run.size -= size;
            match run.pages.pop() {
                Some(page) => self.drop_page(page, released),
                None => released.bytes += self.driver.returned(size),
            }
        }
        released.places.extend(run.place);
        true
    }

    pub(super) fn drop_page(&self, page: Page, released: &mut Released) {
        if let Some(page) = Arc::into_inner(page) {
            self.offer(Release::Page(page), released);
        }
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
