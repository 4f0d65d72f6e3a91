//! Giving idle memory back when nobody calls the manager.

use std::fmt;

use super::pool_manager::{Key, PoolManager};
use crate::abilities::may_be_called;
use crate::contract::provider::Provider;
use crate::contract::strategy::Strategy;
use crate::sync::Chore;

/// Memory goes back once it has been idle at each of this many looks, which are a second apart.
const LOOKS: usize = 8;

/// While this lives, so does its manager, and its idle memory goes back by itself. From
/// [`PoolManager::release_when_idle`].
#[must_use = "the release ends when this is dropped"]
pub struct IdleRelease(Chore);

impl<K: Key, S: Strategy, P: Provider> PoolManager<K, S, P> {
    /// Has a background thread release memory that stays idle for 8 to 16 seconds, whatever the
    /// strategy would keep, down to the release threshold. It leaves out providers that allow no
    /// [background calls](crate::Capabilities::with_background_calls).
    ///
    /// The process has one such thread. It takes no signals, and stops at exit. Once the result is
    /// dropped, it makes no more calls for this manager.
    pub fn release_when_idle(&self) -> IdleRelease {
        let (manager, mut seen) = (self.clone(), Vec::new());
        IdleRelease(Chore::start(move || look(&manager, &mut seen)))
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

/// Notes a manager's idle bytes in `seen`. When that is full, it releases as many as were always idle.
fn look<K: Key, S: Strategy, P: Provider>(manager: &PoolManager<K, S, P>, seen: &mut Vec<usize>) {
    let stats = manager.stats_as_seen();
    seen.push(stats.idle.total());
    if seen.len() < LOOKS {
        return;
    }
    let always_idle = seen.drain(..).min().unwrap_or(0);
    let keep = stats.reserved.saturating_sub(always_idle).max(manager.release_threshold());
    if keep < stats.reserved {
        for pool in manager.pools().iter().filter(|pool| may_be_called(pool)) {
            pool.budget().note(pool.trim(keep));
        }
        manager.note("trim", keep);
    }
}
