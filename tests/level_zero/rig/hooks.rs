//! Steers the software driver.

use std::ptr::NonNull;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

/// Calls the hook of this name, whose arguments have the types given.
macro_rules! hook {
    ($name:ident($($argument:expr => $type:ty),*) $(-> $result:ty)?) => {{
        type Hook = unsafe extern "C" fn($($type),*) $(-> $result)?;
        // SAFETY: the types are those in the driver's `hooks.rs`.
        unsafe { DRIVER.get::<Hook>(stringify!($name)).unwrap()($($argument),*) }
    }};
}

static DRIVER: LazyLock<Library> = LazyLock::new(|| {
    let path = std::env::var_os("ZE_ENABLE_ALT_DRIVERS").expect("this test needs a soft rig");
    // SAFETY: it is the library that the loader opens too.
    unsafe { Library::new(path.as_os_str()) }.unwrap()
});

/// One test's turn with the software driver; the hooks are described in its `hooks.rs`.
///
/// Take it first. Its drop undoes the settings, and fails the test for a misuse or a leak.
pub struct Soft {
    _turn: MutexGuard<'static, ()>,
    misuses: u64,
    objects: usize,
}

impl Soft {
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        Self {
            _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner),
            misuses: hook!(soft_misuses() -> u64),
            objects: hook!(soft_objects() -> usize),
        }
    }

    /// After `skip` more calls of this name, one fails with `code`.
    pub fn fail(&self, call: &str, skip: u64, code: u32) {
        hook!(soft_fail(call.as_ptr() => *const u8, call.len() => usize, skip => u64, code => u32));
    }

    /// Starts `paused` on a thread, and runs `meanwhile` once that has done, but not returned from,
    /// the call after `skip` more of this name. `meanwhile` is given a function that resumes it.
    pub fn interleave<R: Send>(
        &self,
        (call, skip): (&str, u64),
        paused: impl FnOnce() -> R + Send,
        meanwhile: impl FnOnce(fn()),
    ) -> R {
        let resume = || hook!(soft_resume());
        hook!(soft_pause(call.as_ptr() => *const u8, call.len() => usize, skip => u64));
        std::thread::scope(|scope| {
            let thread = scope.spawn(paused);
            hook!(soft_await_pause());
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| meanwhile(resume)));
            resume();
            outcome.unwrap();
            thread.join().unwrap()
        })
    }

    /// Undoes every setting and planned failure.
    pub fn reset(&self) {
        hook!(soft_reset());
    }

    pub fn set_capacity(&self, bytes: usize) {
        hook!(soft_set_capacity(bytes => usize));
    }

    pub fn set_api_version(&self, major: u32, minor: u32) {
        hook!(soft_set_api_version(major << 16 | minor => u32));
    }

    pub fn set_free_policies(&self, flags: u32) {
        hook!(soft_set_free_policies(flags => u32));
    }

    pub fn set_peer_access(&self, allowed: bool) {
        hook!(soft_set_peer_access(allowed => bool));
    }

    pub fn set_concurrent_access(&self, allowed: bool) {
        hook!(soft_set_concurrent_access(allowed => bool));
    }

    pub fn lose_device(&self) {
        hook!(soft_lose_device());
    }

    /// Runs `wrong`, which must misuse the driver exactly once.
    #[track_caller]
    pub fn expect_misuse(&mut self, wrong: impl FnOnce()) {
        hook!(soft_expect_misuse());
        wrong();
        self.misuses += 1;
        assert_eq!(hook!(soft_misuses() -> u64), self.misuses);
    }

    /// How many calls of this name the process has made.
    pub fn calls(&self, call: &str) -> u64 {
        hook!(soft_calls(call.as_ptr() => *const u8, call.len() => usize) -> u64)
    }

    pub fn bytes_held(&self, device_index: usize) -> usize {
        hook!(soft_bytes_held(device_index => usize) -> usize)
    }

    /// A bit for each device on which the memory is resident.
    pub fn resident_on(&self, address: NonNull<u8>) -> u32 {
        hook!(soft_resident_on(address.addr().get() => usize) -> u32)
    }

    pub fn ordinal(&self, address: NonNull<u8>) -> u32 {
        hook!(soft_ordinal(address.addr().get() => usize) -> u32)
    }
}

impl Drop for Soft {
    fn drop(&mut self) {
        hook!(soft_reset());
        if !std::thread::panicking() {
            assert_eq!(hook!(soft_misuses() -> u64), self.misuses, "the driver was misused");
            assert_eq!(hook!(soft_objects() -> usize), self.objects, "objects were leaked");
        }
    }
}
