//! A name for a model's weights that depends on their content alone.
//!
//! A tensor's hash covers its name, dtype and shape, and the hashes of its bytes in pieces. The
//! digest covers the tensors' hashes in the order of their names. All are BLAKE3.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::fs::TryLockError;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use blake3::{Hash, Hasher};

use super::header::Tensor;
use super::memo::Memo;
use super::shard::Shard;
use crate::io::{Deadlines, Errand, Os, System, patient};
use crate::{Error, Result};

/// Part of the digest's definition: pieces let many threads share one large tensor.
pub(super) const PIECE_BYTES: u64 = 4 << 20;
const MAX_THREADS: usize = 16;
/// A process that hashes a file more slowly than this is not waited for.
const SLOWEST_BYTES_PER_SECOND: u64 = 100 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// The digest of a set of tensors, whatever files hold them. Shown as 64 hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Digest(Hash);

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A model's safetensors files, as they were when they were opened.
///
/// Open it before a loader reads the files and call [`digest`](Self::digest) afterwards: the digest
/// then names what the loader read, or the call fails.
pub struct Checkpoint {
    shards: Vec<Shard>,
}

impl Checkpoint {
    /// Opens `paths`, and returns once any further write must show in their timestamps.
    pub fn open(paths: &[impl AsRef<Path>]) -> Result<Self> {
        let shards: Vec<_> =
            paths.iter().map(|path| Shard::open(path.as_ref())).collect::<Result<_>>()?;
        let Some(settling_time) = shards.iter().map(Shard::settling_time).max() else {
            return Err(Error::Invalid("a checkpoint needs at least one file".into()));
        };
        thread::sleep(settling_time);
        Ok(Self { shards })
    }

    /// Hashes the files that `memo_dir` does not remember, and remembers them there.
    ///
    /// Processes that ask at once share the work. Fails if a file has changed since `open`.
    pub fn digest(&self, memo_dir: &Path) -> Result<Digest> {
        let total_bytes: u64 = self.shards.iter().map(Shard::size_bytes).sum();
        let deadline =
            Instant::now() + Duration::from_secs(1 + total_bytes / SLOWEST_BYTES_PER_SECOND);
        let (path, deadlines) = (memo_dir.to_owned(), Deadlines::default());
        let dir = Errand::start(move || Os.directory(&path, false)).wait(deadlines.usual).flatten();
        let dir = dir.map(|dir| patient(dir, deadlines)).inspect_err(|cause| {
            tracing::warn!("cannot keep a note on weights in {}: {cause}", memo_dir.display());
        });
        let mut pending = VecDeque::new();
        for shard in &self.shards {
            shard.check_unchanged()?;
            let fingerprint = shard.fingerprint()?;
            let memo = dir.as_deref().ok().map(|dir| Memo { dir, fingerprint });
            pending.push_back((shard, shard.tensors()?, memo));
        }

        let mut named = NamedHashes::default();
        while let Some((shard, tensors, memo)) = pending.pop_front() {
            let Some(hashes) = recall_or_hash(shard, &tensors, memo.as_ref(), deadline)? else {
                pending.push_back((shard, tensors, memo));
                thread::sleep(RETRY_INTERVAL);
                continue;
            };
            for (tensor, hash) in tensors.iter().zip(hashes) {
                named.add(&shard.path.display(), tensor, hash)?;
            }
        }
        Ok(named.digest())
    }
}

/// The hashes of a model's tensors.
#[derive(Default)]
pub(super) struct NamedHashes(BTreeMap<String, Hash>);

impl NamedHashes {
    pub fn add(&mut self, file: &dyn fmt::Display, tensor: &Tensor, hash: Hash) -> Result<()> {
        let name = &tensor.name;
        // Which copy a model ends up with depends on the order of loading.
        if self.0.insert(name.clone(), hash).is_some_and(|other| other != hash) {
            return Err(Error::Invalid(format!(
                "{file} and another file hold different tensors named {name}"
            )));
        }
        Ok(())
    }

    pub fn digest(&self) -> Digest {
        let mut hasher = Hasher::new_derive_key("rewarm weights 1");
        for hash in self.0.values() {
            hasher.update(hash.as_bytes());
        }
        Digest(hasher.finalize())
    }
}

/// `None` while another process is hashing the file and `deadline` has not passed.
fn recall_or_hash(
    shard: &Shard,
    tensors: &[Tensor],
    memo: Option<&Memo>,
    deadline: Instant,
) -> Result<Option<Vec<Hash>>> {
    // The lock only saves work, so a file system that refuses it changes nothing.
    let taken = matches!(shard.file.try_lock(), Err(TryLockError::WouldBlock));
    let split = |body: Vec<u8>| body.as_chunks().0.iter().copied().map(Hash::from_bytes).collect();
    let hashes = match memo.and_then(Memo::recall).map(split) {
        Some(hashes) => Ok(Some(hashes)),
        None if taken && Instant::now() < deadline => Ok(None),
        None => hash_and_remember(shard, tensors, memo).map(Some),
    };
    let _ = shard.file.unlock();
    hashes
}

fn hash_and_remember(shard: &Shard, tensors: &[Tensor], memo: Option<&Memo>) -> Result<Vec<Hash>> {
    // A dirty page can be lost in a crash, or changed through a mapping, under the same ctime.
    // Read-only file systems may refuse the call, and have no dirty pages.
    let _ = shard.file.sync_data();
    let all_pieces: Vec<_> = tensors.iter().flat_map(pieces).collect();
    let mut piece_hashes = hash_pieces(shard, &all_pieces)?.into_iter();
    shard.check_unchanged()?;
    let hashes: Vec<_> = (tensors.iter())
        .map(|tensor| hash_tensor(tensor, piece_hashes.by_ref().take(pieces(tensor).count())))
        .collect();
    if let Some(memo) = memo {
        memo.remember(&hashes.iter().flat_map(|hash| *hash.as_bytes()).collect::<Vec<_>>());
    }
    Ok(hashes)
}

pub(super) fn pieces(tensor: &Tensor) -> impl Iterator<Item = Range<u64>> + use<> {
    let Range { start, end } = tensor.bytes;
    (start..end).step_by(PIECE_BYTES as usize).map(move |at| at..end.min(at + PIECE_BYTES))
}

fn hash_pieces(shard: &Shard, pieces: &[Range<u64>]) -> Result<Vec<Hash>> {
    let hashes: Vec<OnceLock<Hash>> = vec![OnceLock::new(); pieces.len()];
    let next = AtomicUsize::new(0);
    let work = || -> Result<()> {
        let mut buffer = vec![0; PIECE_BYTES as usize];
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(piece) = pieces.get(index) else { return Ok(()) };
            let bytes = &mut buffer[..(piece.end - piece.start) as usize];
            shard.read(bytes, piece.start)?;
            hashes[index].get_or_init(|| blake3::hash(bytes));
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("hashing does not panic"))
    })?;
    Ok(hashes.into_iter().map(|hash| hash.into_inner().expect("each piece was hashed")).collect())
}

pub(super) fn hash_tensor(tensor: &Tensor, piece_hashes: impl Iterator<Item = Hash>) -> Hash {
    let mut hasher = Hasher::new_derive_key("rewarm tensor 1");
    for text in [&tensor.name, &tensor.dtype] {
        hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
    }
    hasher.update(&(tensor.shape.len() as u64).to_le_bytes());
    for &extent in &tensor.shape {
        hasher.update(&(extent as u64).to_le_bytes());
    }
    for hash in piece_hashes {
        hasher.update(hash.as_bytes());
    }
    hasher.finalize()
}
