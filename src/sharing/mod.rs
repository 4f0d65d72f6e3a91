//! Sharing blocks between processes of one user, on Linux.
//!
//! An [`Exporter`] turns a block into a few plain bytes, which can reach another process in any way.
//! There an [`Importer`] opens them. The descriptors follow over a Unix socket, which needs no
//! permission to trace. The exporter's pool does not reuse, release or move the memory until the
//! [`Export`] is dropped and every importer has closed the block, or has ended.
//!
//! An importer gets whole pages or a whole region, so it can reach the block's neighbours too. On the
//! host it can reach all of the provider's memory, and on Level Zero any pool of the driver's that the
//! region lies in.
//!
//! ```
//! use subpool::sharing::{Exporter, Importer};
//! use subpool::{PoolManager, SubPool, providers::Host, strategies::Arena};
//!
//! let manager = || {
//!     PoolManager::<(), Arena, _>::builder(|()| Ok(SubPool::new(Host::new().with_shared_pages(true)))).build()
//! };
//! let (ours, exporter) = (manager()?, Exporter::new()?);
//! let block = ours.allocate(&(), 100, 8)?;
//! unsafe { block.as_ptr().write(7) };
//! let export = unsafe { exporter.export(ours.registry(), block.as_non_null())? };
//!
//! // Usually in another process.
//! let imported = Importer::new(manager()?.sub_pool(&())?).open(export.as_bytes())?;
//! assert_eq!(unsafe { imported.as_ptr().read() }, 7);
//! # Ok::<(), subpool::Error>(())
//! ```

mod exporter;
mod handle;
mod importer;
mod wire;

pub use exporter::{Export, Exporter};
pub use importer::{Imported, Importer};

pub use crate::contract::sharing::{Piece, Sharing};

static_assertions::assert_impl_all!(Exporter: Send, Sync);
static_assertions::assert_impl_all!(Export: Send, Sync);
static_assertions::assert_impl_all!(Importer: Send, Sync, Clone);
static_assertions::assert_impl_all!(Imported: Send, Sync);
