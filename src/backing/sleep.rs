//! Giving back all of a sub-pool's memory while its addresses stay, and getting it again.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use super::owner::Backing;
use super::queue::Waiter;
use super::sleeper::{Contents, Sleeper};
use crate::error::{Error, ErrorKind};
use crate::state::Permit;

impl Sleeper {
    fn numbers(&self) -> Vec<u64> {
        self.table.lock().pages.keys().copied().collect()
    }

    /// # Safety
    ///
    /// A page is mapped at `start`, and nothing uses it. `bytes` is as long as a page.
    unsafe fn save(&self, start: NonNull<u8>, bytes: &mut [MaybeUninit<u8>]) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.inner.copying() {
                Some(copying) => copying.copy_out(start, bytes),
                None if self.capabilities.cpu_access() => {
                    start.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr().cast(), bytes.len());
                    Ok(())
                }
                None => {
                    Err(Error::new(ErrorKind::Unsupported, "the provider cannot copy its memory"))
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Self::save`], which filled `bytes`.
    unsafe fn restore(&self, start: NonNull<u8>, bytes: &[MaybeUninit<u8>]) -> Result<(), Error> {
        // SAFETY: the caller's promise. Without a way to copy, the CPU has access.
        unsafe {
            match self.inner.copying() {
                Some(copying) => copying.copy_in(start, bytes)?,
                None => start.as_ptr().copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len()),
            }
        }
        Ok(())
    }
}

fn capturing() -> Error {
    Error::new(ErrorKind::Unsupported, "a graph is being captured")
}

impl Backing {
    fn sleeper(&self) -> Result<&Sleeper, Error> {
        self.driver.sleeper.as_deref().ok_or_else(|| {
            let message = match self.budget().settings.may_sleep {
                true => "the provider has no virtual memory, so its sub-pool cannot sleep",
                false => "the manager was not built with `may_sleep`",
            };
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    pub(crate) fn check_may_sleep(&self) -> Result<(), Error> {
        self.sleeper().and_then(|_| if self.is_capturing() { Err(capturing()) } else { Ok(()) })
    }

    /// Gives back every page. If the contents cannot be kept, nothing changes. After any other
    /// failure the memory counts as away, and another call goes on from there.
    ///
    /// # Safety
    ///
    /// `permit` is for this sub-pool's sleep. Nothing uses the memory until [`Self::wake`] has succeeded.
    pub(crate) unsafe fn sleep(
        &self,
        contents: Contents,
        permit: &mut Permit,
    ) -> Result<(), Error> {
        let (sleeper, _no_capture) = (self.sleeper()?, self.begin_release().ok_or_else(capturing)?);
        let _alone = sleeper.gate.pass_alone();
        if contents == Contents::Keep && !permit.is_away {
            // SAFETY: the caller's promise.
            unsafe { self.save_contents(sleeper) }?;
        }
        permit.is_away = true;
        // SAFETY: the caller's promise.
        let put_to_sleep = |number| unsafe { self.put_to_sleep(sleeper, number) };
        sleeper.numbers().into_iter().try_for_each(put_to_sleep)
    }

    /// # Safety
    ///
    /// Nothing uses the memory.
    unsafe fn save_contents(&self, sleeper: &Sleeper) -> Result<(), Error> {
        let mapped_at = |number| {
            let &(start, _) =
                sleeper.page(number).places.iter().find(|(_, is_mapped)| *is_mapped)?;
            Some((number, start))
        };
        let pages: Vec<_> = sleeper.numbers().into_iter().filter_map(mapped_at).collect();
        let (mut saved, size) = (Vec::new(), pages.len() * sleeper.page_size);
        let no_room =
            |_| Error::new(ErrorKind::OutOfMemory, "the host has no room for the contents");
        saved.try_reserve_exact(size).map_err(no_room)?;
        // SAFETY: there is room for these bytes, which need no value.
        unsafe { saved.set_len(size) };
        for (&(_, start), bytes) in pages.iter().zip(saved.chunks_mut(sleeper.page_size)) {
            // SAFETY: the caller's promise.
            self.driver.call(|_| unsafe { sleeper.save(start, bytes) })?;
        }
        for (index, (number, _)) in pages.into_iter().enumerate() {
            sleeper.update(number, |page| page.saved_at = Some(index * sleeper.page_size));
        }
        sleeper.table.lock().saved = Arc::new(saved);
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing uses the page.
    unsafe fn put_to_sleep(&self, sleeper: &Sleeper, number: u64) -> Result<(), Error> {
        let page = sleeper.page(number);
        let Some(memory) = page.memory else { return Ok(()) };
        for (index, &(start, _)) in page.places.iter().enumerate().filter(|(_, place)| place.1) {
            // SAFETY: the caller's promise.
            self.driver.call_to_release(|_| unsafe { sleeper.detach(start, memory) })?;
            sleeper.update(number, |page| page.places[index].1 = false);
        }
        // SAFETY: it is mapped nowhere now.
        self.driver.call_to_release(|_| unsafe { sleeper.destroy(memory) })?;
        sleeper.update(number, |page| page.memory = None);
        self.account().add_asleep(sleeper.page_size as isize);
        self.budget().refund(sleeper.page_size);
        Ok(())
    }

    /// Gets every page again, or none. A failure says how many bytes were still missing.
    pub(crate) fn wake(
        &self,
        waiter: Option<&Waiter<'_>>,
        permit: &mut Permit,
    ) -> Result<(), (Error, usize)> {
        if !permit.is_away {
            return Ok(());
        }
        let sleeper = self.sleeper().map_err(|error| (error, 0))?;
        let _alone = sleeper.gate.pass_alone();
        let numbers = sleeper.numbers();
        let bytes = numbers.iter().filter(|&&number| sleeper.page(number).memory.is_none()).count()
            * sleeper.page_size;
        self.charge(bytes, waiter).map_err(|error| (error, bytes))?;
        let mut missing = bytes;
        let woken = self.check_device(bytes).and_then(|()| {
            numbers.iter().try_for_each(|&number| self.wake_page(sleeper, number, &mut missing))
        });
        self.budget().refund(missing);
        if let Err(error) = woken {
            // SAFETY: the sub-pool is still asleep.
            self.budget().note(
                numbers
                    .iter()
                    .try_for_each(|&number| unsafe { self.put_to_sleep(sleeper, number) }),
            );
            return Err((error, missing.max(sleeper.page_size)));
        }
        let mut table = sleeper.table.lock();
        table.pages.values_mut().for_each(|page| page.saved_at = None);
        table.saved = Arc::default();
        permit.is_away = false;
        Ok(())
    }

    fn wake_page(&self, sleeper: &Sleeper, number: u64, missing: &mut usize) -> Result<(), Error> {
        let page = sleeper.page(number);
        let memory = page.memory.map_or_else(|| self.driver.call(|_| sleeper.create()), Ok)?;
        let mut count_as_back = |is_back: bool| {
            if is_back && page.memory.is_none() {
                sleeper.update(number, |page| page.memory = Some(memory));
                self.account().add_asleep(-(sleeper.page_size as isize));
                *missing -= sleeper.page_size;
            }
        };
        // A page without a handle has memory only once it is mapped.
        count_as_back(memory.is_some());
        for (index, &(start, _)) in page.places.iter().enumerate().filter(|(_, place)| !place.1) {
            // SAFETY: the page belongs at this address, which has been kept for it.
            self.driver.call(|_| unsafe { sleeper.attach(start, &[memory]) })?;
            sleeper.update(number, |page| page.places[index].1 = true);
        }
        count_as_back(memory.is_none());
        let saved = sleeper.table.lock().saved.clone();
        let must_zero = self.budget().settings.zeroed && !self.capabilities.fresh_is_zero();
        // SAFETY: the page is mapped there, and nothing uses it while the sub-pool is asleep.
        let fill = |start| unsafe {
            match page.saved_at {
                Some(offset) => sleeper.restore(start, &saved[offset..][..sleeper.page_size]),
                None => sleeper.inner.zero(start, sleeper.page_size),
            }
        };
        match page.places.first().filter(|_| page.saved_at.is_some() || must_zero) {
            Some(&(start, _)) => self.driver.call(|_| fill(start)),
            None => Ok(()),
        }
    }
}
