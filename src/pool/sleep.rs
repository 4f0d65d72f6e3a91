//! Sleep and wake.

use super::room::Room;
use super::state::Pool;
use crate::backing::Contents;
use crate::error::{Error, ErrorKind};

impl Pool {
    pub(crate) fn is_asleep(&self) -> bool {
        self.detours.lock().is_asleep
    }

    /// # Safety
    ///
    /// Nothing uses the live blocks until [`Self::wake`] has succeeded.
    pub(crate) unsafe fn sleep(&self, contents: Contents) -> Result<(), Error> {
        self.backing.check_may_sleep()?;
        let mut detours = self.detours.lock();
        if detours.exports > 0 {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a sub-pool cannot sleep while its blocks are exported",
            ));
        }
        if !std::mem::replace(&mut detours.is_asleep, true) {
            self.begin_detour();
        }
        detours.falling_asleep += 1;
        drop(detours);
        let result =
            self.wait_for_pending().into_iter().next().map_or(Ok(()), Err).and_then(|()| {
                // What is idle need not be kept, nor come back.
                self.budget().note(self.trim(0));
                let busy = self.backing.busy();
                // SAFETY: the caller's promise, and no work uses the blocks that were freed.
                unsafe { self.backing.sleep(contents) }.inspect(|()| busy.announce())
            });
        self.detours.lock().falling_asleep -= 1;
        self.end_sleep_if_awake();
        result.map_err(|error| error.context("cannot sleep"))
    }

    pub(crate) fn wake(&self) -> Result<(), Error> {
        if !self.is_asleep() {
            return Ok(());
        }
        // The pages of blocks that were freed meanwhile need not come back.
        self.budget().note(self.trim(0));
        let round = |room: &Room<'_>, error: &mut Error| match self
            .with_room(Some(room), |turn| self.backing.wake(turn))
        {
            Err(latest) if latest.is_shortage() => {
                *error = latest;
                Ok(None)
            }
            woken => woken.map(Some),
        };
        let mut error = Error::new(ErrorKind::LimitExceeded, "live blocks fill the maximum size");
        let woken = self
            .outwait(0, &round, &mut error, &mut Vec::new())
            .and_then(|woken| woken.ok_or(error));
        self.end_sleep_if_awake();
        woken.map_err(|error| error.context("cannot wake"))
    }

    fn end_sleep_if_awake(&self) {
        let mut detours = self.detours.lock();
        if detours.falling_asleep == 0
            && !self.backing.is_asleep()
            && std::mem::take(&mut detours.is_asleep)
        {
            self.end_detour();
        }
    }
}
