//! The public face: managers, handles, blocks and registries.

mod allocator;
mod block;
mod builder;
mod family;
mod growable;
mod handle;
mod idle;
mod keys;
mod log;
mod log_file;
mod lookup;
mod pool_manager;
mod private;
mod registry;
mod snapshot;
mod sub_pool;

pub use allocator::PoolAllocator;
pub use block::Block;
pub use builder::Builder;
pub use growable::Growable;
pub use handle::SubPoolHandle;
pub use idle::IdleRelease;
pub use lookup::{Lookup, ManagerId};
pub use pool_manager::{Key, PoolManager};
pub use private::{Checkpoint, PrivateConfig, PrivatePool, Restored, Route};
pub use registry::Registry;
pub use snapshot::{Extent, Leak, RegionSnapshot, Report, SubPoolSnapshot};
pub use sub_pool::SubPool;
