//! The kinds of load: which sources each asks, and for what.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;

use super::{Goal, Load, Source, drives};
use crate::catalog::Entry;
use crate::policy::{self, Access};
use crate::record::identity::{Id, Tag};
use crate::store::call::{Chain, Payload};
use crate::store::engine::Engine;
use crate::store::transfer::{Progress, Transfer};
use crate::sync::Mutex;
use crate::tier::memory::Hbm;
use crate::tier::{Tier, TierKind};

/// The most blocks that a warm-up takes from one drive.
const WARM_BLOCKS: usize = 1 << 16;

/// Starts a get.
///
/// # Safety
/// The payload's blocks stay writable until the transfer has ended or is dropped.
#[allow(unsafe_code)]
pub unsafe fn fill(
    engine: Arc<Engine>,
    chain: Chain,
    payload: Payload,
    caller_waits: bool,
) -> Transfer {
    // Another GPU's memory is reached through the host, so it is the last local resort.
    let own = payload.gpu.as_ref().and_then(|on_gpu| on_gpu.hbm.as_ref());
    let is_own = |hbm: &Arc<Hbm>| own.is_some_and(|own| Arc::ptr_eq(own, hbm));
    let (near, distant): (Vec<_>, Vec<_>) = engine.gpus.tiers().into_iter().partition(is_own);
    let mut sources: Vec<_> = near.into_iter().map(Source::Hbm).collect();
    sources.extend(engine.dram.clone().map(Source::Dram));
    sources.push(Source::Outbox);
    sources.extend(drives(&engine));
    sources.extend(distant.into_iter().map(Source::Hbm));
    sources.extend(payload.route.reads_remote.then_some(Source::Remote));
    if caller_waits {
        await_logs(&engine, chain.ids());
    }
    let load = Load::start(engine, chain, (Goal::Fill(payload), sources), |_| true, caller_waits);
    // The reads have started, so they do not wait for this.
    load.chain.touch(&load.engine);
    Transfer(load.progress.clone())
}

/// Gives a log that is being replaced more time than a lookup would, before any of `ids` misses.
fn await_logs(engine: &Engine, ids: &[Id]) {
    if engine.tiers().iter().any(|tier| tier.ledger().is_behind())
        && engine.locate(ids).contains(&None)
    {
        engine.refresh_within(engine.read_patience);
    }
}

/// Starts copying to DRAM as many leading keys of the chain as it can hold.
pub fn prefetch(engine: Arc<Engine>, chain: Chain) -> Arc<Progress> {
    // With no DRAM, a remote's blocks are still worth bringing to the disk.
    let sources = if engine.dram.is_some() { drives(&engine) } else { Vec::new() };
    let sources = [sources, vec![Source::Remote]].concat();
    chain.touch(&engine);
    let mut room_bytes = engine.dram.as_ref().map_or(u64::MAX, |dram| dram.budget_bytes());
    let fits = |size: &Option<usize>| {
        room_bytes.checked_sub(size.unwrap_or(0) as u64).map(|left| room_bytes = left).is_some()
    };
    let leading = engine.stored_bytes(chain.ids()).into_iter().take_while(fits).count();
    let nearest = if engine.dram.is_some() { TierKind::Dram } else { TierKind::Disk };
    let tiers = engine.locate(chain.ids());
    let is_absent =
        |index: usize| index < leading && tiers[index].is_none_or(|tier| tier > nearest);
    lift(engine, chain, sources, is_absent)
}

/// Starts copying nearer, from `sources`, the keys at the indexes that `is_wanted`.
pub fn lift(
    engine: Arc<Engine>,
    chain: Chain,
    sources: Vec<Source>,
    is_wanted: impl Fn(usize) -> bool,
) -> Arc<Progress> {
    Load::start(engine, chain, (Goal::Prefetch, sources), is_wanted, false).progress.clone()
}

/// Starts filling half of DRAM with these namespaces' most valued blocks on disk.
/// Returns the size of those blocks, and their progress.
pub fn warm(engine: Arc<Engine>, tags: &[Tag]) -> Option<(u64, Arc<Progress>)> {
    let dram = engine.dram.clone()?;
    let (mut best, mut order) = (Vec::new(), None);
    for drive in &engine.drives {
        let catalog = drive.volume.ledger().view();
        let order = *order.get_or_insert(catalog.order());
        let own = catalog.entries().iter().filter(|entry| tags.contains(&entry.id.tag()));
        let ranked = own.map(|entry| Reverse((order.rank(entry.usage), entry.id, entry.bytes)));
        best.extend(policy::lowest(ranked, WARM_BLOCKS));
    }
    best.sort_unstable();
    let free_bytes = (dram.budget_bytes() / 2).saturating_sub(dram.used_bytes());
    let mut room_bytes = free_bytes;
    let ids = best.into_iter().map_while(|Reverse((_, id, bytes))| {
        room_bytes = room_bytes.checked_sub(bytes.into())?;
        Some(id)
    });
    let ids: Vec<_> = ids.filter(|&id| dram.ledger().view().get(id).is_none()).collect();
    let (chain, sources) = (Chain::new(&engine, ids, 0, Access::Move), drives(&engine));
    Some((free_bytes - room_bytes, lift(engine, chain, sources, |_| true)))
}

/// Verified copies of as many leading records as this host has.
pub fn export(engine: &Arc<Engine>, ids: Vec<Id>) -> crate::Result<Vec<(Entry, Bytes)>> {
    let in_memory = engine.dram.clone().map(Source::Dram).into_iter().chain([Source::Outbox]);
    let sources = in_memory.chain(drives(engine)).collect();
    let (chain, goal) = (Chain::new(engine, ids, 0, Access::Move), Goal::Export(Mutex::default()));
    let load = Load::start(engine.clone(), chain, (goal, sources), |_| true, true);
    Transfer(load.progress.clone()).wait()?;
    let Goal::Export(records) = &load.goal else { unreachable!("it was made so above") };
    let records = std::mem::take(&mut *records.lock()).into_iter().enumerate();
    Ok(records.map_while(|(place, (index, record))| (place == index).then_some(record)).collect())
}

/// Starts verifying the copies of `ids` in `sources`. Those that are damaged are removed.
pub fn check(engine: &Arc<Engine>, ids: Vec<Id>, sources: Vec<Source>) -> Transfer {
    let chain = Chain::new(engine, ids, 0, Access::Move);
    let load = Load::start(engine.clone(), chain, (Goal::Check, sources), |_| true, false);
    Transfer(load.progress.clone())
}
