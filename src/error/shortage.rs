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
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { live, pending, idle, .. } = self;
        write!(f, "{live} bytes are live, {pending} pending and {idle} idle, ")?;
        match self.max_size {
            Some(max_size) => write!(f, "under a maximum size of {max_size}"),
            None => write!(f, "and the provider has no more"),
        }
    }
}
