//! The archives of one key in a store.
//!
//! A value never changes, so each save adds a label to a chain, and the last one is the newest. A
//! label names its archive by hash, and is signed: the store's checksums catch only accidents.

use anyhow::ensure;
use blake3::Hash;
use rewarm::{Description, Dtype, Namespace, Store, TierKind};

use super::archive::MAX_PACKED_BYTES;

const PIECE_BYTES: usize = 4 << 20;
const MAX_LABELS: u32 = 4096;
/// The newest archive may be evicted, or still on its way to the remote.
const TRIES: usize = 3;

/// An archive's hash, its size, and the signature of both.
type Label = [u8; 32 + 8 + 32];

pub struct Shelf {
    namespace: Namespace,
    signing_key: [u8; 32],
    is_shared: bool,
    /// The pieces of the archive that was last taken or put.
    pieces: Vec<Vec<u8>>,
}

fn label_keys(count: u32) -> Vec<[u8; 4]> {
    (0..count).map(u32::to_le_bytes).collect()
}

fn piece_keys(hash: &Hash, bytes: usize) -> Vec<Vec<u8>> {
    let key = |at: u32| [&hash.as_bytes()[..], &at.to_le_bytes()].concat();
    (0..bytes.div_ceil(PIECE_BYTES) as u32).map(key).collect()
}

impl Shelf {
    pub fn open(
        store: &Store,
        key: &Hash,
        secret: &[u8],
        is_shared: bool,
        model: &str,
    ) -> rewarm::Result<Self> {
        let material = [key.as_bytes(), secret].concat();
        let name = Hash::from(blake3::derive_key("rewarm compile cache name 1", &material));
        let description = Description {
            name: format!("compiled-{}", &name.to_hex()[..32]),
            info: [("compiled_for".into(), model.into())].into(),
        };
        let namespace = store.described_namespace(&description, Dtype::Bytes)?.unrationed();
        Ok(Self {
            namespace: if is_shared { namespace } else { namespace.without_uploads() },
            signing_key: blake3::derive_key("rewarm compile cache signature 1", &material),
            is_shared,
            pieces: Vec::new(),
        })
    }

    /// How many leading keys are within reach.
    fn count(&self, keys: &[impl AsRef<[u8]>]) -> rewarm::Result<usize> {
        if self.is_shared {
            return self.namespace.prefix(keys);
        }
        let is_here = |tier: &&Option<TierKind>| tier.is_some_and(|tier| tier <= TierKind::Disk);
        Ok(self.namespace.locate(keys)?.iter().take_while(is_here).count())
    }

    fn labels(&self) -> rewarm::Result<Vec<Label>> {
        let keys = label_keys(MAX_LABELS);
        let mut labels = vec![[0; size_of::<Label>()]; self.count(&keys)?];
        let hits = self.namespace.get(&keys[..labels.len()], &mut labels)?;
        labels.truncate(hits.iter().take_while(|&&hit| hit).count());
        Ok(labels)
    }

    fn label(&self, hash: &Hash, bytes: u64) -> Label {
        let named = [&hash.as_bytes()[..], &bytes.to_le_bytes()].concat();
        let signature = blake3::keyed_hash(&self.signing_key, &named);
        [&named, &signature.as_bytes()[..]].concat().try_into().expect("the sizes add up")
    }

    /// The newest archive that is whole and signed.
    pub fn take(&mut self) -> rewarm::Result<Option<Vec<u8>>> {
        for label in self.labels()?.iter().rev().take(TRIES) {
            let hash = Hash::from_slice(&label[..32]).expect("it has 32 bytes");
            let bytes = u64::from_le_bytes(label[32..40].try_into().expect("it has 8 bytes"));
            let is_signed = blake3::hash(label) == blake3::hash(&self.label(&hash, bytes));
            if !is_signed || bytes > 2 * MAX_PACKED_BYTES as u64 {
                tracing::warn!("a stored compile cache has a wrong signature, and is passed over");
                continue;
            }
            let keys = piece_keys(&hash, bytes as usize);
            if self.count(&keys)? == keys.len() {
                let mut packed = vec![0; bytes as usize];
                self.namespace
                    .get(&keys, &mut packed.chunks_mut(PIECE_BYTES).collect::<Vec<_>>())?;
                if blake3::hash(&packed) == hash {
                    self.pieces = keys;
                    return Ok(Some(packed));
                }
            }
        }
        Ok(None)
    }

    pub fn put(&mut self, packed: &[u8]) -> anyhow::Result<()> {
        let (hash, mut labels) = (blake3::hash(packed), self.labels()?);
        let label = self.label(&hash, packed.len() as u64);
        if labels.last() != Some(&label) {
            labels.push(label);
        }
        ensure!(labels.len() <= MAX_LABELS as usize, "it has too many versions: purge them");
        self.pieces = piece_keys(&hash, packed.len());
        self.namespace.put(&self.pieces, &packed.chunks(PIECE_BYTES).collect::<Vec<_>>())?;
        Ok(self.namespace.put(&label_keys(labels.len() as u32), &labels)?)
    }

    /// Counts a use of the last archive, and says whether the store still has it.
    pub fn renew(&self) -> bool {
        let renew = || -> rewarm::Result<bool> {
            self.namespace.touch(&self.pieces)?;
            let is_labelled =
                self.labels()?.iter().rev().take(TRIES).any(|label| {
                    self.pieces.first().is_some_and(|first| first[..32] == label[..32])
                });
            Ok(is_labelled && self.count(&self.pieces)? == self.pieces.len())
        };
        renew().unwrap_or(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_archive_that_is_signed_and_whole_is_taken() {
        let dir = tempfile::tempdir().unwrap();
        let (dirs, dram, disk) = (vec![dir.path().into()], Some(0), Some(1 << 28));
        let store =
            Store::open(&rewarm::Settings { dirs, dram, disk, ..Default::default() }).unwrap();
        let open = |secret| Shelf::open(&store, &blake3::hash(b"key"), secret, false, "m").unwrap();
        let (mut shelf, large) = (open(b"ours"), vec![1; PIECE_BYTES + 1]);
        assert_eq!((shelf.take().unwrap(), shelf.renew()), (None, false));
        shelf.put(b"old").unwrap();
        shelf.put(&large).unwrap();
        assert!(shelf.renew() && open(b"theirs").take().unwrap().is_none());

        Shelf { signing_key: [0; 32], ..open(b"ours") }.put(b"signed by another").unwrap();
        shelf.namespace.put(&piece_keys(&blake3::hash(b"good"), 4), &[b"evil"]).unwrap();
        shelf.put(b"good").unwrap();
        assert!(shelf.take().unwrap() == Some(large));
    }
}
