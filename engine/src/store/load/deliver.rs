//! What happens to records once they are in reach: verify, decode, scatter, and keep.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::gpu_direct::DirectRecords;
use super::{Goal, Load, Source};
use crate::catalog::{Entry, Standing};
use crate::device::Place;
use crate::policy::Usage;
use crate::record::Head;
use crate::store::call::CAPTURE_BYTES;
use crate::store::call::Payload;
use crate::tier::Run;
use crate::tier::Tier;
use crate::tier::disk::Pages;
use crate::tier::groups;
use crate::tier::memory::{Dram, Hbm};
use crate::{Error, Result, Span};

/// Where a batch's records are. It keeps them mapped.
#[derive(Clone)]
pub enum Memory {
    Hbm(Arc<Hbm>),
    Dram(Arc<Dram>),
    Run(Arc<Run>),
    Pages(Arc<Pages>),
    /// Lent only until the batch has been delivered.
    Direct(Arc<DirectRecords>),
}

/// Records of one source, each with the index of its key.
pub struct Batch {
    pub source: usize,
    pub found: Vec<(usize, Entry)>,
    pub memory: Memory,
}

impl Memory {
    /// The bytes of a buffer that is ours alone, and the address that entries give its first.
    fn private(&self) -> Option<(&[u8], u64)> {
        match self {
            Self::Run(run) => Some((&run.buffer, 0)),
            Self::Pages(pages) => Some((&pages.buffer, pages.address)),
            Self::Hbm(_) | Self::Dram(_) | Self::Direct(_) => None,
        }
    }

    /// An entry's record and its head, if that is sound.
    fn record(&self, entry: &Entry) -> Option<(Arc<Head>, Span)> {
        let record = match (self, self.private()) {
            (Self::Hbm(hbm), _) => return hbm.record(entry),
            (Self::Direct(records), _) => return records.record(entry),
            (Self::Dram(dram), _) => dram.record(entry),
            (_, private) => Span::of(slice(private?, entry)),
        };
        // SAFETY: `self` keeps the record mapped.
        Some((Arc::new(unsafe { Head::read(record) }.ok()?), record))
    }
}

fn slice<'a>((buffer, address): (&'a [u8], u64), entry: &Entry) -> &'a [u8] {
    &buffer[(entry.address - address) as usize..][..entry.bytes as usize]
}

impl Load {
    pub fn deliver(self: &Arc<Self>, batch: Batch) {
        let sizes = match &self.goal {
            Goal::Fill(payload) => self.fill(payload, &batch),
            _ => Ok(self.verify(&batch)),
        };
        let sizes = match sizes {
            Ok(sizes) => sizes,
            Err(error) => return self.progress.fail(error),
        };
        let (mut sound, mut unsound) = (Vec::new(), Vec::new());
        for (&(index, entry), size) in batch.found.iter().zip(sizes) {
            match size {
                Some(bytes) => sound.push((index, Entry { bytes: bytes as u32, ..entry })),
                None => unsound.push((index, entry)),
            }
        }
        // A prefetch has not ended until its copies are made.
        let _copying = matches!(self.goal, Goal::Prefetch).then(|| self.progress.enter());
        let served_before = self.count(&batch, &sound);
        self.progress.settle(sound.iter().map(|&(index, _)| index), true);
        if let Memory::Direct(_) = batch.memory {
            self.read_again(batch.source, unsound);
        } else if !unsound.is_empty() {
            self.pass_on(batch.source, unsound);
        }
        self.keep(&batch.memory, sound, &served_before);
        if let (Memory::Pages(pages), Goal::Fill(Payload { gpu: None, .. })) =
            (&batch.memory, &self.goal)
        {
            crate::io::uncache(&pages.buffer);
        }
    }

    /// The size of each record that is sound.
    fn verify(&self, batch: &Batch) -> Vec<Option<usize>> {
        let size = |&(index, entry): &(usize, Entry)| {
            let copy;
            let record = match batch.memory.private() {
                Some(private) => {
                    let record = slice(private, &entry);
                    &record[..Head::verified(record, entry.id).ok()?.record_bytes()]
                }
                None => {
                    copy = self.engine.copy_from_dram(&[entry.id])?;
                    slice((&copy.buffer, 0), &copy.entries[0])
                }
            };
            if let Goal::Export(records) = &self.goal {
                let exported =
                    (Entry { bytes: record.len() as u32, ..entry }, record.to_vec().into());
                records.lock().insert(index, exported);
            }
            Some(record.len())
        };
        batch.found.iter().map(size).collect()
    }

    /// Decodes the batch into the caller's memory, and returns the size of each sound record.
    fn fill(&self, payload: &Payload, batch: &Batch) -> Result<Vec<Option<usize>>> {
        let _pass = self.progress.enter().ok_or(Error::Closed)?;
        let mut sizes = vec![None; batch.found.len()];
        let mut records = Vec::with_capacity(sizes.len());
        for (at, (index, entry)) in batch.found.iter().enumerate() {
            let Some((head, record)) = batch.memory.record(entry) else { continue };
            if head.namespace() != payload.namespace || head.key() != payload.key(*index) {
                continue;
            }
            let (stored, given) = (head.value_bytes(), payload.blocks.bytes(*index));
            if stored != given {
                let message = format!(
                    "block {index} was stored with {stored} bytes, and its destination has {given}"
                );
                return Err(Error::Invalid(message));
            }
            records.push((at, *index, head, record));
        }
        let parts = records.iter().map(|(_, index, head, record)| (*index, &**head, *record));
        let sound = self.decode(payload, &batch.memory, parts.collect())?;
        for ((at, _, head, _), _) in records.iter().zip(sound).filter(|(_, sound)| *sound) {
            sizes[*at] = Some(head.record_bytes());
        }
        Ok(sizes)
    }

