//! The order of the locks, and the kinds of those that can be biased. A thread can be inside one
//! lock of each kind by bias at a time.
//!
//! | Under | May be taken |
//! |---|---|
//! | `KEYS`, a reader's slot in the key table | any below |
//! | `CACHE`, a thread's cache | a second cache, if it was made later; mutexes |
//! | a heap, whose lock is never biased | mutexes |
//! | `LEAF`, a sub-pool's lanes, or a label | mutexes |
//!
//! Mutexes guard short lists and a sub-pool's state. No other lock is taken under one, but for a
//! label's under those that guard tags and imported blocks. No provider, stream or destructor of the
//! user's runs under any of them. The one exception is the gate of a sub-pool that may sleep: its
//! provider calls pass it together, and `sleep` and `wake` alone.

pub(crate) const KEYS: usize = 0;
pub(crate) const CACHE: usize = 1;
pub(crate) const LEAF: usize = 2;
pub(super) const COUNT: usize = 3;
