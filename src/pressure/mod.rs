//! [`Pressure`] is what one request does about a shortage of memory, so that it fails only if it
//! cannot fit. Allocations and wakes both go through it.
//!
//! In this order, it takes a place in the queue, has idle memory released, tries again for as long as
//! other threads are moving memory about, waits for pending frees that could help, and asks the
//! user's callback.

mod recover;
mod room;

pub(crate) use recover::Asker;
pub(crate) use room::Pressure;
