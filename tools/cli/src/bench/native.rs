//! rewarm through its Rust interface, and a plain copy.

use anyhow::ensure;
use rewarm::{Dtype, Namespace, Settings, Store};

use super::data::memory;
use super::results::{Sample, Task};
use super::{Job, Samples};

fn keys(job: &Job<'_>) -> Vec<[u8; 32]> {
    let key = |index: usize| std::array::from_fn(|at| index.to_le_bytes()[at % 8]);
    (0..job.bytes().len() / job.block_bytes).map(key).collect()
}

/// A budget that holds the job whatever its block size.
pub fn budget_bytes(job: &Job<'_>) -> u64 {
    (job.bytes().len() / job.block_bytes * (job.block_bytes + 1024)) as u64 * 9 / 8 + (64 << 20)
}

fn open(job: &Job<'_>, dtype: Dtype, dram: u64, disk: u64) -> anyhow::Result<(Store, Namespace)> {
    let (dirs, dram, disk) = (job.dirs.to_vec(), Some(dram), Some(disk));
    let store = Store::open(&Settings { dirs, hbm: Some(0), dram, disk, ..Settings::default() })?;
    let namespace = store.namespace("bench", dtype)?;
    Ok((store, namespace))
}

fn put(job: &Job<'_>, store: &Store, namespace: &Namespace) -> anyhow::Result<Sample> {
    let (keys, blocks): (_, Vec<_>) = (keys(job), job.bytes().chunks(job.block_bytes).collect());
    let work = || Ok(namespace.put(&keys, &blocks).and_then(|()| store.flush())?);
    Ok(Sample::time(job.bytes().len(), work)?.0)
}

fn get(job: &Job<'_>, namespace: &Namespace) -> anyhow::Result<Sample> {
    let (keys, mut out) = (keys(job), memory(job.bytes().len())?);
    let mut blocks: Vec<_> = out.chunks_mut(job.block_bytes).collect();
    let (sample, hits) =
        Sample::time(job.bytes().len(), || Ok(namespace.get(&keys, &mut blocks)?))?;
    ensure!(!hits.contains(&false) && *out == *job.bytes(), "a block did not come back");
    Ok(sample)
}

/// Stores until flushed, then loads through a new opener, which has nothing in memory.
pub fn disk(job: &Job<'_>, dtype: Dtype) -> Samples {
    let budget = budget_bytes(job) * job.dirs.len() as u64;
    let (store, namespace) = open(job, dtype, 0, budget)?;
    let stored = put(job, &store, &namespace)?.stored_as(store.stats()?.disk.written_bytes);
    store.close()?;
    let loaded = get(job, &open(job, dtype, 0, budget)?.1)?;
    Ok(vec![(Task::DiskStore, stored), (Task::DiskLoad, loaded)])
}

pub fn dram(job: &Job<'_>, dtype: Dtype) -> Samples {
    let (store, namespace) = open(job, dtype, budget_bytes(job), 0)?;
    put(job, &store, &namespace)?;
    Ok(vec![(Task::DramLoad, get(job, &namespace)?)])
}

/// The faster of one large copy and a copy a block, on one core.
pub fn copy(job: &Job<'_>, tasks: &[Task]) -> Samples {
    let (bytes, mut out) = (job.bytes(), memory(job.bytes().len())?);
    let mut time = |step: usize| {
        let pairs = out.chunks_mut(step).zip(bytes.chunks(step));
        let copy = |(to, from): (&mut [u8], _)| std::hint::black_box(to).copy_from_slice(from);
        let work = || {
            pairs.for_each(copy);
            Ok(())
        };
        Sample::time(bytes.len(), work).map(|(sample, ())| sample)
    };
    let (whole, parts) =
        (time(bytes.len())?, time(job.block_bytes.max(rewarm::codec::FRAME_BYTES))?);
    let best = if whole.rate() > parts.rate() { whole } else { parts };
    Ok(tasks.iter().map(|&task| (task, best)).collect())
}
