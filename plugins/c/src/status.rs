//! Errors, in both directions.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use subpool::{Error, ErrorKind};

/// `SUBPOOL_OK`, or what went wrong. Later versions may add values.
pub type Status = i32;

pub const SUBPOOL_OK: Status = 0;
/// A null pointer, a short struct, or a setting that is out of range.
pub const SUBPOOL_INVALID_ARGUMENT: Status = 1;
pub const SUBPOOL_INVALID_SIZE: Status = 2;
pub const SUBPOOL_INVALID_ALIGNMENT: Status = 3;
/// A foreign, interior or already freed pointer. Nothing has changed.
pub const SUBPOOL_INVALID_POINTER: Status = 4;
/// There is no room under the maximum size.
pub const SUBPOOL_LIMIT_EXCEEDED: Status = 5;
/// The device is full. From a provider, this makes the manager release idle memory and try again.
pub const SUBPOOL_OUT_OF_MEMORY: Status = 6;
pub const SUBPOOL_UNSUPPORTED: Status = 7;
/// A provider, a stream or a fence failed for another reason.
pub const SUBPOOL_PROVIDER_FAILED: Status = 8;
pub const SUBPOOL_IO_FAILED: Status = 9;
pub const SUBPOOL_ASLEEP: Status = 10;
/// The handle of a shared block is stale, cut short or foreign.
pub const SUBPOOL_INVALID_HANDLE: Status = 11;
/// A fault in the library.
pub const SUBPOOL_INTERNAL: Status = 12;

const KINDS: [(Status, ErrorKind); 12] = [
    (SUBPOOL_INVALID_ARGUMENT, ErrorKind::InvalidConfig),
    (SUBPOOL_INVALID_SIZE, ErrorKind::InvalidSize),
    (SUBPOOL_INVALID_ALIGNMENT, ErrorKind::InvalidAlignment),
    (SUBPOOL_INVALID_POINTER, ErrorKind::InvalidPointer),
    (SUBPOOL_LIMIT_EXCEEDED, ErrorKind::LimitExceeded),
    (SUBPOOL_OUT_OF_MEMORY, ErrorKind::OutOfMemory),
    (SUBPOOL_UNSUPPORTED, ErrorKind::Unsupported),
    (SUBPOOL_PROVIDER_FAILED, ErrorKind::Provider),
    (SUBPOOL_IO_FAILED, ErrorKind::Io),
    (SUBPOOL_ASLEEP, ErrorKind::Asleep),
    (SUBPOOL_INVALID_HANDLE, ErrorKind::InvalidHandle),
    (SUBPOOL_INTERNAL, ErrorKind::Strategy),
];

fn kind_of(status: Status) -> ErrorKind {
    KINDS.iter().find(|(other, _)| *other == status).map_or(ErrorKind::Provider, |&(_, kind)| kind)
}

#[derive(Default)]
struct Last {
    error: Option<Error>,
    /// Made when it is asked for.
    message: Option<CString>,
    /// What the callback in progress has said with `subpool_fail`.
    from_callback: Option<Error>,
}

thread_local!(static LAST: RefCell<Last> = RefCell::default());

/// `None` on a thread that is ending.
fn with_last<T>(access: impl FnOnce(&mut Last) -> T) -> Option<T> {
    LAST.try_with(|last| access(&mut last.borrow_mut())).ok()
}

/// Runs the body of a C function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Error>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => SUBPOOL_OK,
        Ok(Err(error)) => report(error),
        Err(_) => report(Error::new(ErrorKind::Strategy, "subpool has panicked")),
    }
}

/// Runs the body of a C function that ends a handle.
pub(crate) fn end<T>(handle: Option<Box<T>>) {
    guard(|| {
        drop(handle);
        Ok(())
    });
}

#[cold]
fn report(error: Error) -> Status {
    let known = KINDS.iter().find(|(_, kind)| *kind == error.kind());
    with_last(|last| (last.error, last.message) = (Some(error), None));
    known.map_or(SUBPOOL_INTERNAL, |&(status, _)| status)
}

/// What the callback `name` has meant by `status`.
pub(crate) fn check(name: &str, status: Status) -> Result<(), Error> {
    if status == SUBPOOL_OK {
        return Ok(());
    }
    let said = with_last(|last| last.from_callback.take()).flatten();
    let unsaid = || Error::new(kind_of(status), format!("the callback {name} returned {status}"));
    Err(said.filter(|error| error.kind() == kind_of(status)).unwrap_or_else(unsaid))
}

/// The cause of this thread's last failure, in words. It lasts until the next.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_last_error() -> *const c_char {
    let message = with_last(|Last { error, message, .. }| {
        let text = error.as_ref()?.to_string().replace('\0', " ");
        Some(message.get_or_insert(CString::new(text).ok()?).as_ptr())
    });
    message.flatten().unwrap_or(c"".as_ptr())
}

/// The driver's own code in this thread's last failure, or zero.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_last_driver_code() -> i64 {
    with_last(|last| last.error.as_ref()?.code()).flatten().unwrap_or(0)
}

/// For a callback: `return subpool_fail(status, code, "why");` gives its failure a driver's code, or
/// zero, and a message, which is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_fail(
    status: Status,
    driver_code: i64,
    message: *const c_char,
) -> Status {
    let message =
        // SAFETY: the message is a string.
        if message.is_null() { c"a callback failed" } else { unsafe { CStr::from_ptr(message) } };
    let error = Error::new(kind_of(status), message.to_string_lossy().into_owned());
    let error = if driver_code == 0 { error } else { error.with_code(driver_code) };
    with_last(|last| last.from_callback = Some(error));
    status
}
