//! The native context, and what every call to the driver needs.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use level_zero_sys::*;

use crate::{Error, ErrorKind};

/// Calls the loader, and turns a failure into an error that names the call.
macro_rules! call {
    ($loader:expr, $function:ident($($argument:expr),* $(,)?)) => {
        super::native::check(stringify!($function), $loader.$function($($argument),*))
    };
}
pub(super) use call;

/// A handle or an address of the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Handle(pub(super) *mut c_void);

// SAFETY: it is never dereferenced, and Level Zero ties nothing to a thread.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl From<NonNull<u8>> for Handle {
    fn from(address: NonNull<u8>) -> Self {
        Self(address.as_ptr().cast())
    }
}

/// A context handle that is valid for as long as this lives.
pub(super) struct Native {
    pub(super) loader: &'static Loader,
    pub(super) context: Handle,
    pub(super) owned: bool,
}

impl Drop for Native {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the context is ours, and whatever uses it keeps this value alive.
            unsafe { self.loader.zeContextDestroy(self.context.0) };
        }
    }
}

pub(super) fn check(function: &str, code: ze_result_t) -> Result<(), Error> {
    let (kind, cause) = match code {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => (ErrorKind::OutOfMemory, "is out of host memory"),
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => (ErrorKind::OutOfMemory, "is out of device memory"),
        ZE_RESULT_ERROR_DEVICE_LOST => (ErrorKind::Provider, "found the device lost"),
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => (ErrorKind::Unsupported, "is not supported"),
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE => (ErrorKind::InvalidSize, "refused the size"),
        _ => (ErrorKind::Provider, "failed"),
    };
    Err(Error::new(kind, format!("{function} {cause}")).with_code(code.into()))
}

pub(super) fn is_device_lost(error: &Error) -> bool {
    error.code() == Some(ZE_RESULT_ERROR_DEVICE_LOST.into())
}

pub(super) fn not_installed(error: LoadError) -> Error {
    let converted = Error::new(ErrorKind::Unsupported, error.to_string());
    match error.code() {
        Some(code) => converted.with_code(code.into()),
        None => converted,
    }
}

/// Gives `make` a place for a new handle or address, and returns what it put there.
pub(super) fn create(
    make: impl FnOnce(*mut *mut c_void) -> Result<(), Error>,
) -> Result<NonNull<u8>, Error> {
    let mut made = ptr::null_mut();
    make(&mut made)?;
    NonNull::new(made.cast())
        .ok_or_else(|| Error::new(ErrorKind::Provider, "the driver succeeded, but returned null"))
}

/// Calls `query` with a count of zero and no array, and then with an array of the length it gave.
pub(super) fn enumerate<T: Clone>(
    blank: T,
    mut query: impl FnMut(*mut u32, *mut T) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    let mut count = 0;
    query(&mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        query(&mut count, items.as_mut_ptr())?;
        items.truncate(count as usize);
    }
    Ok(items)
}

/// The text in one of the driver's fixed-size, zero-terminated fields.
pub(super) fn text(field: &[std::ffi::c_char]) -> String {
    let bytes = field.iter().flat_map(|char| char.to_ne_bytes()).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
}
