//! What a registry knows about a pointer.

use std::any::Any;
use std::fmt;
use std::mem::ManuallyDrop;
use std::num::NonZero;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::contract::capabilities::{DeviceId, MemoryType};
use crate::contract::provider::Attachment;
use crate::map::{BlockView, LabelRef, Spanless};

/// Names a manager. No id is ever used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ManagerId(pub(super) NonZero<u64>);

impl ManagerId {
    /// The id as a number. Never zero.
    pub const fn get(self) -> u64 {
        self.0.get()
    }
}

/// A block as it was when [`Registry::lookup`](crate::Registry::lookup) found it.
///
/// To answer a pointer query, for any byte of a block:
///
/// ```
/// # use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
/// # let manager = PoolManager::<&str, Arena, _>::builder(|_| Ok(SubPool::new(Host::new()))).build()?;
/// let block = manager.allocate(&"shared", 1000, 8)?;
/// let found = manager.registry().lookup(block.as_ptr().wrapping_add(999)).unwrap();
/// assert_eq!((found.base(), found.key()), (block.as_non_null(), Some(&"shared")));
/// # Ok::<(), subpool::Error>(())
/// ```
///
/// It keeps the key and the tag alive, but not the block.
#[derive(Clone)]
pub struct Lookup {
    base: NonNull<u8>,
    size: usize,
    region: (NonNull<u8>, usize),
    pub(super) label: LabelRef,
    extras: Rare,
}

/// Dropped by value and out of line, which lets a [`Lookup`] live in registers.
#[derive(Clone)]
struct Rare(ManuallyDrop<Option<Arc<Extras>>>);

impl Rare {
    #[inline(always)]
    fn new(extras: Option<Extras>) -> Self {
        Self(ManuallyDrop::new(extras.map(Arc::new)))
    }
}

impl Drop for Rare {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn let_go(_: Arc<Extras>) {}
        self.0.take().into_iter().for_each(let_go);
    }
}

/// What most blocks do not have, and whose lookups should not pay for.
#[derive(Default)]
struct Extras {
    is_imported: bool,
    requested_size: usize,
    attachment: Option<Attachment>,
}

// SAFETY: nothing is read through the pointers, and the label is `Send` and `Sync`.
unsafe impl Send for Lookup {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lookup {}

impl Lookup {
    /// `None` if the block's record has notes.
    #[inline(always)]
    pub(super) fn plain((view, label): (BlockView, LabelRef)) -> Option<Self> {
        let BlockView { base, size, region, .. } = view;
        (!view.has_notes()).then_some(Self { base, size, region, label, extras: Rare::new(None) })
    }

    pub(super) fn new((view, label): (BlockView, LabelRef)) -> Self {
        let (base, size, region) = (view.base, view.usable_size(), view.region);
        let extras = view.has_notes().then(|| {
            let (requested_size, attachment) = view.notes();
            Extras { is_imported: false, requested_size, attachment }
        });
        Self { base, size, region, label, extras: Rare::new(extras) }
    }

    pub(super) fn spanless((block, label): (Spanless, LabelRef)) -> Self {
        let Spanless { base, size, region, is_imported, .. } = block;
        let extras = Rare::new(Some(Extras { is_imported, ..Extras::default() }));
        Self { base, size, region, label, extras }
    }

    /// Whether the block is another process's. Its key and manager are then those that opened it,
    /// its region is what was mapped for it, and it cannot be freed here.
    #[inline]
    pub fn is_imported(&self) -> bool {
        self.extras.0.as_ref().is_some_and(|extras| extras.is_imported)
    }

    /// The block's first byte.
    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    /// The block's usable size.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// The size that the block was asked for with, if its manager
    /// [keeps that](crate::Builder::requested_sizes).
    #[inline]
    pub fn requested_size(&self) -> Option<usize> {
        Some(self.extras.0.as_ref()?.requested_size)
            .filter(|&size| size > 0 && self.label.notes_sizes)
    }

    /// The provider's [value](crate::Provider::attachment) for the block's region, if that is a `T`.
    #[inline]
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.extras.0.as_ref()?.attachment.as_ref()?.downcast_ref()
    }

    /// How far the block's first byte is from the start of its region.
    #[inline]
    pub fn offset(&self) -> usize {
        self.base.addr().get() - self.region.0.addr().get()
    }

    /// The start of the region, or range of addresses, as the provider gave it.
    #[inline]
    pub fn region_base(&self) -> NonNull<u8> {
        self.region.0
    }

    /// The size of that region or range.
    #[inline]
    pub fn region_size(&self) -> usize {
        self.region.1
    }

    /// The type of the memory.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.label.memory_type
    }

    /// The device that the memory belongs to.
    #[inline]
    pub fn device(&self) -> Option<DeviceId> {
        self.label.device
    }

    /// The key of the block's sub-pool, if the manager's keys are `K`s.
    #[inline]
    pub fn key<K: Any>(&self) -> Option<&K> {
        self.label.key.downcast_ref()
    }

    /// The manager's tag, if it has one and that is a `T`.
    #[inline]
    pub fn tag<T: Any>(&self) -> Option<&T> {
        self.label.tag.as_ref()?.downcast_ref()
    }

    /// The id of the block's manager.
    #[inline]
    pub fn manager_id(&self) -> ManagerId {
        ManagerId(self.label.manager_id)
    }
}

impl fmt::Debug for Lookup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup")
            .field("base", &self.base)
            .field("size", &self.size)
            .field("memory_type", &self.memory_type())
            .field("device", &self.device())
            .field("manager_id", &self.manager_id())
            .finish_non_exhaustive()
    }
}

impl UnwindSafe for Lookup {}
impl RefUnwindSafe for Lookup {}
