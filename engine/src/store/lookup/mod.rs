//! Asks the remote which keys it has.

mod sliding_window;

use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::engine::remote::RemoteAccess;
use super::transfer::{OnStall, Progress, Transfer};
use crate::record::identity::Id;
use crate::tier::TierKind;
use crate::tier::remote::Walk;

/// A lookup that takes longer counts as a miss. It goes on, for the next caller's sake.
pub const LOOKUP_PATIENCE: Duration = Duration::from_secs(3);

impl Engine {
    /// Learns which of a chain's keys the remote has, as far as no local tier has them.
    pub fn discover(&self, remote: &RemoteAccess, ids: &[Id], trusts_absence: bool) {
        let tiers = self.locate(ids);
        let end = tiers.iter().rposition(Option::is_none).map_or(0, |last| last + 1);
        let may_skip = &|at: usize| tiers[at].is_some_and(|tier| tier != TierKind::Remote);
        let walk = Walk { ids: &ids[..end], may_skip, is_fresh: &self.is_fresh(), trusts_absence };
        // The link has counted and logged a failure, which for the caller is a miss.
        let _ = remote.tier.walk(&walk);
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
            Some(remote) => {
                let (engine, progress) = (self.clone(), progress.clone());
                remote.seekers.spawn(move || {
                    if let Some(remote) = engine.working_remote().filter(|_| progress.is_open()) {
                        engine.discover(remote, &ids, false);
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
