//! Sending callers to private pools, and keeping a graph's capture safe.

use std::sync::Arc;

use super::request::Request;
use super::state::{Caller, Pool};
use crate::backing::Rivals;
use crate::error::Error;
use crate::order::Timeline;
use crate::sync::thread_id;

impl Pool {
    /// The private pool that is to serve `request`, if there is one, or why nothing can.
    #[cold]
    pub(super) fn detour(&self, request: &Request<'_>) -> Result<Option<Arc<Self>>, Error> {
        let stream = request.stream.map(|stream| Caller::Stream(stream.id));
        let (callers, detours) = ([stream, Some(Caller::Thread(thread_id()))], self.detours.lock());
        let route = |caller| detours.routes.iter().rfind(|route| route.0 == caller);
        if let Some((_, private)) = callers.into_iter().flatten().find_map(route) {
            return Ok(Some(private.clone()));
        }
        if detours.is_asleep {
            return Err(Error::asleep());
        }
        Ok(None)
    }

    pub(crate) fn add_route(&self, caller: Caller, private: Arc<Self>) {
        self.detours.lock().routes.push((caller, private));
        self.begin_detour();
    }

    /// Removes one that was added. The caller has an `Arc` of the private pool.
    pub(crate) fn remove_route(&self, caller: Caller, private: &Self) {
        let routes = &mut self.detours.lock().routes;
        let position = routes
            .iter()
            .rposition(|(other, pool)| *other == caller && std::ptr::eq(&**pool, private));
        routes.remove(position.expect("the route was added"));
        self.end_detour();
    }

    /// Until [`Self::end_capture`], nothing calls `stream`, and no sub-pool of this manager or on
    /// this device frees a region.
    pub(crate) fn begin_capture(&self, stream: &Timeline) -> Result<(), Error> {
        stream.begin_capture()?;
        let mut deadline = self.budget().deadline_for_threads();
        for rivals in [Rivals::OfManager, Rivals::OnDevice] {
            self.backing.group(rivals).begin_capture(&mut deadline);
        }
        Ok(())
    }

    pub(crate) fn end_capture(&self, stream: &Timeline) {
        stream.end_capture();
        let put_off = [Rivals::OfManager, Rivals::OnDevice]
            .map(|rivals| self.backing.group(rivals).end_capture());
        for pool in
            put_off.into_iter().flatten().filter_map(|member| member.downcast::<Self>().ok())
        {
            let busy = pool.backing.busy();
            pool.budget().note(pool.end_release(pool.backing.release_leftovers(true, false)));
            busy.announce();
        }
    }
}
