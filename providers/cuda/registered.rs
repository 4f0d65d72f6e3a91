//! Pinning memory of our own, for a driver that has no pages of host memory.
//!
//! Most of the cost of pinning is the first touch of each page. So this asks for huge pages, and touches
//! them on several threads before the driver sees them.

use std::ptr::NonNull;
use std::sync::atomic::AtomicPtr;
use std::thread;

use super::context::Shared;
use super::driver::{HOST_REGISTER_DEVICE_MAP, HOST_REGISTER_PORTABLE};
use crate::placement::PAGE;
use crate::providers::Host;
use crate::providers::numa::Node;
use crate::sync::process::without_signals;
use crate::{Error, Provider, RegionRequest};

const HUGE_PAGE: usize = 2 << 20;
/// Touching less takes about as long as starting a thread for it.
const LEAST_SHARE: usize = 16 << 20;
/// More would only wait for the memory's bandwidth.
const MOST_THREADS: usize = 8;

impl Shared {
    pub(super) fn register(
        &self,
        request: RegionRequest,
        node: Node,
    ) -> Result<NonNull<u8>, Error> {
        let size = request.size();
        let host = Host::new().with_node(node).with_huge_pages(size >= HUGE_PAGE);
        let base = host.allocate(request)?;
        // SAFETY: the region is new, and nobody else has seen it.
        unsafe {
            // After a fork, a write would give the CPU a copy of the page, while the device kept the old one.
            libc::madvise(base.as_ptr().cast(), size, libc::MADV_DONTFORK);
            touch(base, size);
            let flags = HOST_REGISTER_PORTABLE | HOST_REGISTER_DEVICE_MAP;
            let pinned =
                self.enter(|driver| driver.cuMemHostRegister_v2(base.as_ptr(), size, flags));
            pinned.map(|()| base).inspect_err(|_| _ = host.free(base, request))
        }
    }

    /// # Safety
    ///
    /// [`Self::register`] returned `base` for `request`, and nothing uses the region.
    pub(super) unsafe fn unregister(
        &self,
        base: NonNull<u8>,
        request: RegionRequest,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe {
            self.enter(|driver| driver.cuMemHostUnregister(base.as_ptr()))?;
            // A region that is no longer pinned must not be used or offered again, whatever this gives.
            Host::new().free(base, request).or(Ok(()))
        }
    }
}

/// Writes a zero to each page. If a thread cannot be had, the driver touches its share.
///
/// # Safety
///
/// The bytes are the caller's to write.
unsafe fn touch(base: NonNull<u8>, size: usize) {
    let cores = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let share = size.div_ceil(cores).max(LEAST_SHARE).next_multiple_of(HUGE_PAGE);
    let job = |start: usize| {
        // Unlike a pointer, this can go to another thread.
        let base = AtomicPtr::new(base.as_ptr());
        move || {
            let (base, offsets) = (base.into_inner(), start..size.min(start + share));
            // SAFETY: the caller's promise, and each thread has its own pages.
            offsets.step_by(PAGE).for_each(|offset| unsafe { base.add(offset).write_volatile(0) });
        }
    };
    thread::scope(|scope| {
        for start in (share..size).step_by(share) {
            let _ = without_signals(|| thread::Builder::new().spawn_scoped(scope, job(start)));
        }
        job(0)();
    });
}
