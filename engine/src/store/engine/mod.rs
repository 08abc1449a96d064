//! The tiers and threads of an open store.

pub mod descriptions;
pub mod direct_reads;
mod dram_copy;
mod expiry;
pub mod gpus;
mod locate;
mod losses;
pub mod meter;
pub mod outbox;
pub mod remote;
pub mod upload_queue;
pub mod workers;
pub mod write_budget;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use self::descriptions::Descriptions;
use self::gpus::Gpus;
use self::outbox::Outbox;
use self::remote::RemoteAccess;
use self::workers::Workers;
use self::write_budget::WriteBudget;
use crate::io::{Buffer, Directory, Staging, System};
use crate::policy::History;
use crate::record::identity::{Id, Tag};
use crate::sync::{Mutex, RwLock};
use crate::tier::disk::Drive;
use crate::tier::memory::Dram;
use crate::tier::{Counter, Tier};
use crate::{Error, Result};

pub struct Engine {
    pub gpus: Gpus,
    pub dram: Option<Arc<Dram>>,
    pub drives: Vec<Drive>,
    pub remote: Option<RemoteAccess>,
    pub outbox: Outbox,
    pub directories: Vec<Arc<dyn Directory>>,
    /// The drives that were named, and could not be opened.
    pub passed_over: Vec<std::path::PathBuf>,
    /// The first directory, to name in errors.
    pub home: std::path::PathBuf,
    pub descriptions: Descriptions,
    pub staging: Arc<Staging>,
    /// Apart, so that reads pass writes.
    pub loaders: Workers,
    pub savers: Workers,
    pub system: Arc<dyn System>,
    pub max_age: Option<Duration>,
    /// The models that were open or pinned when last seen. `max_age` spares them.
    pub ageless: RwLock<Vec<Tag>>,
    pub read_patience: Duration,
    pub write_patience: Duration,
    pub write_budget: WriteBudget,
    pub tick: AtomicU64,
    pub history: Mutex<History>,
    pub closing: AtomicBool,
    pub misses: Counter,
    pub stalls: Arc<Counter>,
}

impl Engine {
    /// The tiers in GPU and host memory, the fastest first.
    pub fn memory_tiers(&self) -> Vec<Arc<dyn Tier>> {
        let hbm = self.gpus.tiers().into_iter().map(|tier| tier as Arc<dyn Tier>);
        hbm.chain(self.dram.clone().map(|tier| tier as _)).collect()
    }

    /// Every tier, the fastest first. Each drive and each GPU is one.
    pub fn tiers(&self) -> Vec<Arc<dyn Tier>> {
        let mut tiers = self.memory_tiers();
        tiers.extend(self.drives.iter().map(|drive| drive.volume.clone() as Arc<dyn Tier>));
        tiers
    }

    /// Takes in what other processes have stored. Says whether every tier has caught up.
    pub fn refresh(&self) -> bool {
        self.tiers().iter().filter(|tier| !tier.ledger().refresh()).count() == 0
    }

    /// As `refresh`, for a caller who can wait for a log that is being replaced.
    pub fn refresh_within(&self, patience: Duration) {
        self.tiers().iter().for_each(|tier| _ = tier.ledger().refresh_within(patience));
    }

    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        self.staging.take(bytes).map_err(Error::io("map a buffer for", &self.home))
    }

    /// A number for a new call, above that of every call that any process has logged.
    pub fn next_tick(&self) -> u64 {
        let logged = self.tiers().iter().map(|tier| tier.ledger().view().tick()).max();
        self.tick.fetch_max(logged.unwrap_or(0), Ordering::Relaxed);
        self.tick.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Has the next flush cover the drives' copies of `ids`, which a put has found stored.
    pub fn rely_on(&self, ids: &[Id]) {
        self.drives.iter().for_each(|drive| drive.volume.rely_on(ids.iter().copied()));
    }
}

/// How long each step of an open may take. Some make files durable, which a busy disk is slow at.
pub fn open_patience(write_patience: Duration) -> Duration {
    write_patience.max(Duration::from_secs(10))
}
