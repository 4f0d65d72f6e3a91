//! The host's own memory.

#[cfg(target_os = "linux")]
mod file;
mod provider;
mod system;

pub use provider::Host;
