//! Closing a manager, and finding its leaks.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, without_provenance};

use subpool::Error;

use crate::arguments::{required, string};
use crate::key::Key;
use crate::manager::Manager;
use crate::status::{Status, guard};

/// A block that was live when its manager closed. Its strings last until the callback returns.
#[repr(C)]
pub struct Leak {
    struct_size: usize,
    key: Key,
    address: *const c_void,
    size: usize,
    /// Null unless the manager has `SUBPOOL_ORIGINS`, and the block has been given a name.
    name: *const c_char,
    /// The calls that allocated it, on several lines. Null unless the manager has `SUBPOOL_ORIGINS`.
    backtrace: *const c_char,
}

fn close(
    manager: Option<Box<Manager>>,
    visit: impl FnOnce(&[subpool::Leak<Key>]),
) -> Result<(), Error> {
    let report = manager.map(|manager| manager.0.close());
    let (leaks, errors) = report.map(|report| (report.leaks, report.errors)).unwrap_or_default();
    visit(&leaks);
    errors.into_iter().next().map_or(Ok(()), Err)
}

/// Waits for pending frees first, and then ends the handle, even if it returns an error that had no
/// caller so far. `live_blocks` may be null, and is set in any case.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_close(
    manager: Option<Box<Manager>>,
    live_blocks: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| close(manager, |leaks| _ = live_blocks.map(|count| count.write(leaks.len()))))
}

/// The same, and calls `visit`, which may be null, with each block that is still live.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_manager_close_with(
    manager: Option<Box<Manager>>,
    visit: Option<extern "C" fn(user: *mut c_void, leak: &Leak)>,
    user: *mut c_void,
) -> Status {
    let show = |subpool::Leak { key, block, origin, .. }: &subpool::Leak<Key>| {
        let texts = [
            origin.clone().and_then(|it| it.name),
            origin.as_ref().map(|it| it.backtrace.to_string()),
        ];
        let texts = texts.map(|text| CString::new(text?).ok());
        let [name, backtrace] =
            texts.each_ref().map(|text| text.as_ref().map_or(null(), |text| text.as_ptr()));
        let (struct_size, address) = (size_of::<Leak>(), without_provenance(block.address));
        visit.inspect(|visit| {
            visit(
                user,
                &Leak { struct_size, key: *key, address, size: block.size, name, backtrace },
            )
        });
    };
    guard(|| close(manager, |leaks| leaks.iter().for_each(show)))
}

/// Gives a live block a name, which is copied. It does nothing unless the manager has `SUBPOOL_ORIGINS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_manager_name_block(
    manager: Option<&Manager>,
    ptr: *const c_void,
    name: *const c_char,
) -> Status {
    guard(|| {
        // SAFETY: it is a string.
        let name = required(unsafe { string(name) }, "name")?.to_string_lossy();
        required(manager, "manager")?.0.name_block(ptr.cast(), &name)
    })
}
