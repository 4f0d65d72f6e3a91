//! Keeping a block from reuse for as long as another process may have it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::free::pool_of;
use super::state::Pool;
use crate::contract::provider::Provider;
use crate::contract::sharing::{Piece, Sharing};
use crate::error::{Error, ErrorKind};
use crate::map::AddressMap;
use crate::order::{Event, Ticket};

/// While this lives, a block's memory is not reused, released or moved, even once it is freed.
pub(crate) struct Hold {
    pool: Arc<Pool>,
    ticket: Ticket,
    pub(crate) block: Range<usize>,
    region: NonNull<[u8]>,
}

// SAFETY: the pointer is only an address with provenance.
unsafe impl Send for Hold {}
// SAFETY: as for `Send`.
unsafe impl Sync for Hold {}

impl Hold {
    /// # Safety
    ///
    /// If a live block starts at `ptr`, nobody frees it during the call.
    pub(crate) unsafe fn new(map: &AddressMap, ptr: NonNull<u8>) -> Result<Self, Error> {
        let not_live =
            || Error::new(ErrorKind::InvalidPointer, format!("no live block starts at {ptr:p}"));
        let view =
            map.find(ptr.addr().get()).filter(|view| view.base == ptr).ok_or_else(not_live)?;
        let pool = pool_of(view.block.span).pin();
        let mut detours = pool.detours.lock();
        if detours.is_asleep {
            return Err(Error::asleep());
        }
        detours.exports += 1;
        drop(detours);
        let block = ptr.addr().get()..ptr.addr().get() + view.size;
        let region = NonNull::slice_from_raw_parts(view.region.0, view.region.1);
        let hold = Self { pool, ticket: Ticket::for_hold(), block, region };
        let is_marked = hold.pool.deferred.export(&view, hold.ticket.clone());
        if is_marked { Ok(hold) } else { Err(not_live()) }
    }

    /// The piece that has the block's byte at `address`, or the nearest to that.
    pub(crate) fn piece(&self, address: usize) -> Result<Piece, Error> {
        let (base, address) =
            (self.region.cast::<u8>(), address.clamp(self.block.start, self.block.end - 1));
        let at = base.map_addr(|base| base.saturating_add(address - base.get()));
        // SAFETY: the block is in this region, and has its memory for as long as it is held.
        let piece = self.pool.share(|sharing| unsafe { sharing.export(at, self.region) })?;
        let is_sound = piece.addresses.contains(&address) && piece.bytes.len() <= Piece::MAX_BYTES;
        is_sound
            .then_some(piece)
            .ok_or_else(|| Error::new(ErrorKind::Provider, "the provider exported a wrong piece"))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.ticket.timeline.complete(self.ticket.epoch);
        self.pool.detours.lock().exports -= 1;
        self.pool.deferred.order_with_holds();
        self.pool.budget().note(self.pool.take_back_from(&self.ticket.timeline, Event::Retired));
    }
}

impl Pool {
    /// Makes a call into the provider's [`Sharing`].
    pub(crate) fn share<T>(
        &self,
        call: impl FnOnce(&dyn Sharing) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let cannot = || Error::new(ErrorKind::Unsupported, "the provider cannot share its memory");
        self.backing
            .driver
            .call(|provider: &dyn Provider| call(provider.sharing().ok_or_else(cannot)?))
    }
}
