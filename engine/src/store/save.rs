//! The way in: encode once, then hand the same bytes to every tier.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashSet;

use super::call::CAPTURE_BYTES;
use super::call::{Chain, Payload};
use super::engine::Engine;
use super::engine::outbox::Receipt;
use super::engine::workers::Task;
use super::load;
use super::transfer::{OnStall, Progress, Transfer};
use crate::catalog::{Entry, Standing};
use crate::codec::Dtype;
use crate::device::Gpu;
use crate::record::Label;
use crate::record::identity::Id;
use crate::tier::Run;
use crate::tier::Tier;
use crate::tier::disk::run_bytes;
use crate::tier::groups;
use crate::tier::memory::Hbm;
use crate::{Error, Result};

struct Save {
    engine: Arc<Engine>,
    chain: Chain,
    payload: Payload,
    dtype: Dtype,
    born_ms: u64,
    caller_waits: bool,
    hbm: Option<Arc<Hbm>>,
    progress: Arc<Progress>,
}

/// What the store already has of a key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holding {
    Nothing,
    /// A copy in DRAM that no drive has.
    DramOnly,
    /// A copy on a drive that may not have survived.
    Inherited,
    Stored,
}

/// Starts a put.
///
/// # Safety
/// The payload's blocks stay readable until the transfer has ended or is dropped.
pub unsafe fn start(
    engine: Arc<Engine>,
    chain: Chain,
    payload: Payload,
    dtype: Dtype,
    caller_waits: bool,
) -> Result<Transfer> {
    let hbm = match &payload.gpu {
        Some(on_gpu) => on_gpu.hbm.clone(),
        None if engine.dram.is_none()
            && engine.drives.is_empty()
            && engine.gpus.hbm_bytes().is_some() =>
        {
            engine.gpus.tier(&Gpu::open(0)?)
        }
        None => None,
    };
    engine.outbox.losses.note_put();
    let (keys, born_ms) = (chain.ids().len(), engine.system.now_ms());
    let progress = Progress::new(keys, engine.write_patience, OnStall::Fail, engine.stalls.clone());
    let save =
        Arc::new(Save { engine, chain, payload, dtype, born_ms, caller_waits, hbm, progress });
    if caller_waits {
        save.check_fits()?;
    }
    save.chain.touch(&save.engine);
    let (stored, mut wanted): (Vec<_>, _) = save
        .holdings()
        .into_iter()
        .enumerate()
        .partition(|&(_, holding)| holding == Holding::Stored);
    save.engine.rely_on(save.chain.whole());
    save.progress.settle(stored.into_iter().map(|(index, _)| index), true);
    let total_bytes = wanted.iter().map(|&(index, _)| save.payload.blocks.bytes(index)).sum();
    let run_bytes = if save.payload.gpu.is_some() { CAPTURE_BYTES } else { run_bytes(total_bytes) };
    let skipped = save.take_past_ration(&mut wanted);
    let to_drive = !save.payload.route.skips_drives;
    let tasks = [(wanted, to_drive), (skipped, false)].into_iter().flat_map(|(keys, to_drive)| {
        let bytes = |&(index, _): &_| save.payload.blocks.bytes(index).max(256);
        groups(keys, run_bytes, bytes).into_iter().map(move |group| (group, to_drive))
    });
    let task = |(group, to_drive)| {
        let save = save.clone();
        let store =
            move || save.store(group, to_drive).unwrap_or_else(|error| save.progress.fail(error));
        Box::new(store) as Task
    };
    save.engine.savers.run(tasks.map(task).collect(), caller_waits);
    Ok(Transfer(save.progress.clone()))
}

impl Save {
    fn id(&self, index: usize) -> Id {
        self.chain.ids()[index]
    }

