//! From a key to its sub-pool, without a lock.

use std::hash::{BuildHasher, Hash};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use foldhash::fast::FixedState;
use hashbrown::HashTable;

use super::handle::SubPoolHandle;
use crate::error::{Error, ErrorKind};
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::{Condvar, Mutex, Readers, ThreadId, thread_id};

struct Entry<K> {
    hash: u64,
    key: K,
    handle: SubPoolHandle,
}

/// The entry that a reader found last. Calls come in runs with one key, so it is tried first.
struct Found<K>(NonNull<Entry<K>>);

// SAFETY: it is a shared reference to an entry.
unsafe impl<K: Sync> Send for Found<K> {}

/// An open-addressing table that is at most half full. Slots are filled in place, and never
/// become empty again: a removal leaves a [`tombstone`].
struct Slots<K> {
    /// One less than the length, which is a power of two.
    mask: usize,
    slots: Box<[AtomicPtr<Entry<K>>]>,
}

pub(super) struct KeyTable<K> {
    /// What readers see. An old table, or a removed entry, is dropped once `readers` has moved on.
    slots: AtomicPtr<Slots<K>>,
    readers: Readers<Found<K>>,
    writer: Mutex<Writer<K>>,
    mapping_ended: Condvar,
}

struct Writer<K> {
    entries: HashTable<Arc<Entry<K>>>,
    tombstones: usize,
    /// The keys whose mappings are running, and on which threads.
    mapping: Vec<(Arc<K>, ThreadId)>,
}

/// Keys are an adapter's own, and few, so the seed need not be secret.
#[inline]
fn hash_of(key: &impl Hash) -> u64 {
    FixedState::default().hash_one(key)
}

/// What a slot holds in place of a removed entry. No entry has this address.
fn tombstone<K>() -> *mut Entry<K> {
    std::ptr::without_provenance_mut(1)
}

/// The entry that a reader found last, if it is that of `key`.
#[inline(always)]
fn last<'a, K: Eq>(hint: &'a Option<Found<K>>, key: &K) -> Option<&'a Entry<K>> {
    // SAFETY: an entry is dropped only after every hint that could name it is cleared.
    hint.as_ref().map(|found| unsafe { found.0.as_ref() }).filter(|entry| entry.key == *key)
}

impl<K> Slots<K> {
    fn of(entries: &HashTable<Arc<Entry<K>>>) -> *mut Self {
        let len = (4 * entries.len()).next_power_of_two();
        let slots =
            Self { mask: len - 1, slots: (0..len).map(|_| AtomicPtr::new(null_mut())).collect() };
        entries.iter().for_each(|entry| slots.insert(entry));
        Box::into_raw(Box::new(slots))
    }

    #[inline]
    fn slot(&self, probe: usize) -> &AtomicPtr<Entry<K>> {
        // SAFETY: the mask is below the length.
        unsafe { self.slots.get_unchecked(probe & self.mask) }
    }

    fn insert(&self, entry: &Arc<Entry<K>>) {
        self.replace(entry.hash, null_mut(), Arc::as_ptr(entry).cast_mut());
    }

    /// Replaces the first `old` on the way of `hash`, which exists.
    fn replace(&self, hash: u64, old: *mut Entry<K>, new: *mut Entry<K>) {
        let mut probe = hash as usize;
        while self.slot(probe).load(Relaxed) != old {
            probe = probe.wrapping_add(1);
        }
        self.slot(probe).store(new, Release);
    }
}

impl<K: Hash + Eq + Clone> KeyTable<K> {
    pub(super) fn new() -> Self {
        let writer = Writer { entries: HashTable::new(), tombstones: 0, mapping: Vec::new() };
        Self {
            slots: AtomicPtr::new(Slots::of(&writer.entries)),
            readers: Readers::new(),
            writer: Mutex::new(writer),
            mapping_ended: Condvar::default(),
        }
    }

    /// Calls `visit`, which must be brief, with the handle of `key`. May miss one that exists.
    #[inline]
    pub(super) fn peek<T>(
        &self,
        key: &K,
        visit: impl FnOnce(&SubPoolHandle) -> Option<T>,
    ) -> Option<T> {
        let mut hint = self.readers.enter()?;
        let entry = match last(&hint, key) {
            Some(entry) => entry,
            None => self.search(key, &mut hint)?,
        };
        visit(&entry.handle)
    }

    /// Like [`Self::peek`], but misses unless this thread used `key` last, and needs no atomic operation.
    #[inline(always)]
    pub(super) fn peek_at_last<T>(
        &self,
        key: &K,
        visit: impl FnOnce(&SubPoolHandle) -> Option<T>,
    ) -> Option<T> {
        visit(&last(&*self.readers.enter_biased()?, key)?.handle)
    }

