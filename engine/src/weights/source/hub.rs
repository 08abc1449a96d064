//! Models on the Hugging Face Hub, or on a mirror of it.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::hub_client::{Client, Entry, HubFile};
use super::{
    CONSOLIDATED, File, Listing, MAX_INDEX_BYTES, REQUESTS, Reader, Source, failure, local,
};
use crate::Result;
use crate::io::backend::cloud::variable;
use crate::io::{Directory, in_parallel};
use crate::weights::memo::Memo;

/// A commit's files never change, so this is remembered.
#[derive(Serialize, Deserialize)]
struct Snapshot {
    commit: String,
    entries: Vec<Entry>,
}

/// Whether `text` has the form `name` or `owner/name`.
pub fn is_model_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split('/').count() <= 2 && text.split('/').all(is_name) && !text.ends_with(super::SUFFIX)
}

fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_offline() -> bool {
    let is_true = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
    variable("HF_HUB_OFFLINE").is_some_and(is_true)
}

/// Where Hugging Face's own libraries keep their files.
pub fn home() -> Option<PathBuf> {
    let cache = || variable("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = || cache().or_else(|| Some(std::env::home_dir()?.join(".cache")));
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(cache()?.join("huggingface")))
}

/// The same files in the cache of Hugging Face's own libraries, if it has them all.
fn downloaded(id: &str, snapshot: &Snapshot) -> Option<Vec<File>> {
    let cache =
        variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")))?;
    let folder = cache.join(format!("models--{}/snapshots", id.replace('/', "--")));
    let path = |entry: &Entry| folder.join(&snapshot.commit).join(&entry.name);
    let files = local::open(&snapshot.entries.iter().map(path).collect::<Vec<_>>()).ok()?;
    let is_whole = |(file, entry): (&File, &Entry)| file.size_bytes == entry.size_bytes;
    files.iter().zip(&snapshot.entries).all(is_whole).then_some(files)
}

fn resolve(
    client: &Arc<Client>,
    source: &Source,
    revision: &str,
    memo_dir: &dyn Directory,
) -> Result<Snapshot> {
    let memo = |revision: &str, prefers_consolidated: bool| {
        let (endpoint, id) = (&client.endpoint, &source.location);
        let subject = format!("{endpoint} {id} {revision} {prefers_consolidated}");
        Memo::about(memo_dir, "rewarm hub listing 1", &subject)
    };
    let recall = |revision: &str| {
        serde_json::from_slice(&memo(revision, source.prefers_consolidated).recall()?).ok()
    };
    if (is_commit(revision) || client.is_offline)
        && let Some(snapshot) = recall(revision)
    {
        return Ok(snapshot);
    }
    let (commit, names) = client.commit(revision)?;
    if !is_commit(&commit) {
        return Err(failure(&source.location, "the hub named no commit for it"));
    }
    let has_choice = names.iter().any(|name| name.starts_with(CONSOLIDATED));
    let read_index = |name: &str| {
        let entry = client.describe(&commit, name)?;
        let mut text = vec![0; entry.size_bytes.min(MAX_INDEX_BYTES) as usize];
        HubFile::new(client, &commit, &entry).read(0, &mut text).map(|()| text)
    };
    let snapshot: Snapshot = match recall(&commit) {
        Some(snapshot) => snapshot,
        None => {
            let chosen = source.choose(names, read_index)?;
            Snapshot {
                entries: in_parallel(REQUESTS, &chosen, |name| client.describe(&commit, name))?,
                commit,
            }
        }
    };
    let text = serde_json::to_vec(&snapshot).expect("strings are valid JSON");
    for prefers in [false, true] {
        if !has_choice || prefers == source.prefers_consolidated {
            [revision, &snapshot.commit].iter().for_each(|it| memo(it, prefers).remember(&text));
        }
    }
    Ok(snapshot)
}

pub fn list(source: &Source, memo_dir: &dyn Directory) -> Result<Listing> {
    let (id, revision) = (&source.location, source.revision.as_deref().unwrap_or("main"));
    let client = Client::new(id, is_offline())?;
    let snapshot = resolve(&client, source, revision, memo_dir)?;
    let file = |entry: &Entry| {
        let reader = HubFile::new(&client, &snapshot.commit, entry);
        let by_place = || format!("{} {} {}", client.endpoint, reader.label, snapshot.commit);
        File {
            label: reader.label.clone(),
            size_bytes: entry.size_bytes,
            version: entry.sha256.clone().unwrap_or_else(by_place),
            // Any 64 hex digits read as a BLAKE3 hash does.
            sha256: entry
                .sha256
                .as_ref()
                .and_then(|hex| blake3::Hash::from_hex(hex).ok())
                .map(Into::into),
            reader: Arc::new(reader),
        }
    };
    let mut listing = Listing::new(snapshot.entries.iter().map(file).collect());
    listing.downloaded = downloaded(id, &snapshot);
    listing.info.insert("commit".into(), snapshot.commit);
    Ok(listing)
}
