//! The record of a span: what lookup and free read, without a lock.
//!
//! Records are made of atomics, and are recycled only as records of the same capacity, so a stale
//! reference can be followed safely for as long as the address map lives. A generation tells a
//! reader whether what it read belongs together.

mod block;
mod fields;
mod notes;
mod owned;

pub(crate) use block::{BlockRef, BlockView, Claimed};
pub(crate) use fields::{Class, END, Link, SpanInfo, SpanOwner, SpanRef};
pub(crate) use notes::Loan;
pub(super) use owned::OwnedRecord;
