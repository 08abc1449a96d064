//! Directories and files, as the tiers use them.

use std::io::{ErrorKind, Result, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

/// The alignment of direct I/O, and the unit in which disk space is counted and freed.
pub const PAGE_BYTES: usize = 4096;

/// How a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Buffered, to be read and appended to.
    Append,
    /// Buffered, to be read and written anywhere.
    Bytes,
    /// For whole pages, past the page cache where that works.
    Pages,
    /// As `Pages`, for a file that must not exist yet.
    NewPages,
}

/// Who may read what a store keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owners {
    /// The user who owns the store.
    pub user: u32,
    /// The group that shares it, if its directory is group-writable and setgid.
    pub group: Option<u32>,
}

/// What a directory's file system offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Abilities {
    /// Whether values pass the page cache by.
    pub direct_io: bool,
    /// Whether part of a file can be freed.
    pub hole_punching: bool,
    /// Whether it is served over a network.
    pub network: bool,
}

/// The size of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Room {
    /// Its whole size.
    pub total_bytes: u64,
    /// What this user can still write.
    pub free_bytes: u64,
    /// What is free, but not to this user.
    pub reserved_bytes: u64,
}

impl Room {
    /// How much may be written before less than a fifth is free; negative once it is. Kubernetes
    /// evicts pods before a disk is full, so a store with no budget stops there. Where much is
    /// reserved, that fifth could be all there is, so it is capped at a quarter of the rest.
    pub fn spare_bytes(self) -> i64 {
        let usable_bytes = self.total_bytes.saturating_sub(self.reserved_bytes);
        self.free_bytes as i64 - (self.total_bytes / 5).min(usable_bytes / 4) as i64
    }
}

/// A flat directory.
pub trait Directory: Send + Sync {
    /// Where it is.
    fn path(&self) -> &Path;
    /// Who its files belong to.
    fn owners(&self) -> Owners;
    /// What its file system offers.
    fn abilities(&self) -> Abilities;
    /// How full its file system is.
    fn room(&self) -> Result<Room>;
    /// The names of its files.
    fn list(&self) -> Result<Vec<String>>;
    /// Opens a file.
    fn open(&self, name: &str, access: Access) -> Result<Arc<dyn File>>;
    /// Reads a small file whole, or its first `limit_bytes`.
    fn read(&self, name: &str, limit_bytes: u64) -> Result<Vec<u8>>;
    /// Makes a file appear whole and durable, or fails with `AlreadyExists`.
    fn publish(&self, name: &str, fill: &mut dyn FnMut(&mut dyn Write) -> Result<()>)
    -> Result<()>;
    /// Publishes a file that any process may be the first to make.
    fn publish_once(
        &self,
        name: &str,
        fill: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        match self.publish(name, fill) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            published => published,
        }
    }
    /// Deletes a file, if it is there.
    fn remove(&self, name: &str) -> Result<()>;
    /// Deletes what processes that died in `publish` left behind.
    fn remove_drafts(&self) -> Result<()>;
    /// Makes its list of files durable.
    fn sync(&self) -> Result<()>;
}

/// What the file system knows of an open file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// Its length.
    pub bytes: u64,
    /// The space that it takes.
    pub allocated_bytes: u64,
    /// Whether it has been deleted.
    pub deleted: bool,
}

/// An open file.
pub trait File: Send + Sync {
    /// Its size, and whether it still has a name.
    fn status(&self) -> Result<Status>;
    /// Reads once; the count may be short.
    fn read_at(&self, into: &mut [u8], offset: u64) -> Result<usize>;
    /// As `status`, but fails where that could wait for a disk or a server.
    fn cached_status(&self) -> Result<Status> {
        Err(ErrorKind::WouldBlock.into())
    }
    /// As `read_at`, but fails where that could wait for a disk or a server.
    fn read_cached_at(&self, _into: &mut [u8], _offset: u64) -> Result<usize> {
        Err(ErrorKind::WouldBlock.into())
    }
    /// Writes once; the count may be short.
    fn write_at(&self, from: &[u8], offset: u64) -> Result<usize>;
    /// Adds `bytes` to the end, with no other process's bytes among them.
    fn append(&self, bytes: &[u8]) -> Result<()>;
    /// Sets its length. New bytes take no space.
    fn resize(&self, bytes: u64) -> Result<()>;
    /// Frees a range, which then reads as zeros.
    fn punch(&self, range: Range<u64>) -> Result<()>;
    /// Makes its contents durable.
    fn sync(&self) -> Result<()>;
    /// Locks it until it is closed or the process dies. False if another opener holds it.
    fn try_lock(&self) -> Result<bool>;
    /// Takes a lock that keeps `try_lock` out, and that others may hold too.
    fn try_lock_shared(&self) -> Result<bool>;
    /// Locks one byte, which need not exist, until this is dropped. False if another opener has.
    fn try_lock_byte(&self, offset: u64) -> Result<bool>;
    /// Whether another opener has locked any byte from `offset` on.
    fn is_locked_from(&self, offset: u64) -> Result<bool>;
    /// Its descriptor, for io_uring. Without one, threads call `read_at` and `write_at`.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
