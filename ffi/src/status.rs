//! How a call ends: a status, and a message for the calling thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rewarm::Error;

/// How a call ended. A missing or damaged block is a miss, not an error. Later versions may add
/// errors, so compare with REWARM_OK.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names, reason = "C has no scopes")]
pub enum Status {
    /// It worked.
    RewarmOk = 0,
    /// An argument or a setting is wrong. Nothing stored was changed: fix the call.
    RewarmInvalidArgument = 1,
    /// A newer rewarm wrote the store, which was left untouched: upgrade.
    RewarmNewerFormat = 2,
    /// A disk, the remote or a model's source failed: fix it, or go on uncached.
    RewarmStorageError = 3,
    /// A GPU or its driver failed the transfer. The store stays usable.
    RewarmDeviceError = 4,
    /// A tier made no progress: try again later.
    RewarmTimeout = 5,
    /// The store was closed, or was opened before fork(): open it again.
    RewarmClosed = 6,
    /// A fault in rewarm itself: please report it.
    RewarmInternalError = 7,
}

pub struct Failure {
    status: Status,
    message: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => Status::RewarmInvalidArgument,
            Error::NewerFormat { .. } => Status::RewarmNewerFormat,
            Error::Io { .. } => Status::RewarmStorageError,
            Error::Device(_) => Status::RewarmDeviceError,
            Error::Timeout(_) => Status::RewarmTimeout,
            Error::Closed | Error::Forked => Status::RewarmClosed,
        };
        Self { status, message: error.to_string() }
    }
}

pub fn invalid(message: impl Into<String>) -> Failure {
    Error::Invalid(message.into()).into()
}

/// `text` for C, with each NUL spelt out.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function. No panic gets past it.
pub fn guard(body: impl FnOnce() -> Result<()>) -> Status {
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::RewarmOk,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            let message = format!("a fault in rewarm itself: {text}");
            Failure { status: Status::RewarmInternalError, message }
        }
    };
    // Destructors that run at exit find the thread's variables gone.
    let _ = MESSAGE.try_with(|message| message.replace(c_string(&failure.message)));
    failure.status
}

/// The library's version, such as "0.1.0".
///
/// Ownership: the library's, for ever. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn rewarm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Why this thread's last failed call failed, or "" if none has. It is never NULL.
///
/// Ownership: the library's, until this thread's next failure. Threads: each has its own.
#[unsafe(no_mangle)]
pub extern "C" fn rewarm_error_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        let index = std::hint::black_box(3);
        let on_another_thread = || crate::signals::masked(|| panic!("no block {index}\0"));
        assert_eq!(guard(on_another_thread), Status::RewarmInternalError);
        // SAFETY: the message lasts until the next failure.
        let message = unsafe { std::ffi::CStr::from_ptr(rewarm_error_message()) };
        assert_eq!(message, c"a fault in rewarm itself: no block 3\\0");
    }
}
