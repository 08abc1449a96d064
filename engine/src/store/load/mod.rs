//! The way out: find each key in the fastest tier that has it, and in the next if that fails.

mod deliver;
mod from_drive;
mod from_remote;
pub mod gpu_direct;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use self::deliver::{Batch, Memory};
use super::call::gpu_frames::RESTORE_BYTES;
use super::call::{Chain, Payload};
use super::engine::Engine;
use super::engine::workers::Task;
use super::transfer::{OnStall, Progress, Transfer};
use crate::catalog::Entry;
use crate::policy::{self, Access};
use crate::record::identity::{Id, Tag};
use crate::sync::Mutex;
use crate::tier::groups;
use crate::tier::memory::{Dram, Hbm};
use crate::tier::{Tier, TierKind};

/// One thread decodes about this much from memory at a time.
const TASK_BYTES: usize = 2 << 20;
/// The most blocks that a warm-up takes from one drive.
const WARM_BLOCKS: usize = 1 << 16;

/// What is done with a record that is found.
pub enum Goal {
    /// Decode it into the caller's memory.
    Fill(Payload),
    /// Copy it to DRAM.
    Prefetch,
    /// Only verify it.
    Check,
    /// Verify it, and hand it over under its index.
    Export(Mutex<BTreeMap<usize, (Entry, Bytes)>>),
}

/// A place to look.
#[derive(Clone)]
pub enum Source {
    Hbm(Arc<Hbm>),
    Dram(Arc<Dram>),
    Outbox,
    Drive(usize),
    Remote,
}

pub struct Load {
    pub engine: Arc<Engine>,
    pub chain: Chain,
    pub goal: Goal,
    pub sources: Vec<Source>,
    pub progress: Arc<Progress>,
    pub sought_twice: Mutex<BTreeSet<usize>>,
}

pub fn drives(engine: &Engine) -> Vec<Source> {
    (0..engine.drives.len()).map(Source::Drive).collect()
}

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
    let (near, far): (Vec<_>, Vec<_>) = engine.gpus.tiers().into_iter().partition(is_own);
    let mut sources: Vec<_> = near.into_iter().map(Source::Hbm).collect();
    sources.extend(engine.dram.clone().map(Source::Dram));
    sources.push(Source::Outbox);
    sources.extend(drives(&engine));
    sources.extend(far.into_iter().map(Source::Hbm));
    sources.extend(payload.route.reads_remote.then_some(Source::Remote));
    if caller_waits {
        await_logs(&engine, chain.ids());
    }
    let load = Load::new(engine, chain, Goal::Fill(payload), sources, OnStall::Miss);
    load.seek(0, (0..load.chain.ids().len()).collect(), caller_waits);
    // The reads have started, so they do not wait for this.
    load.engine.touch(&load.chain);
    Transfer(load.progress.clone())
}

/// Gives a log that is being replaced more time than a lookup would, before any of `ids` misses.
fn await_logs(engine: &Engine, ids: &[Id]) {
    let tiers = engine.tiers();
    if tiers.iter().any(|tier| tier.ledger().is_behind()) && engine.locate(ids).contains(&None) {
        tiers.iter().for_each(|tier| _ = tier.ledger().refresh_within(engine.read_patience));
    }
}

/// Starts copying to DRAM as many leading keys of the chain as it can hold.
pub fn prefetch(engine: Arc<Engine>, chain: Chain) -> Arc<Progress> {
    // With no DRAM, a remote's blocks are still worth bringing to the disk.
    let sources = if engine.dram.is_some() { drives(&engine) } else { Vec::new() };
    let sources = [sources, vec![Source::Remote]].concat();
    engine.touch(&chain);
    let mut room_bytes = engine.dram.as_ref().map_or(u64::MAX, |dram| dram.budget_bytes());
    let fits = |size: &Option<usize>| {
        room_bytes.checked_sub(size.unwrap_or(0) as u64).map(|left| room_bytes = left).is_some()
    };
    let leading = engine.stored_bytes(chain.ids()).into_iter().take_while(fits).count();
    let nearest = if engine.dram.is_some() { TierKind::Dram } else { TierKind::Disk };
    let tiers = engine.locate(chain.ids());
    let is_absent =
        |&index: &usize| index < leading && tiers[index].is_none_or(|tier| tier > nearest);
    let (absent, others): (Vec<_>, Vec<_>) = (0..tiers.len()).partition(is_absent);
    let load = Load::new(engine, chain, Goal::Prefetch, sources, OnStall::Miss);
    load.progress.settle(others, false);
    load.seek(0, absent, false);
    load.progress.clone()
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
    let (indexes, sources) = ((0..ids.len()).collect(), drives(&engine));
    let chain = Chain::new(&engine, ids, 0, Access::Move);
    let load = Load::new(engine, chain, Goal::Prefetch, sources, OnStall::Miss);
    load.seek(0, indexes, false);
    Some((free_bytes - room_bytes, load.progress.clone()))
}

