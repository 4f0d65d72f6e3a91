//! Sub-pools that are retired while frees are pending.

use std::sync::Arc;

use crate::pool::Pool;
use crate::sync::leave_errand;

/// Whether the sub-pool's provider may be called outside its own user's calls.
pub(super) fn may_be_called(pool: &Pool) -> bool {
    pool.blueprint.capabilities.background_calls() && !pool.budget().is_abandoned()
}

/// Sees to a sub-pool that has been retired, and whose streams nobody may ever ask again.
pub(super) fn adopt(pool: &Arc<Pool>) {
    if !pool.deferred.is_used() || !pool.backing.has_regions() || !may_be_called(pool) {
        return;
    }
    let orphan = Arc::downgrade(pool);
    leave_errand(move || {
        let pool = orphan.upgrade().filter(|pool| may_be_called(pool));
        pool.inspect(|pool| pool.budget().note(pool.maintain())).is_none()
    });
}
