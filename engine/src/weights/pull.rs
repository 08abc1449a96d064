//! Moving a model ahead of its use: into the store, into memory, or to the remote tier.

use std::ops::Range;

use super::layout::{Key, key};
use super::load::{Aim, Load, Plan};
use super::model::{Model, Opened, PUSHED, Purpose};
use super::source::{REQUESTS, Source};
use crate::io::in_parallel;
use crate::record::identity::Tag;
use crate::tier::disk::holds;
use crate::{Error, Result, Store, TierKind, machine};

impl Model {
    fn visit_all(&self, tensors: Range<usize>, aim: Aim) -> Result<Load> {
        self.visit(Plan { tensors: tensors.collect(), hashes: true, gpu: None }, aim)
    }

    /// The tensors from `first` on that fit in `room_bytes`.
    fn fitting(&self, first: usize, room_bytes: u64) -> Range<usize> {
        let left = self.tensors()[first..].iter().scan(room_bytes, |room_bytes, tensor| {
            room_bytes.checked_sub(tensor.size_bytes() as u64).map(|left| *room_bytes = left)
        });
        first..first + left.count()
    }

    /// Starts fetching the pieces that the store lacks.
    pub fn begin_pull(&self) -> Result<Load> {
        self.visit_all(0..self.tensors().len(), Aim::Keep)
    }

    /// Prepares for a load that another process is about to make: fetches and hashes what is new,
    /// and brings the first tensors into DRAM, as many as fit beside `spared_bytes`.
    pub fn warm(&self, spared_bytes: u64) -> Result<()> {
        let Opened { store, files, layout, namespace, .. } = &*self.0;
        let (stats, keys) = (store.stats()?, self.keys());
        // The tier's index takes a part of its budget.
        let room_bytes = (stats.dram.budget_bytes / 16 * 15).saturating_sub(spared_bytes);
        let (mut lifted, mut taken_bytes) = (0, 0);
        // How much room tensors take is known only once they are encoded.
        loop {
            let next = self.fitting(lifted, room_bytes.saturating_sub(taken_bytes));
            lifted = next.end;
            self.visit_all(next, Aim::Lift)?.finish()?;
            let pieces = layout.pieces.partition_point(|piece| piece.tensor < lifted);
            match namespace.dram_bytes(&keys[..pieces])? {
                more if more > taken_bytes => taken_bytes = more,
                _ => break,
            }
        }
        let rest = if files.iter().all(|file| file.reader.is_near()) {
            let end = self.fitting(lifted, machine::memory_bytes() / 2).end;
            self.visit_all(0..end, Aim::ReadAhead)
        } else {
            // What does not fit would be fetched now and again at the load.
            self.visit_all(self.fitting(0, stats.disk.budget_bytes), Aim::Keep)
        };
        rest?.finish().map(drop)
    }

    /// Waits until what was fetched is durable, and says how much of the model the drives hold.
    pub fn settle(&self) -> Result<u64> {
        // A load may have left some in DRAM alone.
        let mut batches = self.0.layout.batches.iter().filter(|_| self.0.purpose == Purpose::Pull);
        batches.try_for_each(|batch| self.0.namespace.write_down(&batch.keys()))?;
        self.0.store.flush()?;
        let on_drives = self.0.namespace.on_drives(&self.keys())?;
        let held = self.0.layout.pieces.iter().zip(on_drives).filter(|(_, held)| *held);
        Ok(held.map(|(piece, _)| piece.size_bytes() as u64).sum())
    }

    fn keys(&self) -> Vec<Key> {
        (0..self.0.layout.pieces.len()).map(key).collect()
    }

    fn held_bytes(&self) -> Result<u64> {
        self.bytes_in(|tier| tier <= TierKind::Disk)
    }

    /// The decoded size of the pieces whose fastest tier `is_counted`.
    pub fn bytes_in(&self, is_counted: impl Fn(TierKind) -> bool) -> Result<u64> {
        let pieces = &self.0.layout.pieces;
        let tiers = self.0.namespace.locate(&self.keys())?;
        let held = pieces.iter().zip(tiers).filter(|(_, tier)| tier.is_some_and(&is_counted));
        Ok(held.map(|(piece, _)| piece.size_bytes() as u64).sum())
    }

    /// Sends the encoded copy, which a pull has left in the store, to the remote tier.
    pub fn push(&self) -> Result<()> {
        let Opened { namespace, layout, .. } = &*self.0;
        if self.held_bytes()? < self.size_bytes() {
            let message = "the store does not hold the whole model: pull it with a larger `disk`";
            return Err(Error::Invalid(message.into()));
        }
        namespace.announce()?;
        in_parallel(REQUESTS, &layout.batches, |batch| namespace.send(&batch.keys()))?;
        namespace.put(&[PUSHED], &[[1]])?;
        namespace.send(&[PUSHED])
    }

    /// Keeps this version on disk whatever else is stored, in place of any other of its source.
    pub fn pin(&self) -> Result<()> {
        let Opened { store, description, tag, .. } = &*self.0;
        set_pin(store, &description.info["source"], Some(*tag)).map(drop)
    }
}

impl Source {
    /// Lets every version be evicted again, and says whether one was pinned. The source may be gone.
    pub fn unpin(&self, store: &Store) -> Result<bool> {
        let name = self.name()?;
        // A relative path that is gone reads like a model's id.
        let as_path = Self::new(format!("./{name}")).name().unwrap_or_default();
        Ok(set_pin(store, &name, None)? || set_pin(store, &as_path, None)?)
    }
}

fn set_pin(store: &Store, source: &str, tag: Option<Tag>) -> Result<bool> {
    store.directories()?.iter().try_fold(false, |had_other, directory| {
        let pinned = holds::pin(&**directory, source, tag);
        Ok(had_other | pinned.map_err(Error::io("change a pin in", directory.path()))?)
    })
}
