//! Giving back all of a sub-pool's memory while its addresses stay, and getting it again.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use super::handles::Entry;
use super::owner::Backing;
use super::queue::Waiter;
use crate::error::{Error, ErrorKind};
use crate::state::Permit;
use crate::sync::Gate;

/// What becomes of the contents of blocks while their sub-pool sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They are copied to the host's heap, and back on waking.
    Keep,
    /// They are lost: on waking, the memory is as if newly reserved.
    Discard,
}

fn capturing() -> Error {
    Error::new(ErrorKind::Unsupported, "a graph is being captured")
}

impl Backing {
    fn gate(&self) -> Result<&Gate, Error> {
        self.pages.gate.as_ref().ok_or_else(|| {
            let message = match self.budget().settings.may_sleep {
                true => "the provider has no virtual memory, so its sub-pool cannot sleep",
                false => "the manager was not built with `may_sleep`",
            };
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    pub(crate) fn check_may_sleep(&self) -> Result<(), Error> {
        self.gate().and_then(|_| if self.is_capturing() { Err(capturing()) } else { Ok(()) })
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
        let (gate, _no_capture) = (self.gate()?, self.begin_release().ok_or_else(capturing)?);
        let _alone = gate.pass_alone();
        let handles = self.pages.handles.lock().by_handle();
        handles.iter().flatten().for_each(|entry| self.driver.unguard(entry.pages));
        if contents == Contents::Keep && !permit.is_away {
            // SAFETY: the caller's promise.
            unsafe { self.save_contents() }?;
        }
        permit.is_away = true;
        // SAFETY: the caller's promise.
        unsafe { self.give_up_handles() }
    }

    /// # Safety
    ///
    /// Nothing uses the memory.
    unsafe fn save_contents(&self) -> Result<(), Error> {
        let handles = self.pages.handles.lock().by_handle();
        let mapped = |entries: &Vec<Entry>| entries.iter().copied().find(|entry| entry.is_mapped);
        let entries: Vec<_> = handles.iter().filter_map(mapped).collect();
        let (mut saved, size) = (Vec::new(), entries.iter().map(|entry| entry.pages.len()).sum());
        let no_room =
            |_| Error::new(ErrorKind::OutOfMemory, "the host has no room for the contents");
        saved.try_reserve_exact(size).map_err(no_room)?;
        // SAFETY: there is room for these bytes, which need no value.
        unsafe { saved.set_len(size) };
        let mut offsets = vec![0];
        for entry in &entries {
            let (start, size) = (offsets[offsets.len() - 1], entry.pages.len());
            // SAFETY: the caller's promise, and the entry is mapped.
            unsafe { self.copy_out(entry.start(), &mut saved[start..][..size]) }?;
            offsets.push(start + size);
        }
        for (entry, offset) in entries.iter().zip(offsets) {
            self.pages.handles.lock().handle_mut(entry).saved_at = Some(offset);
        }
        *self.pages.saved.lock() = Arc::new(saved);
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing uses the memory.
    unsafe fn give_up_handles(&self) -> Result<(), Error> {
        let (pages, driver) = (&self.pages, &self.driver);
        let handles = pages.handles.lock().by_handle();
        for entries in handles {
            let first = &entries[0];
            let Some(memory) = pages.handles.lock().handle(first).memory else { continue };
            for entry in entries.iter().filter(|entry| entry.is_mapped) {
                // SAFETY: the caller's promise.
                unsafe { pages.paging.unmap(driver, entry.start(), memory) }?;
                pages.handles.lock().set_mapped(entry, false);
            }
            // SAFETY: it is mapped nowhere now.
            unsafe { pages.paging.destroy(driver, first.pages, memory) }?;
            pages.handles.lock().handle_mut(first).memory = None;
            self.account().add_asleep(first.pages.len() as isize);
            self.budget().refund(first.pages.len());
        }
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
        let _alone = self.gate().map_err(|error| (error, 0))?.pass_alone();
        let (handles, bytes) = (self.pages.handles.lock().by_handle(), self.account().asleep());
        self.charge(bytes, waiter).map_err(|error| (error, bytes))?;
        let woken = (self.check_device(bytes, self.page_size()))
            .and_then(|()| handles.iter().try_for_each(|entries| self.wake_handle(entries)));
        let missing = self.account().asleep();
        self.budget().refund(missing);
        if let Err(error) = woken {
            // SAFETY: the sub-pool is still asleep.
            self.budget().note(unsafe { self.give_up_handles() });
            return Err((error, missing.max(self.page_size())));
        }
        for entries in &handles {
            self.pages.handles.lock().handle_mut(&entries[0]).saved_at = None;
        }
        let _dropped_after_the_lock = std::mem::take(&mut *self.pages.saved.lock());
        permit.is_away = false;
        Ok(())
    }

    fn wake_handle(&self, entries: &[Entry]) -> Result<(), Error> {
        let (pages, first) = (&self.pages, &entries[0]);
        let (handle, size) = (pages.handles.lock().handle(first), first.pages.len());
        if handle.memory.is_none() {
            // SAFETY: these addresses have been kept for it.
            let memory = unsafe { pages.paging.create(&self.driver, first.pages, pages.size) }?;
            pages.handles.lock().handle_mut(first).memory = Some(memory);
            self.account().add_asleep(-(size as isize));
        }
        for entry in entries.iter().filter(|entry| !entry.is_mapped) {
            // SAFETY: as above. It has several entries only if the provider maps twice, or if an old
            // address could not be unmapped, and then no new one was kept.
            unsafe { pages.map_entries(&self.driver, &[*entry]) }?;
        }
        // Blocks may have been freed meanwhile.
        self.driver.unguard(first.pages);
        let saved = pages.saved.lock().clone();
        match handle.saved_at {
            // SAFETY: it is mapped there, and nothing uses it while the sub-pool is asleep.
            Some(offset) => unsafe { self.copy_in(first.start(), &saved[offset..][..size]) },
            None => self.zero(first.start(), size),
        }
    }

    /// # Safety
    ///
    /// One mapping of that size starts at `start`, and nothing uses it.
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        self.driver.call(|provider| unsafe {
            match provider.copying() {
                Some(copying) => copying.copy_out(start, host),
                None if self.capabilities.cpu_access() => {
                    start.as_ptr().copy_to_nonoverlapping(host.as_mut_ptr().cast(), host.len());
                    Ok(())
                }
                None => {
                    Err(Error::new(ErrorKind::Unsupported, "the provider cannot copy its memory"))
                }
            }
        })
    }

    /// # Safety
    ///
    /// As for [`Self::copy_out`], which filled `host`.
    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error> {
        // SAFETY: the caller's promise. Without a way to copy, the CPU has access.
        self.driver.call(|provider| unsafe {
            match provider.copying() {
                Some(copying) => copying.copy_in(start, host)?,
                None => start.as_ptr().copy_from_nonoverlapping(host.as_ptr().cast(), host.len()),
            }
            Ok(())
        })
    }
}
