//! Work that a drop could not finish, since it must not wait for the device.
//!
//! Nobody has asked for a thread, so it is done by whoever next builds or maintains a manager, or runs
//! out of memory. It is outside what loom models, as is time.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::helpers::lock_std as lock;
use super::process::{Maker, between_forks};

/// An errand is tried no more often than this, so that many of them slow no caller.
const PAUSE: Duration = Duration::from_secs(1);

/// The next that is due comes first.
static ERRANDS: Mutex<VecDeque<Errand>> = Mutex::new(VecDeque::new());

struct Errand {
    due: Instant,
    maker: Maker,
    work: Box<dyn FnMut() -> bool + Send>,
}

/// Has `work` tried from time to time, until it returns true.
pub(crate) fn leave_errand(work: impl FnMut() -> bool + Send + 'static) {
    if !cfg!(loom) {
        queue(Box::new(work));
    }
}

fn queue(work: Box<dyn FnMut() -> bool + Send>) {
    let errand = Errand { due: Instant::now() + PAUSE, maker: Maker::this_process(), work };
    between_forks(|| lock(&ERRANDS).push_back(errand));
}

/// Tries the errands that are due. The caller holds no lock.
pub(crate) fn run_errands() {
    let due: Vec<_> = between_forks(|| {
        let mut errands = lock(&ERRANDS);
        let count = errands.iter().take_while(|errand| errand.due <= Instant::now()).count();
        errands.drain(..count).collect()
    });
    for mut errand in due {
        if errand.maker.is_parent() {
            // What a parent left is not its forked child's to give back.
            std::mem::forget(errand);
        } else if !(errand.work)() {
            queue(errand.work);
        }
    }
}
