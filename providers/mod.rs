//! Where memory comes from: the host, a buffer of your own, Level Zero and CUDA.

mod buffer;
#[cfg(feature = "cuda")]
pub mod cuda;
mod free_memory;
#[cfg(unix)]
mod host;
#[cfg(feature = "level-zero")]
pub mod level_zero;
pub mod numa;
mod pointerless;
mod residency;

pub use buffer::Buffer;
#[cfg(feature = "cuda")]
pub use cuda::Cuda;
#[cfg(unix)]
pub use host::Host;
#[cfg(feature = "level-zero")]
pub use level_zero::LevelZero;
pub use pointerless::{Pointerless, RegionFactory};
pub use residency::Residency;
