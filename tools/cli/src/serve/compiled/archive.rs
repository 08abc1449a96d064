//! A folder as one zstd stream: for each file, a line of JSON and then its bytes.
//!
//! It can hold nothing but regular files. Their times are exact, which `ninja` relies on.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

pub const MAX_PACKED_BYTES: usize = 1 << 30;
const MAX_BYTES: u64 = 8 << 30;
const MAX_FILES: usize = 1 << 20;
const MAX_LINE_BYTES: u64 = 32 << 10;
/// vLLM's test of which GPUs reach each other holds for one machine only.
const HOST_BOUND_START: &str = "gpu_p2p_access_cache";

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    path: PathBuf,
    bytes: u64,
    is_program: bool,
    modified: SystemTime,
}

/// In the order of their paths.
pub type Listing = Vec<Entry>;

pub fn list(folder: &Path) -> Listing {
    let (mut listing, mut unvisited) = (Listing::new(), vec![PathBuf::new()]);
    while let Some(inner) = unvisited.pop() {
        for found in std::fs::read_dir(folder.join(&inner)).into_iter().flatten().flatten() {
            let (Ok(name), Ok(facts)) = (found.file_name().into_string(), found.metadata()) else {
                continue;
            };
            let path = inner.join(&name);
            if facts.is_dir() {
                unvisited.push(path);
            } else if facts.is_file()
                && !(name.ends_with(".lock") || name.ends_with(".log"))
                && !name.starts_with(HOST_BOUND_START)
                && let Ok(modified) = facts.modified()
            {
                let is_program = facts.mode() & 0o100 != 0;
                listing.push(Entry { path, bytes: facts.len(), is_program, modified });
            }
        }
    }
    listing.sort_unstable_by(|left, right| left.path.cmp(&right.path));
    listing
}

/// Times do not count, since vLLM writes some files anew at every start.
pub fn has_same_files(left: &Listing, right: &Listing) -> bool {
    left.iter().map(|it| (&it.path, it.bytes)).eq(right.iter().map(|it| (&it.path, it.bytes)))
}

pub fn pack(folder: &Path, listing: &Listing) -> anyhow::Result<Vec<u8>> {
    let too_large = "they are over the limit of 8 GiB, 1 GiB compressed, or a million files";
    let bytes: u64 = listing.iter().map(|entry| entry.bytes).sum();
    ensure!(bytes <= MAX_BYTES && listing.len() <= MAX_FILES, too_large);
    let mut out = zstd::Encoder::new(Vec::new(), 1)?;
    for entry in listing {
        writeln!(out, "{}", serde_json::to_string(entry)?)?;
        let mut file = File::open(folder.join(&entry.path))?.take(entry.bytes);
        ensure!(std::io::copy(&mut file, &mut out)? == entry.bytes, "a file has shrunk");
        ensure!(out.get_ref().len() <= MAX_PACKED_BYTES, too_large);
    }
    Ok(out.finish()?)
}

/// Fills a folder that is empty, and so has no link to lead a path out of it.
pub fn unpack(packed: &[u8], folder: &Path) -> anyhow::Result<()> {
    let (mut input, mut room_bytes) =
        (BufReader::new(zstd::Decoder::with_buffer(packed)?), MAX_BYTES);
    for _ in 0..=MAX_FILES {
        let mut line = Vec::new();
        if input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        let entry: Entry = serde_json::from_slice(&line)?;
        let is_plain = |part| matches!(part, Component::Normal(_));
        ensure!(entry.path.components().all(is_plain), "{:?} leads out of its folder", entry.path);
        room_bytes = room_bytes.checked_sub(entry.bytes).context("it is too large")?;
        std::fs::create_dir_all(folder.join(entry.path.parent().context("a file has no name")?))?;
        let mode = if entry.is_program { 0o700 } else { 0o600 };
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(mode)
            .open(folder.join(&entry.path))?;
        let copied_bytes = std::io::copy(&mut input.by_ref().take(entry.bytes), &mut file)?;
        ensure!(copied_bytes == entry.bytes, "it is cut short");
        file.set_modified(entry.modified)?;
    }
    anyhow::bail!("it has too many files")
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn files_come_back_with_their_times_and_links_stay_behind() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        std::fs::create_dir_all(from.path().join("a b/c")).unwrap();
        for (name, bytes) in
            [("a b/c/new\nline.so", &[7; 100_000][..]), ("empty", &[]), ("x.lock", &[])]
        {
            std::fs::write(from.path().join(name), bytes).unwrap();
        }
        std::fs::set_permissions(from.path().join("empty"), PermissionsExt::from_mode(0o4755))
            .unwrap();
        symlink(to.path(), from.path().join("link")).unwrap();
        let listing = list(from.path());
        unpack(&pack(from.path(), &listing).unwrap(), to.path()).unwrap();
        assert!(listing.len() == 2 && list(to.path()) == listing);
        assert_eq!(std::fs::read(to.path().join("a b/c/new\nline.so")).unwrap(), [7; 100_000]);
        assert_eq!(to.path().join("empty").metadata().unwrap().mode() & 0o7777, 0o700);
    }

    #[test]
    fn bad_paths_and_sizes_are_refused() {
        let around = tempfile::tempdir().unwrap();
        let (folder, outside) = (around.path().join("folder"), around.path().join("outside"));
        std::fs::create_dir(&folder).unwrap();
        let paths = ["../outside", "a/../../outside", outside.to_str().unwrap(), "", "."];
        for (path, bytes) in
            paths.map(|path| (path, 0)).into_iter().chain([("a", 1), ("b", u64::MAX)])
        {
            let entry =
                Entry { path: path.into(), bytes, is_program: false, modified: SystemTime::now() };
            let line = serde_json::to_string(&entry).unwrap() + "\n";
            assert!(
                unpack(&zstd::encode_all(line.as_bytes(), 1).unwrap(), &folder).is_err(),
                "{path}"
            );
            assert!(!outside.exists());
        }
    }
}
