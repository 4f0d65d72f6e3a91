//! A query through UMF's control interface, CTL.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::str::FromStr;

use crate::codes::{Code, INVALID_ARGUMENT, INVALID_CTL_PATH};

/// `CTL_QUERY_CONFIG_INPUT`: the value is text, from `UMF_CONF` or its file.
const FROM_CONFIGURATION: c_uint = 2;

unsafe extern "C" {
    /// The one way in which stable Rust can read a `va_list`.
    fn vsnprintf(out: *mut u8, size: usize, format: *const c_char, rest: *mut c_void) -> c_int;
}

/// What a query wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A value from the pool.
    Read,
    /// To give the pool a value.
    Write,
    /// To have the pool do something.
    Run,
}

/// A query of a pool.
#[derive(Debug)]
pub struct Query<'a> {
    /// The path below the pool, such as `stats.used_memory`.
    pub path: &'a str,
    /// What it wants.
    pub action: Action,
    is_text: bool,
    value: *mut c_void,
    size: usize,
    /// The `va_list` with a value for each `{}` in the path.
    rest: *mut c_void,
}

impl Query<'_> {
    /// # Safety
    ///
    /// These are the arguments of `ext_ctl`, and the query does not outlive that call.
    pub(crate) unsafe fn new(
        source: c_uint,
        path: *const c_char,
        (value, size): (*mut c_void, usize),
        action: c_uint,
        rest: *mut c_void,
    ) -> Result<Self, Code> {
        // SAFETY: the path is a string.
        let path = unsafe { CStr::from_ptr(path) }.to_str().map_err(|_| INVALID_CTL_PATH)?;
        let actions = [Action::Read, Action::Write, Action::Run];
        let action = *actions.get(action as usize).ok_or(INVALID_ARGUMENT)?;
        Ok(Self { path, action, is_text: source == FROM_CONFIGURATION, value, size, rest })
    }

    fn place_of<T>(&self, action: Action) -> Result<*mut T, Code> {
        let fits = self.action == action && !self.value.is_null() && self.size >= size_of::<T>();
        fits.then_some(self.value.cast()).ok_or(INVALID_ARGUMENT)
    }

    /// Answers a read.
    pub fn answer<T: Copy>(&self, value: T) -> Result<(), Code> {
        // SAFETY: the user's buffer is large enough.
        self.place_of::<T>(Action::Read).map(|place| unsafe { place.write_unaligned(value) })
    }

    /// The number of a write.
    ///
    /// # Safety
    ///
    /// Any bytes are a `T`.
    pub unsafe fn number<T: FromStr>(&self) -> Result<T, Code> {
        if self.is_text && !self.value.is_null() {
            // SAFETY: a value from the configuration is a string.
            let text = unsafe { CStr::from_ptr(self.value.cast()) };
            return text.to_string_lossy().parse().map_err(|_| INVALID_ARGUMENT);
        }
        // SAFETY: the user's buffer is large enough, and the caller vouches for the type.
        self.place_of::<T>(Action::Write).map(|place| unsafe { place.read_unaligned() })
    }

    /// The index that `segment` of the path gives: itself, or the next argument if it is `{}`.
    ///
    /// # Safety
    ///
    /// `segment` is from the path, and is asked about once.
    pub unsafe fn index(&self, segment: &str) -> Result<usize, Code> {
        if segment != "{}" {
            return segment.parse().map_err(|_| INVALID_CTL_PATH);
        }
        let mut digits = [0; 24];
        // SAFETY: the user has given a `size_t` for the wildcard, and its digits fit.
        let length =
            unsafe { vsnprintf(digits.as_mut_ptr(), digits.len(), c"%zu".as_ptr(), self.rest) };
        String::from_utf8_lossy(&digits[..length as usize]).parse().map_err(|_| INVALID_ARGUMENT)
    }
}
