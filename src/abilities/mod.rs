//! What a sub-pool can do beyond allocating and freeing, a module each. `Pool` knows none of them.
//!
//! No ability checks for another. Each asks the sub-pool's state for a permit, and the one table there
//! says which can go together.

mod capture;
mod debugging;
#[cfg(target_os = "linux")]
mod export;
mod fixed;
mod growable;
mod lease;
mod private;
mod sleep;

pub(crate) use capture::Capture;
pub use debugging::Origin;
pub(crate) use debugging::{Origins, Sanitizing};
#[cfg(target_os = "linux")]
pub(crate) use export::{Exported, share};
pub(crate) use fixed::Pin;
pub(crate) use growable::GrowableBlock;
pub(crate) use lease::{Caller, Lease, Routing, may_be_called};
pub(crate) use private::{Layout, layouts, private_blueprint, restore};
pub(crate) use sleep::{sleep, wake};
