//! Stream order: how far each stream has got, and which frees that covers.

mod handle;
mod progress;
mod timeline;

pub use handle::{StreamHandle, StreamId};
pub(crate) use progress::{Progress, Watch};
pub(crate) use timeline::{Event, Listener, Ticket, Tickets, Timeline, keep_latest};
