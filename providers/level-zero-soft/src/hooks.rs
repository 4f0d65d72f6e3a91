//! What tests call directly. No hook takes a handle, since the loader may wrap those.
//!
//! A call is named by a pointer to UTF-8 bytes and their length, as in `zeMemFree`.

use crate::driver::{Plan, Settings, wait_until, with_driver};

/// # Safety
///
/// There are `length` bytes at `name`.
unsafe fn text(name: *const u8, length: usize) -> String {
    // SAFETY: the caller's promise.
    String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(name, length) }).into_owned()
}

fn plan(name: String, skip: u64, plan: Plan) {
    with_driver(|driver| {
        let number = driver.calls(&name).saturating_add(skip);
        driver.settings.plans.insert((name, number), plan);
    });
}

/// Undoes every setting, and resumes a paused call. Counters and objects stay.
#[unsafe(no_mangle)]
extern "C" fn soft_reset() {
    with_driver(|driver| (driver.settings, driver.paused) = (Settings::default(), false));
}

/// After `skip` more calls of this name, one fails with `code`. Only a mapping still takes effect.
#[unsafe(no_mangle)]
unsafe extern "C" fn soft_fail(name: *const u8, length: usize, skip: u64, code: u32) {
    // SAFETY: that is how a call is named.
    plan(unsafe { text(name, length) }, skip, Plan::Fail(code));
}

/// After `skip` more calls of this name, one does its work but does not return until resumed.
#[unsafe(no_mangle)]
unsafe extern "C" fn soft_pause(name: *const u8, length: usize, skip: u64) {
    // SAFETY: that is how a call is named.
    plan(unsafe { text(name, length) }, skip, Plan::Pause);
}

#[unsafe(no_mangle)]
extern "C" fn soft_await_pause() {
    wait_until(|driver| driver.paused);
}

#[unsafe(no_mangle)]
extern "C" fn soft_resume() {
    with_driver(|driver| driver.paused = false);
}

/// Sets how many bytes each device can hold. The size that it reports stays the same.
#[unsafe(no_mangle)]
extern "C" fn soft_set_capacity(bytes: usize) {
    with_driver(|driver| driver.settings.capacity = bytes);
}

/// Sets the version that the driver reports. Before 1.7 no list is in order.
#[unsafe(no_mangle)]
extern "C" fn soft_set_api_version(version: u32) {
    with_driver(|driver| driver.settings.api_version = version);
}

/// Sets the flags of the free policies that work. With none, the extension is not listed.
#[unsafe(no_mangle)]
extern "C" fn soft_set_free_policies(flags: u32) {
    with_driver(|driver| driver.settings.free_policies = flags);
}

#[unsafe(no_mangle)]
extern "C" fn soft_set_peer_access(allowed: bool) {
    with_driver(|driver| driver.settings.peer_access = allowed);
}

/// Says whether the CPU may use shared memory while a kernel does. By default it may not.
#[unsafe(no_mangle)]
extern "C" fn soft_set_concurrent_access(allowed: bool) {
    with_driver(|driver| driver.settings.concurrent_access = allowed);
}

/// Drops all queued work. From now on, only calls that destroy, free or unmap succeed.
#[unsafe(no_mangle)]
extern "C" fn soft_lose_device() {
    with_driver(|driver| {
        driver.settings.lost = true;
        driver.queues.abandon_work();
    });
}

/// Has misuse counted but not printed.
#[unsafe(no_mangle)]
extern "C" fn soft_expect_misuse() {
    with_driver(|driver| driver.settings.misuse_expected = true);
}

#[unsafe(no_mangle)]
extern "C" fn soft_misuses() -> u64 {
    with_driver(|driver| driver.misuses)
}

/// How many calls of this name the process has made.
#[unsafe(no_mangle)]
unsafe extern "C" fn soft_calls(name: *const u8, length: usize) -> u64 {
    // SAFETY: that is how a call is named.
    let name = unsafe { text(name, length) };
    with_driver(|driver| driver.calls(&name))
}

/// The bytes of device, shared and physical memory on the device with this index.
#[unsafe(no_mangle)]
extern "C" fn soft_bytes_held(device: usize) -> usize {
    with_driver(|driver| driver.memory.held.get(device).copied().unwrap_or(0))
}

/// How many things of any kind have been made and not yet destroyed.
#[unsafe(no_mangle)]
extern "C" fn soft_objects() -> usize {
    with_driver(|driver| driver.contexts.len() + driver.memory.objects() + driver.queues.objects())
}

/// A bit for each device on which the memory at `address` is resident.
#[unsafe(no_mangle)]
extern "C" fn soft_resident_on(address: usize) -> u32 {
    with_driver(|driver| driver.memory.find(address).map_or(0, |(extent, _)| extent.resident))
}

/// The ordinal that the memory at `address` was allocated with.
#[unsafe(no_mangle)]
extern "C" fn soft_ordinal(address: usize) -> u32 {
    with_driver(|driver| driver.memory.find(address).map_or(u32::MAX, |(extent, _)| extent.ordinal))
}
