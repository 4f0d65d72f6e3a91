//! The driver's state, and the way into it that every call takes.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

use level_zero_sys::*;

use crate::memory::Memory;
use crate::queues::Queues;

pub(crate) const DEVICES: usize = 2;

/// A handle, or an address. Handles are numbers that are never used twice.
pub(crate) type Handle = usize;

/// Why a call does not succeed.
pub(crate) enum Failure {
    Code(ze_result_t),
    /// The caller broke a rule, which a real driver need not notice.
    Misuse(&'static str),
    /// The call has to wait for another thread, and will be tried again.
    Blocked,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

/// What a test can change. The default is a healthy, current driver.
pub(crate) struct Settings {
    pub(crate) api_version: u32,
    pub(crate) free_policies: u32,
    pub(crate) peer_access: bool,
    pub(crate) concurrent_access: bool,
    pub(crate) virtual_memory: bool,
    pub(crate) capacity: usize,
    pub(crate) lost: bool,
    pub(crate) misuse_expected: bool,
    /// What happens at a call, by its name and its number among the calls of that name.
    pub(crate) plans: HashMap<(String, u64), Plan>,
}

pub(crate) enum Plan {
    Fail(ze_result_t),
    Pause,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_version: ZE_API_VERSION_1_7,
            free_policies: ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_BLOCKING_FREE
                | ZE_DRIVER_MEMORY_FREE_POLICY_EXT_FLAG_DEFER_FREE,
            peer_access: true,
            concurrent_access: false,
            virtual_memory: std::env::var_os("SOFT_VIRTUAL_MEMORY").is_none_or(|it| it != "0"),
            capacity: crate::memory::TOTAL_MEMORY,
            lost: false,
            misuse_expected: false,
            plans: HashMap::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Driver {
    pub(crate) settings: Settings,
    pub(crate) contexts: HashSet<Handle>,
    pub(crate) memory: Memory,
    pub(crate) queues: Queues,
    pub(crate) misuses: u64,
    pub(crate) paused: bool,
    calls: HashMap<&'static str, u64>,
    handles: usize,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

impl Driver {
    pub(crate) fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        0x10_0000 + self.handles * 16
    }

    pub(crate) fn calls(&self, name: &str) -> u64 {
        self.calls.get(name).copied().unwrap_or(0)
    }

    /// Runs what `event` depends on, and says whether it has fired.
    pub(crate) fn advance(&mut self, event: Handle) -> Outcome<bool> {
        let fired = self.queues.advance(event, &mut self.memory);
        self.memory.finish_deferred(|range| self.queues.touches(range));
        fired
    }
}

pub(crate) fn device_handle(index: usize) -> Handle {
    0x1000 * (index + 1)
}

pub(crate) fn device_index(handle: Handle) -> Outcome<usize> {
    (0..DEVICES)
        .find(|&index| device_handle(index) == handle)
        .ok_or(Failure::Misuse("no such device"))
}

/// Changes the state, and wakes whoever waits for a change.
pub(crate) fn with_driver<R>(change: impl FnOnce(&mut Driver) -> R) -> R {
    let result = change(&mut lock());
    CHANGED.notify_all();
    result
}

pub(crate) fn wait_until(condition: impl Fn(&Driver) -> bool) {
    drop(CHANGED.wait_while(lock(), |driver| !condition(driver)));
}

fn lock() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts a call, applies what the test planned for it, and runs `body` under the one lock.
pub(crate) fn enter(
    name: &'static str,
    mut body: impl FnMut(&mut Driver) -> Outcome,
) -> ze_result_t {
    let mut driver = lock();
    let number = driver.calls(name);
    driver.calls.insert(name, number + 1);
    let plan = driver.settings.plans.remove(&(name.into(), number));
    if let Some(Plan::Fail(code)) = plan {
        // As in Intel's driver, a mapping that fails has taken effect.
        if name == "zeVirtualMemMap" && code != ZE_RESULT_ERROR_UNSUPPORTED_FEATURE {
            let _ = body(&mut driver);
        }
        return code;
    }

    let cleans_up = ["Destroy", "Free", "Unmap"].iter().any(|verb| name.contains(verb));
    let code = loop {
        if driver.settings.lost && !cleans_up {
            break ZE_RESULT_ERROR_DEVICE_LOST;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&mut driver)));
        match outcome.unwrap_or(Err(Failure::Misuse("the driver panicked"))) {
            Ok(()) => break ZE_RESULT_SUCCESS,
            Err(Failure::Code(code)) => break code,
            Err(Failure::Misuse(what)) => {
                driver.misuses += 1;
                if !driver.settings.misuse_expected {
                    let _ = writeln!(std::io::stderr(), "MISUSE of {name}: {what}");
                }
                break ZE_RESULT_ERROR_INVALID_ARGUMENT;
            }
            Err(Failure::Blocked) => {
                driver = CHANGED.wait(driver).unwrap_or_else(PoisonError::into_inner);
            }
        }
    };

    driver.paused |= plan.is_some();
    drop(driver);
    CHANGED.notify_all();
    if plan.is_some() {
        wait_until(|driver| !driver.paused);
    }
    code
}

/// Fails as misuse unless `rule` holds.
pub(crate) fn require(rule: bool, otherwise: &'static str) -> Outcome {
    if rule { Ok(()) } else { Err(Failure::Misuse(otherwise)) }
}
