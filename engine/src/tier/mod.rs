//! The places where records are kept: GPU memory, host memory, drives and a remote store.

mod counters;
pub mod disk;
pub mod memory;
pub mod names;
pub mod remote;
mod run;

pub use counters::{Counter, Counters};
pub use run::{Run, groups, total_bytes};

use crate::catalog::{Entry, Ledger};

/// A kind of tier, the fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TierKind {
    /// GPU memory.
    Hbm,
    /// Host memory, shared by the processes of a store.
    Dram,
    /// Local drives.
    Disk,
    /// A store that hosts share.
    Remote,
}

impl TierKind {
    /// The name of the tier's setting.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hbm => "hbm",
            Self::Dram => "dram",
            Self::Disk => "disk",
            Self::Remote => "remote",
        }
    }
}

/// What every tier on this host does alike. Reads and writes differ too much to share a form.
pub trait Tier: Send + Sync {
    fn kind(&self) -> TierKind;
    fn ledger(&self) -> &Ledger;
    fn counters(&self) -> &Counters;
    fn budget_bytes(&self) -> u64;
    /// What counts against the budget.
    fn used_bytes(&self) -> u64;
    /// Removes entries, and their bytes with them.
    fn erase(&self, entries: &[Entry]) -> std::io::Result<()>;
    /// Removes entries and no others, even where their bytes must then stay.
    fn unlist(&self, entries: &[Entry]) -> std::io::Result<()> {
        self.erase(entries)
    }
    /// A number that grows while long work is getting on.
    fn progress(&self) -> u64 {
        self.ledger().commits()
    }
    /// Frees what killed writers left, and evicts what is over the budget.
    fn collect(&self) -> std::io::Result<()>;

    /// Counts and logs a failure of upkeep, which no caller waits for.
    fn report(&self, outcome: std::io::Result<()>) {
        if let Err(error) = outcome {
            let tier = self.kind().name();
            self.counters().failed(&format_args!("cannot tidy the {tier} tier: {error}"));
        }
    }

    /// Erases the entries that are `doomed`.
    fn erase_where(&self, doomed: &dyn Fn(&Entry) -> bool) -> std::io::Result<()> {
        self.ledger().catch_up()?;
        let catalog = self.ledger().view();
        let entries: Vec<_> = catalog.entries().iter().copied().filter(doomed).collect();
        drop(catalog);
        self.erase(&entries)
    }

    /// Removes entries whose bytes failed their checks. One that was evicted while it was read is
    /// gone already, and was not damaged.
    fn discard(&self, unsound: &[Entry]) -> std::io::Result<()> {
        if unsound.is_empty() {
            return Ok(());
        }
        let _ = self.ledger().catch_up();
        let held = |entry: &&Entry| self.ledger().view().holds(entry);
        let damaged: Vec<_> = unsound.iter().filter(held).copied().collect();
        self.counters().found_damaged(damaged.len(), self.kind().name());
        self.unlist(&damaged).inspect_err(|error| {
            self.counters().failed(&format_args!("cannot remove a damaged block: {error}"));
        })
    }
}

/// How many events a log may grow by between snapshots, beyond doubling, in a tier of this size.
fn slack_events(budget_bytes: u64) -> usize {
    (budget_bytes / 256 / crate::catalog::EVENT_BYTES as u64).clamp(32, 1 << 16) as usize
}
