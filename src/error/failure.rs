//! An error, and its kinds.

use std::any::Any;
use std::borrow::Cow;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::shortage::Shortage;

/// What went wrong, for callers that act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The size is zero, or above `isize::MAX`.
    InvalidSize,
    /// The alignment is not a power of two, or is larger than 1 GiB.
    InvalidAlignment,
    /// The pointer is not the start of a live block of this manager or registry.
    InvalidPointer,
    /// A setting is out of range or cannot be parsed.
    InvalidConfig,
    /// The manager's maximum size leaves no room for the request.
    LimitExceeded,
    /// The provider has no memory left, or the size is above 4 TiB. Of a provider's errors, only
    /// this kind makes a manager reclaim and try again.
    OutOfMemory,
    /// The provider, device or stream cannot do this, its driver is not installed, or the manager
    /// is closed or abandoned.
    Unsupported,
    /// The provider, a stream or a fence failed for another reason.
    Provider,
    /// The strategy panicked or broke its contract.
    Strategy,
    /// The manager's log could not be written, or a socket for sharing failed.
    Io,
    /// The sub-pool is [asleep](crate::SubPoolHandle::sleep).
    Asleep,
    /// The bytes are no handle of a shared block, or of one that can be opened here, or the block
    /// is no longer exported.
    InvalidHandle,
}

/// A failure: its [kind](Self::kind), its cause in words, and the driver's own
/// [code](Self::code) where there is one.
///
/// Mappings and providers make their own:
///
/// ```
/// use subpool::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::OutOfMemory, "the device is full").with_code(2);
/// assert_eq!(error.to_string(), "the device is full (driver code 0x2)");
/// ```
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: Cow<'static, str>,
    code: Option<i64>,
    shortage: Option<Shortage>,
}

impl Error {
    /// An error whose `message` names the cause.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), code: None, shortage: None }))
    }

    /// Attaches the driver's own result code.
    #[must_use]
    pub fn with_code(mut self, code: i64) -> Self {
        self.0.code = Some(code);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The driver's own result code, if a driver call failed.
    pub fn code(&self) -> Option<i64> {
        self.0.code
    }

    /// What was held when an allocation failed for lack of memory.
    pub fn shortage(&self) -> Option<&Shortage> {
        self.0.shortage.as_ref()
    }

    #[cold]
    pub(crate) fn with_shortage(mut self, shortage: Shortage) -> Self {
        self.0.shortage = Some(shortage);
        self.with_suffix(shortage)
    }

    #[cold]
    pub(crate) fn map_kind(mut self, change: impl FnOnce(ErrorKind) -> ErrorKind) -> Self {
        self.0.kind = change(self.0.kind);
        self
    }

    /// Puts what was being done in front of the cause.
    #[cold]
    pub(crate) fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{doing}: {}", self.0.message).into();
        self
    }

    /// Adds a remark after the cause.
    #[cold]
    pub(crate) fn with_suffix(mut self, remark: impl fmt::Display) -> Self {
        self.0.message = format!("{}; {remark}", self.0.message).into();
        self
    }

    #[cold]
    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Unsupported, "the manager is closed")
    }

    /// Whether giving memory back could make the call succeed.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self.kind(), ErrorKind::LimitExceeded | ErrorKind::OutOfMemory)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.0.code {
            None => Ok(()),
            Some(code @ ..0) => write!(f, " (driver code {code})"),
            Some(code) => write!(f, " (driver code {code:#x})"),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// Runs a user's strategy, provider or stream code, and turns its panic into an error of `kind`,
/// so that no bookkeeping is ever left half done.
#[inline]
pub(crate) fn contain<T>(kind: ErrorKind, call: impl FnOnce() -> T) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(call)).map_err(|panic| panicked(kind, panic.as_ref()))
}

#[cold]
fn panicked(kind: ErrorKind, panic: &dyn Any) -> Error {
    let culprit = match kind {
        ErrorKind::Strategy => "strategy",
        ErrorKind::Io => "log's writer",
        _ => "provider or stream",
    };
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    Error::new(kind, format!("the {culprit} panicked: {text}"))
}
