//! Where a model comes from, and which version of it is there now.

mod bucket;
mod companions;
mod hub;
mod hub_client;
mod local;
mod network;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::io::{Directory, PAGE_BYTES};
use crate::store::settings::expand_home;
use crate::{Error, Result};

const SUFFIX: &str = ".safetensors";
const CONSOLIDATED: &str = "consolidated";
const MAX_INDEX_BYTES: u64 = 256 << 20;
const MAX_FILES: usize = 1 << 16;
/// How many files are asked about at once.
pub(super) const REQUESTS: usize = 16;

/// A checkpoint in safetensors files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Source {
    /// A file, a folder, a Hugging Face model id, or an `s3://`, `gs://` or `az://` URL.
    pub location: String,
    /// A Hugging Face branch, tag or commit. Default: `main`.
    pub revision: Option<String>,
    /// Whether to take Mistral's `consolidated` files where there are others too, as vLLM does.
    pub prefers_consolidated: bool,
}

/// One version of one file. Its reader fails once the source holds another.
pub(super) trait Reader: Send + Sync {
    /// Fills `out`.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.read_unless(&AtomicBool::new(false), offset, out)
    }

    /// As `read`, but a wait for a server ends soon after `abandoned` is set.
    fn read_unless(&self, abandoned: &AtomicBool, offset: u64, out: &mut [u8]) -> Result<()>;

    /// Reads `bytes` into their place in the aligned `pages` that hold them, past any page cache.
    fn read_pages(&self, bytes: Range<u64>, pages: &mut [u8]) -> Result<()> {
        let skip = bytes.start as usize % PAGE_BYTES;
        self.read(bytes.start, &mut pages[skip..][..(bytes.end - bytes.start) as usize])
    }

    /// Whether the file is on one of this host's disks.
    fn is_near(&self) -> bool {
        false
    }

    /// Whether the page cache holds the byte at `offset`. Asking may start to bring it there.
    fn is_in_memory(&self, _offset: u64) -> bool {
        false
    }
}

pub(super) struct File {
    /// What messages call it.
    pub label: String,
    pub size_bytes: u64,
    /// Equal only for equal contents.
    pub version: String,
    pub sha256: Option<[u8; 32]>,
    pub reader: Arc<dyn Reader>,
}

/// The files of a checkpoint.
pub(super) struct Listing {
    pub files: Vec<File>,
    /// The same files in Hugging Face's own cache, if it has them all.
    pub downloaded: Option<Vec<File>>,
    /// What `rewarm ls` shows.
    pub info: BTreeMap<String, String>,
}

impl Listing {
    fn new(files: Vec<File>) -> Self {
        Self { files, downloaded: None, info: BTreeMap::new() }
    }
}

fn failure(label: &str, cause: impl Display) -> Error {
    let cause = std::io::Error::other(cause.to_string());
    Error::Io { action: "read", path: label.into(), cause }
}

impl File {
    pub fn failure(&self, cause: impl Display) -> Error {
        failure(&self.label, cause)
    }
}

fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

impl Source {
    /// The checkpoint at `location`.
    pub fn new(location: impl Into<String>) -> Self {
        Self { location: location.into(), ..Self::default() }
    }

    /// Whether it is in an object store.
    pub fn is_in_bucket(&self) -> bool {
        ["s3://", "gs://", "az://"].iter().any(|scheme| self.location.starts_with(scheme))
    }

    /// Copies the small files beside the weights of a model in an object store, such as its config
    /// and its tokenizer, into a folder under `parent`, and returns that. It stays at least
    /// until this process ends.
    pub fn copy_companions(&self, parent: &Path) -> Result<PathBuf> {
        companions::copy(&self.location, parent)
    }

    /// Its location in one spelling, however it was typed. A path becomes absolute.
    pub fn name(&self) -> Result<String> {
        let (location, trimmed) = (&self.location, self.location.trim_end_matches('/'));
        let path = Path::new(location.strip_prefix("file://").unwrap_or(location));
        if self.is_in_bucket() || !path.exists() && hub::is_model_id(trimmed) {
            return Ok(trimmed.into());
        }
        if location.is_empty() || path.to_string_lossy().contains("://") {
            let wanted = "name a file, a folder, a Hugging Face model by its id (owner/name, not its \
                          web address), or an s3://, gs:// or az:// URL";
            return Err(Error::Invalid(wanted.into()));
        }
        let path =
            std::path::absolute(expand_home(path.into())?).map_err(Error::io("find", path))?;
        Ok(path.components().collect::<PathBuf>().display().to_string())
    }

    pub(super) fn list(&self, memo_dir: &dyn Directory) -> Result<Listing> {
        let source = Self { location: self.name()?, ..self.clone() };
        let is_on_hub = hub::is_model_id(&source.location);
        if let Some(revision) = self.revision.as_ref().filter(|it| !is_on_hub && *it != "main") {
            tracing::warn!("{} is not on the hub, so it has no revision {revision}", self.location);
        }
        let mut listing = match is_on_hub {
            true => hub::list(&source, memo_dir),
            false if source.is_in_bucket() => bucket::list(&source),
            false => local::list(&source),
        }?;
        listing.info.insert("source".into(), source.location);
        Ok(listing)
    }

    /// Which files make up the checkpoint, given the `names` in its folder.
    pub(super) fn choose(
        &self,
        names: Vec<String>,
        read_index: impl Fn(&str) -> Result<Vec<u8>>,
    ) -> Result<Vec<String>> {
        #[derive(serde::Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let location = &self.location;
        let is_weights = |name: &&String| {
            name.ends_with(SUFFIX) && !name.contains('/') && !name.starts_with('.')
        };
        let (consolidated, others): (BTreeSet<_>, BTreeSet<_>) =
            names.iter().filter(is_weights).partition(|name| name.starts_with(CONSOLIDATED));
        let (files, index) =
            if !consolidated.is_empty() && (self.prefers_consolidated || others.is_empty()) {
                (consolidated, "consolidated.safetensors.index.json")
            } else {
                (others, "model.safetensors.index.json")
            };
        let chosen: BTreeSet<_> = if names.iter().any(|name| name == index) {
            let listed: Index = serde_json::from_slice(&read_index(index)?).map_err(|cause| {
                Error::Invalid(format!("{location}/{index} is not an index of shards: {cause}"))
            })?;
            listed.weight_map.into_values().collect()
        } else {
            files.into_iter().cloned().collect()
        };
        if let Some(name) = chosen.iter().find(|name| !stays_inside(name)) {
            return Err(Error::Invalid(format!("{location}/{index} names {name}, outside it")));
        }
        if chosen.len() > MAX_FILES {
            return Err(Error::Invalid(format!("{location} has over {MAX_FILES} {SUFFIX} files")));
        }
        if chosen.is_empty() {
            return Err(Error::Invalid(format!("{location} holds no {SUFFIX} files")));
        }
        Ok(chosen.into_iter().collect())
    }
}