    /// Looks in the table, during the read section that `hint` belongs to.
    #[inline(always)]
    fn search<'a>(&self, key: &K, hint: &'a mut Option<Found<K>>) -> Option<&'a Entry<K>> {
        let mut probe = hash_of(key) as usize;
        // SAFETY: nothing that was reachable during a read section is dropped before it ends.
        let slots = unsafe { &*self.slots.load(Acquire) };
        loop {
            let entry = NonNull::new(slots.slot(probe).load(Acquire))?;
            // SAFETY: as above.
            if entry.as_ptr() != tombstone() && unsafe { entry.as_ref() }.key == *key {
                *hint = Some(Found(entry));
                // SAFETY: as above.
                return Some(unsafe { entry.as_ref() });
            }
            probe = probe.wrapping_add(1);
        }
    }

    pub(super) fn get(&self, key: &K) -> Option<SubPoolHandle> {
        self.peek(key, |handle| Some(handle.clone())).or_else(|| {
            let hash = hash_of(key);
            self.writer
                .lock()
                .entries
                .find(hash, |entry| entry.key == *key)
                .map(|entry| entry.handle.clone())
        })
    }

    /// The handle of `key`, from `make` if there is none. That runs with no lock held, and only
    /// callers with the same key wait for it.
    #[inline]
    pub(super) fn get_or_make(
        &self,
        key: &K,
        make: impl FnOnce(&Arc<K>) -> Result<SubPoolHandle, Error>,
    ) -> Result<SubPoolHandle, Error> {
        self.peek(key, |handle| Some(handle.clone())).map_or_else(|| self.make(key, make), Ok)
    }

    #[cold]
    fn make(
        &self,
        key: &K,
        make: impl FnOnce(&Arc<K>) -> Result<SubPoolHandle, Error>,
    ) -> Result<SubPoolHandle, Error> {
        let (hash, key, thread) = (hash_of(key), Arc::new(key.clone()), thread_id());
        let mut writer = self.writer.lock();
        loop {
            if let Some(entry) = writer.entries.find(hash, |entry| entry.key == *key) {
                return Ok(entry.handle.clone());
            }
            match writer.mapping.iter().find(|(other, _)| **other == *key) {
                None => break,
                Some((_, other)) if *other != thread => writer = self.mapping_ended.wait(writer),
                Some(_) => {
                    return Err(Error::new(
                        ErrorKind::InvalidConfig,
                        "the mapping uses the key that it is mapping",
                    ));
                }
            }
        }
        writer.mapping.push((key.clone(), thread));
        drop(writer);

        let _running = Running { table: self, key: &key };
        let handle = make(&key)?;
        self.insert(Arc::new(Entry { hash, key: K::clone(&key), handle: handle.clone() }));
        Ok(handle)
    }

    fn insert(&self, entry: Arc<Entry<K>>) {
        let mut writer = self.writer.lock();
        writer.entries.insert_unique(entry.hash, entry.clone(), |entry| entry.hash);
        // SAFETY: only the holder of the writer's lock replaces the table.
        let slots = unsafe { &*self.slots.load(Acquire) };
        if 2 * (writer.entries.len() + writer.tombstones) <= slots.mask + 1 {
            return slots.insert(&entry);
        }
        let old = self.slots.swap(Slots::of(&writer.entries), AcqRel);
        writer.tombstones = 0;
        drop(writer);
        self.readers.wait_for_all();
        // SAFETY: it came from a box, and every read section that could see it has ended.
        drop(unsafe { Box::from_raw(old) });
    }

    /// Takes out the handle of `key`, if there is one and `admit` lets it go.
    pub(super) fn remove(
        &self,
        key: &K,
        admit: impl FnOnce(&SubPoolHandle) -> Result<(), Error>,
    ) -> Result<Option<SubPoolHandle>, Error> {
        let hash = hash_of(key);
        let mut writer = self.writer.lock();
        let Ok(found) = writer.entries.find_entry(hash, |entry| entry.key == *key) else {
            return Ok(None);
        };
        admit(&found.get().handle)?;
        let (entry, _) = found.remove();
        // SAFETY: as in `insert`.
        let slots = unsafe { &*self.slots.load(Acquire) };
        slots.replace(hash, Arc::as_ptr(&entry).cast_mut(), tombstone());
        writer.tombstones += 1;
        drop(writer);
        self.readers.wait_for_all();
        Ok(Some(entry.handle.clone()))
    }
}

impl<K> Drop for KeyTable<K> {
    fn drop(&mut self) {
        if crate::sync::model_is_failing() {
            return;
        }
        // SAFETY: it came from a box, and no borrow of the table is left.
        drop(unsafe { Box::from_raw(self.slots.load(Acquire)) });
    }
}

/// A key's mapping in progress. However it ends, the next caller may run it.
struct Running<'a, K> {
    table: &'a KeyTable<K>,
    key: &'a Arc<K>,
}

impl<K> Drop for Running<'_, K> {
    fn drop(&mut self) {
        self.table.writer.lock().mapping.retain(|(key, _)| !Arc::ptr_eq(key, self.key));
        self.table.mapping_ended.notify_all();
    }
}
