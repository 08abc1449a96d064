//! The small files beside a model in a bucket, copied to a folder that vLLM can read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::bucket::{Bucket, Object};
use super::{REQUESTS, SUFFIX, stays_inside};
use crate::io::{Os, System, in_parallel};
use crate::{Error, Result};

const FOLDER_SUFFIX: &str = ".rewarm-config";
/// What holds weights, and so is no companion of them.
const WEIGHT_SUFFIXES: [&str; 8] =
    [SUFFIX, ".bin", ".pt", ".pth", ".tensors", ".gguf", ".onnx", ".h5"];
/// Of all the files together. The largest are left out.
const MAX_BYTES: u64 = 256 << 20;
const MAX_MODULES: usize = 64;

/// The subfolders in which a sentence-transformers model keeps its pooling and its projections.
fn modules(top: &[Object]) -> Result<Vec<String>> {
    #[derive(serde::Deserialize)]
    struct Module {
        path: String,
    }
    let Some(list) = top.iter().find(|it| it.name == "modules.json") else { return Ok(vec![]) };
    let modules: Vec<Module> = serde_json::from_slice(&list.current()?.read_whole()?)
        .map_err(|cause| Error::Invalid(format!("{} lists no modules: {cause}", list.label)))?;
    let paths = modules.into_iter().map(|module| module.path);
    Ok(paths.filter(|path| !path.is_empty() && stays_inside(path)).take(MAX_MODULES).collect())
}

fn choose(bucket: &Arc<Bucket>) -> Result<Vec<Object>> {
    let mut objects = bucket.folder("")?;
    objects.retain(|object| !WEIGHT_SUFFIXES.iter().any(|suffix| object.name.ends_with(suffix)));
    for folder in modules(&objects)? {
        objects.extend(bucket.folder(&folder)?);
    }
    objects.sort_by_key(|object| object.meta.size);
    let mut total_bytes = 0u64;
    objects.retain(|object| {
        total_bytes = total_bytes.saturating_add(object.meta.size);
        if total_bytes > MAX_BYTES {
            tracing::warn!("{} is not copied: the limit is 256 MiB for all", object.label);
        }
        total_bytes <= MAX_BYTES
    });
    Ok(objects)
}

pub fn copy(url: &str, parent: &Path) -> Result<PathBuf> {
    let bucket = Bucket::open(url)?;
    let mut objects = choose(&bucket)?;
    if objects.is_empty() {
        return Err(Error::Invalid(format!("{url} holds no config: name the model's folder")));
    }
    // Each version has its own folder, so a running server's files never change.
    let versions: Vec<_> = objects.iter().map(|object| &object.meta).collect();
    let [model, version] = [bucket.url.clone(), format!("{versions:?}")]
        .map(|text| blake3::hash(text.as_bytes()).to_hex()[..16].to_owned());
    let folder = parent.join(format!("{model}-{version}{FOLDER_SUFFIX}"));
    hold(&folder).map_err(Error::io("make", &folder))?;
    remove_unused(parent, &model);
    objects.retain(|object| !folder.join(&object.name).exists());
    in_parallel(REQUESTS, &objects, |object| {
        let bytes = object.current()?.read_whole()?;
        let (inner, name) = object.name.rsplit_once('/').unwrap_or(("", &object.name));
        let directory = Os.directory(&folder.join(inner), true);
        let written =
            directory.and_then(|it| it.publish_once(name, &mut |out| out.write_all(&bytes)));
        written.map_err(Error::io("write", &folder.join(&object.name)))
    })?;
    Ok(folder)
}

/// Makes `folder`, and keeps it from being removed until this process ends.
fn hold(folder: &Path) -> std::io::Result<()> {
    let _ = Os.directory(folder, true)?.remove_drafts();
    let lock = std::fs::File::open(folder)?;
    lock.try_lock_shared()?;
    std::mem::forget(lock);
    Ok(())
}

/// Removes the copies of a model's other versions that no process holds.
fn remove_unused(parent: &Path, model: &str) {
    let is_copy = |name: &str| name.starts_with(model) && name.ends_with(FOLDER_SUFFIX);
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(is_copy)
            && let Ok(lock) = std::fs::File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = std::fs::remove_dir_all(entry.path());
        }
    }
}
