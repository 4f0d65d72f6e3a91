//! Recycling of span records.

use super::record::{OwnedRecord, SpanRef};
use crate::sync::Mutex;

/// There is one shelf for each power of two of blocks.
const SHELVES: usize = 16;

#[inline]
fn shelf_for(blocks: usize) -> usize {
    blocks.next_power_of_two().trailing_zeros() as usize
}

/// Owns every record that a registry has ever needed at once.
#[derive(Default)]
pub(crate) struct RecordStore(Mutex<Stock>);

#[derive(Default)]
struct Stock {
    all: Vec<OwnedRecord>,
    /// Linked through `slab.next`, so that no free has a long list to copy.
    closed: [Option<SpanRef>; SHELVES],
}

impl RecordStore {
    /// A closed record with room for `blocks`.
    pub(crate) fn take(&self, blocks: usize) -> SpanRef {
        let mut stock = self.0.lock();
        let top = &mut stock.closed[shelf_for(blocks)];
        top.inspect(|record| *top = record.slab.next.get()).unwrap_or_else(|| {
            let record = OwnedRecord::new(blocks.next_power_of_two());
            let span = record.get();
            stock.all.push(record);
            span
        })
    }

    pub(crate) fn put(&self, record: SpanRef) {
        let top = &mut self.0.lock().closed[shelf_for(record.capacity())];
        record.slab.next.set(top.replace(record));
    }
}

/// A heap's own few closed records, which it takes and puts without the store's lock.
#[derive(Default)]
pub(crate) struct LocalRecords([Vec<SpanRef>; SHELVES]);

impl LocalRecords {
    const PER_SHELF: usize = 256;

    #[inline]
    pub(crate) fn take(&mut self, blocks: usize, store: &RecordStore) -> SpanRef {
        self.0[shelf_for(blocks)].pop().unwrap_or_else(|| store.take(blocks))
    }

    #[inline]
    pub(crate) fn put(&mut self, record: SpanRef, store: &RecordStore) {
        let shelf = &mut self.0[shelf_for(record.capacity())];
        if shelf.len() < Self::PER_SHELF { shelf.push(record) } else { store.put(record) }
    }

    pub(crate) fn empty_into(&mut self, store: &RecordStore) {
        self.0.iter_mut().flat_map(|shelf| shelf.drain(..)).for_each(|record| store.put(record));
    }
}
