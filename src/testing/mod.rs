//! A simulated device and stream, and the conformance suite. Behind the `testing` feature.

mod conformance;
mod device;
mod faults;
mod invariants;
mod model;
mod simulated;
mod stream;
mod usage;

pub use conformance::{Conformance, StreamConformance};
pub use device::Paging;
pub use faults::{Call, CallKind, Pause};
pub use invariants::check_invariants;
#[cfg(all(loom, target_os = "linux"))]
pub use invariants::hold_as_export;
pub use model::{model, spawn};
pub use simulated::Simulated;
pub use stream::{SimulatedFence, SimulatedStream};
