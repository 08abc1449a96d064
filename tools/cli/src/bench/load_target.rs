//! The memory that `bench load` fills, and each side's way of filling it.
#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use memmap2::{Advice, Mmap, MmapMut, MmapRaw};
use rewarm::Span;
use rewarm::device::{DeviceMemory, Gpu};
use rewarm::weights::{Model, Plan, Traffic};

const STREAMS: usize = 8;
const READ_BYTES: usize = 16 << 20;

/// Each file, and where its tensors lie in it.
type Files = [(PathBuf, Range<u64>)];
/// A file's number, an offset in it, and the place of the bytes there.
type Read = (usize, usize, Range<usize>);

/// Room for all tensors, one after another. It exists before any side is timed.
pub struct Target {
    span: Span,
    backing: Backing,
}

#[expect(dead_code, reason = "the memory is held to be dropped")]
enum Backing {
    Host(MmapRaw),
    Gpu(Arc<Gpu>, DeviceMemory),
}

/// Needs no privileges, and works on NFS too. A file server's own cache is out of reach.
pub fn evict_from_page_cache(path: &Path) -> Result<()> {
    // A store deletes files of its own accord.
    let Ok(file) = File::open(path) else { return Ok(()) };
    let _ = file.sync_data();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)
        .with_context(|| format!("cannot drop {} from the page cache", path.display()))
}

fn chunks(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    bytes.clone().step_by(READ_BYTES).map(move |at| at..bytes.end.min(at + READ_BYTES))
}

impl Target {
    pub fn new(bytes: usize, gpu: Option<u32>) -> Result<Self> {
        if let Some(gpu) = gpu.map(Gpu::open).transpose()? {
            let memory = gpu.allocate(bytes)?;
            return Ok(Self { span: memory.span(), backing: Backing::Gpu(gpu, memory) });
        }
        let map = MmapRaw::from(MmapMut::map_anon(bytes)?);
        let _ = map.advise(Advice::HugePage);
        let span = Span { address: map.as_mut_ptr() as usize, bytes };
        Ok(Self { span, backing: Backing::Host(map) })
    }

    pub fn bytes(&self) -> usize {
        self.span.bytes
    }

    fn part(&self, range: Range<usize>) -> Span {
        assert!(range.end <= self.span.bytes);
        Span { address: self.span.address + range.start, bytes: range.len() }
    }

    /// Lets `fill` write `range`: in place on the host, and through `buffer` on a GPU.
    ///
    /// # Safety
    /// No other thread uses `range`.
    unsafe fn write(
        &self,
        range: Range<usize>,
        buffer: &mut Vec<u8>,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let to = self.part(range);
        let Backing::Gpu(gpu, _) = &self.backing else {
            // SAFETY: the range is mapped, and the caller's alone.
            return fill(unsafe { std::slice::from_raw_parts_mut(to.address as _, to.bytes) });
        };
        buffer.resize(to.bytes, 0);
        fill(buffer)?;
        // SAFETY: both ranges are ours.
        Ok(unsafe { gpu.upload(&[(Span::of(buffer), to.address)]) }?)
    }

    pub fn wipe(&mut self) -> Result<()> {
        let mut buffer = Vec::new();
        let wipe = |out: &mut [u8]| {
            out.fill(0xA5);
            Ok(())
        };
        // SAFETY: `self` is borrowed uniquely.
        chunks(0..self.bytes()).try_for_each(|at| unsafe { self.write(at, &mut buffer, wipe) })
    }

    pub fn checksum(&mut self) -> Result<u32> {
        let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; READ_BYTES]);
        for mut part in chunks(0..self.bytes()).map(|range| self.part(range)) {
            if let Backing::Gpu(gpu, _) = &self.backing {
                let copy = Span::of_mut(&mut buffer[..part.bytes]);
                // SAFETY: both ranges are ours.
                unsafe { gpu.download(&[(part, copy.address)]) }?;
                part = copy;
            }
            // SAFETY: the part is host memory of ours, and `self` is borrowed uniquely.
            hasher.update(unsafe { std::slice::from_raw_parts(part.address as _, part.bytes) });
        }
        Ok(hasher.finalize())
    }

    pub fn load(&self, model: &Model) -> Result<Traffic> {
        let gpu =
            if let Backing::Gpu(gpu, _) = &self.backing { Some((gpu.ordinal(), 0)) } else { None };
        let load = model.begin(Plan {
            tensors: (0..model.tensors().len()).collect(),
            gpu,
            hashes: false,
        })?;
        anyhow::ensure!(model.size_bytes() == self.bytes() as u64, "the source has changed");
        let mut at = 0;
        for tensor in model.tensors() {
            // SAFETY: each tensor has its own part, and the load ends in this call.
            unsafe { load.supply(self.part(at..at + tensor.size_bytes())) }?;
            at += tensor.size_bytes();
        }
        Ok(load.finish()?)
    }

    /// Opens each file, and cuts it into reads.
    fn plan(files: &Files) -> Result<(Vec<File>, Vec<Read>)> {
        let (mut opened, mut reads, mut start) = (Vec::new(), Vec::new(), 0);
        for (number, (path, bytes)) in files.iter().enumerate() {
            opened
                .push(File::open(path).with_context(|| format!("cannot open {}", path.display()))?);
            let end = start + (bytes.end - bytes.start) as usize;
            reads.extend(
                chunks(start..end).map(|to| (number, bytes.start as usize + to.start - start, to)),
            );
            start = end;
        }
        Ok((opened, reads))
    }

    pub fn read_parallel(&self, files: &Files) -> Result<()> {
        let ((files, reads), next) = (Self::plan(files)?, AtomicUsize::new(0));
        let stream = || {
            let mut buffer = Vec::new();
            while let Some((file, offset, to)) = reads.get(next.fetch_add(1, Ordering::Relaxed)) {
                let read = |out: &mut [u8]| Ok(files[*file].read_exact_at(out, *offset as u64)?);
                // SAFETY: each read has its own range.
                unsafe { self.write(to.clone(), &mut buffer, read) }?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let streams: Vec<_> = (0..STREAMS).map(|_| scope.spawn(stream)).collect();
            streams.into_iter().try_for_each(|stream| stream.join().expect("reads do not panic"))
        })
    }

    pub fn copy_mapped(&self, files: &Files) -> Result<()> {
        let (files, reads) = Self::plan(files)?;
        // SAFETY: a file that changes meanwhile fails the comparison of checksums.
        let maps: Vec<_> =
            files.iter().map(|it| unsafe { Mmap::map(it) }).collect::<Result<_, _>>()?;
        for (file, offset, to) in reads {
            let (from, to) = (&maps[file][offset..][..to.len()], self.part(to).address);
            match &self.backing {
                // SAFETY: the target is ours, and no other side runs.
                Backing::Gpu(gpu, _) => unsafe { gpu.upload(&[(Span::of(from), to)]) }?,
                // SAFETY: as above.
                Backing::Host(_) => unsafe { from.as_ptr().copy_to(to as *mut u8, from.len()) },
            }
        }
        Ok(())
    }
}
