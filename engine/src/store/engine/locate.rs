//! Where values are, as far as this process knows without asking anyone.

use super::Engine;
use crate::catalog::Entry;
use crate::record::identity::Id;
use crate::tier::{Tier, TierKind};

impl Engine {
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
        if let Some(remote) = self.remote.as_ref().filter(|_| found.contains(&None)) {
            for (found, slot) in found.iter_mut().zip(remote.tier.slots(ids, is_fresh)) {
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
                *size =
                    size.or(catalog.get(id).filter(|entry| is_fresh(entry)).map(Entry::size_bytes));
            }
        }
        sizes
    }

    /// Whether a drive lists each of `ids`.
    pub fn on_drives(&self, ids: &[Id]) -> Vec<bool> {
        let mut listed = vec![false; ids.len()];
        self.mark_on_drives(ids, &mut listed);
        listed
    }

    /// Those of `ids` that no drive has or is about to have.
    pub fn unwritten(&self, ids: &[Id]) -> Vec<Id> {
        let mut written = vec![false; ids.len()];
        // A value leaves the outbox after it is listed, so it is sought there first.
        self.outbox.mark(ids, |index| written[index] = true);
        self.mark_on_drives(ids, &mut written);
        ids.iter()
            .zip(written)
            .filter_map(|(&id, is_written)| (!is_written).then_some(id))
            .collect()
    }

    fn mark_on_drives(&self, ids: &[Id], marks: &mut [bool]) {
        for drive in &self.drives {
            let catalog = drive.volume.ledger().view();
            for (mark, &id) in marks.iter_mut().zip(ids) {
                *mark = *mark || catalog.get(id).is_some();
            }
        }
    }
}
