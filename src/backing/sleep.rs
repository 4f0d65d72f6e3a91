//! Giving back all of a sub-pool's memory while its addresses stay, and getting it again.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use super::group::Turn;
use super::owner::Backing;
use super::sleeper::{Contents, Sleeper};
use crate::error::{Error, ErrorKind};

impl Sleeper {
    fn numbers(&self) -> Vec<u64> {
        self.table.lock().pages.keys().copied().collect()
    }

    /// # Safety
    ///
    /// A page is mapped at `start`, and nothing uses it.
    unsafe fn save(&self, start: NonNull<u8>) -> Result<Vec<MaybeUninit<u8>>, Error> {
        let mut bytes = Vec::new();
        let no_room =
            |_| Error::new(ErrorKind::OutOfMemory, "the host has no room for the contents");
        bytes.try_reserve_exact(self.page_size).map_err(no_room)?;
        // SAFETY: there is room for a page of bytes that need no value, and the caller's promise.
        unsafe {
            bytes.set_len(self.page_size);
            match self.inner.copying() {
                Some(copying) => copying.copy_out(start, &mut bytes)?,
                None if self.capabilities.cpu_access() => {
                    start.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr().cast(), bytes.len());
                }
                None => {
                    return Err(Error::new(
                        ErrorKind::Unsupported,
                        "the provider cannot copy its memory",
                    ));
                }
            }
        }
        Ok(bytes)
    }

    /// # Safety
    ///
    /// As for [`Self::save`], which gave `bytes`.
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
        self.sleeper().map(drop)
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.driver.sleeper.as_ref().is_some_and(|sleeper| sleeper.table.lock().is_asleep)
    }

    /// Gives back every page. If the contents cannot be kept, nothing changes. After any other
    /// failure the sub-pool is asleep, and another call goes on from there.
    ///
    /// # Safety
    ///
    /// Nothing uses the memory until [`Self::wake`] has succeeded.
    pub(crate) unsafe fn sleep(&self, contents: Contents) -> Result<(), Error> {
        let sleeper = self.sleeper()?;
        let _alone = sleeper.gate.pass_alone();
        if contents == Contents::Keep && !self.is_asleep() {
            let mut saved = Vec::new();
            for number in sleeper.numbers() {
                if let Some(&(start, _)) =
                    sleeper.page(number).places.iter().find(|(_, is_mapped)| *is_mapped)
                {
                    // SAFETY: the caller's promise.
                    saved.push((number, self.driver.call(|_| unsafe { sleeper.save(start) })?));
                }
            }
            for (number, bytes) in saved {
                sleeper.update(number, |page| page.saved = Some(Arc::new(bytes)));
            }
        }
        sleeper.table.lock().is_asleep = true;
        // SAFETY: the caller's promise.
        sleeper
            .numbers()
            .into_iter()
            .try_for_each(|number| unsafe { self.put_to_sleep(sleeper, number) })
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

    /// Gets every page again, or none. A failure says how many bytes it needs.
    pub(crate) fn wake(&self, turn: Option<&Turn<'_>>) -> Result<(), (Error, usize)> {
        let sleeper = self.sleeper().map_err(|error| (error, 0))?;
        let _alone = sleeper.gate.pass_alone();
        if !self.is_asleep() {
            return Ok(());
        }
        let numbers = sleeper.numbers();
        let bytes = numbers.iter().filter(|&&number| sleeper.page(number).memory.is_none()).count()
            * sleeper.page_size;
        self.budget().charge(bytes, turn).map_err(|error| (error, bytes))?;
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
            // A page without a handle counts as there before the call that fails to map it.
            return Err((error, missing.max(sleeper.page_size)));
        }
        let mut table = sleeper.table.lock();
        table.pages.values_mut().for_each(|page| page.saved = None);
        table.is_asleep = false;
        Ok(())
    }

    fn wake_page(&self, sleeper: &Sleeper, number: u64, missing: &mut usize) -> Result<(), Error> {
        let page = sleeper.page(number);
        let memory = match page.memory {
            Some(memory) => memory,
            None => {
                let memory = self.driver.call(|_| sleeper.create())?;
                sleeper.update(number, |page| page.memory = Some(memory));
                self.account().add_asleep(-(sleeper.page_size as isize));
                *missing -= sleeper.page_size;
                memory
            }
        };
        for (index, &(start, _)) in page.places.iter().enumerate().filter(|(_, place)| !place.1) {
            // SAFETY: the page belongs at this address, which has been kept for it.
            self.driver.call(|_| unsafe { sleeper.attach(start, &[memory]) })?;
            sleeper.update(number, |page| page.places[index].1 = true);
        }
        let must_zero = self.budget().settings.zeroed && !self.capabilities.fresh_is_zero();
        // SAFETY: the page is mapped there, and nothing uses it while the sub-pool is asleep.
        let fill = |start| unsafe {
            match &page.saved {
                Some(bytes) => sleeper.restore(start, bytes),
                None => sleeper.inner.zero(start, sleeper.page_size),
            }
        };
        match page.places.first().filter(|_| page.saved.is_some() || must_zero) {
            Some(&(start, _)) => self.driver.call(|_| fill(start)),
            None => Ok(()),
        }
    }
}
