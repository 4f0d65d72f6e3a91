//! How a lookup gets hold of a sub-pool's key and tag, with no lock that other threads use.
//!
//! An `Arc` cannot be cloned from a pointer that another thread may be replacing. A label is a
//! reference count that can: it is recycled only as a label, so a reader may reach one that is long
//! gone, and see that it is no longer the current one. Each thread has a label of its own, so the
//! count takes no atomic operation.

use std::any::Any;
use std::num::NonZero;
use std::ops::Deref;
use std::ptr::{self, NonNull, null_mut};
use std::sync::{Arc, Weak};

use super::recycler::Recycler;
use crate::contract::capabilities::{DeviceId, MemoryType};
use crate::sync::atomic::AtomicPtr;
use crate::sync::atomic::Ordering::{AcqRel, Acquire};
use crate::sync::{Guard, Lock, Mutex, kind, scaled, thread};

/// A value of the user's that lookup reports for every block of a manager.
pub type Tag = Arc<dyn Any + Send + Sync>;

/// How many labels a sub-pool has. Beyond that, threads share.
const STRIPES: usize = scaled(32, 2);

/// What a lookup tells about a block's sub-pool.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) key: Arc<dyn Any + Send + Sync>,
    pub(crate) tag: Option<Tag>,
    pub(crate) manager: Weak<dyn Any + Send + Sync>,
    pub(crate) manager_id: NonZero<u64>,
    pub(crate) memory_type: MemoryType,
    pub(crate) device: Option<DeviceId>,
    pub(crate) notes_sizes: bool,
}

/// Owns a registry's labels and label sets. Each one in use keeps it alive.
#[derive(Default)]
pub(crate) struct Labels(Mutex<(Recycler<Label>, Recycler<LabelSet>)>);

#[derive(Default)]
#[repr(align(128))]
struct Label(Lock<Contents, { kind::LEAF }>);

#[derive(Default)]
struct Contents {
    holders: usize,
    /// Set while there are holders.
    identity: Option<(Arc<Identity>, Arc<Labels>)>,
}

/// A hold on a label, which keeps its identity alive.
pub(crate) struct LabelRef {
    label: NonNull<Label>,
    identity: NonNull<Identity>,
}

// SAFETY: it is an `Arc<Identity>` in all but name.
unsafe impl Send for LabelRef {}
// SAFETY: as for `Send`.
unsafe impl Sync for LabelRef {}

impl LabelRef {
    /// Holds `label`, whose lock the caller has taken, if it has an identity.
    #[inline(always)]
    fn hold(label: &Label, mut contents: Guard<'_, Contents>) -> Option<Self> {
        let identity = NonNull::from(&*contents.identity.as_ref()?.0);
        contents.holders += 1;
        Some(Self { label: label.into(), identity })
    }
}

/// Gives up one hold on `label`.
///
/// # Safety
///
/// The caller has that hold.
#[inline(always)]
unsafe fn release(label: NonNull<Label>) {
    /// # Safety
    ///
    /// As for `release`.
    #[cold]
    unsafe fn release_slowly(label: NonNull<Label>) {
        // SAFETY: a held label keeps the recycler that owns it alive.
        let mut contents = unsafe { label.as_ref() }.0.lock();
        contents.holders -= 1;
        if contents.holders == 0 {
            let identity = contents.identity.take();
            drop(contents);
            identity.inspect(|(_, labels)| labels.0.lock().0.put(label));
        }
    }
    // SAFETY: as above.
    let entered =
        unsafe { label.as_ref() }.0.enter_biased().filter(|contents| contents.holders > 1);
    match entered {
        Some(mut contents) => contents.holders -= 1,
        // SAFETY: the caller's promise.
        None => unsafe { release_slowly(label) },
    }
}

impl Deref for LabelRef {
    type Target = Identity;

    #[inline]
    fn deref(&self) -> &Identity {
        // SAFETY: a held label keeps its identity.
        unsafe { self.identity.as_ref() }
    }
}

impl Clone for LabelRef {
    fn clone(&self) -> Self {
        // SAFETY: a held label keeps the recycler that owns it alive.
        let label = unsafe { self.label.as_ref() };
        Self::hold(label, label.0.lock()).expect("a held label has an identity")
    }
}

