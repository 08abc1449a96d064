//! Applies the daily budget of disk writes.

use std::collections::VecDeque;

use super::Engine;
use crate::policy::Ration;
use crate::record::identity::Id;
use crate::sync::Mutex;
use crate::tier::disk::run_bytes;
use crate::tier::memory::Dram;
use crate::tier::{Counter, Tier, groups};
use crate::{DailyWrites, io};

/// How many of the blocks that were skipped last are remembered.
const REMEMBERED_BLOCKS: usize = 1 << 16;

/// The budget, and what it has kept off the drives.
#[derive(Default)]
pub struct WriteBudget {
    pub daily_bytes: Option<u64>,
    pub skipped: Counter,
    pub skipped_bytes: Counter,
    /// Skipped blocks that DRAM alone may still hold, the latest last.
    stranded: Mutex<VecDeque<Id>>,
}

impl WriteBudget {
    pub fn new(setting: Option<DailyWrites>, rooms: impl Iterator<Item = io::Room>) -> Self {
        let daily_bytes = setting.map(|setting| match setting {
            DailyWrites::Bytes(bytes) => bytes,
            DailyWrites::DriveThousandths(thousandths) => {
                let total_bytes: u64 = rooms.map(|room| room.total_bytes).sum();
                (total_bytes / 1000).saturating_mul(thousandths)
            }
        });
        Self { daily_bytes, ..Self::default() }
    }

    /// Takes note of blocks that are in DRAM, and were kept off the drives.
    pub fn strand(&self, ids: impl Iterator<Item = Id>) {
        let mut stranded = self.stranded.lock();
        stranded.extend(ids);
        let excess = stranded.len().saturating_sub(REMEMBERED_BLOCKS);
        stranded.drain(..excess);
    }

    /// Whether any of those `is_stranded` still. Each that is not is asked about only once.
    fn has_stranded(&self, is_stranded: impl Fn(Id) -> bool) -> bool {
        let mut stranded = self.stranded.lock();
        let left = stranded.iter().rposition(|&id| is_stranded(id)).map_or(0, |last| last + 1);
        stranded.truncate(left);
        left > 0
    }
}

impl Engine {
    /// What may still be written, if there are drives and a budget. All processes' writes count.
    pub fn ration(&self) -> Option<Ration> {
        let daily_bytes = self.write_budget.daily_bytes.filter(|_| !self.drives.is_empty())?;
        let now_ms = self.system.now_ms();
        let worn = self.drives.iter().map(|drive| drive.volume.ledger().view().wear());
        let on_the_way = self.outbox.held_bytes() as u64;
        let worn_bytes =
            worn.map(|wear| wear.bytes_at(now_ms)).fold(on_the_way, u64::saturating_add);
        Some(Ration::new(worn_bytes, daily_bytes))
    }

    fn is_only_in(&self, dram: &Dram, id: Id) -> bool {
        let is_in_dram = dram.ledger().view().get(id).is_some();
        is_in_dram && !self.unwritten(&[id]).is_empty()
    }

    /// Sends on from DRAM the blocks that were kept off the drives, now that they are reused.
    pub fn write_reused(&self, chain: &[Id]) {
        let (Some(mut ration), Some(dram)) = (self.ration(), &self.dram) else { return };
        if !ration.is_tight() && !self.write_budget.has_stranded(|id| self.is_only_in(dram, id)) {
            return;
        }
        let ids = self.unwritten(chain);
        let catalog = dram.ledger().view();
        let held = ids.into_iter().map_while(|id| Some((id, catalog.get(id)?.bytes as usize)));
        let taken: Vec<_> = held.take_while(|&(_, bytes)| ration.take(bytes, true)).collect();
        drop(catalog);
        for run in groups(taken, run_bytes(usize::MAX), |&(_, bytes)| bytes) {
            self.defer(run.into_iter().map(|(id, _)| id).collect());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::identity::NamespaceId;

    #[test]
    fn skipped_blocks_are_forgotten_once_none_is_stranded() {
        let (budget, namespace) = (WriteBudget::default(), NamespaceId::of("model"));
        let id = |number: usize| namespace.id(&number.to_le_bytes());
        budget.strand((0..REMEMBERED_BLOCKS + 1).map(id));
        assert!(budget.has_stranded(|other| other == id(1)));
        assert!(!budget.has_stranded(|other| other == id(0)));
        assert!(!budget.has_stranded(|_| true));
    }
}
