//! How far streams have been seen to get, for a log.

use std::collections::BTreeMap;

use crate::sync::Mutex;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Progress {
    /// The epoch of the latest fence.
    pub(crate) fenced: u64,
    pub(crate) completed: u64,
    /// Whether each free records a fence.
    pub(crate) is_eager: bool,
}

/// The latest progress of each timeline that has made any since this was last emptied.
pub(crate) type Watch = Mutex<BTreeMap<u64, Progress>>;
