//! Sharing blocks between processes.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::PoisonError;

use subpool::sharing::{Exporter, Imported};

use crate::arguments::{create, required, slice};
use crate::context::Context;
use crate::pool::Pool;
use crate::status::{Status, end, guard};

/// A block that other processes of the same user can open. They can reach its neighbours too.
pub struct Export(subpool::sharing::Export);

/// Another process's block.
pub struct Import(Imported);

/// Exports the block that starts at `ptr`. It can be freed as usual: its memory is then kept until the
/// export has ended, and every importer has closed it or ended. A context's first export starts a thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_export_begin(
    context: Option<&Context>,
    ptr: *mut c_void,
    out: Option<&mut MaybeUninit<Box<Export>>>,
) -> Status {
    let export = || {
        let (context, ptr) =
            (required(context, "context")?, required(NonNull::new(ptr.cast()), "ptr")?);
        let mut slot = context.exporter.lock().unwrap_or_else(PoisonError::into_inner);
        let exporter = slot.take().map_or_else(Exporter::new, Ok)?;
        // SAFETY: the block is the caller's.
        unsafe { slot.insert(exporter).export(&context.registry, ptr) }.map(Export)
    };
    guard(|| create(out, export))
}

/// Gives the plain bytes to send to another process. They last as long as the export.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_export_handle(
    exported: Option<&Export>,
    bytes: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> Status {
    guard(|| {
        let (handle, size) =
            (required(exported, "exported")?.0.as_bytes(), required(size, "size")?);
        required(bytes, "bytes")?.write(handle.as_ptr().cast());
        size.write(handle.len());
        Ok(())
    })
}

/// Makes the handle stale. Those who have opened the block keep it.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_export_end(exported: Option<Box<Export>>) {
    end(exported);
}

/// Opens another process's block, through the provider of `pool`. `subpool_lookup` gives its size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn subpool_import_open(
    pool: Option<&Pool>,
    bytes: *const c_void,
    size: usize,
    ptr: Option<&mut MaybeUninit<*mut c_void>>,
    out: Option<&mut MaybeUninit<Box<Import>>>,
) -> Status {
    let open = || {
        // SAFETY: the caller's promise.
        let (ptr, handle) = (required(ptr, "ptr")?, unsafe { slice(bytes.cast(), size, "bytes") }?);
        let imported = required(pool, "pool")?.importer.open(handle)?;
        ptr.write(imported.as_ptr().cast());
        Ok(Import(imported))
    };
    guard(|| create(out, open))
}

/// Ends the handle, even if it fails. All work on the block must be done.
#[unsafe(no_mangle)]
pub extern "C" fn subpool_import_close(imported: Option<Box<Import>>) -> Status {
    guard(|| imported.map_or(Ok(()), |imported| imported.0.close()))
}
