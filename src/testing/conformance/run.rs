//! The list of checks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::suite::Conformance;
use crate::Strategy;

type Check<S> = (&'static str, fn(&Conformance<S>));

impl<S: Strategy> Conformance<S> {
    /// Runs every check.
    ///
    /// # Panics
    ///
    /// At the first that fails, after printing its name and the seed.
    pub fn run(&self) {
        let checks: &[Check<S>] = &[
            ("bad requests", Self::bad_requests),
            ("large alignments", Self::large_alignments),
            ("bad frees", Self::bad_frees),
            ("blocks outlive the manager", Self::blocks_outlive_the_manager),
            ("the provider's zeroing", Self::provider_zeroing),
            ("zeroing", Self::zeroing),
            ("the Rust allocator", Self::rust_allocator),
            ("random calls", Self::random_calls),
            ("random calls under a maximum size", Self::random_calls_under_a_maximum),
            ("random calls under a cache limit", Self::random_calls_under_a_cache_limit),
            ("random calls on several threads", Self::random_calls_on_threads),
            ("random calls on streams", Self::random_calls_on_streams),
            ("streams under a maximum size", Self::streams_under_a_maximum),
            ("streams that wait for each other", Self::streams_with_device_waits),
            ("private pools", Self::private_pools),
            ("growable blocks", Self::growable_blocks),
            ("sleep and wake", Self::sleep_and_wake),
            ("the shortage callback", Self::shortage_callback),
            #[cfg(target_os = "linux")]
            ("exports", Self::exports),
        ];
        for (name, check) in checks {
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| check(self))) {
                eprintln!("the conformance check `{name}` failed, with seed {}", self.seed);
                resume_unwind(panic);
            }
        }
    }
}
