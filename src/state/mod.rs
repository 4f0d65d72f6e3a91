//! What a sub-pool may do now.
//!
//! Each sub-pool has one [`State`]. Whatever depends on it asks [`State::admit`], which answers from
//! the one table in `table.rs`. No other type keeps a copy of any part of it.

mod cell;
mod table;

pub(crate) use cell::{Permit, Setup, State};
pub(crate) use table::{Life, Operation};
