//! Checking what C passes.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use subpool::{Error, ErrorKind};

pub(crate) fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

#[inline(always)]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T, Error> {
    #[cold]
    fn is_null(name: &str) -> Error {
        invalid(format!("`{name}` is null"))
    }
    argument.ok_or_else(|| is_null(name))
}

/// Makes a handle, if there is somewhere to put it.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<Box<T>>>,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<(), Error> {
    required(out, "out")?.write(Box::new(make()?));
    Ok(())
}

pub(crate) fn check_flags(flags: u32, known: u32) -> Result<(), Error> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(invalid(format!("the flags {unknown:#x} are unknown"))),
    }
}

/// A setting, unless it is to take its default.
pub(crate) fn given(value: usize) -> Option<usize> {
    (value != 0).then_some(value)
}

/// A struct that starts with its size, so that later versions can make it longer.
pub(crate) trait Versioned: Sized {
    /// Its size in the first release that had it.
    fn least_size() -> usize {
        size_of::<Self>()
    }
}

/// # Safety
///
/// `pointer` is null, or to a struct that starts with its size.
unsafe fn size_of_struct<T: Versioned>(pointer: *const T, name: &str) -> Result<usize, Error> {
    // SAFETY: the caller's promise.
    match *required(unsafe { pointer.cast::<usize>().as_ref() }, name)? {
        size if size >= T::least_size() && size.is_multiple_of(align_of::<T>()) => Ok(size),
        size => {
            Err(invalid(format!("the struct_size of `{name}` is {size}, not {}", size_of::<T>())))
        }
    }
}

/// Reads a struct. The fields that one from an earlier header lacks are zero. One from a later header is
/// fine, unless it sets a field that is unknown here.
///
/// # Safety
///
/// As for [`size_of_struct`], and any bytes are a `T`.
pub(crate) unsafe fn read_struct<T: Versioned>(pointer: *const T, name: &str) -> Result<T, Error> {
    let (bytes, mut value) = (pointer.cast::<u8>(), MaybeUninit::<T>::zeroed());
    // SAFETY: the caller's promise, and no more is read than the struct says that it has.
    unsafe {
        let size = size_of_struct(pointer, name)?;
        if (size_of::<T>()..size).any(|index| bytes.add(index).read() != 0) {
            let message = format!("`{name}` sets fields that this version does not have");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        bytes.copy_to(value.as_mut_ptr().cast(), size.min(size_of::<T>()));
        Ok(value.assume_init())
    }
}

/// Fills as much of a struct as both headers have. Its size then says how much that is.
///
/// # Safety
///
/// As for [`size_of_struct`].
#[inline]
pub(crate) unsafe fn write_struct<T: Versioned>(
    out: *mut T,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<(), Error> {
    // SAFETY: the caller's promise, and no more is written than the struct says that it has.
    unsafe {
        let size = size_of_struct(out, "out")?.min(size_of::<T>());
        out.cast::<u8>().copy_from(std::ptr::from_ref(&make()?).cast(), size);
        out.cast::<usize>().write(size);
    }
    Ok(())
}

/// # Safety
///
/// `first` is null, or points to `count` values that last for `'a`.
pub(crate) unsafe fn slice<'a, T>(
    first: *const T,
    count: usize,
    name: &str,
) -> Result<&'a [T], Error> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    required((!first.is_null()).then(|| unsafe { std::slice::from_raw_parts(first, count) }), name)
}

/// # Safety
///
/// `text` is null, or a string that lasts for `'a`.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// A pointer of the caller's, which is only ever passed back.
#[derive(Clone, Copy)]
pub(crate) struct Opaque(pub(crate) *mut c_void);

// SAFETY: the header says that callbacks run on any thread.
unsafe impl Send for Opaque {}
// SAFETY: as for `Send`.
unsafe impl Sync for Opaque {}

/// The same, with the callback that hears when it will not be passed again.
pub(crate) struct Owned(Opaque, Option<extern "C" fn(*mut c_void)>);

impl Owned {
    pub(crate) fn new(pointer: *mut c_void, release: Option<extern "C" fn(*mut c_void)>) -> Self {
        Self(Opaque(pointer), release)
    }

    pub(crate) fn get(&self) -> *mut c_void {
        self.0.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.1.inspect(|release| release(self.get()));
    }
}