    fn label(&self, index: usize) -> Label<'_> {
        Label {
            namespace: self.payload.namespace,
            key: self.payload.key(index),
            parent: self.chain.parent(index),
            depth: self.chain.depth(index) as u32,
            born_ms: self.born_ms,
            value_bytes: self.payload.blocks.bytes(index),
        }
    }

    /// Refuses a block that no tier could ever hold, which would otherwise vanish without a word.
    fn check_fits(&self) -> Result<()> {
        let engine = &self.engine;
        let drives = engine.drives.iter().map(|drive| drive.volume.named_budget_bytes());
        let memory = engine.memory_tiers().into_iter().map(|tier| Some(tier.budget_bytes()));
        let most = drives.chain(memory).map(|budget| budget.unwrap_or(u64::MAX)).max().unwrap_or(0);
        let blocks = &self.payload.blocks;
        match (0..blocks.len()).find(|&index| blocks.bytes(index) as u64 >= most) {
            None => Ok(()),
            Some(index) => Err(Error::Invalid(format!(
                "block {index} has {} bytes, and no tier's budget is over {most}",
                blocks.bytes(index)
            ))),
        }
    }

    fn holdings(&self) -> Vec<Holding> {
        let (engine, ids, is_fresh) = (&self.engine, self.chain.ids(), self.engine.is_fresh());
        let mut holdings = vec![Holding::Nothing; ids.len()];
        engine.outbox.rely_on(ids, |index| holdings[index] = Holding::Stored);
        let mut seek = |tier: &dyn Tier, holding: &dyn Fn(Option<Standing>) -> Holding| {
            let catalog = tier.ledger().view();
            for (found, &id) in holdings.iter_mut().zip(ids) {
                if *found == Holding::Nothing && catalog.get(id).is_some_and(is_fresh) {
                    *found = holding(catalog.standing(id));
                }
            }
        };
        for drive in &engine.drives {
            let lags = !self.chain.is_informed && drive.volume.ledger().is_behind();
            seek(&*drive.volume, &|standing| match standing {
                Some(Standing::Inherited) => Holding::Inherited,
                // Another process may have removed it. If not, the second copy is void.
                _ if lags => Holding::Nothing,
                _ => Holding::Stored,
            });
        }
        let stays_in_memory = engine.drives.is_empty() || self.payload.route.skips_drives;
        match (&engine.dram, &self.hbm) {
            (Some(dram), _) if stays_in_memory => seek(&**dram, &|_| Holding::Stored),
            (Some(dram), _) => seek(&**dram, &|_| Holding::DramOnly),
            (None, Some(hbm)) if stays_in_memory => seek(&**hbm, &|_| Holding::Stored),
            (None, _) => {}
        }
        let mut seen = HashSet::with_capacity(ids.len());
        for (holding, _) in holdings.iter_mut().zip(ids).filter(|&(_, id)| !seen.insert(id)) {
            *holding = Holding::Stored;
        }
        holdings
    }

    /// Takes out the keys that the daily budget keeps off the drives, and returns those of them
    /// that memory lacks.
    fn take_past_ration(&self, wanted: &mut Vec<(usize, Holding)>) -> Vec<(usize, Holding)> {
        let Some(mut ration) = self.engine.ration().filter(|_| self.payload.route.is_rationed)
        else {
            return Vec::new();
        };
        let bytes = |index| self.payload.blocks.bytes(index);
        let past = wanted.extract_if(.., |&mut (index, holding)| {
            holding != Holding::Inherited
                && !ration.take(bytes(index), self.chain.usage(index).reuses > 0)
        });
        let (absent, in_dram): (Vec<_>, Vec<_>) =
            past.partition(|&(_, holding)| holding == Holding::Nothing);
        let budget = &self.engine.write_budget;
        budget.strand(in_dram.iter().map(|&(index, _)| self.id(index)));
        self.progress.settle(in_dram.into_iter().map(|(index, _)| index), true);
        budget.skipped.add(absent.len());
        budget.skipped_bytes.add(absent.iter().map(|&(index, _)| bytes(index)).sum());
        if self.engine.dram.is_none() && self.hbm.is_none() {
            self.progress.settle(absent.into_iter().map(|(index, _)| index), false);
            return Vec::new();
        }
        absent
    }

    /// Stores one run's worth of keys.
    fn store(&self, mut group: Vec<(usize, Holding)>, to_drive: bool) -> Result<()> {
        let ids_of = |group: &[(usize, Holding)], wanted| -> Vec<Id> {
            group
                .iter()
                .filter(|(_, held)| *held == wanted)
                .map(|&(index, _)| self.id(index))
                .collect()
        };
        let take_out = |group: &mut Vec<(usize, Holding)>, ids: HashSet<Id>| -> Vec<usize> {
            let taken = group.extract_if(.., |&mut (index, _)| ids.contains(&self.id(index)));
            taken.map(|(index, _)| index).collect()
        };
        let inherited = ids_of(&group, Holding::Inherited);
        if !inherited.is_empty() {
            let sound =
                load::check(&self.engine, inherited.clone(), load::drives(&self.engine)).wait()?;
            self.engine.rely_on(&inherited);
            let sound =
                inherited.into_iter().zip(sound).filter_map(|(id, sound)| sound.then_some(id));
            self.progress.settle(take_out(&mut group, sound.collect()), true);
        }
        // The first value of a key stays, so the drive gets DRAM's and not the caller's.
        if let Some(run) = self.engine.copy_from_dram(&ids_of(&group, Holding::DramOnly)) {
            let indexes = take_out(&mut group, run.entries.iter().map(|entry| entry.id).collect());
            self.write(run, indexes.len(), indexes)?;
        }
        let indexes: Vec<_> = group.into_iter().map(|(index, _)| index).collect();
        let Some(run) = self.encode(&indexes)? else { return Ok(()) };
        self.engine.erase_expired_among(&run.entries);
        let in_hbm = self.hbm.as_ref().map_or(0, |hbm| hbm.insert(&run.entries, &run.buffer));
        let dram = self.engine.dram.as_ref().filter(|_| !self.payload.route.skips_dram);
        let in_dram = dram.map_or(0, |dram| dram.insert(&run.entries, &run.buffer));
        if !to_drive && !self.payload.route.skips_drives {
            self.engine.write_budget.strand(run.entries[..in_dram].iter().map(|entry| entry.id));
        }
        if self.engine.drives.is_empty() || !to_drive {
            self.settle(&indexes, in_dram.max(in_hbm));
            return Ok(());
        }
        self.write(run, in_dram, indexes)
    }

    fn encode(&self, indexes: &[usize]) -> Result<Option<Run>> {
        let Some(_pass) = self.progress.enter().filter(|_| !indexes.is_empty()) else {
            return Ok(None);
        };
        let labels: Vec<_> = indexes.iter().map(|&index| (index, self.label(index))).collect();
        let mut buffer =
            self.engine.buffer(labels.iter().map(|(_, label)| label.most_bytes()).sum())?;
        let mut at = 0;
        let on_host = |(index, label): &(usize, Label<'_>)| {
            let fragments = self.payload.blocks.fragments(*index);
            // SAFETY: `start`'s caller vouches for the blocks while we hold the pass.
            let bytes = unsafe { label.encode(self.dtype, fragments, &mut buffer[at..]) };
            at += bytes;
            bytes
        };
        let sizes = match &self.payload.gpu {
            None => labels.iter().map(on_host).collect(),
            // SAFETY: as above.
            Some(gpu) => unsafe { gpu.encode(&self.payload, self.dtype, &labels, &mut buffer) }?,
        };
        let entries = indexes.iter().zip(sizes).map(|(&index, bytes)| Entry {
            id: self.id(index),
            address: 0,
            born_ms: self.born_ms,
            bytes: bytes as u32,
            usage: self.chain.usage(index),
        });
        Ok(Some(Run::packed(buffer, entries.collect())))
    }

    /// Sends a run to a drive. The first `in_dram` of its records are in DRAM already.
    fn write(&self, run: Run, in_dram: usize, indexes: Vec<usize>) -> Result<()> {
        let (engine, run) = (&self.engine, Arc::new(run));
        let may_wait = self.caller_waits || engine.dram.is_none();
        let patience = if may_wait { engine.write_patience } else { Duration::ZERO };
        // When `put` returns, other processes must see its values: in DRAM, or else on the drive.
        let awaits_drive = self.caller_waits && in_dram < indexes.len();
        let receipt: Receipt = awaits_drive.then(|| {
            let (progress, indexes) = (self.progress.clone(), indexes.clone());
            Box::new(move |outcome| match outcome {
                Ok(()) => progress.settle(indexes, true),
                Err(error) => progress.fail(error),
            }) as _
        });
        match engine.send(run.clone(), patience, receipt) {
            true if awaits_drive => {}
            true => self.settle(&indexes, indexes.len()),
            false if may_wait => return Err(Error::Timeout(patience)),
            false => {
                engine.defer(run.entries[..in_dram].iter().map(|entry| entry.id).collect());
                engine.outbox.dropped.add(indexes.len() - in_dram);
                self.settle(&indexes, in_dram);
            }
        }
        Ok(())
    }

    fn settle(&self, indexes: &[usize], accepted: usize) {
        self.progress.settle(indexes[accepted..].iter().copied(), false);
        self.progress.settle(indexes[..accepted].iter().copied(), true);
    }
}
