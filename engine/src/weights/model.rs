//! One version of a model's weights, as a store sees it.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use blake3::Hash;
use ring::digest::{Context as Sha256, SHA256};

use super::header::{self, Tensor};
use super::layout::Layout;
use super::memo::Memo;
use super::notes::{Notes, Slot};
use super::source::{File, Listing, REQUESTS, Source};
use crate::io::{Directory, in_parallel};
use crate::record::identity::{NamespaceId, Tag};
use crate::tier::disk::holds;
use crate::tier::names::NOTES;
use crate::{Description, Dtype, Error, Namespace, Result, Store};

/// The key that a push sends last.
pub(super) const PUSHED: &[u8] = b"pushed";

/// Why a model is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To read it. Files on a local disk are read where they are, unless they were pulled.
    Load,
    /// To copy it into the store, wherever it is.
    Pull,
}

/// The version of a model that its source held when it was opened. Clones share it.
///
/// While it is open, no other traffic evicts it from the disk tier, and `max_age` spares it.
#[derive(Clone)]
pub struct Model(pub(super) Arc<Opened>);

pub(super) struct Opened {
    pub store: Store,
    pub namespace: Namespace,
    pub description: Description,
    pub tag: Tag,
    pub directories: Vec<Arc<dyn Directory>>,
    pub files: Vec<File>,
    /// For each file, a SHA-256 that has taken its header.
    pub begun: Vec<Sha256>,
    pub layout: Layout,
    pub notes: Notes,
    pub purpose: Purpose,
    pub has_dram: bool,
    pushed: OnceLock<bool>,
    _holds: Vec<Arc<dyn crate::io::File>>,
}

/// The hash that names a version, the name of its namespace, and that one's tag.
fn identify(files: &[File]) -> (Hash, String, Tag) {
    let versions: Vec<_> = files.iter().map(|file| (file.size_bytes, &file.version)).collect();
    let text = serde_json::to_vec(&versions).expect("strings are valid JSON");
    let version = Hash::from(blake3::derive_key("rewarm model version 1", &text));
    let name = format!("weights-{}", &version.to_hex()[..32]);
    let tag = NamespaceId::of(&name).tag();
    (version, name, tag)
}

fn header_memo<'a>(home: &'a dyn Directory, file: &File) -> Memo<'a> {
    Memo::about(home, "rewarm header 1", &file.version)
}

/// Of a hub's files and their downloaded copies, those to read.
fn choose(listing: Listing, home: &dyn Directory, purpose: Purpose) -> Vec<File> {
    let Listing { files, downloaded, .. } = listing;
    let Some(copies) = downloaded else { return files };
    let was_pulled = home.read(&NOTES.name(identify(&files).2), 0).is_ok();
    if purpose == Purpose::Load && !was_pulled {
        return copies;
    }
    files.into_iter().zip(copies).map(|(file, copy)| File { reader: copy.reader, ..file }).collect()
}

impl Model {
    /// Asks `source` what it holds now, and reads the headers.
    pub fn open(store: &Store, source: &Source, purpose: Purpose) -> Result<Self> {
        let directories = store.directories()?;
        let home = &*directories[0];
        let listing = source.list(home)?;
        let info = listing.info.clone();
        let files = choose(listing, home, purpose);

        let headers = in_parallel(REQUESTS, &files, |file| {
            let memo = header_memo(home, file);
            let read = |at, out: &mut [u8]| file.reader.read(at, out);
            let recalled = memo.recall();
            let is_new = recalled.is_none();
            let bytes =
                recalled.map_or_else(|| header::read(&file.label, file.size_bytes, read), Ok)?;
            let tensors = header::tensors(&file.label, file.size_bytes, &bytes)?;
            if is_new {
                memo.remember(&bytes);
            }
            let mut begun = Sha256::new(&SHA256);
            begun.update(&bytes);
            Ok((begun, tensors))
        })?;
        let (begun, tensors): (Vec<_>, Vec<_>) = headers.into_iter().unzip();
        let layout = Layout::of(&source.location, tensors)?;

        let (version, name, tag) = identify(&files);
        let description = Description { name, info };
        let namespace = if purpose == Purpose::Load && files.iter().all(|it| it.reader.is_near()) {
            store.unlisted_namespace(&description.name, Dtype::Bytes)
        } else {
            store.described_namespace(&description, Dtype::Bytes)?
        };
        let _holds = directories.iter().filter_map(|it| holds::hold(&**it, tag).ok()).collect();
        store.heed_holds()?;
        let model = Self(Arc::new(Opened {
            store: store.clone(),
            namespace: namespace.without_uploads().unrationed(),
            notes: Notes::open(
                directories[0].clone(),
                tag,
                version,
                (files.len(), layout.pieces.len()),
            ),
            has_dram: store.stats()?.dram.budget_bytes > 0,
            pushed: OnceLock::new(),
            _holds,
            description,
            tag,
            directories,
            files,
            begun,
            layout,
            purpose,
        }));
        model.check_repeats().map(|()| model)
    }

    /// Its tensors, file by file in the order of their bytes. Other calls name them by index.
    pub fn tensors(&self) -> &[Tensor] {
        &self.0.layout.tensors
    }

    /// The path or URL of each file, and where its tensors lie in it.
    pub fn files(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.0.files.iter().zip(&self.0.layout.files).map(|(file, tensors)| {
            let first = self.tensors()[tensors.clone()].first();
            (&*file.label, first.map_or(file.size_bytes, |it| it.bytes.start)..file.size_bytes)
        })
    }

    /// The size of all its tensors.
    pub fn size_bytes(&self) -> u64 {
        self.tensors().iter().map(|tensor| tensor.size_bytes() as u64).sum()
    }

    /// Its namespace, and what `rewarm ls` shows of it.
    pub fn description(&self) -> &Description {
        &self.0.description
    }
}

impl Opened {
    /// Whether the remote tier has a copy that is worth asking for.
    pub fn is_pushed(&self) -> bool {
        let ask = || self.namespace.get(&[PUSHED], &mut [[0]]).is_ok_and(|hits| hits == [true]);
        self.notes.get(Slot::RemoteIsWrong).is_none() && *self.pushed.get_or_init(ask)
    }

    /// Whether a load may get bytes that came from the remote copy, now or in an earlier load.
    pub fn may_use_remote_bytes(&self) -> bool {
        self.notes.get(Slot::RemoteWasRead).is_some() || self.is_pushed()
    }

    /// Erases all that is kept of the model, once some of it has proved wrong.
    pub fn reject(&self, file: usize, why: &str) -> Error {
        let suspect =
            if self.may_use_remote_bytes() { ", and the remote copy will not be used" } else { "" };
        self.notes.clear();
        header_memo(&*self.directories[0], &self.files[file]).forget();
        if !suspect.is_empty() {
            self.notes.mark(Slot::RemoteIsWrong);
        }
        if let Err(error) = self.namespace.erase_here() {
            tracing::warn!("{error}");
        }
        let cause = format!("{why}. What was cached of it is erased{suspect}: load it again");
        self.files[file].failure(cause)
    }
}
