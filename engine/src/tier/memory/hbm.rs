//! The HBM tier: encoded records in one GPU's memory, private to this process.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::log::MemoryLog;
use super::{Medium, MemoryTier, Placed, log_slots};
use crate::catalog::Entry;
use crate::device::{DeviceMemory, Gpu};
use crate::io::{Mapping, System};
use crate::record::Head;
use crate::sync::RwLock;
use crate::tier::TierKind;
use crate::{Error, Result, Span};

/// The HBM tier of one GPU.
pub type Hbm = MemoryTier<GpuMemory>;

pub struct GpuMemory {
    gpu: Arc<Gpu>,
    memory: DeviceMemory,
    /// The head of each record, by address, so that a read need not fetch it from the GPU.
    heads: RwLock<BTreeMap<u64, Arc<Head>>>,
}

impl GpuMemory {
    fn address(&self, offset: u64) -> usize {
        self.memory.span().address + offset as usize
    }

    fn forget_heads(&self, range: Range<u64>) {
        self.heads.write().extract_if(range, |_, _| true).for_each(drop);
    }
}

impl Medium for GpuMemory {
    const KIND: TierKind = TierKind::Hbm;

    fn write(&self, buffer: &[u8], records: &[Placed]) -> Result<()> {
        let records: Vec<_> =
            records.iter().map(|it| (it.address, &buffer[it.from.clone()])).collect();
        for &(address, record) in &records {
            self.forget_heads(address..address + record.len() as u64);
        }
        let copy = |&(address, record): &(u64, &[u8])| (Span::of(record), self.address(address));
        // SAFETY: the sources are live slices, and the catalog's addresses lie in the allocation.
        unsafe { self.gpu.upload(&records.iter().map(copy).collect::<Vec<_>>()) }?;
        let head =
            |&(address, record): &(u64, &[u8])| Some((address, Head::of(record).ok()?.into()));
        self.heads.write().extend(records.iter().filter_map(head));
        Ok(())
    }

    fn wipe(&self, range: Range<u64>) {
        self.forget_heads(range.clone());
        let zeros = vec![0; (range.end - range.start) as usize];
        // SAFETY: as in `write`. A GPU that refuses this cannot be read either.
        let _ = unsafe { self.gpu.upload(&[(Span::of(&zeros), self.address(range.start))]) };
    }
}

impl Hbm {
    pub fn open(gpu: &Arc<Gpu>, budget_bytes: u64, system: Arc<dyn System>) -> Result<Self> {
        let memory = gpu.allocate(budget_bytes as usize)?;
        let medium = GpuMemory { gpu: gpu.clone(), memory, heads: RwLock::default() };
        Mapping::private(MemoryLog::bytes(log_slots(budget_bytes)))
            .and_then(|log| Self::over(medium, (Arc::new(log), 0), budget_bytes, system))
            .map_err(|error| Error::Device(format!("cannot index the HBM tier: {error}")))
    }

    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.medium.gpu
    }

    /// An entry's head and the GPU memory of its record, unless it has been overwritten.
    pub fn record(&self, entry: &Entry) -> Option<(Arc<Head>, Span)> {
        let head = self.medium.heads.read().get(&entry.address)?.clone();
        let span = Span { address: self.medium.address(entry.address), bytes: head.record_bytes() };
        Some((head, span))
    }
}
