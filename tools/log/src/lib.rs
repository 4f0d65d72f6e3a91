//! Reads allocation logs, in the formats and the shapes in which people have them.

#![allow(
    missing_docs,
    reason = "a field or a variant has a comment where its name does not say enough"
)]

mod builder;
mod calls;
mod clock;
mod events;
mod fields;
mod growable;
mod header;
mod lifetimes;
mod opcodes;
mod own;
mod pickle;
mod rows;
mod snapshot;
mod text;

use std::io::{BufRead, Read};

use anyhow::Result;

pub use calls::Stream2;
pub use events::{
    After, Event, Growth, KeyFacts, Kind, Log, ManagerFacts, NO_STREAM, Other, Skipped,
    SnapshotFacts, UNKNOWN_ALIGN,
};
pub use text::check_size;

use rows::Rows;
use text::Text;

/// Reads a log, plain or gzip; of a snapshot, one for each device. An error names the line and the cause.
pub fn read(input: impl Read, stream_2: Option<Stream2>) -> Result<Vec<Log>> {
    let mut input = text::unpack(input)?;
    if pickle::is_pickle(input.fill_buf().map_err(text::damaged)?) {
        return snapshot::read(input);
    }
    let rows = Rows::new(Text::new(input))?;
    Ok(vec![if rows.header.is_of_lifetimes {
        lifetimes::read(rows)?
    } else {
        calls::read(rows, stream_2)?
    }])
}
