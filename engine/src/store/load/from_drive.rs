//! A load's reads of a drive, and what follows when one fails.

use std::io::ErrorKind;
use std::sync::Arc;

use super::deliver::{Batch, Memory};
use super::{Goal, Load, Source};
use crate::Error;
use crate::catalog::{Entry, Standing};
use crate::store::call::Payload;
use crate::store::engine::workers;
use crate::tier::Tier;
use crate::tier::disk::{self, Pages, Reading, Request};

/// Decoding this much takes about as long as waking another thread for it.
const QUICK_BYTES: usize = 512 << 10;

/// One read of a drive.
struct Read {
    load: Arc<Load>,
    source: usize,
    found: Vec<(usize, Entry)>,
}

impl Reading for Read {
    fn is_wanted(&self) -> bool {
        self.load.is_wanted()
    }

    fn finish(self: Box<Self>, pages: std::io::Result<Pages>, is_idle: bool) {
        let engine = self.load.engine.clone();
        let Self { load, source, found } = *self;
        // A repeated read is copied to DRAM, which may have to wait for other writers.
        let is_quick = is_idle
            && matches!(load.goal, Goal::Fill(Payload { gpu: None, .. }))
            && pages.as_ref().is_ok_and(|pages| pages.buffer.len() <= QUICK_BYTES)
            && (engine.dram.is_none() || !load.was_served(source, &found));
        let task = move || match pages {
            Ok(pages) => {
                load.deliver(Batch { source, found, memory: Memory::Pages(Arc::new(pages)) })
            }
            Err(error) => load.recover(source, found, error),
        };
        if is_quick { workers::perform(task) } else { engine.loaders.spawn(task) }
    }
}

impl Load {
    pub fn read(self: &Arc<Self>, source: usize, drive: usize, found: Vec<(usize, Entry)>) {
        let drive = &self.engine.drives[drive];
        let mut reads = disk::merge(found, usize::MAX);
        reads.sort_by_key(|(_, found)| found[0].0);
        for (addresses, found) in reads {
            let request = Request {
                addresses,
                reading: Box::new(Read { load: self.clone(), source, found }),
            };
            match self.goal {
                Goal::Prefetch | Goal::Export(_) => drive.read_later(request),
                _ => drive.read(request),
            }
        }
    }

    fn was_served(&self, source: usize, found: &[(usize, Entry)]) -> bool {
        self.sources[source].tier(&self.engine).is_some_and(|tier| {
            let catalog = tier.ledger().view();
            found.iter().any(|(_, entry)| catalog.standing(entry.id) == Some(Standing::Served))
        })
    }

    /// Goes on after a read that failed.
    fn recover(self: &Arc<Self>, source: usize, found: Vec<(usize, Entry)>, error: std::io::Error) {
        let Source::Drive(at) = self.sources[source] else { return };
        let is_lost =
            error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::EIO);
        // A bad sector should cost only the values on it.
        if is_lost && found.len() > 1 && error.kind() != ErrorKind::NotFound {
            return found.into_iter().for_each(|one| self.read(source, at, vec![one]));
        }
        if is_lost {
            return self.pass_on(source, found);
        }
        let volume = &self.engine.drives[at].volume;
        let error = Error::io("read from", volume.directory().path())(error);
        volume.counters().failed(&error);
        match self.goal {
            Goal::Check => self.progress.fail(error),
            _ => self.seek(source + 1, found.into_iter().map(|(index, _)| index).collect(), false),
        }
    }
}
