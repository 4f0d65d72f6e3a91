//! Changing the size of a live block without moving it.

use super::claim::LiveBlock;
use super::drain::Drain;
use crate::contract::PAGE;
use crate::heaps::Heaps;
use crate::state::Operation;

impl LiveBlock<'_> {
    /// Makes the block at least `size` bytes long, if it has a span to itself and its strategy can. It
    /// may shrink.
    pub(crate) fn resize(&self, size: usize) -> bool {
        let (pool, record) = (self.pool(), self.view.block.span);
        let has_own_span = !record.is_slab() && !Heaps::is_unpooled(record);
        // A log has no row for it.
        let is_free_to = !self.view.is_lent() && !pool.state.is_observed();
        let may_grow = has_own_span && is_free_to && size < pool.span_sizes.end;
        let Some(Ok(_permit)) = may_grow.then(|| pool.state.admit(Operation::Grow)) else {
            return false;
        };
        let (heap, mut drain) = (pool.heaps.at(record.heap()), Drain::new(pool));
        let Some(mut mapping) = heap.begin_resize(record, size.max(1).next_multiple_of(PAGE))
        else {
            return false;
        };
        drain.note_change();
        let mapped =
            pool.backing.fill(&mut mapping, None).and_then(|()| pool.backing.map(&mut mapping));
        if mapped.is_ok() {
            drain.release_named(heap.end_resize(record, mapping));
        } else {
            drain.release_named(heap.abort_resize(record, mapping));
        }
        mapped.is_ok()
    }

    /// Notes the size that is now asked for, if lookups give that.
    pub(crate) fn note_size(&self, size: usize) {
        if self.pool().budget().settings.requested_sizes {
            self.view.block.note_size(size);
        }
    }
}
