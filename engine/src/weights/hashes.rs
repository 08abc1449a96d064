//! The hashes of a model's tensors, from what loads on this host have noted of their pieces.

use blake3::Hash;

use super::digest::{Digest, NamedHashes, hash_tensor, pieces};
use super::load::{Aim, Plan};
use super::model::{Model, Opened};
use super::notes::Slot;
use crate::{Error, Result};

impl Model {
    /// Refuses a name that two files give to different tensors: either could be the one meant.
    pub(super) fn check_repeats(&self) -> Result<()> {
        let Opened { layout, files, .. } = &*self.0;
        let mut seen = hashbrown::HashMap::new();
        for (file, tensors) in files.iter().zip(&layout.files).filter(|_| files.len() > 1) {
            for at in tensors.clone() {
                let name = &layout.tensors[at].name;
                if let Some((first, other)) = seen.insert(name, (at, &file.label))
                    && matches!(self.hashes(&[first, at])?[..], [left, right] if left != right)
                {
                    return Err(Error::Invalid(format!(
                        "{other} and {} hold different tensors named {name}",
                        file.label
                    )));
                }
            }
        }
        Ok(())
    }

    /// The same digest that [`Checkpoint`](super::Checkpoint) gives. This reads only the tensors that
    /// no load on this host has hashed.
    pub fn digest(&self) -> Result<Digest> {
        let Opened { layout, files, .. } = &*self.0;
        let hashes = self.hashes(&(0..layout.tensors.len()).collect::<Vec<_>>())?;
        let mut named = NamedHashes::default();
        for (file, tensors) in files.iter().zip(&layout.files) {
            for at in tensors.clone() {
                named.add(&file.label, &layout.tensors[at], hashes[at])?;
            }
        }
        Ok(named.digest())
    }

    /// The hashes of `tensors`, which are in rising order.
    fn hashes(&self, tensors: &[usize]) -> Result<Vec<Hash>> {
        let Opened { layout, notes, directories, .. } = &*self.0;
        let noted = || {
            let mut hashes = Vec::with_capacity(tensors.len());
            for run in tensors.chunk_by(|left, right| left + 1 == *right) {
                let [first, end] = [run[0], run[run.len() - 1] + 1]
                    .map(|at| layout.pieces.partition_point(|piece| piece.tensor < at));
                let mut slots = notes.get_from(Slot::Piece(first), end - first).into_iter();
                hashes.extend(run.iter().map(|&at| {
                    let tensor = &layout.tensors[at];
                    let own: Vec<_> = slots.by_ref().take(pieces(tensor).count()).collect();
                    let is_whole = !own.contains(&None);
                    is_whole.then(|| hash_tensor(tensor, own.into_iter().flatten()))
                }));
            }
            hashes
        };
        let mut hashes = noted();
        if hashes.contains(&None) {
            let unhashed = tensors.iter().zip(&hashes).filter(|(_, hash)| hash.is_none());
            let tensors = unhashed.map(|(&at, _)| at).collect();
            self.visit(Plan { tensors, hashes: true, gpu: None }, Aim::Keep)?.finish()?;
            hashes = noted();
        }
        hashes.into_iter().collect::<Option<_>>().ok_or_else(|| {
            let lost = std::io::Error::other("they were not kept");
            Error::io("note hashes in", directories[0].path())(lost)
        })
    }
}
