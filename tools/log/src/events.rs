//! A log, as it is replayed.

use std::time::Duration;

use serde::Serialize;

#[derive(Debug, Default)]
pub struct Log {
    pub events: Vec<Event>,
    /// The events that would free whatever the log leaves live.
    pub ending: Vec<Event>,
    /// How long it lasts, if it has times.
    pub duration: Option<Duration>,
    /// What the events of [`Kind::Other`] stand for.
    pub others: Vec<Other>,
    /// How many of the events allocate or free.
    pub calls: usize,
    pub slots: usize,
    pub streams: usize,
    /// The peak of the requested bytes, and how many events it takes to reach it.
    pub peak_live: usize,
    pub events_to_peak: usize,
    pub skipped: Skipped,
    /// What the reader had to assume, in words.
    pub warnings: Vec<String>,
    /// The manager's settings, if one of ours has written them.
    pub manager: Option<ManagerFacts>,
    /// Where in a PyTorch snapshot it is from.
    pub snapshot: Option<SnapshotFacts>,
}

/// One step. A slot stands for a block while it is live, and is then used again; so does a key for
/// its sub-pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The size that the block was asked for with.
    pub size: usize,
    /// For [`Kind::Other`], an index into [`Log::others`].
    pub slot: u32,
    /// An index, or [`NO_STREAM`].
    pub stream: u32,
    pub line: u32,
    pub key: u16,
    /// The alignment's logarithm, or [`UNKNOWN_ALIGN`].
    pub align: u8,
    pub kind: Kind,
}

pub const NO_STREAM: u32 = u32::MAX;
pub const UNKNOWN_ALIGN: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Allocate,
    Free,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Other {
    /// The event's key gets a sub-pool, or loses it.
    Open(Box<KeyFacts>),
    Close,
    /// The event's request was refused, which has drained the pool.
    Refused,
    /// The free in the next event waits for these.
    After(Vec<After>),
    /// The event's stream has this many fences, and has been seen to complete that many.
    Progress {
        fenced: u64,
        completed: u64,
        is_eager: bool,
    },
    /// The fence with this number has been seen complete.
    Signal(u64),
    Synchronize,
    Retire,
    /// These three have the event's size.
    Trim,
    SetReleaseThreshold,
    SetMaxSize,
    Maintain,
    ResetPeaks,
    /// The time since the log began.
    Clock(Duration),
    /// A call on the growable block with this number.
    Growable(u32, Growth),
}

/// The event's size is the block's capacity, the length of the range, or what was still committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    Reserve,
    /// These two have the range's offset.
    Commit(usize),
    Decommit(usize),
    Unreserve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum After {
    Stream(u32),
    /// A fence's number, and its stream or [`NO_STREAM`].
    Fence(u64, u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ManagerFacts {
    pub max_size: Option<usize>,
    pub headroom: Option<usize>,
    pub cache_limit: Option<usize>,
    pub release_threshold: Option<usize>,
    pub smallest_region: Option<usize>,
    pub device_waits: bool,
    pub may_sleep: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyFacts {
    /// As it is spelled in a limits string.
    pub memory_type: Option<String>,
    pub granularity: Option<usize>,
    pub max_align: Option<usize>,
    pub page_size: Option<usize>,
    pub addresses_per_page: Option<usize>,
    pub pages_per_handle: Option<usize>,
    /// What the device had free, if the manager has a headroom.
    pub free: Option<usize>,
    pub smallest_class: Option<usize>,
    pub largest_pooled: Option<usize>,
    pub is_private: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct SnapshotFacts {
    pub device: usize,
    pub pytorch_peak_reserved: usize,
}

/// Rows that are not replayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Skipped {
    pub failed_allocations: usize,
    /// Allocations and frees of no bytes.
    pub zero_sizes: usize,
    /// Frees of blocks that were allocated before the log began.
    pub unmatched_frees: usize,
    /// Lines that another program has written.
    pub foreign_lines: usize,
}

impl Event {
    /// An event with no stream, key or alignment.
    pub fn at(line: usize) -> Self {
        let line = line as u32;
        Self {
            size: 0,
            slot: 0,
            stream: NO_STREAM,
            line,
            key: 0,
            align: UNKNOWN_ALIGN,
            kind: Kind::Other,
        }
    }
}

impl Log {
    /// What an event's `line` counts.
    pub fn unit(&self) -> &'static str {
        if self.snapshot.is_some() { "trace entry" } else { "line" }
    }
}
