//! The steps of an open that touch a disk. Each has a deadline, and a drive that misses one, or
//! fails it, is passed over.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Purpose;
use crate::io::{Directory, Errand, Room, System};
use crate::tier::disk::Volume;
use crate::tier::memory::Dram;
use crate::tier::names::FORMAT_VERSION;
use crate::tier::{Tier, names};
use crate::{Error, Result, Settings, machine};

pub struct Opener {
    pub system: Arc<dyn System>,
    pub purpose: Purpose,
    pub patience: Duration,
    pub passed_over: RefCell<Vec<PathBuf>>,
}

impl Opener {
    /// Runs one step on all drives at once.
    fn on_each<T: Send + 'static, Step: FnOnce() -> Result<T> + Send + 'static>(
        &self,
        steps: impl Iterator<Item = (PathBuf, Step)>,
    ) -> Result<Vec<T>> {
        let errands: Vec<_> = steps.map(|(path, step)| (path, Errand::start(step))).collect();
        let mut failed = Vec::new();
        let opened = survivors(errands.into_iter().map(|(path, errand)| {
            let outcome = errand.wait(self.patience).map_err(Error::io("open the store in", &path));
            outcome.flatten().inspect_err(|_| failed.push(path))
        }))?;
        self.passed_over.borrow_mut().extend(failed);
        Ok(opened)
    }

    pub fn directories(&self, paths: &[PathBuf]) -> Result<Vec<Arc<dyn Directory>>> {
        // Every directory is checked before any is written to.
        let found = self.on_each(paths.iter().cloned().map(|path| {
            let (system, purpose) = (self.system.clone(), self.purpose);
            (path.clone(), move || checked_directory(&path, &*system, purpose))
        }))?;
        for (at, directory) in found.iter().enumerate() {
            if found[..at].iter().any(|other| other.path() == directory.path()) {
                let dir = directory.path().display();
                return Err(Error::Invalid(format!("dir: {dir} is named twice")));
            }
        }
        self.on_each(found.into_iter().map(|directory| {
            (directory.path().into(), move || {
                names::mark_as_store(&*directory)
                    .map_err(Error::io("write to", directory.path()))?;
                Ok(directory)
            })
        }))
    }

    pub fn room(&self, directory: &Arc<dyn Directory>) -> Option<Room> {
        let directory = directory.clone();
        Errand::start(move || directory.room()).wait(self.patience).flatten().ok()
    }

    pub fn check_dram(&self, named_bytes: Option<u64>) -> Result<()> {
        let limit = self.system.memory_bytes();
        let Some(wanted) = named_bytes.filter(|&bytes| bytes > limit) else { return Ok(()) };
        let (wanted, limit) = (bytesize::ByteSize(wanted), bytesize::ByteSize(limit));
        let message = format!("dram: {wanted} is more than the {limit} that this process may use");
        Err(Error::Invalid(message))
    }

    pub fn dram(
        &self,
        settings: &Settings,
        directory: &Arc<dyn Directory>,
    ) -> Result<Option<Arc<Dram>>> {
        let (named_bytes, home, system) = (settings.dram, directory.clone(), self.system.clone());
        let budget_bytes = named_bytes.unwrap_or_else(machine::default_dram_bytes);
        let errand = match self.purpose {
            Purpose::Inspect => Errand::start(move || Dram::join(&*home, system)),
            Purpose::Use if budget_bytes == 0 => return Ok(None),
            Purpose::Use => {
                Errand::start(move || Dram::open(&*home, budget_bytes, system).map(Some))
            }
        };
        // A disk that takes no file for the pool still serves reads.
        let is_unwritable = |error: &std::io::Error| {
            use std::io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull, TimedOut};
            matches!(error.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem | TimedOut)
                || error.raw_os_error() == Some(libc::EIO)
        };
        let dram = match errand.wait(self.patience).flatten() {
            Err(error)
                if named_bytes.is_none() || is_unwritable(&error) && settings.disk != Some(0) =>
            {
                tracing::warn!("cannot share memory, so there is no DRAM tier: {error}");
                None
            }
            opened => opened.map_err(Error::io("make the DRAM tier of", directory.path()))?,
        };
        if let (Some(dram), Some(named)) = (&dram, named_bytes)
            && dram.budget_bytes() != named
        {
            let size = bytesize::ByteSize(dram.budget_bytes());
            tracing::warn!("dram stays {size} until every process that shares it has exited");
        }
        Ok(dram.map(Arc::new))
    }

    pub fn volumes(
        &self,
        directories: &[Arc<dyn Directory>],
        budget_bytes: Option<u64>,
    ) -> Result<Vec<Arc<Volume>>> {
        let volumes = self.on_each(directories.iter().cloned().map(|directory| {
            let (system, purpose) = (self.system.clone(), self.purpose);
            (directory.path().into(), move || {
                let opened = Volume::open(directory.clone(), budget_bytes, system);
                let mut volume =
                    opened.map_err(Error::io("read the index in", directory.path()))?;
                if purpose == Purpose::Inspect {
                    volume.inherit_budget();
                }
                Ok(Arc::new(volume))
            })
        }))?;
        if self.purpose == Purpose::Use {
            self.tidy(&volumes);
        }
        Ok(volumes)
    }

    /// Brings volumes within their budgets. One that cannot be written to still serves reads.
    fn tidy(&self, volumes: &[Arc<Volume>]) {
        let start = |volume: Arc<Volume>| {
            Errand::start(move || {
                // A full disk may have room for the log once it has been trimmed.
                let collected = volume.collect();
                volume.record_budget().and_then(|()| volume.ledger().settle()).and(collected)
            })
        };
        let errands: Vec<_> = volumes.iter().cloned().map(start).collect();
        for (volume, errand) in volumes.iter().zip(errands) {
            let path = volume.directory().path();
            if let Err(error) = errand.wait_while(self.patience, || volume.progress()).flatten() {
                volume.counters().failed(&Error::io("tidy", path)(error));
            }
            if volume.budget_bytes() == 0 {
                let dir = path.display();
                tracing::warn!(
                    "{dir} is over 80% full, so the store cannot grow: free some space, or set disk"
                );
            }
        }
    }
}

/// The drives that work. Only the loss of all is an error.
fn survivors<T>(attempts: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let (mut opened, mut errors) = (Vec::new(), Vec::new());
    for attempt in attempts {
        match attempt {
            Ok(drive) => opened.push(drive),
            Err(error @ Error::NewerFormat { .. }) => return Err(error),
            Err(error) => errors.push(error),
        }
    }
    if opened.is_empty() {
        return Err(errors.remove(0));
    }
    errors.iter().for_each(|error| tracing::warn!("{error}; going on with the other drives"));
    Ok(opened)
}

fn checked_directory(
    path: &Path,
    system: &dyn System,
    purpose: Purpose,
) -> Result<Arc<dyn Directory>> {
    let action = if purpose == Purpose::Use { "keep a store in" } else { "open the store in" };
    let directory =
        system.directory(path, purpose == Purpose::Use).map_err(Error::io(action, path))?;
    let version = names::FORMAT.list(&*directory).map_err(Error::io("list", path))?.pop();
    match version.map(|version| version as u32) {
        Some(found) if found > FORMAT_VERSION => {
            Err(Error::NewerFormat { dir: path.to_owned(), found, supported: FORMAT_VERSION })
        }
        None if purpose == Purpose::Inspect => {
            let cause =
                std::io::Error::new(std::io::ErrorKind::NotFound, "there is no store there");
            Err(Error::io(action, path)(cause))
        }
        _ => Ok(directory),
    }
}
