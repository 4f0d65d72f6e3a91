//! Keeping a block from reuse for as long as another process may have it.
//!
//! An export is a ticket that completes when it ends, so an exported block is freed like any pending one.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::contract::provider::Provider;
use crate::contract::sharing::{Piece, Sharing};
use crate::error::{Error, ErrorKind};
use crate::map::AddressMap;
use crate::order::{Event, Ticket};
use crate::pool::{Pool, Scope};
use crate::state::{Operation, Permit};

/// While this lives, a block's memory is not reused, released or moved, even once it is freed.
pub(crate) struct Exported {
    pool: Arc<Pool>,
    ticket: Ticket,
    pub(crate) block: Range<usize>,
    region: NonNull<[u8]>,
    _permit: Permit,
}

// SAFETY: the pointer is only an address with provenance.
unsafe impl Send for Exported {}
// SAFETY: as for `Send`.
unsafe impl Sync for Exported {}

impl Exported {
    /// # Safety
    ///
    /// If a live block starts at `ptr`, nobody frees or resizes it during the call.
    pub(crate) unsafe fn new(map: &AddressMap, ptr: NonNull<u8>) -> Result<Self, Error> {
        let not_live =
            || Error::new(ErrorKind::InvalidPointer, format!("no live block starts at {ptr:p}"));
        // SAFETY: the caller's promise.
        let live = unsafe { Scope { map, manager: None }.live_block(ptr) }.ok_or_else(not_live)?;
        let (pool, view) = (live.pool().pin(), &live.view);
        let exported = Self {
            _permit: pool.state.admit(Operation::Export)?,
            pool,
            ticket: Ticket::by_hand(),
            block: ptr.addr().get()..ptr.addr().get() + view.usable_size(),
            region: NonNull::slice_from_raw_parts(view.region.0, view.region.1),
        };
        let is_guarded = exported.pool.deferred.guard(view, exported.ticket.clone());
        if is_guarded { Ok(exported) } else { Err(not_live()) }
    }

    /// The piece that has the block's byte at `address`, or the nearest to that.
    pub(crate) fn piece(&self, address: usize) -> Result<Piece, Error> {
        let (base, address) =
            (self.region.cast::<u8>(), address.clamp(self.block.start, self.block.end - 1));
        let at = base.map_addr(|base| base.saturating_add(address - base.get()));
        // SAFETY: the block is in this region, and has its memory for as long as it is exported.
        let piece = share(&self.pool, |sharing| unsafe { sharing.export(at, self.region) })?;
        let is_sound = piece.addresses.contains(&address) && piece.bytes.len() <= Piece::MAX_BYTES;
        is_sound
            .then_some(piece)
            .ok_or_else(|| Error::new(ErrorKind::Provider, "the provider exported a wrong piece"))
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        if !self.pool.state.is_inherited() {
            self.ticket.timeline.complete(self.ticket.epoch);
            self.pool.deferred.order_with_holds();
            self.pool
                .budget()
                .note(self.pool.take_back_from(&self.ticket.timeline, Event::Retired));
        }
    }
}

/// Makes a call into the [`Sharing`] of the sub-pool's provider.
pub(crate) fn share<T>(
    pool: &Pool,
    call: impl FnOnce(&dyn Sharing) -> Result<T, Error>,
) -> Result<T, Error> {
    pool.state.check(Operation::Drain)?;
    let cannot = || Error::new(ErrorKind::Unsupported, "the provider cannot share its memory");
    pool.backing.driver.call(|provider: &dyn Provider| call(provider.sharing().ok_or_else(cannot)?))
}
