//! vLLM's compile caches. The store keeps them, and each run gets a verified copy in a folder.

mod archive;
mod key;
mod shelf;

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use archive::Listing;
use key::Python;
use rewarm::Store;
use rustix::fs::StatVfsMountFlags;
use shelf::Shelf;

use super::Options;
use super::arguments::Arguments;

pub const SECRET: &str = "REWARM_COMPILE_CACHE_SECRET";
/// Each compiler's variable, and its place in the folder.
const PLACES: [(&str, &str); 4] = [
    ("VLLM_CACHE_ROOT", "vllm"),
    ("TORCHINDUCTOR_CACHE_DIR", "inductor"),
    ("TRITON_CACHE_DIR", "triton"),
    ("CUDA_CACHE_PATH", "cuda"),
];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Scope {
    /// Where vLLM puts them
    Off,
    /// In the store, on this host
    Local,
    /// On the remote too, signed with REWARM_COMPILE_CACHE_SECRET
    Shared,
}

/// Which cache a run of vLLM asks for.
pub struct Wish {
    pub scope: Scope,
    recompiles: bool,
    model: String,
    flags: Vec<OsString>,
}

/// What vLLM has to be told.
pub struct Restored {
    pub variables: Vec<(&'static str, PathBuf)>,
    pub was_found: bool,
}

/// The folder that vLLM compiles into. Runs with one key share it, and the last one deletes it.
pub struct Workspace {
    folder: PathBuf,
    /// Locked as shared while the folder is in use.
    hold: File,
    shelf: Shelf,
    saved: Listing,
    seen: Listing,
}

impl Wish {
    pub fn new(options: &Options, arguments: &Arguments) -> Self {
        Self {
            scope: options.compile_cache,
            recompiles: options.recompile,
            model: arguments.model().unwrap_or_default(),
            flags: arguments.without(&key::HARMLESS_FLAGS),
        }
    }
}

/// A folder under `parent` that no other user can write to or replace, and whose code can run.
fn private_home(parent: &Path) -> anyhow::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let (parent, name) = (parent.canonicalize()?, format!("rewarm-compiled-{user}"));
    for path in parent.ancestors() {
        let around = path.metadata()?;
        let is_guarded = around.mode() & 0o022 == 0 || around.mode() & 0o1000 != 0;
        let is_ours = [0, user].contains(&around.uid());
        ensure!(is_guarded && is_ours, "others can write to {}", path.display());
    }
    let flags = rustix::fs::statvfs(&parent)?.f_flag;
    ensure!(!flags.contains(StatVfsMountFlags::NOEXEC), "it is mounted noexec");
    let home = parent.join(name);
    DirBuilder::new().recursive(true).mode(0o700).create(&home)?;
    let own = home.symlink_metadata()?;
    ensure!(own.is_dir() && own.uid() == user && own.mode() & 0o077 == 0, "it is not private");
    Ok(home)
}

/// What proves that a cache in the store came from this user.
fn local_secret(home: &Path) -> anyhow::Result<Vec<u8>> {
    let path = home.join("secret");
    if let Some(secret) = std::fs::read(&path).ok().filter(|secret| secret.len() == 32) {
        return Ok(secret);
    }
    let (mut secret, mut draft) = (vec![0; 32], tempfile::NamedTempFile::new_in(home)?);
    getrandom::fill(&mut secret).map_err(std::io::Error::other)?;
    draft.write_all(&secret)?;
    draft.as_file().sync_data()?;
    draft.persist(path)?;
    Ok(secret)
}

/// Deletes the folders that nobody holds. None is made or joined while the result lives.
fn lock_and_tidy(home: &Path) -> std::io::Result<File> {
    let lock = File::open(home)?;
    lock.lock()?;
    for path in std::fs::read_dir(home)?.flatten().map(|entry| entry.path()) {
        if path.is_dir() && File::open(&path)?.try_lock().is_ok() {
            std::fs::remove_dir_all(&path)?;
        }
    }
    Ok(lock)
}

