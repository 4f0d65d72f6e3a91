//! Sleep and wake.

use crate::backing::Contents;
use crate::error::{Error, ErrorKind};
use crate::pool::{Drain, Pool};
use crate::pressure::{Asker, Pressure};
use crate::state::Operation;

/// # Safety
///
/// Nothing uses the live blocks until [`wake`] has succeeded.
pub(crate) unsafe fn sleep(pool: &Pool, contents: Contents) -> Result<(), Error> {
    let wait = || pool.wait_for_pending().into_iter().next().map_or(Ok(()), Err);
    let fall_asleep = || {
        pool.backing.check_may_sleep().and(pool.state.check(Operation::Sleep))?;
        // The long wait comes first, so that it holds up no other call.
        wait()?;
        let mut permit = pool.state.admit(Operation::Sleep)?;
        wait()?;
        // What is idle need not be kept, nor come back.
        pool.budget().note(pool.trim(0));
        let mut drain = Drain::new(pool);
        drain.note_change();
        // SAFETY: the caller's promise, and no work uses the blocks that were freed.
        unsafe { pool.backing.sleep(contents, &mut permit) }
    };
    fall_asleep().map_err(|error| error.context("cannot sleep"))
}

pub(crate) fn wake(pool: &Pool) -> Result<(), Error> {
    if pool.state.is_awake() {
        return Ok(());
    }
    let size = || {
        // The pages of blocks that were freed meanwhile need not come back.
        pool.budget().note(pool.trim(0));
        pool.backing.account().asleep()
    };
    // The permit is for one try, so the shortage callback may use the sub-pool.
    let try_once = |pressure: &Pressure<'_>| {
        let mut permit = pool.state.admit(Operation::Wake)?;
        let bytes = pool.backing.account().asleep();
        pressure.get(bytes, false, |waiter| pool.backing.wake(waiter, &mut permit)).map(Some)
    };
    let asker = Asker { key: &*pool.identity().key, size: &size, align: pool.backing.page_size() };
    let error = Error::new(ErrorKind::LimitExceeded, "live blocks fill the maximum size");
    let woken = Pressure::new(&pool.backing).recover(&asker, error, &try_once);
    woken.map_err(|error| error.context("cannot wake"))
}
