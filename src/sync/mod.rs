//! Synchronisation primitives, and the one place that knows about loom.
//!
//! Everything concurrent imports its atomics and locks from here, so `--cfg loom` checks the code
//! that ships. `Arc` stays the standard one, because loom's has no `Weak`.

mod background;
mod barrier;
mod deadline;
mod errands;
mod helpers;
pub(crate) mod kind;
mod lock;
mod mutex;
mod once;
pub(crate) mod process;
mod readers;
mod shim;
pub(crate) mod thread;
mod thread_key;

pub(crate) use background::Chore;
pub(crate) use deadline::{Deadline, wait_until};
pub(crate) use errands::{leave_errand, run_errands};
pub(crate) use helpers::{Padded, boxed_array, lock_std, push_pruning, unique_id};
pub(crate) use lock::{Guard, Lock, SpinLock};
pub(crate) use mutex::{Condvar, Gate, Mutex};
pub(crate) use once::OnceBox;
pub(crate) use readers::Readers;
pub(crate) use shim::{ThreadId, atomic, model_is_failing, scaled, thread_id};
