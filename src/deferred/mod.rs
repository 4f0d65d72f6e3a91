//! [`DeferredFrees`] owns the blocks that have been freed, but that a device may still be using.
//!
//! A block waits in the lane of the stream that freed it, which can have it again at once, or is
//! held for a list of fences. A pooled block with a span to itself is the exception: it goes straight
//! back to its heap, to be split and merged, and the heap keeps its range pending.

mod access;
mod held;
mod lane;
mod lanes;
mod owner;

pub(crate) use lane::{Freed, Wanted};
pub(crate) use owner::{DeferredFrees, Reach};

#[cfg(all(test, not(loom)))]
mod tests;
