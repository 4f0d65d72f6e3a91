//! Giving idle memory back when nobody calls the managers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::registry::Registry;
use crate::abilities::may_be_called;
use crate::pool::Pool;
use crate::sync::Chore;

/// While this lives, a background thread maintains a registry. From [`Registry::release_when_idle`].
#[must_use = "the release ends when this is dropped"]
pub struct IdleRelease(Chore);

impl Registry {
    /// Has a background thread [maintain](Self::maintain) the managers once a second, and release memory that
    /// stays idle for between `time` and twice that, whatever the strategy would keep, down to each release
    /// threshold. It leaves a manager and a device alone while a graph is being captured there.
    ///
    /// To let other processes have the device while this one has no use for it:
    ///
    /// ```
    /// let registry = subpool::Registry::new();
    /// let _release = registry.release_when_idle(std::time::Duration::from_secs(10));
    /// ```
    ///
    /// The process has one such thread. It takes no signals, and stops at exit and when the library is
    /// unloaded. It calls providers, streams and fences, so drop the result before their driver goes: once the
    /// drop has returned, it makes no more calls.
    pub fn release_when_idle(&self, time: Duration) -> IdleRelease {
        let looks = time.div_duration_f64(Chore::PAUSE).ceil() as u64;
        let (registry, mut watches) = (self.clone(), HashMap::new());
        IdleRelease(Chore::start(move || {
            let mut earlier = std::mem::take(&mut watches);
            for pool in registry.pools().iter().filter(|pool| may_be_tended(pool)) {
                let address = Arc::as_ptr(pool).addr();
                let watch = look(pool, earlier.remove(&address), looks);
                watches.insert(address, watch);
            }
        }))
    }
}

impl Drop for IdleRelease {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl fmt::Debug for IdleRelease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdleRelease").finish_non_exhaustive()
    }
}

/// Whoever has dropped a manager may go on to unload its driver.
fn may_be_tended(pool: &Pool) -> bool {
    let has_driver =
        may_be_called(pool) || !(pool.state.is_retired() || pool.budget().is_abandoned());
    has_driver && !pool.backing.is_capturing()
}

/// What the looks at a sub-pool have shown since its last release.
struct Watch {
    always_idle: usize,
    looks_left: u64,
}

/// Maintains `pool`. Bytes that are idle now and at `looks` more looks go back at the last of those.
fn look(pool: &Pool, watch: Option<Watch>, looks: u64) -> Watch {
    let idle = || pool.stats().idle.total();
    pool.budget().note(pool.maintain());
    match watch.map(|watch| Watch { always_idle: watch.always_idle.min(idle()), ..watch }) {
        Some(watch @ Watch { looks_left: 2.., .. }) => {
            return Watch { looks_left: watch.looks_left - 1, ..watch };
        }
        Some(watch) => pool.budget().note(pool.release_idle(watch.always_idle)),
        None => {}
    }
    Watch { always_idle: idle(), looks_left: looks }
}