    /// The caller holds a pass, and `memory` holds the records.
    fn decode(
        &self,
        payload: &Payload,
        memory: &Memory,
        records: Vec<(usize, &Head, Span)>,
    ) -> Result<Vec<bool>> {
        let from_host = |records: &[(usize, &Head, Span)]| {
            let on_host = |&(index, head, record): &(usize, &Head, Span)| {
                // SAFETY: the head has checked the record's size, and `fill` the block's.
                unsafe { head.decode(record.address, payload.blocks.fragments(index)) }.is_ok()
            };
            match &payload.gpu {
                None => Ok(records.iter().map(on_host).collect()),
                // SAFETY: as above.
                Some(gpu) => unsafe { gpu.decode(payload, Place::Host, records) },
            }
        };
        if let (Memory::Direct(_), Some(gpu)) = (memory, &payload.gpu) {
            // SAFETY: as above, and the records were read into this GPU.
            return unsafe { gpu.decode(payload, Place::Device, &records) };
        }
        let Memory::Hbm(hbm) = memory else { return from_host(&records) };
        if let Some(gpu) = payload.gpu.as_ref().filter(|on_gpu| Arc::ptr_eq(&on_gpu.gpu, hbm.gpu()))
        {
            // SAFETY: as above, and the records lie in this GPU's tier.
            return unsafe { gpu.decode(payload, Place::Device, &records) };
        }
        let through_host = |&(index, head, record): &(usize, &Head, Span)| {
            let mut buffer = self.engine.buffer(record.bytes)?;
            let copy = Span::of_mut(&mut buffer);
            // SAFETY: the record lies in the tier, and the buffer has its size.
            unsafe { hbm.gpu().download(&[(record, copy.address)]) }?;
            Ok(from_host(&[(index, head, copy)])? == [true])
        };
        records.iter().map(through_host).collect()
    }

    /// Counts sound records, and says of each whether a drive has served it to us before.
    fn count(&self, batch: &Batch, sound: &[(usize, Entry)]) -> Vec<bool> {
        let (source, engine) = (&self.sources[batch.source], &self.engine);
        let counters = match source {
            Source::Remote => engine.remote_tier().map(|remote| &remote.link.counters),
            Source::Outbox => engine.drives.first().map(|drive| drive.volume.counters()),
            _ => source.tier(engine).map(Tier::counters),
        };
        let fills = matches!(self.goal, Goal::Fill(_));
        if let Some(counters) = counters {
            counters.hits.add(if fills { sound.len() } else { 0 });
            counters.read_bytes.add(sound.iter().map(|(_, entry)| entry.bytes as usize).sum());
        }
        let (Source::Drive(_), Some(tier)) = (source, source.tier(engine)) else {
            return Vec::new();
        };
        let standing = if fills { Standing::Served } else { Standing::Sound };
        tier.ledger().raise(sound.iter().map(|(_, entry)| entry.id), standing)
    }

    /// Copies records to faster tiers. A first read from a drive is not copied to DRAM: most are
    /// never repeated, and the copy would slow them all.
    fn keep(&self, memory: &Memory, mut sound: Vec<(usize, Entry)>, served_before: &[bool]) {
        let hbm = match &self.goal {
            Goal::Fill(payload) => payload.gpu.as_ref().and_then(|on_gpu| on_gpu.hbm.as_ref()),
            Goal::Prefetch => None,
            Goal::Check | Goal::Export(_) => return,
        };
        for (index, entry) in &mut sound {
            // This is a reuse, or a prefetch for one that is about to come.
            entry.usage.touch(Usage { is_demand: true, ..self.chain.usage(*index) });
        }
        let entries = sound.into_iter().map(|(_, entry)| entry);
        if let Some((buffer, address)) = memory.private() {
            let rebased = entries.map(|entry| Entry { address: entry.address - address, ..entry });
            let mut entries: Vec<_> = rebased.collect();
            hbm.inspect(|hbm| _ = hbm.insert(&entries, buffer));
            let mut repeated = served_before.iter();
            entries
                .retain(|_| matches!(self.goal, Goal::Prefetch) || repeated.next() == Some(&true));
            self.engine.dram.as_ref().inspect(|dram| _ = dram.insert(&entries, buffer));
        } else if let (Memory::Dram(_), Some(hbm)) = (memory, hbm) {
            for group in groups(entries.collect(), CAPTURE_BYTES, Entry::size_bytes) {
                let (engine, hbm) = (self.engine.clone(), hbm.clone());
                self.engine.savers.spawn(move || {
                    let ids: Vec<_> = group.iter().map(|entry| entry.id).collect();
                    engine
                        .copy_from_dram(&ids)
                        .inspect(|run| _ = hbm.insert(&run.entries, &run.buffer));
                });
            }
        }
    }
}
