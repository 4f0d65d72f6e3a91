//! The table of a sub-pool's page handles, and of the addresses where each belongs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;

use hashbrown::HashMap;

use super::memory::offset_by;
use crate::contract::pages::PageHandle;

/// One address of one handle.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) pages: NonNull<[u8]>,
    /// Ours, which stays the same through sleep.
    id: u64,
    pub(super) is_mapped: bool,
}

// SAFETY: the pointer is only an address with provenance.
unsafe impl Send for Entry {}

#[derive(Clone, Copy)]
pub(super) struct Handle {
    /// The provider's. `None` while it is asleep.
    pub(super) memory: Option<PageHandle>,
    /// How many entries it has: more than one while it moves, and until its old addresses have gone.
    pub(super) entries: usize,
    /// Where its contents are among those that a sleep has saved.
    pub(super) saved_at: Option<usize>,
}

impl Entry {
    pub(super) fn start(&self) -> NonNull<u8> {
        self.pages.cast()
    }

    pub(super) fn addresses(&self) -> Range<usize> {
        addresses(self.pages)
    }
}

pub(super) fn addresses(pages: NonNull<[u8]>) -> Range<usize> {
    pages.addr().get()..pages.addr().get().saturating_add(pages.len())
}

/// Invariant: entries do not overlap, and a handle exists for as long as it has any.
#[derive(Default)]
pub(super) struct Handles {
    by_address: BTreeMap<usize, Entry>,
    by_id: HashMap<u64, Handle>,
    last_id: u64,
}

impl Handles {
    /// Enters a new handle, which is not mapped yet.
    pub(super) fn add(&mut self, pages: NonNull<[u8]>, memory: PageHandle) {
        self.insert(pages, false, Handle { memory: Some(memory), entries: 1, saved_at: None });
    }

    fn insert(&mut self, pages: NonNull<[u8]>, is_mapped: bool, handle: Handle) {
        self.last_id += 1;
        self.by_id.insert(self.last_id, handle);
        self.by_address.insert(pages.addr().get(), Entry { pages, id: self.last_id, is_mapped });
    }

    /// Gives each handle in `from` another entry, at the same distance from `to`.
    pub(super) fn add_copies(&mut self, from: Range<usize>, to: NonNull<u8>) {
        for entry in self.within(from.clone()) {
            let start = offset_by(to, entry.addresses().start - from.start);
            let pages = NonNull::slice_from_raw_parts(start, entry.pages.len());
            self.by_address.insert(start.addr().get(), Entry { pages, is_mapped: false, ..entry });
            self.handle_mut(&entry).entries += 1;
        }
    }

    /// The entries that start in `addresses`, in order.
    pub(super) fn within(&self, addresses: Range<usize>) -> Vec<Entry> {
        self.by_address.range(addresses).map(|(_, entry)| *entry).collect()
    }

    pub(super) fn handle(&self, entry: &Entry) -> Handle {
        self.by_id[&entry.id]
    }

    pub(super) fn handle_mut(&mut self, entry: &Entry) -> &mut Handle {
        self.by_id.get_mut(&entry.id).expect("an entry has a handle")
    }

    pub(super) fn set_mapped(&mut self, entry: &Entry, is_mapped: bool) {
        self.by_address.insert(entry.addresses().start, Entry { is_mapped, ..*entry });
    }

    /// Removes an entry, and its handle if that has no other.
    pub(super) fn remove(&mut self, entry: &Entry) {
        self.by_address.remove(&entry.addresses().start);
        self.handle_mut(entry).entries -= 1;
        if self.handle(entry).entries == 0 {
            self.by_id.remove(&entry.id);
        }
    }

    /// Each handle with all its entries, in the order in which they were made.
    pub(super) fn by_handle(&self) -> Vec<Vec<Entry>> {
        let mut entries = self.within(0..usize::MAX);
        entries.sort_by_key(|entry| entry.id);
        entries.chunk_by(|one, other| one.id == other.id).map(<[Entry]>::to_vec).collect()
    }

    /// For handles that can be cut and joined: makes those in `addresses` as few as can be, and has none
    /// reach beyond.
    pub(super) fn fit_to(&mut self, addresses: Range<usize>) {
        self.cut_at(addresses.start);
        self.cut_at(addresses.end);
        let is_plain = |entry: &Entry| entry.is_mapped && self.handle(entry).saved_at.is_none();
        let joins = |one: &Entry, next: &Entry| {
            one.addresses().end == next.addresses().start && is_plain(one) && is_plain(next)
        };
        let entries = self.within(addresses);
        for run in entries.chunk_by(joins).filter(|run| run.len() > 1).collect::<Vec<_>>() {
            run[1..].iter().for_each(|entry| self.remove(entry));
            self.resize(&run[0], run.iter().map(|entry| entry.pages.len()).sum());
        }
    }

    fn cut_at(&mut self, address: usize) {
        let Some((&start, &entry)) = self.by_address.range(..address).next_back() else { return };
        let before = address - start;
        if before < entry.pages.len() {
            let (handle, rest) = (self.handle(&entry), entry.pages.len() - before);
            let pages = NonNull::slice_from_raw_parts(offset_by(entry.start(), before), rest);
            let saved_at = handle.saved_at.map(|offset| offset + before);
            self.insert(pages, entry.is_mapped, Handle { saved_at, ..handle });
            self.resize(&entry, before);
        }
    }

    fn resize(&mut self, entry: &Entry, size: usize) {
        let pages = NonNull::slice_from_raw_parts(entry.start(), size);
        self.by_address.insert(pages.addr().get(), Entry { pages, ..*entry });
    }
}
