//! System V shared memory that the kernel frees when its last user exits.
//!
//! Linux lets a segment be attached after it is marked for removal, so it is marked at once. Unlike
//! `/dev/shm`, it is not capped at 64 MB in a container.
#![allow(unsafe_code)]

use std::io::{Error, ErrorKind, Result};
use std::ptr::null_mut;

use super::{HUGE_PAGE_BYTES, Mapping, Owners};
use crate::Span;

pub(super) struct Attachment {
    span: Span,
    /// The addresses that were reserved around it.
    room: Span,
}

impl Attachment {
    /// Attaches on the border of a huge page, or the kernel could give it none.
    fn new(id: i32) -> Result<Self> {
        let bytes = status(id)?.shm_segsz;
        let room_bytes = bytes.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel picks unused addresses, which are then ours to replace and to unmap.
        unsafe {
            let start = libc::mmap(null_mut(), room_bytes, libc::PROT_NONE, flags, -1, 0);
            if start == libc::MAP_FAILED {
                return Err(Error::last_os_error());
            }
            let room = Span { address: start as usize, bytes: room_bytes };
            let address = room.address.next_multiple_of(HUGE_PAGE_BYTES);
            let attachment = Self { span: Span { address, bytes }, room };
            if libc::shmat(id, address as *const _, libc::SHM_REMAP) as isize == -1 {
                return Err(Error::last_os_error());
            }
            Ok(attachment)
        }
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the addresses are ours, and their `Mapping` is gone. Unmapping detaches.
        unsafe { libc::munmap(self.room.address as *mut _, self.room.bytes) };
    }
}

fn checked(result: i32) -> Result<i32> {
    if result < 0 { Err(Error::last_os_error()) } else { Ok(result) }
}

fn status(id: i32) -> Result<libc::shmid_ds> {
    // SAFETY: the struct is plain integers, which the kernel fills.
    unsafe {
        let mut found = std::mem::zeroed();
        checked(libc::shmctl(id, libc::IPC_STAT, &mut found)).map(|_| found)
    }
}

fn get(key: i32, bytes: usize, flags: i32) -> Result<i32> {
    // SAFETY: the call takes no pointer.
    checked(unsafe { libc::shmget(key, bytes, flags) })
}

fn mark_for_removal(id: i32) {
    // SAFETY: this command takes no buffer.
    unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) };
}

impl Mapping {
    /// Makes a segment, and returns the id that others attach it by.
    ///
    /// It bears `key` only until it is marked for removal, a few microseconds later. That lets
    /// [`Mapping::remove_abandoned`] find the segment of a process that was killed in between.
    pub(crate) fn create_shared(key: i32, bytes: usize, owners: Owners) -> Result<(i32, Self)> {
        let id = get(key, bytes, libc::IPC_CREAT | libc::IPC_EXCL | libc::SHM_NORESERVE | 0o600)?;
        let attachment = Attachment::new(id);
        mark_for_removal(id);
        // An opener that took it for abandoned has removed it.
        let attachment = attachment.map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL | libc::EIDRM) => ErrorKind::NotFound.into(),
            _ => error,
        })?;
        let mut wanted = status(id)?;
        wanted.shm_perm.uid = owners.user;
        if let Some(group) = owners.group {
            (wanted.shm_perm.gid, wanted.shm_perm.mode) = (group, 0o660);
        }
        // SAFETY: the kernel reads the struct that it filled above.
        checked(unsafe { libc::shmctl(id, libc::IPC_SET, &mut wanted) })?;
        Ok((id, Self::shared(attachment)))
    }

    /// Attaches a segment, if it has the size that the caller expects and is closed to strangers.
    pub(crate) fn attach_shared(id: i32, bytes: usize) -> Result<Self> {
        let found = status(id)?;
        if found.shm_segsz != bytes || found.shm_perm.mode & 0o007 != 0 {
            return Err(ErrorKind::NotFound.into());
        }
        let mapping = Self::shared(Attachment::new(id)?);
        if mapping.span().bytes == bytes { Ok(mapping) } else { Err(ErrorKind::NotFound.into()) }
    }

    /// Removes the segment that still bears `key`, if its size shows that it is one of ours.
    pub(crate) fn remove_abandoned(key: i32, is_our_size: impl Fn(usize) -> bool) {
        if let Ok(id) = get(key, 0, 0)
            && status(id).is_ok_and(|found| is_our_size(found.shm_segsz))
        {
            mark_for_removal(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_starts_on_a_huge_page_and_ends_with_its_last_user() {
        let owners = Owners { user: rustix::process::geteuid().as_raw(), group: None };
        let bytes = 3 * HUGE_PAGE_BYTES + 4096;
        let (id, first) = Mapping::create_shared(libc::IPC_PRIVATE, bytes, owners).unwrap();
        let second = Mapping::attach_shared(id, bytes).unwrap();
        assert!([&first, &second].iter().all(|it| it.span().address % HUGE_PAGE_BYTES == 0));
        first.write(bytes - 1, &[7]);
        let mut last = [0];
        second.read_into(bytes - 1, &mut last);
        assert_eq!(last, [7]);
        drop((first, second));
        assert!(status(id).is_err());
    }
}
