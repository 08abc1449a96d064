//! Applies the daily budget of disk writes.

use super::Engine;
use crate::policy::Ration;
use crate::record::identity::Id;
use crate::tier::disk::run_bytes;
use crate::tier::{Counter, Tier, groups};
use crate::{DailyWrites, io};

/// The budget, and what it has kept off the drives.
#[derive(Default)]
pub struct WriteBudget {
    pub daily_bytes: Option<u64>,
    pub skipped: Counter,
    pub skipped_bytes: Counter,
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

    /// Sends on from DRAM the blocks that were kept off the drives, now that they are reused.
    pub fn write_reused(&self, chain: &[Id]) {
        let may_lack = |ration: &Ration| ration.is_tight() || self.write_budget.skipped.get() > 0;
        let (Some(mut ration), Some(dram)) = (self.ration().filter(may_lack), &self.dram) else {
            return;
        };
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
