//! Host, device and shared memory from Level Zero, and its immediate command lists as streams.
//!
//! A [`Context`] is opened, or borrowed from an adapter. It makes a [`LevelZero`] provider for each
//! type of memory on each [`Device`], and [`LevelZeroStream`]s run on it.
//!
//! ```no_run
//! use subpool::MemoryType;
//! use subpool::providers::Residency;
//! use subpool::providers::level_zero::{Context, LevelZeroStream};
//!
//! let context = Context::open()?;
//! let device = context.devices()[0].id();
//! let provider = context.provider(MemoryType::Device, Some(device))?;
//! let provider = provider.with_residency(Residency::Own);
//! let stream = LevelZeroStream::new(&context, device)?;
//! # Ok::<(), subpool::Error>(())
//! ```

// From the bottom up: `native` and `device`; `regions`, `pages`, `residency`, `events` and `queue`,
// which each wrap one part of the driver; `context`, which owns them; `provider`, `sharing` and
// `stream`.
mod context;
mod device;
mod events;
mod native;
mod pages;
mod provider;
mod queue;
mod regions;
mod residency;
#[cfg(target_os = "linux")]
mod sharing;
mod stream;

pub use context::Context;
pub use device::Device;
pub use provider::LevelZero;
pub use regions::FreePolicy;
pub use stream::LevelZeroStream;

static_assertions::assert_impl_all!(Context: Clone, Send, Sync);
static_assertions::assert_impl_all!(Device: Send, Sync);
static_assertions::assert_impl_all!(LevelZero: Clone, Send, Sync);
static_assertions::assert_impl_all!(LevelZeroStream: Send, Sync);
