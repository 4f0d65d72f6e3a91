//! Ends the program with a message where Rust would abort it for lack of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;

struct Exiting;

#[global_allocator]
static ALLOCATOR: Exiting = Exiting;

fn checked(ptr: *mut u8) -> *mut u8 {
    if ptr.is_null() {
        _ = std::io::stderr().write_all(b"subpool: out of memory: the log is too large for what this process may use; split it\n");
        std::process::exit(crate::BAD_INPUT.into());
    }
    ptr
}

// SAFETY: every call goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Exiting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }

    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        checked(unsafe { System.realloc(ptr, layout, size) })
    }
}