/// A variable that the user has set keeps its value.
fn variables(folder: &Path, python: &Python) -> Vec<(&'static str, PathBuf)> {
    let mut places = PLACES.to_vec();
    // FlashInfer's folder may hold kernels that were downloaded into an image.
    if std::env::home_dir().is_none_or(|home| !home.join(".cache/flashinfer").exists()) {
        places.push(("FLASHINFER_WORKSPACE_BASE", "flashinfer"));
    }
    if python.lacks_bytecode() {
        places.push(("PYTHONPYCACHEPREFIX", "python"));
    }
    places.retain(|(name, _)| std::env::var_os(name).is_none());
    let mut variables: Vec<_> = places.iter().map(|&(name, at)| (name, folder.join(at))).collect();
    if places.iter().any(|(name, _)| *name == "PYTHONPYCACHEPREFIX") {
        variables.push(("PYTHONDONTWRITEBYTECODE", PathBuf::new()));
    }
    variables
}

impl Workspace {
    /// `None` if the caches are to stay where vLLM puts them.
    pub fn open(store: &Store, wish: Wish) -> anyhow::Result<Option<(Self, Restored)>> {
        let is_shared = wish.scope == Scope::Shared;
        if wish.scope == Scope::Off || (!is_shared && store.stats()?.disk.budget_bytes == 0) {
            return Ok(None);
        }
        let (dirs, scratch) = (store.dirs()?, std::env::temp_dir());
        let home =
            private_home(&dirs[0]).or_else(|_| private_home(&scratch)).with_context(|| {
                format!("cannot run code from {} or {}", dirs[0].display(), scratch.display())
            })?;
        let python = Python::of_vllm()?;
        let key = key::of(&wish.flags, &python, &home);
        let folder = home.join(&key.to_hex()[..16]);

        let _lock = lock_and_tidy(&home).with_context(|| format!("in {}", home.display()))?;
        let mut secret = Vec::from(std::env::var(SECRET).unwrap_or_default().trim());
        if secret.is_empty() {
            secret = local_secret(&home)?;
        }
        let mut shelf = Shelf::open(store, &key, &secret, is_shared, &wish.model)?;
        let is_in_use = folder.exists();
        let mut was_found = is_in_use;
        if !is_in_use {
            std::fs::create_dir(&folder)?;
            if let Some(packed) = (!wish.recompiles).then(|| shelf.take()).transpose()?.flatten() {
                let unpacked = archive::unpack(&packed, &folder);
                was_found = unpacked.is_ok();
                if let Err(error) = unpacked {
                    tracing::warn!("the stored compile cache is refused: {error:#}");
                    std::fs::remove_dir_all(&folder).and_then(|()| std::fs::create_dir(&folder))?;
                }
            }
        }
        let hold = File::open(&folder)?;
        hold.lock_shared()?;
        let restored = Restored { variables: variables(&folder, &python), was_found };
        let saved = if is_in_use { Listing::new() } else { archive::list(&folder) };
        Ok(Some((Self { folder, hold, shelf, seen: saved.clone(), saved }, restored)))
    }

    /// Saves what is new if nothing has changed since the last call.
    pub fn save_if_settled(&mut self) {
        let before = std::mem::replace(&mut self.seen, archive::list(&self.folder));
        if self.seen == before && !archive::has_same_files(&self.seen, &self.saved) {
            self.save();
        }
    }

    /// Saves the folder, unless the store already has its files.
    pub fn save(&mut self) {
        let listing = archive::list(&self.folder);
        let is_same = archive::has_same_files(&listing, &self.saved);
        if listing.is_empty() || (is_same && self.shelf.renew()) {
            return;
        }
        let packed = archive::pack(&self.folder, &listing);
        // Another run that shares the folder may be compiling.
        if archive::list(&self.folder) == listing {
            if let Err(error) = packed.and_then(|packed| self.shelf.put(&packed)) {
                tracing::warn!("cannot save vLLM's compile caches: {error:#}");
            }
            self.saved = listing;
        }
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let home = self.folder.parent().expect("the folder is in its home");
        if let Err(error) = self.hold.unlock().and_then(|()| lock_and_tidy(home)) {
            tracing::warn!("cannot delete {}: {error}", self.folder.display());
        }
    }
}
