//! A system that passes everything to the real one, unless a test says otherwise.

use std::io::{ErrorKind, Result, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rewarm::Environment;
use rewarm::io::{Abilities, Access, Directory, File, Os, Owners, Room, Status, System};

#[derive(Default)]
pub struct Rig {
    pub holds_reads: AtomicBool,
    pub holds_writes: AtomicBool,
    /// Holds whoever asks whether an index has grown.
    pub holds_index: AtomicBool,
    pub is_full: AtomicBool,
    pub cannot_punch: AtomicBool,
    /// Reads and writes of values move one page at a time.
    pub is_short: AtomicBool,
    pub ahead_ms: AtomicU64,
    /// What the file system claims to have free, of a terabyte.
    pub free_bytes: AtomicU64,
    pub value_reads: AtomicUsize,
}

/// Its files have no descriptor, so threads do the I/O in place of io_uring.
struct Rigged<T: ?Sized>(Arc<Rig>, Arc<T>);

struct RiggedFile {
    rig: Arc<Rig>,
    real: Arc<dyn File>,
    holds_values: bool,
}

pub const TOTAL_BYTES: u64 = 1 << 40;

pub fn rigged(patience: Duration) -> (Arc<Rig>, Environment) {
    let rig = Arc::new(Rig { free_bytes: TOTAL_BYTES.into(), ..Rig::default() });
    let system = Arc::new(Rigged(rig.clone(), Arc::new(Os)));
    (rig, Environment { system, read_patience: patience, write_patience: patience })
}

impl System for Rigged<Os> {
    fn now_ms(&self) -> u64 {
        Os.now_ms() + self.0.ahead_ms.load(SeqCst)
    }
    fn random(&self) -> u64 {
        Os.random()
    }
    fn directory(&self, path: &Path, create: bool) -> Result<Arc<dyn Directory>> {
        Ok(Arc::new(Rigged(self.0.clone(), self.1.directory(path, create)?)))
    }
}

impl Directory for Rigged<dyn Directory> {
    fn path(&self) -> &Path {
        self.1.path()
    }
    fn owners(&self) -> Owners {
        self.1.owners()
    }
    fn abilities(&self) -> Abilities {
        Abilities { hole_punching: !self.0.cannot_punch.load(SeqCst), ..self.1.abilities() }
    }
    fn room(&self) -> Result<Room> {
        let free_bytes = self.0.free_bytes.load(SeqCst) - crate::fixture::allocated(self.path());
        Ok(Room { total_bytes: TOTAL_BYTES, free_bytes, reserved_bytes: 0 })
    }
    fn list(&self) -> Result<Vec<String>> {
        self.1.list()
    }
    fn open(&self, name: &str, access: Access) -> Result<Arc<dyn File>> {
        let (rig, real) = (self.0.clone(), self.1.open(name, access)?);
        Ok(Arc::new(RiggedFile { rig, real, holds_values: access != Access::Append }))
    }
    fn read(&self, name: &str, limit_bytes: u64) -> Result<Vec<u8>> {
        self.1.read(name, limit_bytes)
    }
    fn publish(
        &self,
        name: &str,
        fill: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.1.publish(name, fill)
    }
    fn remove(&self, name: &str) -> Result<()> {
        self.1.remove(name)
    }
    fn remove_drafts(&self) -> Result<()> {
        self.1.remove_drafts()
    }
    fn sync(&self) -> Result<()> {
        self.1.sync()
    }
}

impl RiggedFile {
    /// Waits while `held` is set, and returns how much of `bytes` may move.
    fn admit(&self, held: &AtomicBool, bytes: usize) -> usize {
        while self.holds_values && held.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        if self.rig.is_short.load(SeqCst) { bytes.min(4096) } else { bytes }
    }
}

impl File for RiggedFile {
    fn status(&self) -> Result<Status> {
        while !self.holds_values && self.rig.holds_index.load(SeqCst) {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.real.status()
    }
    fn read_at(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        let bytes = self.admit(&self.rig.holds_reads, into.len());
        let read = self.real.read_at(&mut into[..bytes], offset);
        self.rig.value_reads.fetch_add(self.holds_values.into(), SeqCst);
        read
    }
    fn write_at(&self, from: &[u8], offset: u64) -> Result<usize> {
        let bytes = self.admit(&self.rig.holds_writes, from.len());
        if self.rig.is_full.load(SeqCst) {
            return Err(ErrorKind::StorageFull.into());
        }
        self.real.write_at(&from[..bytes], offset)
    }
    fn append(&self, bytes: &[u8]) -> Result<()> {
        self.real.append(bytes)
    }
    fn resize(&self, bytes: u64) -> Result<()> {
        self.real.resize(bytes)
    }
    fn punch(&self, range: Range<u64>) -> Result<()> {
        assert!(!self.rig.cannot_punch.load(SeqCst));
        self.real.punch(range)
    }
    fn sync(&self) -> Result<()> {
        self.real.sync()
    }
    fn try_lock(&self) -> Result<bool> {
        self.real.try_lock()
    }
    fn try_lock_shared(&self) -> Result<bool> {
        self.real.try_lock_shared()
    }
    fn try_lock_byte(&self, offset: u64) -> Result<bool> {
        self.real.try_lock_byte(offset)
    }
    fn is_locked_from(&self, offset: u64) -> Result<bool> {
        self.real.is_locked_from(offset)
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}
