//! What operators ask of a whole store: list, verify, collect and purge.

mod differences;
mod erase;
mod list;
mod stats;
mod verify;

use std::sync::Arc;

use serde::Serialize;

pub use self::differences::{Difference, Nearest};
pub use self::erase::Removed;
pub use self::list::Listing;
pub use self::stats::{RemoteStats, Stats, TierStats};
pub use self::verify::Verdict;
use super::engine::Engine;
use crate::catalog::Entry;
use crate::io::Errand;
use crate::{Error, Result};

/// A number of blocks, and the room that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    /// How many blocks.
    pub blocks: u64,
    /// Their stored size.
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, entry: &Entry) {
        self.blocks += 1;
        self.bytes += u64::from(entry.bytes);
    }
}

impl Engine {
    /// Calls `visit` on one entry of each block.
    fn each_block(&self, mut visit: impl FnMut(&Entry)) {
        self.refresh_within(self.write_patience);
        let tiers = self.tiers();
        let catalogs: Vec<_> = tiers.iter().map(|tier| tier.ledger().view()).collect();
        for (at, catalog) in catalogs.iter().enumerate() {
            let is_first =
                |entry: &&Entry| catalogs[..at].iter().all(|other| other.get(entry.id).is_none());
            catalog.entries().iter().filter(is_first).for_each(&mut visit);
        }
    }

    /// Runs a little work on the store's small files, with a deadline.
    fn errand<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        Errand::start(move || work(&engine))
            .wait(self.write_patience)
            .map_err(Error::io("use", &self.home))
    }
}
