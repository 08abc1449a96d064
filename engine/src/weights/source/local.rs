//! Files that the operating system serves, from a disk or a mount.

use std::fs::OpenOptions;
use std::io::IoSliceMut;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rustix::fs::Advice;
use rustix::io::{Errno, ReadWriteFlags};

use super::{File, Listing, MAX_INDEX_BYTES, REQUESTS, Reader, Source};
use crate::io::{PAGE_BYTES, in_parallel};
use crate::weights::shard::Shard;
use crate::{Error, Result};

struct Local {
    shard: Shard,
    is_near: bool,
    /// The same file, read past the page cache.
    direct: Option<std::fs::File>,
}

pub fn list(source: &Source) -> Result<Listing> {
    let path = PathBuf::from(&source.location);
    let paths = if path.is_dir() {
        let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names: std::io::Result<Vec<_>> =
            path.read_dir().and_then(|entries| entries.map(|entry| entry.map(name)).collect());
        let read_index = |name: &str| {
            let (path, mut text) = (path.join(name), Vec::new());
            let read = std::fs::File::open(&path).and_then(|file| {
                std::io::Read::read_to_end(
                    &mut std::io::Read::take(file, MAX_INDEX_BYTES),
                    &mut text,
                )
            });
            read.map(|_| text).map_err(Error::io("read", &path))
        };
        let chosen = source.choose(names.map_err(Error::io("list", &path))?, read_index)?;
        chosen.into_iter().map(|name| path.join(name)).collect()
    } else {
        vec![path.clone()]
    };
    Ok(Listing::new(open(&paths)?))
}

/// Opens `paths`, and returns once any further write must show in their timestamps.
pub fn open(paths: &[PathBuf]) -> Result<Vec<File>> {
    let shards =
        in_parallel(REQUESTS, paths, |path| Shard::open(path).map(Local::new).map(Arc::new))?;
    std::thread::sleep(shards.iter().map(|it| it.shard.settling_time()).max().unwrap_or_default());
    in_parallel(REQUESTS, &shards, |local| {
        // A dirty page can be changed through a mapping under the same ctime.
        let _ = local.shard.file.sync_data();
        Ok(File {
            label: local.shard.path.display().to_string(),
            size_bytes: local.shard.size_bytes(),
            version: local.shard.fingerprint()?.to_string(),
            sha256: None,
            reader: local.clone(),
        })
    })
}

impl Local {
    fn new(shard: Shard) -> Self {
        let (is_near, mut options) = (!shard.is_remote(), OpenOptions::new());
        options.read(true).custom_flags(libc::O_DIRECT);
        let same_file = format!("/proc/self/fd/{}", shard.file.as_raw_fd());
        Self { direct: is_near.then(|| options.open(same_file).ok()).flatten(), is_near, shard }
    }
}

impl Reader for Local {
    fn read_unless(&self, _: &AtomicBool, offset: u64, out: &mut [u8]) -> Result<()> {
        let read = self.shard.read(out, offset);
        if !self.is_near {
            // The store keeps these bytes, so the page cache need not.
            let bytes = NonZeroU64::new(out.len() as u64);
            let _ = rustix::fs::fadvise(&self.shard.file, offset, bytes, Advice::DontNeed);
        }
        self.shard.check_unchanged().and(read)
    }

    fn read_pages(&self, bytes: Range<u64>, pages: &mut [u8]) -> Result<()> {
        let skip = bytes.start as usize % PAGE_BYTES;
        let wanted = skip..skip + (bytes.end - bytes.start) as usize;
        match self.direct.as_ref().map(|file| file.read_at(pages, bytes.start - skip as u64)) {
            Some(Ok(count)) if count >= wanted.end => self.shard.check_unchanged(),
            _ => self.read(bytes.start, &mut pages[wanted]),
        }
    }

    fn is_near(&self) -> bool {
        self.is_near
    }

    fn is_in_memory(&self, offset: u64) -> bool {
        // `mincore` calls every page resident if the caller may not write to the file.
        let mut byte = [0];
        let mut into = [IoSliceMut::new(&mut byte)];
        // A file system that cannot say is read through the page cache, as other loaders do.
        rustix::io::preadv2(&self.shard.file, &mut into, offset, ReadWriteFlags::NOWAIT)
            != Err(Errno::AGAIN)
    }
}
