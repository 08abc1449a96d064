//! The errors of the engine, one kind for each thing that a caller can do about them.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The result of an engine call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A missing or damaged block is a miss, not an error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or a setting is wrong. Nothing stored was changed: fix the call.
    #[error("{0}")]
    Invalid(String),
    /// The store was written by a newer rewarm, and was left untouched: upgrade.
    #[error(
        "{} holds a store of format {found}, and this rewarm reads format {supported}: \
         upgrade rewarm or use another directory",
        dir.display()
    )]
    NewerFormat {
        /// The store's directory.
        dir: PathBuf,
        /// The format that the store has.
        found: u32,
        /// The newest format that this build reads.
        supported: u32,
    },
    /// The system refused an operation: fix the machine, or go on uncached.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was attempted, as a verb phrase.
        action: &'static str,
        /// The file or directory concerned.
        path: PathBuf,
        /// The system's answer.
        cause: io::Error,
    },
    /// A GPU or its driver failed the transfer. The store stays usable.
    #[error("{0}")]
    Device(String),
    /// A tier made no progress for this long: try again later.
    #[error("the store made no progress for {0:?}: a disk is hung or overloaded")]
    Timeout(Duration),
    /// The store was closed: open it again.
    #[error("the store is closed")]
    Closed,
    /// The store belongs to the parent process: open one in this process.
    #[error("this store was opened before fork(): open a new one in the child process")]
    Forked,
}

impl Clone for Error {
    fn clone(&self) -> Self {
        match *self {
            Self::Invalid(ref why) => Self::Invalid(why.clone()),
            Self::NewerFormat { ref dir, found, supported } => {
                Self::NewerFormat { dir: dir.clone(), found, supported }
            }
            Self::Io { action, ref path, ref cause } => {
                let retold = || io::Error::new(cause.kind(), cause.to_string());
                let cause = cause.raw_os_error().map_or_else(retold, io::Error::from_raw_os_error);
                Self::Io { action, path: path.clone(), cause }
            }
            Self::Device(ref why) => Self::Device(why.clone()),
            Self::Timeout(patience) => Self::Timeout(patience),
            Self::Closed => Self::Closed,
            Self::Forked => Self::Forked,
        }
    }
}

impl Error {
    /// Names the action and the path of a failed system call, for `map_err`.
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}
