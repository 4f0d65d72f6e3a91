//! The map itself: its regions, its table and its records.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::label::{LabelRef, Labels, OwnedLabelSet};
use super::record::{BlockRef, BlockView, Claimed, SpanInfo, SpanRef};
use super::spanless::{Spanless, SpanlessBlocks};
use super::store::RecordStore;
use super::table::Table;
use crate::error::{Error, ErrorKind};
use crate::sync::Mutex;

pub(crate) struct AddressMap {
    table: Table,
    pub(crate) records: RecordStore,
    /// The last address of each region, by its first.
    regions: Mutex<BTreeMap<usize, usize>>,
    pub(crate) spanless: SpanlessBlocks,
    labels: Arc<Labels>,
}

fn overlaps(regions: &BTreeMap<usize, usize>, range: RangeInclusive<usize>) -> bool {
    regions.range(..=range.end()).next_back().is_some_and(|(_, last)| last >= range.start())
}

impl AddressMap {
    pub(crate) fn new() -> Arc<Self> {
        let mut map = Arc::<Self>::new_uninit();
        let place = Arc::get_mut(&mut map).expect("it is new").as_mut_ptr();
        // SAFETY: each field is written once, and the pattern below names them all.
        unsafe {
            Table::make_in(&mut *(&raw mut (*place).table).cast());
            (&raw mut (*place).records).write(RecordStore::default());
            (&raw mut (*place).regions).write(Mutex::default());
            (&raw mut (*place).spanless).write(SpanlessBlocks::default());
            (&raw mut (*place).labels).write(Arc::default());
            let Self { table: _, records: _, regions: _, spanless: _, labels: _ } = &*place;
            map.assume_init()
        }
    }

    pub(crate) fn new_label_set(&self) -> OwnedLabelSet {
        OwnedLabelSet::new(self.labels.clone())
    }

    /// Enters a region, unless it overlaps one that is already here.
    pub(crate) fn add_region(&self, base: usize, size: usize) -> Result<(), Error> {
        let refuse = |why| {
            let message = format!("the provider's region of {size} bytes at {base:#x} {why}");
            Err(Error::new(ErrorKind::Provider, message))
        };
        let Some(last) = base.checked_add(size - 1) else {
            return refuse("runs past the last address");
        };
        let mut regions = self.regions.lock();
        if overlaps(&regions, base..=last) {
            return refuse(
                "overlaps another in the registry (a nested pool needs its own registry)",
            );
        }
        regions.insert(base, last);
        Ok(())
    }

    /// Removes a region whose spans are all closed.
    pub(crate) fn remove_region(&self, base: usize) {
        let mut regions = self.regions.lock();
        if let Some(last) = regions.remove(&base) {
            self.table.prune(base..=last, |node| overlaps(&regions, node));
        }
    }

    /// Opens `record` and makes it findable.
    #[inline(always)]
    pub(crate) fn open(&self, record: SpanRef, info: &SpanInfo) {
        record.open(info);
        self.enter(record, info.base.addr().get(), info.span.size);
    }

    /// Makes an open record findable under `size` bytes from `base`.
    #[inline]
    pub(crate) fn enter(&self, record: SpanRef, base: usize, size: usize) {
        self.table.insert(base, size, record);
    }

    /// Claims the live block that starts at `address`, unless it is lent. May miss.
    #[inline(always)]
    pub(crate) fn claim_at_once(
        &self,
        address: usize,
        manager: Option<NonZero<u64>>,
    ) -> Option<BlockRef> {
        self.table.likely(address)?.claim_at_once(address, manager)
    }

    /// The same, lent or not.
    #[inline(always)]
    pub(crate) fn claim_likely(
        &self,
        address: usize,
        manager: Option<NonZero<u64>>,
    ) -> Option<Claimed> {
        self.table.likely(address)?.claim(address, manager)
    }

    /// Claims the live block that starts at `address`.
    #[inline(always)]
    pub(crate) fn claim(&self, address: usize, manager: Option<NonZero<u64>>) -> Option<Claimed> {
        self.claim_likely(address, manager).or_else(|| self.claim_by_probing(address, manager))
    }

    #[inline(never)]
    fn claim_by_probing(&self, address: usize, manager: Option<NonZero<u64>>) -> Option<Claimed> {
        let claim = |span: SpanRef| span.claim(address, manager);
        self.table.by_start(address).and_then(claim).or_else(|| self.table.probe(address, claim))
    }

    /// The live block that contains `address`.
    #[inline(always)]
    pub(crate) fn find(&self, address: usize) -> Option<BlockView> {
        self.read_block(address)
            .filter(BlockView::is_current)
            .or_else(|| self.find_by_probing(address))
    }

    /// What it finds may be out of date.
    #[inline(always)]
    fn read_block(&self, address: usize) -> Option<BlockView> {
        self.table.likely(address)?.read_block(address)
    }

    #[inline(never)]
    fn find_by_probing(&self, address: usize) -> Option<BlockView> {
        self.table.probe(address, |span| span.read_block(address).filter(BlockView::is_current))
    }

    /// The live block that contains `address`, and a hold on its sub-pool's identity. May miss.
    #[inline(always)]
    pub(crate) fn identify_at_once(&self, address: usize) -> Option<(BlockView, LabelRef)> {
        let view = self.read_block(address)?;
        // SAFETY: the records of this map only ever point at the label sets of its labels.
        let label = unsafe { self.labels.read_at_once(view.label_set) }?;
        // A label set outlives its sub-pool's spans, so it was still that sub-pool's.
        view.is_current().then_some((view, label))
    }

    /// The same, but it misses no block that stays live meanwhile.
    pub(crate) fn identify(&self, address: usize) -> Option<(BlockView, LabelRef)> {
        let view = self.find_by_probing(address)?;
        // SAFETY: as in `identify_at_once`.
        let label = unsafe { self.labels.read(view.label_set) }?;
        view.is_current().then_some((view, label))
    }

    /// The block with no span that contains `address`, and a hold on its sub-pool's identity.
    pub(crate) fn identify_spanless(&self, address: usize) -> Option<(Spanless, LabelRef)> {
        self.spanless.identify(address, &self.labels)
    }

    /// The open span that starts at `address`.
    pub(crate) fn span_at(&self, address: usize) -> Option<SpanRef> {
        self.table.probe(address, |span| span.starts_at(address).then_some(span))
    }
}