/// Verified copies of as many leading records as this host has.
pub fn export(engine: &Arc<Engine>, ids: Vec<Id>) -> crate::Result<Vec<(Entry, Bytes)>> {
    let in_memory = engine.dram.clone().map(Source::Dram).into_iter().chain([Source::Outbox]);
    let (sources, indexes) = (in_memory.chain(drives(engine)).collect(), (0..ids.len()).collect());
    let (chain, goal) = (Chain::new(engine, ids, 0, Access::Move), Goal::Export(Mutex::default()));
    let load = Load::new(engine.clone(), chain, goal, sources, OnStall::Fail);
    load.seek(0, indexes, true);
    Transfer(load.progress.clone()).wait()?;
    let Goal::Export(records) = &load.goal else { unreachable!("it was made so above") };
    let records = std::mem::take(&mut *records.lock()).into_iter().enumerate();
    Ok(records.map_while(|(place, (index, record))| (place == index).then_some(record)).collect())
}

/// Starts verifying the copies of `ids` in `sources`. Those that are damaged are removed.
pub fn check(engine: &Arc<Engine>, ids: Vec<Id>, sources: Vec<Source>) -> Transfer {
    let indexes = (0..ids.len()).collect();
    let load = Load::new(
        engine.clone(),
        Chain::new(engine, ids, 0, Access::Move),
        Goal::Check,
        sources,
        OnStall::Fail,
    );
    load.seek(0, indexes, false);
    Transfer(load.progress.clone())
}

pub fn check_on_drives(engine: &Arc<Engine>, ids: Vec<Id>) -> Transfer {
    check(engine, ids, drives(engine))
}

impl Source {
    pub fn tier<'a>(&'a self, engine: &'a Engine) -> Option<&'a dyn Tier> {
        match self {
            Self::Hbm(hbm) => Some(&**hbm),
            Self::Dram(dram) => Some(&**dram),
            Self::Outbox | Self::Remote => None,
            Self::Drive(at) => Some(&*engine.drives[*at].volume),
        }
    }
}

impl Load {
    pub fn new(
        engine: Arc<Engine>,
        chain: Chain,
        goal: Goal,
        sources: Vec<Source>,
        on_stall: OnStall,
    ) -> Arc<Self> {
        let progress =
            Progress::new(chain.ids().len(), engine.read_patience, on_stall, engine.stalls.clone());
        Arc::new(Self { engine, chain, goal, sources, progress, sought_twice: Mutex::default() })
    }

