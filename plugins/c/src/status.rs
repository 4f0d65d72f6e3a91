//! Errors, in both directions.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use subpool::{Error, ErrorKind};

use crate::arguments::write_struct;
use crate::stats::Shortage;

/// `SUBPOOL_OK`, or what went wrong. Later versions may add values. From a provider's or a stream's callback,
/// any but `SUBPOOL_OUT_OF_MEMORY` and `SUBPOOL_UNSUPPORTED` is `SUBPOOL_PROVIDER_FAILED`, with that value as the
/// driver's code. Pass a code that may equal one of those two through `subpool_fail`.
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
    from_callback: Option<(Status, Error)>,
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

/// What the callback `name` of a provider or a stream has meant by `status`. It may well have passed on a
/// driver's own code, so only the values that the header gives a meaning there are taken as ours.
pub(crate) fn check(name: &str, status: Status) -> Result<(), Error> {
    let is_ours =
        [SUBPOOL_OUT_OF_MEMORY, SUBPOOL_UNSUPPORTED, SUBPOOL_PROVIDER_FAILED].contains(&status);
    interpret(name, status, is_ours)
}

/// The same for a mapping, which may refuse a key with any status.
pub(crate) fn check_mapping(status: Status) -> Result<(), Error> {
    interpret("mapping", status, KINDS.iter().any(|&(known, _)| known == status))
}

fn interpret(name: &str, status: Status, is_ours: bool) -> Result<(), Error> {
    let said = with_last(|last| last.from_callback.take()).flatten();
    if status == SUBPOOL_OK {
        return Ok(());
    }
    let message = format!("the callback {name} returned {status}");
    Err(match said {
        Some((other, error)) if other == status => error,
        _ if is_ours => Error::new(kind_of(status), message),
        _ => Error::new(ErrorKind::Provider, message).with_code(status.into()),
    })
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

/// What was held at this thread's last failure, if that was for lack of memory. If not, it returns false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_last_shortage(out: *mut Shortage) -> bool {
    let last = with_last(|last| last.error.as_ref()?.shortage().map(Shortage::from)).flatten();
    // SAFETY: the struct is as long as it says.
    last.is_some_and(|shortage| unsafe { write_struct(out, || Ok(shortage)) }.is_ok())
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
    with_last(|last| last.from_callback = Some((status, error)));
    status
}
