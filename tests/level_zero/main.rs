//! The Level Zero provider and streams, through the real loader.
//!
//! Tests that need a driver are ignored by default. `scripts/level-zero-rigs test` runs each
//! module on the rigs that suit it.

mod any_device;
mod current;
mod intel;
mod rig;
mod soft;
mod soft_streams;
