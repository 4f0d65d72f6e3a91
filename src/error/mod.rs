//! The library's one error type.

mod failure;
mod shortage;

pub(crate) use failure::contain;
pub use failure::{Error, ErrorKind};
pub use shortage::{Shortage, ShortageCause};
