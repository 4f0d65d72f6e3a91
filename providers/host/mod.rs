//! The host's own memory.

#[cfg(target_os = "linux")]
mod file;
mod provider;
#[cfg(target_os = "linux")]
mod sharing;
mod system;

pub use provider::Host;
