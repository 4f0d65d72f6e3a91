//! Giving memory back, and keeping what cannot go yet.

use std::sync::Arc;

use smallvec::SmallVec;

use super::driver::handles_of;
use super::memory::{HeldRegion, Page, PageRun, Place, Release, offset_by};
use super::owner::{Backing, Paging};
use crate::error::Error;
use crate::order::Ticket;
use crate::sync::atomic::Ordering::SeqCst;

/// How many leftovers that cannot go are looked at in passing.
const GLANCE: usize = 4;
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

    /// Offers the leftovers again: `all`, or those that a glance finds ready.
    pub(crate) fn release_leftovers(&self, all: bool, may_poll: bool) -> Released {
        let (mut released, mut misses) = (Released::default(), 0);
        let count = self.leftovers.lock().iter().len();
        for leftover in std::iter::from_fn(|| self.leftovers.lock().pop()).take(count) {
            if let Release::Pages(_, Some(ticket)) = &leftover
                && may_poll
            {
                self.budget().poll(ticket);
            }
            misses += usize::from(!self.offer(leftover, &mut released));
            if !all && misses == GLANCE {
                break;
            }
        }
        released
    }

    /// What the leftovers wait for.
    pub(crate) fn tickets(&self) -> Vec<Ticket> {
        let ticket = |leftover: &Release| match leftover {
            Release::Pages(_, ticket) => ticket.clone(),
            _ => None,
        };
        self.leftovers.lock().iter().filter_map(ticket).collect()
    }

    /// Whether a page may move while a stream is still using it, which leaves its old address mapped.
    pub(crate) fn may_move_pending_pages(&self) -> bool {
        let most = MOST_OLD_ADDRESSES.saturating_mul(self.account().reserved());
        self.maps_twice() && self.leftovers.lock().old_addresses() < most
    }

    pub(crate) fn has_leftovers(&self) -> bool {
        self.has_had_leftovers.load(SeqCst) && self.leftovers.lock().iter().len() > 0
    }

    /// Checks that every reserved byte that the heaps do not have is among the leftovers.
    #[cfg(feature = "testing")]
    pub(crate) fn check_invariants(&self, in_heaps: usize) -> Result<(), String> {
        let in_runs = |runs: &[PageRun]| runs.iter().map(|run| run.size).sum::<usize>();
        let bytes = |leftover: &Release| match leftover {
            Release::Region(region, runs) => region.bytes() + in_runs(runs),
            Release::Pages(run, _) => run.size,
            Release::Page(_) => self.page_size(),
        };
        // A page that has moved is in a heap and, at its old address, also here.
        let left = self.leftovers.lock().iter().map(bytes).sum::<usize>();
        let reserved = self.account().reserved() + self.account().own.asleep.now() as usize;
        (in_heaps..=in_heaps + left).contains(&reserved).then_some(()).ok_or_else(|| {
            format!("{reserved} bytes are reserved, with {in_heaps} in heaps and {left} left over")
        })
    }

    /// Returns whether it has gone. What has not is kept among the leftovers.
    #[inline]
    pub(super) fn offer(&self, mut release: Release, released: &mut Released) -> bool {
        let is_gone = match &mut release {
            // Freeing a region can wait for the device, which would end a capture.
            Release::Region(region, _) if !region.is_virtual && self.is_capturing() => {
                return self.put_off(release, released);
            }
            Release::Region(region, runs) => {
                runs.retain_mut(|run| !self.unmap(run, released));
                runs.is_empty() && released.note(self.free_region(region))
            }
            Release::Pages(run, ticket) => {
                ticket.as_ref().is_none_or(Ticket::is_complete) && self.unmap(run, released)
            }
            Release::Page(page) => {
                // SAFETY: the last address of the page has let go of it.
                let destroy = |provider: &_| unsafe { handles_of(provider)?.destroy_page(*page) };
                let destroyed = self.driver.call_to_release(destroy);
                released.note(destroyed.inspect(|()| self.driver.returned(self.page_size())))
            }
        };
        released.has_gone |= is_gone;
        if !is_gone {
            self.keep_leftover(release);
        }
        is_gone
    }

    fn keep_leftover(&self, release: Release) {
        self.has_had_leftovers.store(true, SeqCst);
        self.leftovers.lock().push(release);
        self.keep_candidate();
    }

    #[inline]
    fn is_capturing(&self) -> bool {
        self.groups().iter().any(|group| group.is_capturing())
    }

    #[cold]
    fn put_off(&self, release: Release, released: &mut Released) -> bool {
        self.keep_leftover(release);
        if !self.groups().iter().any(|group| group.put_off(&self.member)) {
            // The captures have ended meanwhile.
            let more = self.release_leftovers(true, false);
            released.places.extend(more.places);
            released.has_gone |= more.has_gone;
            released.note(more.error.map_or(Ok(()), Err));
        }
        false
    }

    #[inline]
    fn free_region(&self, region: &HeldRegion) -> Result<(), Error> {
        // SAFETY: this is the region as it came, and it has no spans, pending frees or pages.
        self.driver.call_to_release(|provider| unsafe {
            match region.is_virtual {
                true => provider.unreserve(region.base, region.request),
                false => provider.free(region.base, region.request),
            }
        })?;
        if !region.is_virtual {
            self.driver.returned(region.size());
        }
        Ok(())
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
                None => self.driver.returned(size),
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
        let last_try = self.release_leftovers(true, false);
        self.budget().note(last_try.error.map_or(Ok(()), Err));
    }
}
