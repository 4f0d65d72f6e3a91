//! Copying between a provider's memory and the host's.

use std::mem::MaybeUninit;
use std::ptr::NonNull;

use crate::error::Error;

/// Copies memory that the CPU may not touch, so that a sub-pool can keep its contents while it
/// [sleeps](crate::SubPoolHandle::sleep). From [`Provider::copying`](crate::Provider::copying).
///
/// # Safety
///
/// A copy touches only the bytes that it is given, and has ended when the call returns.
pub unsafe trait Copying: Send + Sync {
    /// Fills `host` from the memory at `start`.
    ///
    /// # Safety
    ///
    /// Those bytes lie in one mapping of this provider, and nothing else uses them.
    unsafe fn copy_out(
        &self,
        start: NonNull<u8>,
        host: &mut [MaybeUninit<u8>],
    ) -> Result<(), Error>;

    /// Fills the memory at `start` from `host`.
    ///
    /// # Safety
    ///
    /// As for [`copy_out`](Self::copy_out).
    unsafe fn copy_in(&self, start: NonNull<u8>, host: &[MaybeUninit<u8>]) -> Result<(), Error>;
}
