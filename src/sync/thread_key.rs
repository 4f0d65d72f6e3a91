//! A value for each thread that is dropped when the thread ends, however late it was first used.
//!
//! C libraries free memory from the destructors of `pthread` keys. Rust's thread-locals have been
//! destroyed by then, and one that is first used there never is. A key of our own still gets its
//! turn, as those destructors run in rounds.

/// Defines a function that visits this thread's value, or gives `None` once that has been dropped.
#[cfg(all(target_os = "linux", not(loom), not(miri)))]
macro_rules! thread_key {
    (fn $name:ident() -> $type:ty) => {
        fn $name<R>(visit: impl FnOnce(&$type) -> R) -> Option<R> {
            static KEY: super::thread_key::Key<$type> = super::thread_key::Key::new();
            KEY.with(visit)
        }
    };
}

#[cfg(not(all(target_os = "linux", not(loom), not(miri))))]
macro_rules! thread_key {
    (fn $name:ident() -> $type:ty) => {
        fn $name<R>(visit: impl FnOnce(&$type) -> R) -> Option<R> {
            #[cfg(loom)]
            use loom::thread_local;
            thread_local!(static VALUE: $type = Default::default());
            VALUE.try_with(visit).ok()
        }
    };
}

#[cfg(all(target_os = "linux", not(loom), not(miri)))]
pub(super) use posix::Key;
pub(super) use thread_key;

#[cfg(all(target_os = "linux", not(loom), not(miri)))]
mod posix {
    use std::cell::Cell;
    use std::ffi::c_void;
    use std::marker::PhantomData;
    use std::sync::OnceLock;

    thread_local!(static IS_ENDING: Cell<bool> = const { Cell::new(false) });

    /// `None` inside if the process is out of keys.
    pub(crate) struct Key<T>(OnceLock<Option<libc::pthread_key_t>>, PhantomData<fn() -> T>);

    impl<T: Default> Key<T> {
        pub(crate) const fn new() -> Self {
            Self(OnceLock::new(), PhantomData)
        }

        pub(crate) fn with<R>(&self, visit: impl FnOnce(&T) -> R) -> Option<R> {
            let key =
                self.0.get().unwrap_or_else(|| self.first_use()).filter(|_| !IS_ENDING.get())?;
            // SAFETY: the key is valid, and holds null or a box that lasts until `destroy`.
            unsafe {
                if libc::pthread_getspecific(key).is_null() {
                    let value = Box::into_raw(Box::<T>::default());
                    if libc::pthread_setspecific(key, value.cast()) != 0 {
                        drop(Box::from_raw(value));
                    }
                }
                libc::pthread_getspecific(key).cast::<T>().as_ref().map(visit)
            }
        }

        #[cold]
        fn first_use(&self) -> &Option<libc::pthread_key_t> {
            // `destroy` must still be there when a thread ends, so a plug-in is never unloaded.
            // SAFETY: the pointer is to a value of the right type, and a library's name lasts.
            unsafe {
                let mut library: libc::Dl_info = std::mem::zeroed();
                if libc::dladdr(Self::destroy as *const c_void, &mut library) != 0 {
                    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
                    libc::dlopen(library.dli_fname, flags);
                }
            }
            let create = || {
                let mut key = 0;
                // SAFETY: the pointer is to a key.
                (unsafe { libc::pthread_key_create(&mut key, Some(Self::destroy)) } == 0)
                    .then_some(key)
            };
            crate::sync::process::between_forks(|| self.0.get_or_init(create))
        }

        unsafe extern "C" fn destroy(value: *mut c_void) {
            IS_ENDING.set(true);
            // SAFETY: it is the box that `with` made, and the C library has just let go of it.
            drop(unsafe { Box::from_raw(value.cast::<T>()) });
        }
    }
}
