//! What a pool counts and prints, at the disjoint pool's trace levels.

use std::ffi::c_int;
use std::fmt;
use std::io::Write;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use subpool::Stats;
use subpool_umf::{Code, Pool};

use crate::settings::Settings;

/// The disjoint pool's largest bucket.
const LARGEST_BUCKET: usize = 1 << 31;

/// Prints a line. A closed standard error is no reason to fail.
pub(crate) fn print(line: fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_all(format!("subpool: {line}\n").as_bytes());
}

/// The sizes of the disjoint pool's buckets: the powers of two and their midpoints, where they are
/// multiples of `smallest`.
pub(crate) fn bucket_sizes(smallest: usize) -> Vec<usize> {
    let powers = std::iter::successors(Some(smallest.max(8)), |size| size.checked_mul(2));
    let below = powers.take_while(|&size| size < LARGEST_BUCKET);
    let sizes = below.flat_map(|size| [size, size + size / 2]).chain([LARGEST_BUCKET]);
    sizes.filter(|size| size.is_multiple_of(smallest.max(8))).collect()
}

/// The calls for blocks of one bucket's sizes.
#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) allocations: AtomicUsize,
    /// The allocations during which the pool did not grow.
    pub(crate) from_pool: AtomicUsize,
    pub(crate) frees: AtomicUsize,
}

pub(crate) struct Tracer {
    /// The pool's name, and a number that tells it from others of that name.
    label: String,
    level: c_int,
    largest_pooled: usize,
    sizes: Vec<usize>,
    /// One for each of those sizes.
    pub(crate) buckets: Vec<Counts>,
}

impl Tracer {
    /// Prints a pool's settings, if it is traced.
    pub(crate) fn start(settings: &Settings, smallest_class: usize) -> Option<Self> {
        static POOLS: AtomicUsize = AtomicUsize::new(0);

        let level = Some(settings.trace).filter(|&level| level > 0)?;
        let label = format!("pool {} {:?}", POOLS.fetch_add(1, Relaxed), settings.name);
        let largest_pooled = settings.largest_pooled_now();
        let strategy = match settings.is_arena() {
            true => "an Arena".into(),
            false => format!(
                "a Bucket with slabs of {} and a capacity of {}",
                settings.slab_size, settings.capacity
            ),
        };
        print(format_args!(
            "{label} is {strategy}, smallest class {smallest_class}, largest pooled {largest_pooled}"
        ));
        let sizes = bucket_sizes(smallest_class);
        let buckets = sizes.iter().map(|_| Counts::default()).collect();
        Some(Self { label, level, largest_pooled, sizes, buckets })
    }

    /// Counting slows each call, so it starts at the second level.
    pub(crate) fn counts_calls(&self) -> bool {
        self.level >= 2
    }

    /// `None` for a block that is not pooled.
    fn counts_of(&self, pool: &Pool, ptr: *mut u8) -> Option<&Counts> {
        let size =
            pool.usable_size(ptr).ok().filter(|size| (1..=self.largest_pooled).contains(size))?;
        self.buckets.get(self.sizes.partition_point(|&bucket| bucket < size))
    }

    #[cold]
    pub(crate) fn allocate(&self, pool: &Pool, size: usize, align: usize) -> Result<*mut u8, Code> {
        let regions = || pool.manager().stats().provider_allocations;
        let before = regions();
        let ptr = pool.allocate(size, align)?;
        if let Some(counts) = self.counts_of(pool, ptr) {
            counts.allocations.fetch_add(1, Relaxed);
            counts.from_pool.fetch_add(usize::from(regions() == before), Relaxed);
        }
        self.print_call(format_args!("allocated {size} bytes at {ptr:p}"));
        Ok(ptr)
    }

    /// # Safety
    ///
    /// As for [`Pool::free`].
    #[cold]
    pub(crate) unsafe fn free(&self, pool: &Pool, ptr: *mut u8) -> Result<(), Code> {
        let counts = self.counts_of(pool, ptr);
        // SAFETY: the caller's promise.
        unsafe { pool.free(ptr) }?;
        counts.inspect(|counts| _ = counts.frees.fetch_add(1, Relaxed));
        self.print_call(format_args!("freed {ptr:p}"));
        Ok(())
    }

    fn print_call(&self, call: fmt::Arguments<'_>) {
        if self.level >= 3 {
            print(format_args!("{}: {call}", self.label));
        }
    }

    pub(crate) fn print_totals(&self, stats: Stats) {
        let Stats { used, peak_used, peak_reserved, provider_allocations, provider_frees, .. } =
            stats;
        let label = &self.label;
        print(format_args!(
            "{label}: peak reserved {peak_reserved}, peak used {peak_used}, still used {used}; \
             the driver saw {provider_allocations} allocations and {provider_frees} frees"
        ));
        if self.counts_calls() {
            let allocations = total(&self.buckets, |counts| &counts.allocations);
            let frees = total(&self.buckets, |counts| &counts.frees);
            print(format_args!(
                "{label}: {allocations} allocations and {frees} frees of pooled sizes"
            ));
        }
    }
}

pub(crate) fn total(buckets: &[Counts], counter: fn(&Counts) -> &AtomicUsize) -> usize {
    buckets.iter().map(|counts| counter(counts).load(Relaxed)).sum()
}
