//! Reads that go from a drive straight into GPU memory, where a probe has shown that they do.
//!
//! They only ever produce hits. What fails here in any way is read again through the host, which
//! knows how to tell damage from a failing drive.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::deliver::{Batch, Memory};
use super::{Goal, Load, Source};
use crate::catalog::{Entry, Standing};
use crate::device::DIRECT_READ_BYTES;
use crate::record::{self, Head};
use crate::tier::Tier;
use crate::tier::disk::{self};
use crate::{Error, Result, Span};

/// Records in GPU memory that a direct read has lent, by their addresses on the drive.
pub struct DirectRecords(BTreeMap<u64, (Arc<Head>, Span)>);

impl DirectRecords {
    pub fn record(&self, entry: &Entry) -> Option<(Arc<Head>, Span)> {
        self.0.get(&entry.address).cloned()
    }
}

impl Load {
    /// Starts direct reads of those of `found` that suit them, and returns the others.
    pub fn read_direct(
        self: &Arc<Self>,
        source: usize,
        drive: usize,
        found: Vec<(usize, Entry)>,
    ) -> Vec<(usize, Entry)> {
        let (engine, volume) = (&self.engine, &self.engine.drives[drive].volume);
        let Goal::Fill(payload) = &self.goal else { return found };
        // A record that a faster tier will keep has to pass through the host.
        let on_gpu =
            payload.gpu.as_ref().filter(|on_gpu| on_gpu.hbm.is_none() && !found.is_empty());
        let readers =
            on_gpu.and_then(|on_gpu| engine.gpus.direct.readers(&on_gpu.gpu, drive, volume));
        let Some(readers) = readers else { return found };
        let catalog = volume.ledger().view();
        let (mut others, direct): (Vec<_>, _) = found.into_iter().partition(|(_, entry)| {
            engine.dram.is_some() && catalog.standing(entry.id) == Some(Standing::Served)
        });
        for (addresses, found) in disk::merge(direct, DIRECT_READ_BYTES) {
            if addresses.end - addresses.start > DIRECT_READ_BYTES as u64 {
                others.extend(found);
                continue;
            }
            let load = self.clone();
            readers.spawn(move || {
                if let Err(error) = load.deliver_direct(source, drive, addresses, &found) {
                    tracing::debug!("{error}; reading through the host");
                    load.read_again(source, found);
                }
            });
        }
        others
    }

    /// Reads through the host what a direct read did not deliver.
    pub fn read_again(self: &Arc<Self>, source: usize, found: Vec<(usize, Entry)>) {
        if let Source::Drive(drive) = self.sources[source] {
            self.read(source, drive, found);
        }
    }

    fn deliver_direct(
        self: &Arc<Self>,
        source: usize,
        drive: usize,
        addresses: Range<u64>,
        found: &[(usize, Entry)],
    ) -> Result<()> {
        let Goal::Fill(payload) = &self.goal else { return Ok(()) };
        let Some(on_gpu) = payload.gpu.as_ref().filter(|_| self.progress.is_open()) else {
            return Ok(());
        };
        let volume = &self.engine.drives[drive].volume;
        let (file, offset) = volume
            .file_at(addresses.start)
            .map_err(Error::io("read from", volume.directory().path()))?;
        let descriptor =
            file.descriptor().ok_or(Error::Device("the file has no descriptor".into()))?;
        let bytes = (addresses.end - addresses.start) as usize;
        // The heads are fetched to where they would lie after a read through the host.
        let mut buffer = self.engine.buffer(bytes)?;
        let host = Span::of_mut(&mut buffer);
        let within = |pages: Span, entry: &Entry| Span {
            address: pages.address + (entry.address - addresses.start) as usize,
            bytes: entry.bytes as usize,
        };
        let mut is_delivered = false;
        let outcome = on_gpu.gpu.read_direct(descriptor, offset, bytes, |pages| {
            let fetch = |(index, entry): &(usize, Entry)| {
                let head_bytes =
                    record::head_bytes(payload.key(*index).len(), payload.blocks.bytes(*index));
                let head =
                    Span { bytes: head_bytes.min(entry.bytes as usize), ..within(pages, entry) };
                (head, within(host, entry).address)
            };
            // SAFETY: each entry lies within the pages, and `host` has their size.
            unsafe { on_gpu.gpu.download(&found.iter().map(fetch).collect::<Vec<_>>()) }?;
            let record = |(_, entry): &(usize, Entry)| {
                // SAFETY: as above.
                let head = unsafe { Head::read(within(host, entry)) }.ok()?;
                Some((entry.address, (Arc::new(head), within(pages, entry))))
            };
            let memory =
                Memory::Direct(Arc::new(DirectRecords(found.iter().filter_map(record).collect())));
            self.deliver(Batch { source, found: found.to_vec(), memory });
            is_delivered = true;
            Ok(())
        });
        // Keys that have their outcome must not be read again, whatever failed afterwards.
        if is_delivered { Ok(()) } else { outcome? }
    }
}
