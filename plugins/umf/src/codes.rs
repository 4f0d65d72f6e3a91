//! UMF's result codes.

use std::ffi::c_uint;
use std::panic::{AssertUnwindSafe, catch_unwind};

use subpool::{Error, ErrorKind};

/// `umf_result_t`.
pub type Code = c_uint;
pub const SUCCESS: Code = 0;
pub const OUT_OF_HOST_MEMORY: Code = 1;
pub const PROVIDER_SPECIFIC: Code = 2;
/// `UMF_RESULT_ERROR_INVALID_ARGUMENT`.
pub const INVALID_ARGUMENT: Code = 3;
pub const INVALID_ALIGNMENT: Code = 4;
/// `UMF_RESULT_ERROR_NOT_SUPPORTED`.
pub const NOT_SUPPORTED: Code = 5;
pub const DEPENDENCY_UNAVAILABLE: Code = 7;
pub const OUT_OF_RESOURCES: Code = 8;
/// `UMF_RESULT_ERROR_INVALID_CTL_PATH`.
pub const INVALID_CTL_PATH: Code = 9;
pub const UNKNOWN: Code = 0x7fff_fffe;

/// The provider's own code if it failed, and else the nearest one.
#[cold]
pub fn code_of(error: Error) -> Code {
    let nearest = match error.kind() {
        ErrorKind::InvalidPointer | ErrorKind::InvalidConfig => INVALID_ARGUMENT,
        ErrorKind::InvalidAlignment => INVALID_ALIGNMENT,
        ErrorKind::InvalidSize | ErrorKind::OutOfMemory | ErrorKind::LimitExceeded => {
            OUT_OF_HOST_MEMORY
        }
        ErrorKind::Unsupported => NOT_SUPPORTED,
        _ => UNKNOWN,
    };
    error.code().map_or(nearest, |code| code as Code)
}

/// Runs the body of a function that UMF calls. No panic leaves it.
#[inline(always)]
pub fn status(call: impl FnOnce() -> Result<(), Code>) -> Code {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or(Err(UNKNOWN)).err().unwrap_or(SUCCESS)
}
