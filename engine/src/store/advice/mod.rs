//! Load or recompute, for an inference engine's scheduler.
//!
//! An [`Advisor`] keeps the measured speeds and the queues of the tiers. For each request it begins
//! a [`Restore`], which asks the remote, fetches ahead, and says how much of the prompt is sooner
//! loaded than computed. A worker holds each load to its [`Rival`].

mod choice;
mod download;
mod race;
mod request;
mod restore;
mod sought;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

pub use choice::{Prefill, Shape};
pub use race::{Rival, Timing};
pub use restore::{Advice, Prompt, Restore, Strand};

use super::Store;
use super::engine::Engine;
use super::engine::meter::Meter;
use super::transfer::Progress;
use crate::sync::{Instant, Mutex};
use crate::{Error, Result, TierKind};

/// The share of a recompute that a request may spend on finding out whether a load is faster.
const RISK: f64 = 0.05;
/// What it may spend in any case, while the remote keeps having blocks. Each lookup that finds
/// nothing halves it.
const GRACE_SECONDS: f64 = 0.2;

/// Decides for one scheduler.
pub struct Advisor(Arc<Shared>);

struct Shared {
    engine: Weak<Engine>,
    always_loads: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    disk: Meter,
    grace_seconds: f64,
    /// How long lookups that found nothing have lately taken.
    miss_seconds: f64,
    /// Of the last prompt that was found on the remote.
    remote_bytes_per_token: f64,
    /// By restore, the oldest first.
    queue: BTreeMap<u64, Queued>,
    next_number: u64,
}

/// What one restore has asked of the tiers.
#[derive(Default)]
struct Queued {
    /// Downloads, each with the mean size of its blocks.
    fetches: Vec<(Arc<Progress>, u64)>,
    /// Moved, or being moved, from disk to DRAM.
    prefetched_bytes: u64,
    /// Being read from disk by the workers.
    loading_bytes: u64,
}

impl Advisor {
    /// With `always_loads`, whatever is stored is loaded, however slow its tier.
    pub fn new(store: &Store, always_loads: bool) -> Result<Self> {
        let engine = Arc::downgrade(&store.engine()?);
        let state = State { grace_seconds: GRACE_SECONDS, ..State::default() }.into();
        Ok(Self(Arc::new(Shared { engine, always_loads, state })))
    }

    /// Starts looking for a prompt's blocks, and fetching those that are worth it. Call it as the
    /// request arrives. It does not wait.
    pub fn begin<K: AsRef<[u8]>>(&self, prompt: &Prompt<'_, K>) -> Result<Restore> {
        Restore::begin(self.0.clone(), prompt)
    }

    /// The stored bytes a second that a tier has lately delivered, if it has been measured.
    pub fn bytes_per_second(&self, tier: TierKind) -> Result<Option<f64>> {
        Ok(self.0.bytes_per_second(&*self.0.engine()?, tier))
    }
}

impl Shared {
    fn engine(&self) -> Result<Arc<Engine>> {
        self.engine.upgrade().ok_or(Error::Closed)
    }

    fn bytes_per_second(&self, engine: &Engine, tier: TierKind) -> Option<f64> {
        match tier {
            TierKind::Disk => self.state.lock().disk.bytes_per_second(Instant::now()),
            TierKind::Remote => {
                engine.remote.as_ref().and_then(|remote| remote.pace.bytes_per_second(&remote.tier))
            }
            TierKind::Hbm | TierKind::Dram => None,
        }
    }
}

impl State {
    fn loading_bytes(&self) -> u64 {
        self.queue.values().map(|queued| queued.loading_bytes).sum()
    }

    /// What restores other than `number` have yet to download. Once that one has started its own
    /// download, only those before it count.
    fn fetching_bytes(&self, number: u64) -> u64 {
        let has_started = self.queue.get(&number).is_some_and(|own| !own.fetches.is_empty());
        let ahead = self.queue.range(..if has_started { number } else { u64::MAX });
        let open = ahead.flat_map(|(_, queued)| &queued.fetches).filter(|(it, _)| it.is_open());
        open.map(|(fetch, block_bytes)| fetch.remaining().0 as u64 * block_bytes).sum()
    }
}
