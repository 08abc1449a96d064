//! An open store: its tiers, and the paths that blocks take through them.

pub mod advice;
mod call;
pub mod engine;
mod load;
mod lookup;
mod maintain;
mod namespace;
mod open;
mod save;
pub mod settings;
mod transfer;
mod upkeep;
pub mod upload;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use call::Blocks;
use call::Route;
use engine::Engine;
pub use engine::descriptions::Description;
pub use maintain::{
    Difference, Listing, Nearest, RemoteStats, Removed, Stats, Tally, TierStats, Verdict,
};
pub use namespace::Namespace;
pub use open::Environment;
use open::Purpose;
pub use transfer::Transfer;
pub use watch::Watch;

use crate::codec::Dtype;
use crate::io::{Deadlines, Directory, Errand, Threads, patient, process_id};
use crate::record::identity::NamespaceId;
use crate::sync::RwLock;
use crate::sync::channel::{self, Sender};
use crate::{Error, Result, Settings};

/// An open store. Clones share it, and it closes when they and their namespaces are all gone.
///
/// Any number of threads, and of processes, may use one store at once.
#[derive(Clone)]
pub struct Store(Arc<Handle>);

struct Handle {
    running: RwLock<Option<Running>>,
    process: u32,
}

struct Running {
    engine: Arc<Engine>,
    _stop_upkeep: Sender<()>,
    await_threads: Box<dyn Fn(Duration) + Send + Sync>,
}

impl Store {
    /// Opens a store, making it if need be, and brings it within its budgets.
    pub fn open(settings: &Settings) -> Result<Self> {
        Self::open_on(settings, Environment::default())
    }

    /// As [`Store::open`], on another system or with other deadlines.
    pub fn open_on(settings: &Settings, environment: Environment) -> Result<Self> {
        Self::start(settings, environment, Purpose::Use)
    }

    /// Opens an existing store to look at or tidy it. Nothing is evicted unasked, and a disk budget
    /// that is not named is the one that was named last.
    pub fn inspect(settings: &Settings) -> Result<Self> {
        Self::start(settings, Environment::default(), Purpose::Inspect)
    }

    fn start(settings: &Settings, environment: Environment, purpose: Purpose) -> Result<Self> {
        let settings = settings.resolve()?;
        let (threads, await_threads) = Threads::new();
        let engine = Arc::new(open::engine(&settings, environment, purpose, &threads)?);
        let (stop_upkeep, stop) = channel::bounded(0);
        if purpose == Purpose::Use {
            engine
                .staging
                .populate(engine.drives.iter().map(|drive| drive.likely_buffer_bytes()).sum());
            upkeep::start(&engine, &threads, &stop)
                .and_then(|()| upload::start(&engine, &threads))
                .map_err(Error::io("start threads for", &engine.home))?;
        }
        let running =
            Running { engine, _stop_upkeep: stop_upkeep, await_threads: Box::new(await_threads) };
        Ok(Self(Arc::new(Handle { running: Some(running).into(), process: process_id() })))
    }

    /// The blocks called `name`. `dtype` steers the codec, and is no part of their identity.
    pub fn namespace(&self, name: &str, dtype: Dtype) -> Result<Namespace> {
        self.described_namespace(
            &Description { name: name.into(), ..Description::default() },
            dtype,
        )
    }

    /// As [`Store::namespace`], with facts for `rewarm ls` to show.
    pub fn described_namespace(
        &self,
        description: &Description,
        dtype: Dtype,
    ) -> Result<Namespace> {
        let engine = self.engine()?;
        engine.descriptions.add(description, engine.read_patience)?;
        Ok(self.unlisted_namespace(&description.name, dtype))
    }

    /// As [`Store::namespace`], for a caller that stores nothing, and so leaves no description.
    pub(crate) fn unlisted_namespace(&self, name: &str, dtype: Dtype) -> Namespace {
        let (store, id) = (self.clone(), NamespaceId::of(name));
        Namespace { store, id, dtype, route: Route::default() }
    }

    /// Takes note of the models that are open or pinned now, which `max_age` spares.
    pub(crate) fn heed_holds(&self) -> Result<()> {
        let engine = self.engine()?;
        if engine.max_age.is_some() {
            let patience = engine.read_patience;
            // On a hung disk the model is not spared, and loads from its source.
            let _ = Errand::start(move || engine.heed_holds()).wait(patience);
        }
        Ok(())
    }

    /// As [`Namespace::warm`] for all the namespaces that `is_wanted`, but it waits for the copies.
    /// Returns their size in bytes.
    pub fn warm(&self, is_wanted: impl Fn(&Description) -> bool) -> Result<u64> {
        let engine = self.engine()?;
        let mut tags = engine.descriptions.tags();
        tags.retain(|&tag| engine.descriptions.get(tag).is_some_and(|it| is_wanted(&it)));
        let Some((bytes, progress)) = load::warm(engine, &tags) else { return Ok(0) };
        Transfer(progress).wait().map(|_| bytes)
    }

    /// The directories in use. A drive that could not be opened is not among them.
    pub fn dirs(&self) -> Result<Vec<PathBuf>> {
        Ok(self.engine()?.directories.iter().map(|directory| directory.path().into()).collect())
    }

    /// Those directories, for small files. Each call to one has a deadline.
    pub(crate) fn directories(&self) -> Result<Vec<Arc<dyn Directory>>> {
        let engine = self.engine()?;
        let deadlines = Deadlines { usual: engine.read_patience, durable: engine.write_patience };
        Ok(engine.directories.iter().map(|it| patient(it.clone(), deadlines)).collect())
    }

    /// Waits until all that was put is durable on disk, and on the remote if there is one that may
    /// be written to. Fails if any of it could not be.
    pub fn flush(&self) -> Result<()> {
        let engine = self.engine()?;
        engine.flush().and_then(|()| engine.flush_remote(engine.write_patience))
    }

    /// Flushes, and frees the store's threads and memory. Later calls fail; this one may be repeated.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        if process_id() != self.0.process {
            return Err(Error::Forked);
        }
        self.0.running.read().as_ref().map(|running| running.engine.clone()).ok_or(Error::Closed)
    }
}

impl Handle {
    fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    fn close(&self) -> Result<()> {
        if self.is_forked() {
            return Ok(());
        }
        let Some(running) = self.running.write().take() else { return Ok(()) };
        let Running { engine, _stop_upkeep: stop_upkeep, await_threads } = running;
        engine.closing.store(true, Ordering::Relaxed);
        let (flushed, patience) = (engine.flush(), engine.read_patience);
        if let Err(error) = engine.flush_remote(patience) {
            tracing::warn!("{error}; what is on disk will be uploaded after the next start");
        }
        engine.remote.iter().for_each(|remote| remote.uploads.stop());
        drop((stop_upkeep, engine));
        await_threads(patience);
        flushed
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_forked() {
            // Its threads and its memory are the parent's.
            std::mem::forget(self.running.get_mut().take());
        } else if let Err(error) = self.close() {
            tracing::warn!("{error}");
        }
    }
}