impl Drop for LabelRef {
    #[inline]
    fn drop(&mut self) {
        if crate::sync::model_is_failing() {
            return;
        }
        // SAFETY: this is a hold.
        unsafe { release(self.label) }
    }
}

/// A hold that a label set has given up.
pub(crate) struct OldLabel(NonNull<Label>);

impl Drop for OldLabel {
    fn drop(&mut self) {
        // SAFETY: this is a hold.
        unsafe { release(self.0) }
    }
}

/// A sub-pool's current labels, each of which it holds once. Span records point here.
pub(crate) struct LabelSet([AtomicPtr<Label>; STRIPES]);

impl Default for LabelSet {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicPtr::new(null_mut())))
    }
}

impl Labels {
    /// Holds the label that `label set` shows now. The label set may have passed to another sub-pool.
    ///
    /// # Safety
    ///
    /// The label set is one of these labels'.
    pub(super) unsafe fn read(&self, label_set: NonNull<LabelSet>) -> Option<LabelRef> {
        // SAFETY: the caller's promise.
        let stripe = unsafe { self.stripe(label_set) };
        loop {
            // SAFETY: `self` owns every label that its label sets have ever shown.
            let label = unsafe { stripe.load(Acquire).as_ref() }?;
            if let Some(held) = hold_if_shown(stripe, label, label.0.lock()) {
                return Some(held);
            }
        }
    }

    /// Like [`Self::read`], but gives up unless that needs no atomic operation.
    ///
    /// # Safety
    ///
    /// The label set is one of these labels'.
    #[inline(always)]
    pub(super) unsafe fn read_at_once(&self, label_set: NonNull<LabelSet>) -> Option<LabelRef> {
        // SAFETY: the caller's promise.
        let stripe = unsafe { self.stripe(label_set) };
        // SAFETY: as in `read`.
        let label = unsafe { stripe.load(Acquire).as_ref() }?;
        hold_if_shown(stripe, label, label.0.enter_biased()?)
    }

    /// # Safety
    ///
    /// The label set is one of these labels'.
    #[inline(always)]
    unsafe fn stripe(&self, label_set: NonNull<LabelSet>) -> &AtomicPtr<Label> {
        // SAFETY: `self` owns the label set.
        &unsafe { label_set.as_ref() }.0[thread::slot() % STRIPES]
    }
}

#[inline(always)]
fn hold_if_shown(
    stripe: &AtomicPtr<Label>,
    label: &Label,
    contents: Guard<'_, Contents>,
) -> Option<LabelRef> {
    ptr::eq(stripe.load(Acquire), label).then(|| LabelRef::hold(label, contents))?
}

/// A sub-pool's ownership of a label set.
pub(crate) struct OwnedLabelSet {
    label_set: NonNull<LabelSet>,
    labels: Arc<Labels>,
}

// SAFETY: a label set is atomics.
unsafe impl Send for OwnedLabelSet {}
// SAFETY: as for `Send`.
unsafe impl Sync for OwnedLabelSet {}

impl OwnedLabelSet {
    pub(super) fn new(labels: Arc<Labels>) -> Self {
        let label_set = labels.0.lock().1.take(Box::default);
        Self { label_set, labels }
    }

    pub(crate) fn as_ptr(&self) -> NonNull<LabelSet> {
        self.label_set
    }

    /// Shows `identity` from now on. Dropping the old labels may run the user's destructors, so
    /// they are returned.
    #[must_use]
    pub(crate) fn show(&self, identity: Identity) -> Vec<OldLabel> {
        let identity = Arc::new(identity);
        self.swap(|| {
            let label = self.labels.0.lock().0.take(Box::default);
            // SAFETY: `self.labels` owns the label.
            *unsafe { label.as_ref() }.0.lock() =
                Contents { holders: 1, identity: Some((identity.clone(), self.labels.clone())) };
            label.as_ptr()
        })
    }

    fn swap(&self, new: impl Fn() -> *mut Label) -> Vec<OldLabel> {
        // SAFETY: `self.labels` owns the label set.
        let stripes = unsafe { self.label_set.as_ref() }.0.iter();
        stripes
            .filter_map(|stripe| NonNull::new(stripe.swap(new(), AcqRel)))
            .map(OldLabel)
            .collect()
    }
}

impl Drop for OwnedLabelSet {
    fn drop(&mut self) {
        let _old = self.swap(null_mut);
        self.labels.0.lock().1.put(self.label_set);
    }
}
