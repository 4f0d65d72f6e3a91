//! The two ways to reach a tool that need assembly.

use std::arch::asm;

/// AddressSanitizer's functions that poison and unpoison take an address and a size.
pub(super) type Marker = unsafe extern "C" fn(usize, usize);

/// The function of this name, if the program has one. Unlike `dlsym`, a weak reference also finds one that
/// is linked statically.
macro_rules! weak {
    ($name:literal) => {{
        let function: *const ();
        // SAFETY: it only loads an entry of the linker's table, which is null or the function.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                concat!(".weak ", $name),
                concat!("mov {}, qword ptr [rip + ", $name, "@GOTPCREL]"),
                out(reg) function,
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                concat!(".weak ", $name),
                concat!("adrp {0}, :got:", $name),
                concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
                out(reg) function,
            );
            std::mem::transmute::<*const (), Option<Marker>>(function)
        }
    }};
}

/// The functions that poison and unpoison.
pub(super) fn address_sanitizer() -> Option<(Marker, Marker)> {
    weak!("__asan_poison_memory_region").zip(weak!("__asan_unpoison_memory_region"))
}

/// Sends Valgrind a request: its code, and five arguments. Without Valgrind the answer is zero.
pub(super) fn ask_valgrind(request: [usize; 6]) -> usize {
    let mut answer = 0;
    // SAFETY: the rotations add up to whole turns, so a processor does nothing here. Valgrind knows the
    // sequence, and only reads the request.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(),
            inout("rdx") answer,
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ror x12, x12, #3", "ror x12, x12, #13", "ror x12, x12, #51", "ror x12, x12, #61",
            "orr x10, x10, x10",
            in("x4") request.as_ptr(),
            inout("x3") answer,
        );
    }
    answer
}
