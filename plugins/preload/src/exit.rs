//! What is left to do when the program ends, often with its pools alive.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use subpool::usm::{Trace, UsmSettings};
use subpool_umf::Manager;

use crate::trace::{Tracer, print};

static LIVE: Mutex<Vec<Live>> = Mutex::new(Vec::new());
static HAS_SERVED: AtomicBool = AtomicBool::new(false);

struct Live {
    manager: Manager,
    tracer: Arc<Tracer>,
    /// A forked child leaves its parent's pools alone.
    process: u32,
}

impl Live {
    fn end(self) {
        if self.process == std::process::id() {
            self.tracer.print_totals(self.manager.stats());
        }
    }
}

fn live() -> MutexGuard<'static, Vec<Live>> {
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Has a traced pool's counters printed: by [`leave`], or else at exit.
pub(crate) fn enter(manager: &Manager, tracer: Option<Arc<Tracer>>) {
    HAS_SERVED.store(true, Relaxed);
    let process = std::process::id();
    live().extend(tracer.map(|tracer| Live { manager: manager.clone(), tracer, process }));
}

pub(crate) fn leave(manager: &Manager) {
    let left: Vec<_> = live().extract_if(.., |live| live.manager.id() == manager.id()).collect();
    left.into_iter().for_each(Live::end);
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_exit() {
    let left = std::mem::take(&mut *live());
    left.into_iter().for_each(Live::end);
    let is_traced = || UsmSettings::from_env().is_ok_and(|users| users.trace > Trace::Off);
    if !HAS_SERVED.load(Relaxed) && is_traced() {
        let program = std::env::args_os().next().unwrap_or_default();
        print(format_args!(
            "served no pool in {program:?}: it made no disjoint pool of UMF 1. On CUDA and HIP, \
             with pooling off, and with UR_ADAPTERS_DEEP_BIND, the adapters make none of ours"
        ));
    }
}
