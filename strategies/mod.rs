//! The strategies that come with the library.
//!
//! | Strategy | Idea | Good for |
//! |---|---|---|
//! | [`Arena`] | best fit with splitting and merging, in memory that grows in place | the smallest footprint; the usual choice |
//! | [`Bucket`] | size classes that each keep a few regions | behaving as Unified Runtime's pool does |
//! | [`Buddy`] | powers of two | sizes that are powers of two |
//! | [`Direct`] | no pooling | debugging, and a baseline |
//! | [`AnyStrategy`] | one of those | a choice for each key, at run time |

#![forbid(unsafe_code)]

mod any;
mod arena;
mod bucket;
mod buddy;
mod common;
mod direct;
#[cfg(test)]
mod driver;

pub use any::{AnyConfig, AnyStrategy};
pub use arena::{Arena, ArenaConfig};
pub use bucket::{Bucket, BucketConfig};
pub use buddy::{Buddy, BuddyConfig};
pub use direct::{Direct, DirectConfig};
