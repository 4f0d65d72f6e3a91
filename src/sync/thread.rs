//! A small number for each thread, and a call when the thread ends.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::barrier::Barrier;
use super::helpers::push_pruning;
use super::kind;
use super::shim::atomic::AtomicUsize;
use super::shim::{global, per_thread, scaled};
use super::thread_key::thread_key;

/// The length of a table indexed by [`slot`]. More threads than this share slots, which is slower
/// but correct: whatever a slot leads to has a lock.
pub(crate) const SLOTS: usize = scaled(1024, 4);

/// Something that a thread must let go of when it ends.
pub(crate) trait ThreadExit: Send + Sync {
    fn on_thread_exit(&self, slot: usize);
}

/// The addresses of the locks that a thread is in by bias, or zeros. Only that thread writes them.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct LockFlags {
    /// One for each kind of lock.
    pub(super) inside: [AtomicUsize; kind::COUNT],
    /// For a section in which no other is entered, so that it is always free.
    pub(super) briefly_inside: AtomicUsize,
    pub(super) barrier: Barrier,
}

/// The flags of threads that have none. No lock is ever biased to them, so the fast paths need no
/// test for them. Loom's atomics cannot be static.
#[cfg(not(loom))]
const NOBODY: *const LockFlags = {
    static NOBODY: LockFlags = LockFlags {
        inside: [const { AtomicUsize::new(1) }; kind::COUNT],
        briefly_inside: AtomicUsize::new(0),
        barrier: Barrier::new(),
    };
    &raw const NOBODY
};
#[cfg(loom)]
const NOBODY: *const LockFlags = std::ptr::null();

struct Numbers {
    issued: usize,
    returned: BinaryHeap<Reverse<usize>>,
}

/// What a thread gives up when it ends.
#[derive(Default)]
struct ThreadState {
    claim: Option<(usize, Arc<LockFlags>)>,
    exits: VecDeque<Weak<dyn ThreadExit>>,
}

global!(fn numbers() -> Mutex<Numbers> = Mutex::new(Numbers { issued: 0, returned: BinaryHeap::new() }));
// The slot and the flags: apart from the state, so that reading them needs no check for a
// destructor that has run, and together, since in a shared library each thread-local costs a call.
per_thread!(static QUICK: (Cell<usize>, Cell<*const LockFlags>) = (Cell::new(0), Cell::new(NOBODY)));
thread_key!(fn with_state() -> RefCell<ThreadState>);

/// This thread's slot: zero before [`claim_slot`], and again once the thread is ending.
#[inline]
pub(crate) fn slot() -> usize {
    let slot = QUICK.try_with(|(slot, _)| slot.get()).unwrap_or(0);
    // SAFETY: it is zero, or comes from `slot_of`.
    unsafe { std::hint::assert_unchecked(slot < SLOTS) };
    slot
}

/// Gives this thread a slot if it has none, and returns it. Zero if the thread is ending.
#[inline]
pub(crate) fn claim_slot() -> usize {
    match slot() {
        0 => claim_new_slot(),
        slot => slot,
    }
}

#[cold]
fn claim_new_slot() -> usize {
    let claimed = with_state(|state| {
        let number = with_numbers(|numbers| match numbers.returned.pop() {
            Some(Reverse(number)) => number,
            None => {
                numbers.issued += 1;
                numbers.issued - 1
            }
        });
        let flags = Arc::<LockFlags>::default();
        set_quick(slot_of(number), Arc::as_ptr(&flags));
        state.borrow_mut().claim = Some((number, flags));
        slot_of(number)
    });
    claimed.unwrap_or(0)
}

/// This thread's lock flags, or nobody's.
///
/// # Safety
///
/// The reference is not used on another thread, or once this one is ending.
#[inline(always)]
pub(super) unsafe fn lock_flags<'a>() -> Option<&'a LockFlags> {
    let flags = QUICK.try_with(|(_, flags)| flags.get()).ok()?;
    // SAFETY: nobody's, or the state's, which resets the pointer before it lets go.
    unsafe { if NOBODY.is_null() { flags.as_ref() } else { Some(&*flags) } }
}

pub(super) fn shared_lock_flags() -> Option<Arc<LockFlags>> {
    with_state(|state| state.borrow().claim.as_ref().map(|(_, flags)| flags.clone()))?
}

/// Has `exit` called when this thread, which has a slot, ends.
pub(crate) fn on_exit(exit: Weak<dyn ThreadExit>) {
    with_state(|state| {
        push_pruning(&mut state.borrow_mut().exits, exit, |other| other.strong_count() > 0);
    });
}

fn set_quick(slot: usize, flags: *const LockFlags) {
    // Loom destroys a thread's locals all at once.
    let _ = QUICK.try_with(|quick| (quick.0.set(slot), quick.1.set(flags)));
}

fn slot_of(number: usize) -> usize {
    1 + number % (SLOTS - 1)
}

fn with_numbers<R>(update: impl FnOnce(&mut Numbers) -> R) -> R {
    numbers(|numbers| update(&mut numbers.lock().unwrap_or_else(PoisonError::into_inner)))
}

impl Drop for ThreadState {
    fn drop(&mut self) {
        if super::shim::model_is_failing() {
            return;
        }
        let Some((number, _)) = self.claim else { return };
        set_quick(0, NOBODY);
        for exit in self.exits.drain(..).filter_map(|weak| weak.upgrade()) {
            exit.on_thread_exit(slot_of(number));
        }
        with_numbers(|numbers| numbers.returned.push(Reverse(number)));
    }
}
