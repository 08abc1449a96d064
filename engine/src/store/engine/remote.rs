//! The remote tier as a store holds it: the tier, its threads, and lookups that do not block.

use std::sync::Arc;
use std::time::Duration;

use super::Engine;
use super::meter::Pace;
use super::upload_queue::Uploads;
use super::workers::Workers;
use crate::io::Threads;
use crate::record::identity::Id;
use crate::store::transfer::{OnStall, Progress, Transfer};
use crate::tier::TierKind;
use crate::tier::remote::{Remote, Walk};

const LOOKUP_THREADS: usize = 16;
/// Each holds one piece, so this bounds the memory of downloads too.
const FETCH_THREADS: usize = 12;
/// A lookup that takes longer counts as a miss. It goes on, for the next caller's sake.
pub const LOOKUP_PATIENCE: Duration = Duration::from_secs(3);

pub struct Far {
    pub remote: Arc<Remote>,
    pub uploads: Arc<Uploads>,
    pub seekers: Workers,
    pub fetchers: Workers,
    pub pace: Pace,
}

impl Far {
    pub fn start(remote: Remote, threads: &Threads) -> std::io::Result<Self> {
        Ok(Self {
            remote: Arc::new(remote),
            uploads: Arc::default(),
            seekers: Workers::sized("seek", LOOKUP_THREADS, threads)?,
            fetchers: Workers::sized("fetch", FETCH_THREADS, threads)?,
            pace: Pace::default(),
        })
    }
}

impl Drop for Far {
    fn drop(&mut self) {
        self.uploads.stop();
    }
}

impl Engine {
    /// The remote tier, if there is one and it works.
    pub fn working_remote(&self) -> Option<&Far> {
        self.far.as_ref().filter(|far| far.remote.link.is_up())
    }

    /// Learns which of a chain's keys the remote has, as far as no local tier has them.
    pub fn discover(&self, far: &Far, ids: &[Id], trusts_absence: bool) {
        let tiers = self.locate(ids);
        let end = tiers.iter().rposition(Option::is_none).map_or(0, |last| last + 1);
        let may_skip = &|at: usize| tiers[at].is_some_and(|tier| tier != TierKind::Remote);
        let walk = Walk { ids: &ids[..end], may_skip, is_fresh: &self.is_fresh(), trusts_absence };
        // The link has counted and logged a failure, which for the caller is a miss.
        let _ = far.remote.walk(&walk);
    }

    /// Starts finding out which keys of a chain are present, on the remote too.
    pub fn begin_lookup(self: &Arc<Self>, ids: Vec<Id>) -> Transfer {
        let patience = LOOKUP_PATIENCE.min(self.read_patience);
        let progress = Progress::new(ids.len(), patience, OnStall::Miss, self.stalls.clone());
        let tiers = self.locate(&ids);
        let (present, unknown): (Vec<_>, Vec<_>) =
            (0..ids.len()).partition(|&at| tiers[at].is_some());
        progress.settle(present, true);
        match self.working_remote().filter(|_| !unknown.is_empty()) {
            None => progress.settle(unknown, false),
            Some(far) => {
                let (engine, progress) = (self.clone(), progress.clone());
                far.seekers.spawn(move || {
                    if let Some(far) = engine.working_remote().filter(|_| progress.is_open()) {
                        engine.discover(far, &ids, false);
                    }
                    let tiers = engine.locate(&ids);
                    let (found, absent): (Vec<_>, Vec<_>) =
                        unknown.iter().partition(|&&at| tiers[at].is_some());
                    progress.settle(found, true);
                    progress.settle(absent, false);
                });
            }
        }
        Transfer(progress)
    }
}
