//! Sub-pools that are retired while frees are pending.

use std::sync::Arc;

use crate::pool::{Pool, Stats};
use crate::sync::Chore;

/// Whether the background thread may call the sub-pool's provider.
pub(super) fn may_be_called(pool: &Pool) -> bool {
    pool.blueprint.capabilities.background_calls() && !pool.budget().is_abandoned()
}

/// Sees to a sub-pool that has been retired. Nobody may ever ask its streams again, so the background
/// thread does, until its frees have completed and it has gone.
pub(super) fn adopt(pool: &Arc<Pool>) {
    if !pool.deferred.is_used() || !pool.backing.has_regions() || !may_be_called(pool) {
        return;
    }
    let orphan = Arc::downgrade(pool);
    Chore::start(move || {
        let pool = orphan.upgrade().filter(|pool| may_be_called(pool));
        let is_waiting = |stats: Stats| stats.reserved > stats.used;
        if let Some(pool) = pool.as_ref().filter(|pool| is_waiting(pool.stats())) {
            pool.budget().note(pool.maintain());
        }
        pool.is_some()
    });
}
