//! Best fit over extents that split and merge, after jemalloc.

mod config;
mod decay;
mod extents;
mod space;
mod strategy;

pub use config::ArenaConfig;
pub use strategy::Arena;

#[cfg(test)]
mod tests;
