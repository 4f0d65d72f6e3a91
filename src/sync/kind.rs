//! The kinds of biased lock, in the order in which they are taken. A thread can be inside one of
//! each kind by bias at a time.
//!
//! | Under | May be taken |
//! |---|---|
//! | `KEYS`, a reader's slot in the key table | any below |
//! | `CACHE`, a thread's cache | a second cache, if it was made later; mutexes |
//! | `HEAP`, a heap | mutexes |
//! | `LEAF`, a sub-pool's lanes, or a label | mutexes |
//!
//! Mutexes guard short lists, and no biased lock is taken under one, but for a label's under those
//! that guard tags and imported blocks. No provider, stream or destructor of the user's runs under any of them.
//! The one exception is the gate of a sub-pool that may sleep: its provider calls pass it together,
//! and `sleep` and `wake` alone.

pub(crate) const KEYS: usize = 0;
pub(crate) const CACHE: usize = 1;
pub(crate) const HEAP: usize = 2;
pub(crate) const LEAF: usize = 3;
pub(super) const COUNT: usize = 4;
