//! How full a store is, and what this process has done with it.

use serde::Serialize;

use crate::Result;
use crate::store::Store;
use crate::tier::{Counters, TierKind};

/// One tier, over all its drives or GPUs. The first three fields are the whole store's, and the
/// rest count this opener's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct TierStats {
    /// What it may hold; 0 if it is off.
    pub budget_bytes: u64,
    /// What counts against that.
    pub used_bytes: u64,
    /// The blocks that it holds.
    pub blocks: u64,
    /// Blocks that it served.
    pub hits: u64,
    /// Stored bytes that were read from it.
    pub read_bytes: u64,
    /// Blocks that were written to it.
    pub writes: u64,
    /// Their stored size.
    pub written_bytes: u64,
    /// Blocks that were evicted to make room.
    pub evictions: u64,
    /// Blocks that failed their checks, and were removed.
    pub damaged: u64,
    /// Operations that the system refused.
    pub errors: u64,
}

/// What this opener has done with the remote. Its fill takes a listing: see [`Store::namespaces`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct RemoteStats {
    /// Its URL, without any password.
    pub url: String,
    /// Why it is being passed over, if it is.
    pub problem: Option<String>,
    /// Reads and writes that were sent.
    pub requests: u64,
    /// Chains that wait to be uploaded.
    pub unsent_chains: u64,
    /// Chains that were given up because the link could not keep up.
    pub dropped_chains: u64,
    /// Its traffic.
    #[serde(flatten)]
    pub traffic: TierStats,
}

impl TierStats {
    fn count(&mut self, counters: &Counters) {
        self.hits += counters.hits.get();
        self.read_bytes += counters.read_bytes.get();
        self.writes += counters.writes.get();
        self.written_bytes += counters.written_bytes.get();
        self.evictions += counters.evictions.get();
        self.damaged += counters.damaged.get();
        self.errors += counters.errors.get();
    }
}

/// A store's fill, and this opener's counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Stats {
    /// GPU memory.
    pub hbm: TierStats,
    /// Host memory.
    pub dram: TierStats,
    /// Local drives.
    pub disk: TierStats,
    /// The remote, if there is one.
    pub remote: Option<RemoteStats>,
    /// Keys that `get` found in any tier.
    pub hits: u64,
    /// Keys that it found in none.
    pub misses: u64,
    /// Transfers that were cut off at their deadline.
    pub stalls: u64,
    /// Blocks that were put and never reached a drive.
    pub dropped: u64,
    /// Blocks that `daily_writes` kept off the drives.
    pub skipped: u64,
    /// Their size, before the codec.
    pub skipped_bytes: u64,
    /// Stored bytes that wait for a drive.
    pub unwritten_bytes: u64,
    /// Host memory that is registered with the GPUs so far.
    pub pinned_bytes: u64,
}

impl Store {
    /// The fill of each tier, and this opener's counters.
    pub fn stats(&self) -> Result<Stats> {
        let engine = self.engine()?;
        engine.refresh();
        let mut stats = Stats {
            misses: engine.misses.get(),
            stalls: engine.stalls.get(),
            dropped: engine.outbox.dropped.get(),
            skipped: engine.write_budget.skipped.get(),
            skipped_bytes: engine.write_budget.skipped_bytes.get(),
            unwritten_bytes: engine.outbox.held_bytes() as u64,
            pinned_bytes: engine.gpus.pinned_bytes(),
            ..Stats::default()
        };
        for tier in engine.tiers() {
            let sum = match tier.kind() {
                TierKind::Hbm => &mut stats.hbm,
                TierKind::Dram => &mut stats.dram,
                _ => &mut stats.disk,
            };
            sum.budget_bytes += tier.budget_bytes();
            sum.used_bytes += tier.used_bytes();
            sum.blocks += tier.ledger().view().entries().len() as u64;
            sum.count(tier.counters());
        }
        stats.hits = stats.hbm.hits + stats.dram.hits + stats.disk.hits;
        if let Some(remote) = &engine.remote {
            let (link, mut traffic) = (&remote.tier.link, TierStats::default());
            traffic.count(&link.counters);
            stats.hits += traffic.hits;
            stats.remote = Some(RemoteStats {
                url: link.name.clone(),
                problem: link.problem(),
                requests: link.requests.get(),
                unsent_chains: remote.uploads.unsent().len() as u64,
                dropped_chains: remote.uploads.dropped.get(),
                traffic,
            });
        }
        Ok(stats)
    }

    /// Asks the remote whether it works. The error names a wrong key, bucket, region or endpoint.
    pub fn check_remote(&self) -> Result<()> {
        let engine = self.engine()?;
        let Some(link) = engine.remote_tier().map(|remote| &remote.link) else { return Ok(()) };
        link.check().map_err(|fault| link.error("use", fault))
    }
}
