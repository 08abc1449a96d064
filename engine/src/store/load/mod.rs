//! The way out: find each key in the fastest tier that has it, and in the next if that fails.

mod deliver;
mod from_drive;
mod from_remote;
mod gpu_direct;
mod start;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use self::deliver::{Batch, Memory};
pub use self::start::{check, export, fill, lift, prefetch, warm};
use super::call::RESTORE_BYTES;
use super::call::{Chain, Payload};
use super::engine::Engine;
use super::engine::workers::Task;
use super::transfer::{OnStall, Progress};
use crate::catalog::Entry;
use crate::sync::Mutex;
use crate::tier::Tier;
use crate::tier::disk::Drive;
use crate::tier::groups;
use crate::tier::memory::{Dram, Hbm};

/// One thread decodes about this much from memory at a time.
const TASK_BYTES: usize = 2 << 20;

/// What is done with a record that is found.
enum Goal {
    /// Decode it into the caller's memory.
    Fill(Payload),
    /// Copy it to DRAM.
    Prefetch,
    /// Only verify it.
    Check,
    /// Verify it, and hand it over under its index.
    Export(Mutex<BTreeMap<usize, (Entry, Bytes)>>),
}

impl Goal {
    /// What is checked or exported must not be taken for absent when its drive is only slow.
    fn may_miss(&self) -> bool {
        matches!(self, Self::Fill(_) | Self::Prefetch)
    }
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

struct Load {
    engine: Arc<Engine>,
    chain: Chain,
    goal: Goal,
    sources: Vec<Source>,
    progress: Arc<Progress>,
    sought_twice: Mutex<BTreeSet<usize>>,
}

pub fn drives(engine: &Engine) -> Vec<Source> {
    (0..engine.drives.len()).map(Source::Drive).collect()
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
    /// Starts looking for the keys at the indexes that `is_wanted`. The others miss.
    fn start(
        engine: Arc<Engine>,
        chain: Chain,
        (goal, sources): (Goal, Vec<Source>),
        is_wanted: impl Fn(usize) -> bool,
        caller_waits: bool,
    ) -> Arc<Self> {
        let on_stall = if goal.may_miss() { OnStall::Miss } else { OnStall::Fail };
        let keys = chain.ids().len();
        let progress = Progress::new(keys, engine.read_patience, on_stall, engine.stalls.clone());
        let (wanted, others): (_, Vec<_>) = (0..keys).partition(|&index| is_wanted(index));
        if !others.is_empty() {
            progress.settle(others, false);
        }
        let sought_twice = Mutex::default();
        let load = Arc::new(Self { engine, chain, goal, sources, progress, sought_twice });
        load.seek(0, wanted, caller_waits);
        load
    }

    /// Sends each of `indexes` to the first source from `first` on that has it.
    fn seek(self: &Arc<Self>, first: usize, mut indexes: Vec<usize>, caller_waits: bool) {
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
                    if let Some(remote) = self.engine.working_remote() {
                        self.fetch(remote, source, std::mem::take(&mut indexes));
                        reads = true;
                    }
                    continue;
                }
                Source::Outbox => {
                    batches.extend(self.find_unwritten(source, &mut indexes));
                    continue;
                }
                Source::Drive(at) => {
                    let drive = &self.engine.drives[*at];
                    if self.passes_over(drive) {
                        continue;
                    }
                    let found = self.find(&*drive.volume, &mut indexes);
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

    fn passes_over(&self, drive: &Drive) -> bool {
        self.goal.may_miss() && drive.volume.is_stuck(self.engine.read_patience)
            || matches!(self.goal, Goal::Prefetch) && drive.is_backed_up()
    }

    fn is_wanted(&self) -> bool {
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
    fn pass_on(self: &Arc<Self>, source: usize, unsound: Vec<(usize, Entry)>) {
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
