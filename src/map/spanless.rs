//! Blocks that have no span: growable ones, and those of other processes. Lookup searches for them once
//! the table has no answer.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use super::label::{LabelRef, LabelSet, Labels};
use crate::sync::Mutex;
use crate::sync::atomic::AtomicBool;
use crate::sync::atomic::Ordering::{Acquire, Release};

#[derive(Clone, Copy)]
pub(crate) struct Spanless {
    pub(crate) base: NonNull<u8>,
    pub(crate) size: usize,
    pub(crate) region: (NonNull<u8>, usize),
    /// That of the sub-pool that made or opened it, which lives while the block is here.
    pub(crate) label_set: NonNull<LabelSet>,
    pub(crate) is_imported: bool,
}

// SAFETY: nothing is read through the pointers but the label set, which is `Sync`.
unsafe impl Send for Spanless {}

#[derive(Default)]
pub(crate) struct SpanlessBlocks {
    /// By address, each with how often it is open.
    blocks: Mutex<BTreeMap<usize, (Spanless, usize)>>,
    is_used: AtomicBool,
}

impl SpanlessBlocks {
    pub(crate) fn add(&self, block: Spanless) {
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

    pub(super) fn identify(&self, address: usize, labels: &Labels) -> Option<(Spanless, LabelRef)> {
        let blocks = self.is_used.load(Acquire).then(|| self.blocks.lock())?;
        let (start, &(block, _)) = blocks.range(..=address).next_back()?;
        // SAFETY: the label set is one of these labels'.
        let label =
            (address - start < block.size).then(|| unsafe { labels.read(block.label_set) })??;
        Some((block, label))
    }
}
