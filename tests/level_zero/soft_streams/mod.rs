//! Work that really runs later, and virtual memory, on the software driver: the `soft-streams` rig.

mod fences;
mod order;
mod pages;
#[cfg(target_os = "linux")]
mod sharing;
