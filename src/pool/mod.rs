//! A sub-pool: its four owners, and the paths between them. One slow path takes a request down
//! through the owners, and one drain takes idle memory the same way.

mod allocate;
mod claim;
mod drain;
mod free;
mod grow;
mod observer;
mod ordered;
mod owners;
mod put_back;
mod request;
mod resize;
mod slow_path;
mod stats;
mod upkeep;

pub(crate) use claim::Scope;
pub(crate) use drain::{Depth, Drain};
pub(crate) use free::drop_block;
pub(crate) use grow::Grower;
pub(crate) use observer::{After, Call, Observer};
pub(crate) use owners::{Blueprint, Pool};
pub(crate) use request::Request;
pub(crate) use slow_path::SlowPath;
pub(crate) use stats::Holdings;
pub use stats::{Idle, Stats};
