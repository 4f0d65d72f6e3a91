//! The right to allocate from a sub-pool, and the routes that send some of its callers elsewhere.

use std::sync::Arc;

use crate::error::Error;
use crate::map::BlockRef;
use crate::pool::{Pool, Request, SlowPath};
use crate::state::{Operation, Permit};
use crate::sync::{Mutex, ThreadId, leave_errand, model_is_failing, thread_id};

/// Who makes a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Stream(u64),
    Thread(ThreadId),
}

/// What all handles of a sub-pool share. The sub-pool is retired when this goes.
pub(crate) struct Lease {
    pub(crate) pool: Arc<Pool>,
    /// Where each of these callers gets its blocks from, the latest last.
    routes: Mutex<Vec<(Caller, Arc<Lease>)>>,
}

impl Lease {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
        Self { pool, routes: Mutex::default() }
    }

    /// Serves a request that this sub-pool's fast paths have declined, here or at the end of its route.
    #[cold]
    pub(crate) fn allocate_slowly(&self, request: Request<'_>) -> Result<BlockRef, Error> {
        let Some(target) = self.target_of(&request) else {
            return SlowPath { pool: &self.pool, request }.allocate();
        };
        let ready = target.pool.allocate_ready(request.size, request.align, request.timeline())?;
        ready.map_or_else(|| target.allocate_slowly(request), Ok)
    }

    /// Serves a request only if that takes no more memory, and moves no page.
    #[inline]
    pub(crate) fn reuse(&self, request: Request<'_>) -> Result<Option<BlockRef>, Error> {
        let ready = self.pool.allocate_ready(request.size, request.align, request.timeline())?;
        ready.map_or_else(|| self.reuse_slowly(request), |block| Ok(Some(block)))
    }

    #[cold]
    fn reuse_slowly(&self, request: Request<'_>) -> Result<Option<BlockRef>, Error> {
        match self.target_of(&request) {
            Some(target) => target.reuse(request),
            None => SlowPath { pool: &self.pool, request }.reuse(),
        }
    }

    /// A stream's route comes before its thread's.
    #[inline]
    fn target_of(&self, request: &Request<'_>) -> Option<Arc<Self>> {
        if !self.pool.state.has_routes() || self.pool.state.is_inherited() {
            return None;
        }
        let stream = request.stream.map(|stream| Caller::Stream(stream.id));
        let (callers, routes) = ([stream, Some(Caller::Thread(thread_id()))], self.routes.lock());
        let route_of = |caller| routes.iter().rfind(|route| route.0 == caller);
        callers.into_iter().flatten().find_map(route_of).map(|(_, target)| target.clone())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if model_is_failing() {
            return std::mem::forget(self.pool.clone());
        }
        self.pool.end();
        finish_later(&self.pool);
    }
}

/// Whether the sub-pool's provider may be called outside its own user's calls.
pub(crate) fn may_be_called(pool: &Pool) -> bool {
    pool.blueprint.capabilities.background_calls() && !pool.budget().is_abandoned()
}

/// Sees to the pending frees of a retired sub-pool, whose streams nobody may ever ask again.
fn finish_later(pool: &Arc<Pool>) {
    if !pool.deferred.is_used() || !pool.backing.has_regions() || !may_be_called(pool) {
        return;
    }
    let retired = Arc::downgrade(pool);
    leave_errand(move || {
        let pool = retired.upgrade().filter(|pool| may_be_called(pool));
        pool.inspect(|pool| pool.budget().note(pool.maintain())).is_none()
    });
}

/// Sends one caller from one sub-pool to another, until it is dropped.
pub(crate) struct Routing {
    from: Arc<Lease>,
    caller: Caller,
    to: Arc<Lease>,
    _permit: Permit,
}

impl Routing {
    pub(crate) fn begin(from: &Arc<Lease>, caller: Caller, to: &Arc<Lease>) -> Result<Self, Error> {
        let _permit = from.pool.state.admit(Operation::Route)?;
        from.routes.lock().push((caller, to.clone()));
        Ok(Self { from: from.clone(), caller, to: to.clone(), _permit })
    }
}

impl Drop for Routing {
    fn drop(&mut self) {
        if model_is_failing() || self.from.pool.state.is_inherited() {
            return;
        }
        let routes = &mut self.from.routes.lock();
        let is_it = |(caller, to): &(_, _)| *caller == self.caller && Arc::ptr_eq(to, &self.to);
        let position = routes.iter().rposition(is_it);
        routes.remove(position.expect("the route was added"));
    }
}