    /// Sends each of `indexes` to the first source from `first` on that has it.
    pub fn seek(self: &Arc<Self>, first: usize, mut indexes: Vec<usize>, caller_waits: bool) {
        let (mut batches, mut reads) = (Vec::new(), false);
        for (source, place) in self.sources.iter().enumerate().skip(first) {
            let in_memory = |found, memory: Memory| {
                let to_gpu = matches!(&self.goal, Goal::Fill(payload) if payload.gpu.is_some());
                let limit_bytes = if to_gpu { RESTORE_BYTES } else { TASK_BYTES };
                let groups =
                    groups(found, limit_bytes, |(_, entry): &(_, Entry)| entry.bytes as usize);
                (groups, memory)
            };
            let (groups, memory) = match place {
                _ if indexes.is_empty() => break,
                Source::Hbm(hbm) => {
                    in_memory(self.find(&**hbm, &mut indexes), Memory::Hbm(hbm.clone()))
                }
                Source::Dram(dram) => {
                    in_memory(self.find(&**dram, &mut indexes), Memory::Dram(dram.clone()))
                }
                Source::Remote => {
                    if let Some(far) = self.engine.working_remote() {
                        self.fetch(far, source, std::mem::take(&mut indexes));
                        reads = true;
                    }
                    continue;
                }
                Source::Outbox => {
                    batches.extend(self.find_unwritten(source, &mut indexes));
                    continue;
                }
                Source::Drive(at) => {
                    let (volume, patience) =
                        (&*self.engine.drives[*at].volume, self.engine.read_patience);
                    // What is checked or exported must not be taken for absent.
                    let may_miss = matches!(self.goal, Goal::Fill(_) | Goal::Prefetch);
                    if may_miss && volume.is_stuck(patience) {
                        continue;
                    }
                    let found = self.find(volume, &mut indexes);
                    reads |= !found.is_empty();
                    self.read(source, *at, self.read_direct(source, *at, found));
                    continue;
                }
            };
            batches.extend(groups.into_iter().map(|found| Batch {
                source,
                found,
                memory: memory.clone(),
            }));
        }
        if matches!(self.goal, Goal::Fill(_)) {
            self.engine.misses.add(indexes.len());
        }
        self.progress.settle(indexes, false);
        let task = |batch| {
            let load = self.clone();
            Box::new(move || load.deliver(batch)) as Task
        };
        self.engine.loaders.run(batches.into_iter().map(task).collect(), caller_waits && !reads);
    }

    pub fn is_wanted(&self) -> bool {
        let is_optional = matches!(self.goal, Goal::Prefetch);
        self.progress.is_open() && !(is_optional && self.engine.closing.load(Ordering::Relaxed))
    }

    /// Takes out of `indexes` those that `tier` holds.
    fn find(&self, tier: &dyn Tier, indexes: &mut Vec<usize>) -> Vec<(usize, Entry)> {
        let (catalog, is_fresh, mut found) = (tier.ledger().view(), self.engine.is_fresh(), vec![]);
        let checks = matches!(self.goal, Goal::Check);
        indexes.retain(|&index| {
            let entry =
                catalog.get(self.chain.ids()[index]).filter(|entry| checks || is_fresh(entry));
            entry.map(|&entry| found.push((index, entry))).is_none()
        });
        found
    }

    fn find_unwritten(&self, source: usize, indexes: &mut Vec<usize>) -> Vec<Batch> {
        let (mut batches, is_fresh) = (Vec::<Batch>::new(), self.engine.is_fresh());
        if self.engine.outbox.held_bytes() == 0 {
            return batches;
        }
        indexes.retain(|&index| {
            let found = self.engine.outbox.get(self.chain.ids()[index]);
            let Some((run, entry)) = found.filter(|(_, entry)| is_fresh(entry)) else {
                return true;
            };
            match batches.last_mut() {
                Some(Batch { memory: Memory::Run(last), found, .. }) if Arc::ptr_eq(last, &run) => {
                    found.push((index, entry));
                }
                _ => batches.push(Batch {
                    source,
                    found: vec![(index, entry)],
                    memory: Memory::Run(run),
                }),
            }
            false
        });
        batches
    }

    /// Removes unsound copies from their tier, and looks for the keys further down.
    pub fn pass_on(self: &Arc<Self>, source: usize, unsound: Vec<(usize, Entry)>) {
        let load = self.clone();
        let repair = move || {
            let (indexes, entries): (Vec<_>, Vec<_>) = unsound.into_iter().unzip();
            let tier = load.sources[source].tier(&load.engine);
            match (tier.map(|tier| tier.discard(&entries)), &load.goal) {
                // While it is listed, a new copy would be void.
                (Some(Err(error)), Goal::Check) => load
                    .progress
                    .fail(crate::Error::io("remove damaged blocks from", &load.engine.home)(error)),
                _ => load.seek(source + 1, indexes, false),
            }
        };
        match self.sources[source] {
            Source::Drive(at) => self.engine.drives[at].mend(repair),
            _ => repair(),
        }
    }
}
