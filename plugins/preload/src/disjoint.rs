//! The pool that stands where UMF's disjoint pool would.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use subpool_umf::{Action, Backend, Code, NOT_SUPPORTED, Pool, Query, UmfPool};

use crate::settings::{Settings, USUAL_NAME};
use crate::trace::Tracer;
use crate::{control, exit};

pub(crate) struct Disjoint {
    pool: Pool,
    /// The tracer, if it counts calls.
    pub(crate) counter: Option<Arc<Tracer>>,
    pub(crate) settings: Settings,
    pub(crate) backend: Backend,
    /// Set when UMF has applied the user's defaults, just before it hands the pool to the program.
    is_complete: AtomicBool,
}

impl Disjoint {
    fn with(settings: Settings, backend: Backend) -> Result<Self, Code> {
        let pool = settings.make_pool(backend)?;
        let tracer = Tracer::start(&settings, settings.smallest_class_on(backend)).map(Arc::new);
        exit::enter(pool.manager(), tracer.clone());
        let counter = tracer.filter(|tracer| tracer.counts_calls());
        Ok(Self { pool, counter, settings, backend, is_complete: AtomicBool::new(false) })
    }
}

impl UmfPool for Disjoint {
    unsafe fn new(provider: *mut c_void, settings: *const c_void) -> Result<Self, Code> {
        // SAFETY: these are what `umfDisjointPoolParamsCreate` made, or null.
        let settings = unsafe { settings.cast::<Settings>().as_ref() }.cloned().unwrap_or_default();
        // SAFETY: the caller's promise.
        Self::with(settings, unsafe { Backend::new(provider) }?)
    }

    fn name(pool: Option<&Self>) -> &CStr {
        pool.map_or(USUAL_NAME, |pool| &pool.settings.name)
    }

    #[inline(always)]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    fn into_pool(self) -> Pool {
        exit::leave(self.pool.manager());
        self.pool
    }

    #[inline(always)]
    fn allocate(&self, size: usize, align: usize) -> Result<*mut u8, Code> {
        match &self.counter {
            None => self.pool.allocate(size, align),
            Some(counter) => counter.allocate(&self.pool, size, align),
        }
    }

    #[inline(always)]
    unsafe fn free(&self, ptr: *mut u8) -> Result<(), Code> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.counter {
                None => self.pool.free(ptr),
                Some(counter) => counter.free(&self.pool, ptr),
            }
        }
    }

    unsafe fn control(pool: *mut Self, query: &Query<'_>) -> Result<(), Code> {
        // SAFETY: the pool is live.
        let this = unsafe { &*pool };
        match query.action {
            Action::Run if query.path == "post_initialize" => {
                this.is_complete.store(true, Relaxed);
                Ok(())
            }
            Action::Read | Action::Run => control::read(this, query),
            Action::Write => {
                let settings = control::changed(this.settings.clone(), query)?;
                let is_used = this.pool.manager().stats().provider_allocations > 0;
                if this.is_complete.load(Relaxed) || is_used {
                    return Err(NOT_SUPPORTED);
                }
                let new = Self::with(settings, this.backend)?;
                // SAFETY: UMF is still making the pool, so it has no blocks and no other user.
                unsafe { pool.replace(new).into_pool().finish() }
            }
        }
    }
}
