//! The tiers and threads of an open store.

pub mod descriptions;
mod dram_copy;
pub mod gpus;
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
use self::remote::Far;
use self::workers::Workers;
use self::write_budget::WriteBudget;
use super::call::Chain;
use crate::catalog::{Entry, Event};
use crate::io::{Directory, Staging, System};
use crate::policy::History;
use crate::record::identity::{Id, Tag};
use crate::sync::{Mutex, RwLock};
use crate::tier::disk::{Drive, holds};
use crate::tier::memory::Dram;
use crate::tier::{Counter, Tier, TierKind};

/// A value that is dated further ahead was put under a wrong clock, and may be of any age.
const MAX_SKEW_MS: u64 = 3_600_000;

pub struct Engine {
    pub gpus: Gpus,
    pub dram: Option<Arc<Dram>>,
    pub drives: Vec<Drive>,
    pub far: Option<Far>,
    pub outbox: Outbox,
    pub directories: Vec<Arc<dyn Directory>>,
    /// The first of them, to name in errors.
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

    /// Takes in what other processes have stored.
    pub fn refresh(&self) {
        self.tiers().iter().for_each(|tier| tier.ledger().refresh());
    }

    /// A number for a new call, above that of every call that any process has logged.
    pub fn next_tick(&self) -> u64 {
        let logged = self.tiers().iter().map(|tier| tier.ledger().view().tick()).max();
        self.tick.fetch_max(logged.unwrap_or(0), Ordering::Relaxed);
        self.tick.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// The moment before which a value is past `max_age`.
    pub fn oldest_ms(&self) -> u64 {
        let age_ms = |age: Duration| age.as_millis().try_into().unwrap_or(u64::MAX);
        self.max_age.map_or(0, |age| self.system.now_ms().saturating_sub(age_ms(age)))
    }

    /// Says of an entry whether it is within `max_age` now.
    pub fn is_young(&self) -> impl Fn(&Entry) -> bool + Copy + use<> {
        let oldest_ms = self.oldest_ms();
        let newest_ms = self.max_age.map_or(u64::MAX, |_| self.system.now_ms() + MAX_SKEW_MS);
        move |entry| (oldest_ms..=newest_ms).contains(&entry.born_ms)
    }

    /// Says of an entry whether it is young, or spared by `max_age`.
    pub fn is_fresh(&self) -> impl Fn(&Entry) -> bool + Copy + use<'_> {
        let is_young = self.is_young();
        move |entry| is_young(entry) || self.ageless.read().contains(&entry.id.tag())
    }

    /// Looks again at which models are open or pinned.
    pub fn heed_holds(&self) {
        let held = self.directories.iter().map(|directory| holds::held(&**directory));
        if self.max_age.is_some()
            && let Ok(held) = held.collect::<Result<Vec<_>, _>>()
        {
            *self.ageless.write() = held.concat();
        }
    }

    /// The fastest tier that holds each of `ids`.
    pub fn locate(&self, ids: &[Id]) -> Vec<Option<TierKind>> {
        let (mut found, is_fresh) = (vec![None; ids.len()], self.is_fresh());
        // A value leaves the outbox after it is listed, so it is sought there first.
        self.outbox.mark(ids, |index| found[index] = Some(TierKind::Disk));
        for tier in self.tiers() {
            tier.ledger().refresh();
            let (catalog, kind) = (tier.ledger().view(), tier.kind());
            for (found, &id) in found.iter_mut().zip(ids).filter(|_| !catalog.entries().is_empty())
            {
                if found.is_none_or(|other| kind < other) && catalog.get(id).is_some_and(is_fresh) {
                    *found = Some(kind);
                }
            }
        }
        if let Some(far) = self.far.as_ref().filter(|_| found.contains(&None)) {
            for (found, slot) in found.iter_mut().zip(far.remote.slots(ids, is_fresh)) {
                *found = found.or(slot.map(|_| TierKind::Remote));
            }
        }
        found
    }

    /// The room that each of `ids` takes in DRAM or on disk, if it is there.
    pub fn stored_bytes(&self, ids: &[Id]) -> Vec<Option<usize>> {
        let mut sizes: Vec<_> =
            ids.iter().map(|&id| Some(self.outbox.get(id)?.1.bytes as usize)).collect();
        let is_fresh = self.is_fresh();
        for tier in self.tiers().iter().filter(|tier| tier.kind() != TierKind::Hbm) {
            let catalog = tier.ledger().view();
            for (size, &id) in sizes.iter_mut().zip(ids) {
                *size = size.or(catalog
                    .get(id)
                    .filter(|entry| is_fresh(entry))
                    .map(|entry| entry.bytes as usize));
            }
        }
        sizes
    }

    /// Puts first in line for the remote that start of a chain which is on this host alone.
    pub fn upload_reused(&self, ids: &[Id]) {
        let Some(far) = &self.far else { return };
        let ids = &ids[..self.locate(ids).iter().take_while(|tier| tier.is_some()).count()];
        if far.remote.slots(ids, self.is_fresh()).iter().any(Option::is_none) {
            far.uploads.add(ids.into(), true, None);
        }
    }

    /// Has the next flush cover the drives' copies of `ids`, which a put has found stored.
    pub fn rely_on(&self, ids: &[Id]) {
        self.drives.iter().for_each(|drive| drive.volume.rely_on(ids.iter().copied()));
    }

    /// Counts a use of the whole chain in every tier, so that each keeps what the others serve.
    pub fn touch(&self, chain: &Chain) {
        for tier in self.memory_tiers() {
            let catalog = tier.ledger().view();
            let heeded = chain.uses().filter(|&(id, usage)| catalog.heeds(id, usage));
            let events: Vec<_> = heeded.map(|(id, usage)| Event::Touch { id, usage }).collect();
            drop(catalog);
            tier.ledger().offer(&events);
        }
        for drive in &self.drives {
            let catalog = drive.volume.ledger().view();
            let uses: Vec<_> =
                chain.uses().filter(|&(id, usage)| catalog.heeds(id, usage)).collect();
            if !uses.is_empty() {
                drive.touch(uses);
            }
        }
    }
}
