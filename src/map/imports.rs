//! Blocks of other processes. They have no spans here, and may share a page, so lookup searches for
//! them once the table has no answer.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use super::label::{LabelRef, LabelSet, Labels};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Release};

#[derive(Clone, Copy)]
pub(crate) struct ImportedBlock {
    pub(crate) base: NonNull<u8>,
    pub(crate) size: usize,
    pub(crate) region: (NonNull<u8>, usize),
    /// That of the sub-pool that opened it, which lives while the block is here.
    pub(crate) label_set: NonNull<LabelSet>,
}

// SAFETY: nothing is read through the pointers but the label set, which is `Sync`.
unsafe impl Send for ImportedBlock {}

#[derive(Default)]
pub(crate) struct Imports {
    /// By address, each with how often it is open.
    blocks: Mutex<BTreeMap<usize, (ImportedBlock, usize)>>,
    is_used: AtomicBool,
}

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
impl Imports {
    pub(crate) fn add(&self, block: ImportedBlock) {
        self.is_used.store(true, Release);
        self.blocks.lock().entry(block.base.addr().get()).or_insert((block, 0)).1 += 1;
    }

    pub(crate) fn remove(&self, base: usize) {
        let mut blocks = self.blocks.lock();
        blocks.entry(base).and_modify(|(_, count)| *count -= 1);
        if blocks.get(&base).is_some_and(|(_, count)| *count == 0) {
            blocks.remove(&base);
        }
    }

    pub(super) fn identify(
        &self,
        address: usize,
        labels: &Labels,
    ) -> Option<(ImportedBlock, LabelRef)> {
        let blocks = self.is_used.load(Acquire).then(|| self.blocks.lock())?;
        let (start, &(block, _)) = blocks.range(..=address).next_back()?;
        // SAFETY: the label set is one of these labels'.
        let label =
            (address - start < block.size).then(|| unsafe { labels.read(block.label_set) })??;
        Some((block, label))
    }
}
