//! Reads and checks all that a store holds.

use serde::Serialize;

use super::Tally;
use crate::Result;
use crate::store::Store;
use crate::store::load::{self, Source};
use crate::tier::{groups, total_bytes};

/// `verify` reports its progress after about this much.
const VERIFY_BYTES: usize = 256 << 20;

/// What `verify` found. A block in two tiers is checked, and counted, twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Verdict {
    /// All that there was to check.
    pub total: Tally,
    /// What has been checked so far.
    pub checked: Tally,
    /// How many blocks were damaged. They have been removed.
    pub damaged: u64,
    /// How many of the remote's packs were damaged. They have been deleted.
    pub damaged_packs: u64,
}

impl Store {
    /// Reads and checks every block in DRAM, on disk and on the remote, and removes those that are damaged.
    pub fn verify(&self, mut progress: impl FnMut(&Verdict)) -> Result<Verdict> {
        let engine = self.engine()?;
        engine.refresh_within(engine.write_patience);
        let drives = load::drives(&engine);
        let (mut verdict, mut work) = (Verdict::default(), Vec::new());
        for source in engine.dram.clone().map(Source::Dram).into_iter().chain(drives) {
            let tier = source.tier(&engine).expect("DRAM and drives are tiers");
            let mut entries = tier.ledger().view().entries().to_vec();
            entries.sort_unstable_by_key(|entry| entry.address);
            entries.iter().for_each(|entry| verdict.total.add(entry));
            work.push((source, entries));
        }
        let mut packs =
            engine.remote_tier().map(|remote| remote.list(None)).transpose()?.unwrap_or_default();
        packs.retain(|listed| listed.first.is_some());
        verdict.total.bytes += packs.iter().map(|listed| listed.object.bytes).sum::<u64>();
        for (source, entries) in work {
            let damaged = &source.tier(&engine).expect("as above").counters().damaged;
            for group in groups(entries, VERIFY_BYTES, |entry| (entry.bytes as usize).max(4096)) {
                let (before, ids) = (damaged.get(), group.iter().map(|entry| entry.id).collect());
                load::check(&engine, ids, vec![source.clone()]).wait()?;
                verdict.damaged += damaged.get() - before;
                verdict.checked.blocks += group.len() as u64;
                verdict.checked.bytes += total_bytes(&group) as u64;
                progress(&verdict);
            }
        }
        for listed in packs {
            let (Some(remote), Some(first)) = (engine.remote_tier(), listed.first) else {
                continue;
            };
            verdict.checked.bytes += listed.object.bytes;
            match remote.verify(first)? {
                Some(blocks) => {
                    verdict.checked.blocks += blocks as u64;
                    verdict.total.blocks += blocks as u64;
                }
                None => verdict.damaged_packs += remote.delete(vec![listed])?.packs,
            }
            progress(&verdict);
        }
        Ok(verdict)
    }
}
