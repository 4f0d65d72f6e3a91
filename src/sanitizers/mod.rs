//! AddressSanitizer and Valgrind. The ordinary build finds out at run time whether it is under either.

#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
mod host;
#[cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
mod machine;

use crate::contract::sanitizer::Sanitizer;

/// The tool that checks the CPU's accesses, if there is one.
#[allow(unreachable_code, reason = "on the targets that have the tools")]
pub(crate) fn of_host() -> Option<&'static dyn Sanitizer> {
    #[cfg(all(
        target_os = "linux",
        any(target_arch = "x86_64", target_arch = "aarch64"),
        not(miri)
    ))]
    return host::find();
    None
}
