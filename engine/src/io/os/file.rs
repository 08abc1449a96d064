//! The operating system's own files.

use std::fs::{self, TryLockError};
use std::io::{ErrorKind, IoSliceMut, Result, Write};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{AtFlags, FallocateFlags, StatxFlags};
use rustix::io::{Errno, ReadWriteFlags};

use crate::io::{File, Status};

impl File for fs::File {
    fn status(&self) -> Result<Status> {
        let found = rustix::fs::fstat(self)?;
        Ok(Status {
            bytes: found.st_size as u64,
            allocated_bytes: found.st_blocks as u64 * 512,
            deleted: found.st_nlink == 0,
        })
    }

    fn read_at(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        FileExt::read_at(self, into, offset)
    }

    fn cached_status(&self) -> Result<Status> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let wanted = StatxFlags::SIZE | StatxFlags::BLOCKS | StatxFlags::NLINK;
        let found = rustix::fs::statx(self, c"", flags, wanted)?;
        Ok(Status {
            bytes: found.stx_size,
            allocated_bytes: found.stx_blocks * 512,
            deleted: found.stx_nlink == 0,
        })
    }

    fn read_cached_at(&self, into: &mut [u8], offset: u64) -> Result<usize> {
        match rustix::io::preadv2(
            self,
            &mut [IoSliceMut::new(into)],
            offset,
            ReadWriteFlags::NOWAIT,
        )? {
            // Linux 5.9 and 5.10 say this short of the end, too.
            0 => Err(ErrorKind::WouldBlock.into()),
            bytes => Ok(bytes),
        }
    }

    fn write_at(&self, from: &[u8], offset: u64) -> Result<usize> {
        FileExt::write_at(self, from, offset)
    }

    fn append(&self, bytes: &[u8]) -> Result<()> {
        // `open` has settled for reading, since the file system was read-only.
        let is_for_reading = |error: &_| Errno::from_io_error(error) == Some(Errno::BADF);
        let explain = |error| if is_for_reading(&error) { Errno::ROFS.into() } else { error };
        (&*self).write_all(bytes).map_err(explain)
    }

    fn resize(&self, bytes: u64) -> Result<()> {
        self.set_len(bytes)
    }

    fn punch(&self, range: Range<u64>) -> Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(self, mode, range.start, range.end - range.start)?)
    }

    fn sync(&self) -> Result<()> {
        self.sync_data()
    }

    fn try_lock(&self) -> Result<bool> {
        granted(fs::File::try_lock(self))
    }

    fn try_lock_shared(&self) -> Result<bool> {
        granted(fs::File::try_lock_shared(self))
    }

    fn try_lock_byte(&self, offset: u64) -> Result<bool> {
        match control_lock(self, libc::F_OFD_SETLK, offset, 1) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            locked => locked.map(|_| true),
        }
    }

    fn is_locked_from(&self, offset: u64) -> Result<bool> {
        Ok(control_lock(self, libc::F_OFD_GETLK, offset, 0)? != libc::F_UNLCK)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}

/// Takes or tests an exclusive lock, and returns the kind that the kernel answers with. A length of
/// 0 has no end.
#[allow(unsafe_code)]
fn control_lock(file: &fs::File, command: i32, offset: u64, l_len: i64) -> Result<i32> {
    let (l_type, l_whence) = (libc::F_WRLCK as i16, libc::SEEK_SET as i16);
    let mut lock = libc::flock { l_type, l_whence, l_start: offset as i64, l_len, l_pid: 0 };
    // SAFETY: the descriptor is open, and both commands take a pointer to this struct.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(lock.l_type.into()),
    }
}

fn granted(lock: std::result::Result<(), TryLockError>) -> Result<bool> {
    match lock {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
