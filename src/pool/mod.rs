//! A sub-pool: its four owners, and the paths between them. One slow path takes a request down
//! through the owners, and one drain takes idle memory the same way.

mod allocate;
mod attempt;
mod drain;
#[cfg(target_os = "linux")]
mod export;
mod free;
mod grow;
mod inspect;
mod layout;
mod observer;
mod ordered;
mod recover;
mod release;
mod request;
mod room;
mod routes;
mod scope;
mod sleep;
mod state;
mod stats;

#[cfg(target_os = "linux")]
pub(crate) use export::Hold;
pub(crate) use free::drop_block;
pub(crate) use layout::Layout;
pub(crate) use observer::{After, Call, Observer};
pub(crate) use request::Request;
pub(crate) use scope::Scope;
pub(crate) use state::Caller;
pub(crate) use state::{Blueprint, Pool};
pub use stats::{Idle, Stats};
