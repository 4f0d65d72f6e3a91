//! The traits that users implement, and the values that pass through them.

pub(crate) mod capabilities;
pub(crate) mod copying;
pub(crate) mod pages;
pub(crate) mod provider;
pub(crate) mod reclaim;
pub(crate) mod sanitizer;
#[cfg(target_os = "linux")]
pub(crate) mod sharing;
mod sizes;
pub(crate) mod span;
pub(crate) mod strategy;
pub(crate) mod stream;

pub use sizes::PAGE;
pub(crate) use sizes::{MAX_ALIGN, MAX_SIZE, is_valid_align};
