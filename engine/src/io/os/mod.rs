//! The real machine: its clock, its randomness and its directories.

mod file;

use std::fs::{self, DirBuilder, OpenOptions, Permissions};
use std::io::{BufWriter, ErrorKind, Read, Result, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Abilities, Access, Directory, File, Owners, PAGE_BYTES, Room, System};

const DRAFT_SUFFIX: &str = ".rewarm-draft";
/// A draft's writer locks it just after creating it; an empty one younger than this may be alive.
const DRAFT_GRACE: Duration = Duration::from_secs(60);
/// The `statfs` types of NFS, SMB, CIFS, SMB2, Ceph and 9P, where direct I/O forgoes read-ahead.
pub const NETWORK_TYPES: [u32; 6] =
    [0x6969, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0xC3_6400, 0x102_1997];

/// The operating system's own files, clock and randomness.
#[derive(Clone, Copy, Debug, Default)]
pub struct Os;

impl System for Os {
    fn now_ms(&self) -> u64 {
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }

    // A generator in memory would repeat its numbers on both sides of a fork.
    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel gives random bytes")
    }

    fn directory(&self, path: &Path, create: bool) -> Result<Arc<dyn Directory>> {
        if create && !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        }
        let path = path.canonicalize()?;
        let metadata = path.metadata()?;
        if !metadata.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        if create {
            match rustix::fs::access(&path, rustix::fs::Access::WRITE_OK) {
                // A store that is there still serves reads.
                Err(Errno::ROFS) => {}
                writable => writable?,
            }
        }
        let me = rustix::process::geteuid();
        let shared = is_a_groups(metadata.mode());
        let owners = Owners {
            // What root leaves in a user's store must stay usable by that user.
            user: if me.is_root() { metadata.uid() } else { me.as_raw() },
            group: shared.then_some(metadata.gid()),
        };
        Ok(Arc::new(OsDirectory { path, owners, abilities: OnceLock::new() }))
    }
}

pub fn is_on_a_network(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| NETWORK_TYPES.contains(&(found.f_type as u32)))
}

/// Whether the owner has made a directory a group's: setgid, and writable by the group.
pub fn is_a_groups(mode: u32) -> bool {
    mode & 0o2020 == 0o2020
}

struct OsDirectory {
    path: PathBuf,
    owners: Owners,
    abilities: OnceLock<Abilities>,
}

impl OsDirectory {
    fn hand_over(&self, file: &fs::File) -> Result<()> {
        if self.owners.group.is_some() {
            file.set_permissions(Permissions::from_mode(0o660))?;
        }
        if self.owners.user != rustix::process::geteuid().as_raw() {
            // Root without CAP_CHOWN keeps the file, which is still private.
            let _ = std::os::unix::fs::fchown(file, Some(self.owners.user), None);
        }
        Ok(())
    }

    fn probe(&self) -> Abilities {
        let network = is_on_a_network(&self.path);
        let file = tempfile::tempfile_in(&self.path).ok();
        let direct = |file: &fs::File| rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok();
        // A disk too full for a probe says nothing against punching, which is what would free it.
        let refuses_punch = |file: &fs::File| {
            file.punch(0..PAGE_BYTES as u64)
                .is_err_and(|error| error.kind() == ErrorKind::Unsupported)
        };
        Abilities {
            direct_io: !network && file.as_ref().is_some_and(direct),
            hole_punching: !file.as_ref().is_some_and(refuses_punch),
            network,
        }
    }
}

impl Directory for OsDirectory {
    fn path(&self) -> &Path {
        &self.path
    }

    fn owners(&self) -> Owners {
        self.owners
    }

    fn abilities(&self) -> Abilities {
        *self.abilities.get_or_init(|| self.probe())
    }

    fn room(&self) -> Result<Room> {
        let found = rustix::fs::statvfs(&self.path)?;
        Ok(Room {
            total_bytes: found.f_blocks * found.f_frsize,
            free_bytes: found.f_bavail * found.f_frsize,
            reserved_bytes: found.f_bfree.saturating_sub(found.f_bavail) * found.f_frsize,
        })
    }

    fn list(&self) -> Result<Vec<String>> {
        let names = fs::read_dir(&self.path)?.map(|entry| entry.map(|entry| entry.file_name()));
        names.filter_map(|name| name.map(|name| name.into_string().ok()).transpose()).collect()
    }

    fn open(&self, name: &str, access: Access) -> Result<Arc<dyn File>> {
        let direct =
            matches!(access, Access::Pages | Access::NewPages) && self.abilities().direct_io;
        let mut options = OpenOptions::new();
        options.read(true).mode(0o600);
        options.custom_flags(libc::O_NOFOLLOW | if direct { libc::O_DIRECT } else { 0 });
        let mut writable = options.clone();
        writable.write(true).append(access == Access::Append);
        let path = self.path.join(name);
        let file = match writable.create_new(access == Access::NewPages).open(&path) {
            Err(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => {
                options.open(&path).or(Err(error))?
            }
            opened => opened?,
        };
        if access == Access::NewPages {
            self.hand_over(&file)?;
        } else if access == Access::Append {
            // Noting the time of a read can wait for the disk. Only a file's owner may forgo it.
            let _ = rustix::fs::fcntl_setfl(&file, OFlags::APPEND | OFlags::NOATIME);
        }
        Ok(Arc::new(file))
    }

    fn read(&self, name: &str, limit_bytes: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        fs::File::open(self.path.join(name))?.take(limit_bytes).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn publish(
        &self,
        name: &str,
        fill: &mut dyn FnMut(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let draft = tempfile::Builder::new().suffix(DRAFT_SUFFIX).tempfile_in(&self.path)?;
        // Whoever else has the lock is deleting the draft, and may be stopped before it lets go.
        File::try_lock(draft.as_file())?;
        self.hand_over(draft.as_file())?;
        let mut writer = BufWriter::with_capacity(1 << 20, draft.as_file());
        fill(&mut writer)?;
        writer.into_inner()?.sync_data()?;
        draft.persist_noclobber(self.path.join(name))?;
        self.sync()
    }

    fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.path.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }

    fn remove_drafts(&self) -> Result<()> {
        for name in self.list()?.iter().filter(|name| name.ends_with(DRAFT_SUFFIX)) {
            let Ok(draft) = fs::File::open(self.path.join(name)) else { continue };
            let metadata = draft.metadata()?;
            let age = metadata.modified()?.elapsed().unwrap_or_default();
            if (metadata.len() > 0 || age > DRAFT_GRACE) && File::try_lock(&draft)? {
                self.remove(name)?;
            }
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        fs::File::open(&self.path)?.sync_all()
    }
}
