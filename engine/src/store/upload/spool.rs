//! The chains that wait for the remote, on disk, so that another process sends them after a kill.
//!
//! Each process appends to a file of its own, which it holds locked. A chain is its ids, ended by
//! an id of zeros. Damage can only make up ids that no tier holds, so there is no checksum.

use std::io::Result;
use std::sync::Arc;
use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use crate::io::{Access, Directory, File, Threads};
use crate::record::identity::Id;
use crate::store::engine::upload_queue::Uploads;
use crate::store::engine::{Engine, open_patience};
use crate::sync::Instant;
use crate::sync::channel::{self, Receiver, RecvTimeoutError};
use crate::tier::names::UPLOADS;

const MAX_UNWRITTEN_CHAINS: usize = 1 << 12;
/// Twice what the queue holds.
const MAX_BYTES: u64 = 64 << 20;
const TIDY_EVERY: Duration = Duration::from_secs(1);
const ADOPT_EVERY: Duration = Duration::from_secs(10);

struct Spool {
    directory: Arc<dyn Directory>,
    uploads: Arc<Uploads>,
    number: u64,
    file: Option<Arc<dyn File>>,
}

/// Takes over what dead processes left, and starts the thread that keeps our own file.
pub fn start(engine: &Engine, uploads: &Arc<Uploads>, threads: &Threads) -> Result<()> {
    if engine.drives.is_empty() {
        return Ok(());
    }
    let (directory, number) = (engine.directories[0].clone(), engine.system.random());
    let mut spool = Spool { directory, uploads: uploads.clone(), number, file: None };
    let (sender, chains) = channel::bounded(MAX_UNWRITTEN_CHAINS);
    *uploads.spool.lock() = Some(sender);
    let (adopting, adopted) = channel::bounded::<()>(0);
    threads.spawn("spool", move || {
        report(spool.open().and_then(|_| spool.adopt()));
        drop(adopting);
        spool.run(&chains);
    })?;
    // The first flush covers what was adopted, unless the disk is hung.
    let _ = adopted.recv_timeout(open_patience(engine.write_patience));
    Ok(())
}

/// The chains in a spool's file.
pub fn chains(bytes: &[u8]) -> Vec<Arc<[Id]>> {
    let ids = bytes.chunks(size_of::<Id>()).filter_map(|id| Id::read_from_bytes(id).ok());
    let ids: Vec<_> = ids.collect();
    ids.split(|&id| id == Id::default()).filter(|chain| !chain.is_empty()).map(Arc::from).collect()
}

/// Without its spool a process still uploads, and a disk that fails is reported by its tier.
fn report(outcome: Result<()>) {
    outcome.unwrap_or_else(|error| tracing::debug!("cannot keep the list of uploads: {error}"));
}

impl Spool {
    fn run(mut self, chains: &Receiver<Arc<[Id]>>) {
        let (mut tidied_at, mut adopted_at) = (Instant::now(), Instant::now());
        loop {
            match chains.recv_timeout(TIDY_EVERY) {
                Ok(chain) => report(self.append(&chain)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if tidied_at.elapsed() >= TIDY_EVERY {
                tidied_at = Instant::now();
                report(self.tidy());
            }
            if adopted_at.elapsed() >= ADOPT_EVERY {
                adopted_at = Instant::now();
                report(self.adopt());
            }
        }
        if self.uploads.unsent().is_empty() {
            report(self.directory.remove(&UPLOADS.name(self.number)));
        }
    }

    /// Our file. Until it is locked another process may take it for a dead one's and delete it.
    fn open(&mut self) -> Result<Arc<dyn File>> {
        let is_linked = |file: &Arc<dyn File>| file.status().is_ok_and(|status| !status.deleted);
        if let Some(file) = self.file.clone().filter(is_linked) {
            return Ok(file);
        }
        let name = UPLOADS.name(self.number);
        self.directory.publish_once(&name, &mut |_| Ok(()))?;
        let file = self.directory.open(&name, Access::Append)?;
        self.file = file.try_lock()?.then(|| file.clone());
        Ok(file)
    }

    fn append(&mut self, chain: &[Id]) -> Result<()> {
        self.open()?.append([chain, &[Id::default()]].concat().as_bytes())
    }

    fn tidy(&mut self) -> Result<()> {
        let (file, unsent) = (self.open()?, self.uploads.unsent());
        let bytes = file.status()?.bytes;
        let needed_bytes: usize =
            unsent.iter().map(|chain| (chain.len() + 1) * size_of::<Id>()).sum();
        if bytes > 2 * needed_bytes as u64 {
            file.resize(0)?;
            unsent.iter().try_for_each(|chain| self.append(chain))?;
        }
        Ok(())
    }

    fn adopt(&mut self) -> Result<()> {
        for number in UPLOADS.list(&*self.directory)? {
            let name = UPLOADS.name(number);
            let Ok(file) = self.directory.open(&name, Access::Append) else { continue };
            if number == self.number || !file.try_lock()? {
                continue;
            }
            for chain in chains(&self.directory.read(&name, 2 * MAX_BYTES)?) {
                self.uploads.add(chain.clone(), false, None);
                self.append(&chain)?;
            }
            self.directory.remove(&name)?;
        }
        Ok(())
    }
}
