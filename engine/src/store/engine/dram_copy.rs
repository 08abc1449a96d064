//! Takes private, verified copies of what DRAM holds, for the other tiers.

use super::Engine;
use crate::catalog::Entry;
use crate::record::Head;
use crate::record::identity::Id;
use crate::tier::Run;
use crate::tier::{Tier, total_bytes};

impl Engine {
    /// A run of those of `ids` that are sound in DRAM, if any is.
    pub fn copy_from_dram(&self, ids: &[Id]) -> Option<Run> {
        let dram = self.dram.as_ref().filter(|_| !ids.is_empty())?;
        let catalog = dram.ledger().view();
        let mut entries: Vec<Entry> =
            ids.iter().filter_map(|&id| catalog.get(id)).copied().collect();
        drop(catalog);
        let (mut buffer, mut at) = (self.buffer(total_bytes(&entries).max(1)).ok()?, 0);
        let unsound = entries.extract_if(.., |entry| {
            let record = &mut buffer[at..at + entry.bytes as usize];
            dram.copy(entry, record);
            let sound = Head::verified(record, entry.id).is_ok();
            at += if sound { record.len() } else { 0 };
            !sound
        });
        let _ = dram.discard(&unsound.collect::<Vec<_>>());
        (!entries.is_empty()).then(|| Run::packed(buffer, entries))
    }
}
