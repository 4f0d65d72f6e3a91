//! What a request that finds no memory is told.

use std::fmt;

/// A request that could not be served, and what its manager held at the time. From
/// [`Error::shortage`](crate::Error::shortage), and for [`on_shortage`](crate::Builder::on_shortage).
///
/// It takes no walk over the keys, so `live` can be too low by as much as
/// [`peak_used`](crate::Stats::peak_used), and `idle` too high by that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The size that was asked for.
    pub size: usize,
    /// The alignment that was asked for.
    pub align: usize,
    /// The maximum size, if that is the limit that was met. If not, the device is full.
    pub max_size: Option<usize>,
    /// The bytes of live blocks.
    pub live: usize,
    /// The bytes that are freed, and that a stream or another process may still be using.
    pub pending: usize,
    /// The bytes that are neither, and could not serve: holes between blocks, and private pools.
    pub idle: usize,
    /// How often the request has been tried again for the shortage callback.
    pub retries: usize,
    /// The [largest hole](crate::Stats::largest_hole) of the request's sub-pool.
    pub largest_hole: usize,
    /// What is in the way.
    pub cause: ShortageCause,
}

/// Why a request has found no memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ShortageCause {
    /// The live blocks leave too little of the maximum size.
    Limit,
    /// The device has too little, beyond any headroom.
    Device,
    /// It would take bytes that are pending.
    Pending,
    /// Enough bytes are idle, but not in one piece that the request may have.
    Fragmentation,
}

impl ShortageCause {
    /// For a request of `size`, with `room` under the maximum size if that is what it has met.
    pub(crate) fn of(size: usize, room: Option<usize>, pending: usize, idle: usize) -> Self {
        let unused = idle.saturating_add(room.unwrap_or(0));
        if pending > 0
            && size <= unused.saturating_add(pending)
            && (size > unused || size <= pending)
        {
            Self::Pending
        } else if idle > 0 && size <= unused {
            Self::Fragmentation
        } else if room.is_some() {
            Self::Limit
        } else {
            Self::Device
        }
    }

    fn advice(self) -> &'static str {
        match self {
            Self::Limit => "the limit: free blocks, or raise the maximum size",
            Self::Device => "the device: free blocks, or memory that others hold on it",
            Self::Pending => "pending frees: synchronise their streams, or wait longer for them",
            Self::Fragmentation => {
                "fragmentation: use pages that move, give lasting blocks a key of their own, or drop private pools"
            }
        }
    }
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { live, pending, idle, largest_hole, .. } = self;
        write!(f, "{live} bytes are live, {pending} pending and {idle} idle, ")?;
        match self.max_size {
            Some(max_size) => write!(f, "under a maximum size of {max_size}")?,
            None => write!(f, "and the provider has no more")?,
        }
        write!(
            f,
            "; the largest hole has {largest_hole} bytes; the cause is {}",
            self.cause.advice()
        )
    }
}
