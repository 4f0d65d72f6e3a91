//! Device, pinned host and managed memory from the CUDA driver, and its streams.
//!
//! The driver is opened at run time, so no toolkit is needed to build. Every call makes its own
//! [`Context`] current, and leaves the caller's as it was.
//!
//! ```no_run
//! use subpool::providers::cuda::{Context, CudaStream};
//! use subpool::{MemoryType, PoolManager, StreamHandle, SubPool, strategies::Arena};
//!
//! let context = Context::primary(0)?;
//! let stream = StreamHandle::register(CudaStream::new(&context)?);
//! let manager = PoolManager::<MemoryType, Arena, _>::builder(move |&memory_type| {
//!     Ok(SubPool::new(context.provider(memory_type)))
//! })
//! .build()?;
//!
//! let ptr = manager.allocate_async(&MemoryType::Device, 1 << 20, 256, &stream)?;
//! // SAFETY: the block is ours, and all work on it is on this stream.
//! unsafe { manager.free_async(ptr, &stream)? };
//! # Ok::<(), subpool::Error>(())
//! ```

mod context;
mod device;
mod driver;
#[cfg(target_os = "linux")]
mod nvtx;
mod pages;
mod peers;
mod provider;
#[cfg(target_os = "linux")]
mod registered;
#[cfg(target_os = "linux")]
mod sharing;
mod stream;

pub use context::Context;
pub use provider::Cuda;
pub use stream::CudaStream;

static_assertions::assert_impl_all!(Context: Clone, Send, Sync);
static_assertions::assert_impl_all!(Cuda: Clone, Send, Sync);
static_assertions::assert_impl_all!(CudaStream: Send, Sync);
