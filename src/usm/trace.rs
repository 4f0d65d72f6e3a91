//! Unified Runtime's trace levels.

use std::fmt;
use std::io::Write;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{Trace, UsmKey};
use crate::pool::{Call, Observer, Request, Stats};

/// Prints a line. A closed standard error is no reason to fail an allocation.
pub(super) fn print(line: fmt::Arguments<'_>) {
    let _ = writeln!(std::io::stderr().lock(), "subpool: {line}");
}

/// Traces one sub-pool.
pub(super) struct Tracer {
    key: UsmKey,
    level: Trace,
    allocations: AtomicU64,
    frees: AtomicU64,
}

impl Tracer {
    pub(super) fn new(key: UsmKey, level: Trace) -> Self {
        Self { key, level, allocations: AtomicU64::new(0), frees: AtomicU64::new(0) }
    }
}

impl Observer for Tracer {
    fn sees_calls(&self) -> bool {
        self.level >= Trace::Counts
    }

    fn call(&self, call: Call<'_>) {
        let trace = |what: fmt::Arguments<'_>| {
            if self.level >= Trace::Calls {
                print(format_args!("{}: {what}", self.key));
            }
        };
        match call {
            Call::Allocate(Request { size, .. }, Some(block)) => {
                let address = block.ptr().addr().get();
                self.allocations.fetch_add(1, Relaxed);
                trace(format_args!("allocated {size} bytes at {address:#x}"));
            }
            Call::Allocate(Request { size, .. }, None) => {
                trace(format_args!("failed to allocate {size} bytes"))
            }
            Call::Free(address, _) | Call::FreeAfter(address, _) => {
                self.frees.fetch_add(1, Relaxed);
                trace(format_args!("freed {address:#x}"));
            }
            Call::Freed
            | Call::Stream(..)
            | Call::Maintain
            | Call::Trim(_)
            | Call::Growable { .. } => {}
        }
    }

    fn retired(&self, stats: Stats) {
        let Stats { used, peak_used, peak_reserved, provider_allocations, provider_frees, .. } =
            stats;
        let key = self.key;
        print(format_args!(
            "{key}: peak reserved {peak_reserved}, peak used {peak_used}, still used {used}"
        ));
        if self.level >= Trace::Counts {
            let (allocations, frees) = (self.allocations.load(Relaxed), self.frees.load(Relaxed));
            print(format_args!(
                "{key}: {allocations} allocations and {frees} frees, of which the driver saw {provider_allocations} and {provider_frees}"
            ));
        }
    }
}
