//! A `umf_memory_pool_ops_t` for each strategy. See `include/subpool_umf.h`.

mod codes;
mod ops;
mod pool;
mod provider;
mod query;

use std::ffi::{CStr, c_void};

use subpool::strategies::{AnyConfig, ArenaConfig, BucketConfig, BuddyConfig};

pub use codes::{Code, INVALID_ARGUMENT, INVALID_CTL_PATH, NOT_SUPPORTED, status};
pub use ops::{Ops, UmfPool};
pub use pool::{Manager, Pool};
pub use provider::{Backend, Memory};
pub use query::{Action, Query};

/// The table of `Arena`.
#[unsafe(no_mangle)]
extern "C" fn subpoolArenaPoolOps() -> &'static Ops<Plugin<0>> {
    const { &Ops::new() }
}

/// The table of `Bucket`.
#[unsafe(no_mangle)]
extern "C" fn subpoolBucketPoolOps() -> &'static Ops<Plugin<1>> {
    const { &Ops::new() }
}

/// The table of `Buddy`.
#[unsafe(no_mangle)]
extern "C" fn subpoolBuddyPoolOps() -> &'static Ops<Plugin<2>> {
    const { &Ops::new() }
}

/// A strategy's name, and its settings for a smallest class.
type Flavour = (&'static CStr, fn(usize) -> AnyConfig);

const FLAVOURS: [Flavour; 3] = [
    (c"subpool_arena", |class| ArenaConfig::default().smallest_class(class).into()),
    (c"subpool_bucket", |class| BucketConfig::default().smallest_class(class).into()),
    (c"subpool_buddy", |class| BuddyConfig::default().smallest_class(class).into()),
];

/// `subpool_umf_params_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Params {
    struct_size: usize,
    cpu_accessible: usize,
    smallest_class: usize,
    max_size: usize,
    cache_limit: usize,
    largest_pooled: usize,
}

impl Params {
    /// # Safety
    ///
    /// `params` is null, or points to as many bytes as its first word says.
    unsafe fn read(params: *const Self) -> Result<Self, Code> {
        if params.is_null() {
            return Ok(Self::default());
        }
        // Another size is a later version's, or another pool's parameters left in place.
        // SAFETY: the caller's promise.
        unsafe { (params.cast::<usize>().read() == size_of::<Self>()).then(|| params.read()) }
            .ok_or(INVALID_ARGUMENT)
    }
}

struct Plugin<const FLAVOUR: usize>(Pool);

impl<const FLAVOUR: usize> UmfPool for Plugin<FLAVOUR> {
    unsafe fn new(provider: *mut c_void, params: *const c_void) -> Result<Self, Code> {
        // SAFETY: UMF passes on the user's parameters, and keeps the provider for as long as the pool.
        let (params, backend) = unsafe { (Params::read(params.cast())?, Backend::new(provider)?) };
        let given = |value: usize| (value != 0).then_some(value);
        let memory = Memory {
            memory_type: backend.memory_type(),
            cpu_access: params.cpu_accessible != 0,
            largest_pooled: given(params.largest_pooled),
        };
        let class = given(params.smallest_class).unwrap_or_else(|| backend.cache_line());
        let set_up = |builder: subpool::Builder<_, _, _>| {
            let builder = builder.max_size(given(params.max_size).unwrap_or(usize::MAX));
            given(params.cache_limit).into_iter().fold(builder, subpool::Builder::cache_limit)
        };
        // SAFETY: the user has vouched for the CPU's access.
        unsafe { Pool::new(backend, memory, FLAVOURS[FLAVOUR].1(class), set_up) }.map(Self)
    }

    fn name(_: Option<&Self>) -> &CStr {
        FLAVOURS[FLAVOUR].0
    }

    #[inline(always)]
    fn pool(&self) -> &Pool {
        &self.0
    }

    fn into_pool(self) -> Pool {
        self.0
    }
}
