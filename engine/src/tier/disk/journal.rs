//! A drive's log: one file a generation, which every process appends to.

use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::catalog::{EVENT_BYTES, Generation, Log, Tail};
use crate::io::{Access, Directory, File, PAGE_BYTES, Status};
use crate::tier::names::INDEX;

const READ_BYTES: u64 = 256 << 10;
/// A listing may miss both generations while one replaces the other.
const LISTINGS: usize = 4;
const RETRIES: usize = 2;
/// With more, the drive has failed and not the log, which may be whole again when it is back.
const MAX_BAD_PAGES: usize = 16;

pub struct Journal(pub Arc<dyn Directory>);

struct JournalFile {
    number: u64,
    file: Arc<dyn File>,
    bad_pages: AtomicUsize,
}

impl Log for Journal {
    fn newest(&self) -> Result<Option<Arc<dyn Generation>>> {
        let open = || {
            let number = INDEX.list(&*self.0)?.pop().ok_or(ErrorKind::NotFound)?;
            let file = self.0.open(&INDEX.name(number), Access::Append)?;
            Ok(JournalFile { number, file, bad_pages: 0.into() })
        };
        let missing = |opened: &Result<JournalFile>| {
            opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let opened = (0..LISTINGS).map(|_| open()).find(|opened| !missing(opened));
        Ok(opened.transpose()?.map(|file| Arc::new(file) as _))
    }

    fn publish(
        &self,
        number: u64,
        _count: usize,
        mut events: &mut dyn Iterator<Item = [u8; EVENT_BYTES]>,
    ) -> Result<()> {
        let mut fill = |out: &mut dyn std::io::Write| {
            (&mut events).try_for_each(|event| out.write_all(&event))
        };
        self.0.publish_once(&INDEX.name(number), &mut fill)?;
        self.remove_old()
    }
}

impl Journal {
    /// Deletes every generation but the newest.
    pub fn remove_old(&self) -> Result<()> {
        let numbers = INDEX.list(&*self.0)?;
        // Its publisher may not have made the newest durable yet, or may have died first.
        if numbers.len() > 1 {
            self.0.sync()?;
        }
        numbers.iter().rev().skip(1).try_for_each(|&old| self.0.remove(&INDEX.name(old)))
    }
}

impl Generation for JournalFile {
    fn number(&self) -> u64 {
        self.number
    }

    fn append(&self, events: &[u8]) -> Result<()> {
        self.file.append(events)
    }

    fn read(&self, cursor: &mut u64, out: &mut Vec<u8>) -> Result<Tail> {
        read_on(self.file.status()?, cursor, out, |into, at| self.read_past_damage(into, at))
    }

    /// With nothing new this is one `statx`, which the kernel answers from memory.
    fn read_cached(&self, cursor: &mut u64, out: &mut Vec<u8>) -> Result<Tail> {
        read_on(self.file.cached_status()?, cursor, out, |into, at| {
            self.file.read_cached_at(into, at)
        })
    }

    fn size_bytes(&self) -> Option<u64> {
        self.file.status().ok().map(|status| status.bytes)
    }

    fn sync(&self) -> Result<()> {
        self.file.sync()
    }
}

impl JournalFile {
    /// A page that cannot be read counts as zeros, so that it costs only the events on it.
    fn read_past_damage(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        let is_unreadable = |read: &Result<usize>| {
            read.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EIO))
        };
        let mut read = self.file.read_at(into, offset);
        let bytes = into.len().min(PAGE_BYTES - offset as usize % PAGE_BYTES);
        for _ in 0..RETRIES {
            if is_unreadable(&read) {
                read = self.file.read_at(&mut into[..bytes], offset);
            }
        }
        if is_unreadable(&read) && self.bad_pages.fetch_add(1, Ordering::Relaxed) < MAX_BAD_PAGES {
            into[..bytes].fill(0);
            return Ok(bytes);
        }
        read
    }
}

fn read_on(
    status: Status,
    cursor: &mut u64,
    out: &mut Vec<u8>,
    read_at: impl FnOnce(&mut [u8], u64) -> Result<usize>,
) -> Result<Tail> {
    let Some(new_bytes) = status.bytes.checked_sub(*cursor) else { return Ok(Tail::Gone) };
    if new_bytes > 0 {
        let start = out.len();
        out.resize(start + new_bytes.min(READ_BYTES) as usize, 0);
        let read = read_at(&mut out[start..], *cursor);
        out.truncate(start + read.as_ref().map_or(0, |&bytes| bytes));
        let bytes = read? as u64;
        *cursor += bytes;
        if bytes > 0 && bytes < new_bytes {
            return Ok(Tail::More);
        }
    }
    Ok(if status.deleted { Tail::Gone } else { Tail::End })
}
