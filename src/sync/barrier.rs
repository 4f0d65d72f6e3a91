//! A memory fence in two unequal halves: one that costs nothing, for the fast paths, and one that
//! interrupts every running thread of the process, for the rare call that needs them ordered.
//!
//! Together they act as a pair of `SeqCst` fences. Two light halves order nothing.

pub(super) use platform::{Barrier, is_available};

#[cfg(all(target_os = "linux", not(loom), not(miri)))]
mod platform {
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};
    use std::sync::atomic::{AtomicBool, compiler_fence};

    const PRIVATE_EXPEDITED: libc::c_int = 1 << 3;
    const REGISTER_PRIVATE_EXPEDITED: libc::c_int = 1 << 4;

    static HAS_FAILED: AtomicBool = AtomicBool::new(false);

    fn membarrier(command: libc::c_int) -> bool {
        // SAFETY: it takes no pointer.
        unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
    }

    /// The first call registers the process with the kernel, which can take milliseconds.
    pub(crate) fn is_available() -> bool {
        // Not a `Once`, which a fork could leave running. Registering twice does no harm.
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if !IS_REGISTERED.load(SeqCst) && !HAS_FAILED.load(Relaxed) {
            let outcome =
                if membarrier(REGISTER_PRIVATE_EXPEDITED) { &IS_REGISTERED } else { &HAS_FAILED };
            outcome.store(true, SeqCst);
        }
        !HAS_FAILED.load(Relaxed)
    }

    /// The barrier between one thread, which issues the light half, and all the others.
    #[derive(Default)]
    pub(crate) struct Barrier;

    impl Barrier {
        pub(crate) const fn new() -> Self {
            Self
        }

        #[inline(always)]
        pub(crate) fn light(&self) {
            compiler_fence(SeqCst);
        }

        pub(crate) fn heavy(&self) {
            if !membarrier(PRIVATE_EXPEDITED) {
                // A sandbox has been switched on since. No lock is biased again.
                HAS_FAILED.store(true, Relaxed);
                if !visit_each_processor() {
                    eprintln!("subpool: a sandbox forbids both membarrier and sched_setaffinity");
                    std::process::abort();
                }
            }
        }
    }

    /// Runs on each processor in turn. Every thread that was running has then been switched out, which
    /// is a full fence. Returns whether the kernel allowed it.
    #[cold]
    fn visit_each_processor() -> bool {
        // As many as Linux can be built for.
        type Set = [u64; 8192 / 64];

        let run_on = |set: &Set| {
            // SAFETY: the call reads that many bytes.
            unsafe { libc::sched_setaffinity(0, size_of::<Set>(), set.as_ptr().cast()) == 0 }
        };
        let allowed = || {
            let mut set: Set = [0; 8192 / 64];
            // SAFETY: the call writes at most that many bytes.
            let status =
                unsafe { libc::sched_getaffinity(0, size_of::<Set>(), set.as_mut_ptr().cast()) };
            (status == 0).then_some(set)
        };
        let Some(own) = allowed() else { return false };
        // Other threads may run where this one does not. The kernel leaves what the process may use.
        let Some(all) = run_on(&[u64::MAX; 8192 / 64]).then(allowed).flatten() else {
            return false;
        };
        for processor in
            (0..8192).filter(|processor| all[processor / 64] >> (processor % 64) & 1 == 1)
        {
            let mut one: Set = [0; 8192 / 64];
            one[processor / 64] = 1 << (processor % 64);
            // If this fails, the processor has gone offline, and runs nothing.
            run_on(&one);
        }
        run_on(&own)
    }
}

#[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
mod platform {
    use super::super::shim::atomic::{AtomicBool, Ordering::AcqRel};

    pub(crate) fn is_available() -> bool {
        cfg!(loom)
    }

    /// Both halves swap one word. Fences would also order any two threads that take a lock, and so
    /// hide from loom the orderings that are too weak.
    #[derive(Default)]
    pub(crate) struct Barrier(AtomicBool);

    impl Barrier {
        #[cfg(not(loom))]
        pub(crate) const fn new() -> Self {
            Self(AtomicBool::new(false))
        }

        pub(crate) fn light(&self) {
            self.0.swap(false, AcqRel);
        }

        pub(crate) fn heavy(&self) {
            self.0.swap(false, AcqRel);
        }
    }
}
