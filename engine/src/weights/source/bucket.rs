//! Files in S3, Google Cloud Storage or Azure Blob Storage.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::network::{Network, Refusal, promptly, receive};
use super::{File, Listing, MAX_INDEX_BYTES, REQUESTS, Reader, SUFFIX, Source, failure};
use crate::io::backend::cloud;
use crate::io::{Os, System, in_parallel};
use crate::{Error, Result};

/// What holds weights, and so is no companion of them.
const WEIGHT_SUFFIXES: [&str; 8] =
    [SUFFIX, ".bin", ".pt", ".pth", ".tensors", ".gguf", ".onnx", ".h5"];

struct Bucket {
    url: String,
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    network: Network,
}

struct Object {
    bucket: Arc<Bucket>,
    label: String,
    meta: ObjectMeta,
}

impl Bucket {
    fn open(url: &str) -> Result<Arc<Self>> {
        let (store, prefix) = cloud::open(url)?;
        let url = url.trim_end_matches('/').to_owned();
        Ok(Arc::new(Self { network: Network::start(&url)?, url, store, prefix }))
    }

    /// The client has repeated what is worth repeating.
    fn refusal(&self, error: &object_store::Error) -> Refusal {
        Refusal::Final(match error {
            object_store::Error::Precondition { .. } => "it changed while it was in use".into(),
            _ => cloud::explain(&self.url, error),
        })
    }

    fn folder(self: &Arc<Self>) -> Result<Vec<Object>> {
        let listed = self.network.insist(&self.url, async |_| {
            let listed = promptly(self.store.list_with_delimiter(Some(&self.prefix))).await?;
            listed.map_err(|error| self.refusal(&error))
        })?;
        let object = |meta: ObjectMeta| {
            let label = format!("{}/{}", self.url, meta.location.filename()?);
            (meta.location != self.prefix).then(|| Object { bucket: self.clone(), label, meta })
        };
        Ok(listed.objects.into_iter().filter_map(object).collect())
    }

    fn object(self: &Arc<Self>, label: String, key: &Key) -> Result<Object> {
        let meta = self.network.insist(&label, async |_| {
            promptly(self.store.head(key)).await?.map_err(|error| self.refusal(&error))
        })?;
        Ok(Object { bucket: self.clone(), label, meta })
    }

    fn child(self: &Arc<Self>, name: &str) -> Result<Object> {
        let key = self.prefix.parts().chain(Key::from(name).parts()).collect();
        self.object(format!("{}/{name}", self.url), &key)
    }
}

impl Object {
    fn name(&self) -> &str {
        self.meta.location.filename().unwrap_or_default()
    }

    fn read_whole(&self) -> Result<Vec<u8>> {
        if self.meta.size > MAX_INDEX_BYTES {
            return Err(failure(&self.label, "it is too large for anything but weights"));
        }
        let mut bytes = vec![0; self.meta.size as usize];
        if !bytes.is_empty() {
            self.read(0, &mut bytes)?;
        }
        Ok(bytes)
    }

    fn into_file(self) -> File {
        let ObjectMeta { size, e_tag, last_modified, .. } = &self.meta;
        File {
            label: self.label.clone(),
            size_bytes: *size,
            version: format!("{} {size} {e_tag:?} {}", self.label, last_modified.timestamp()),
            sha256: None,
            reader: Arc::new(self),
        }
    }
}

impl Reader for Object {
    fn read_unless(&self, abandoned: &AtomicBool, offset: u64, out: &mut [u8]) -> Result<()> {
        let Self { bucket, label, meta } = self;
        bucket.network.insist_unless(abandoned, label, async |filled| {
            let options = GetOptions {
                range: Some((offset + *filled as u64..offset + out.len() as u64).into()),
                if_match: meta.e_tag.clone(),
                if_unmodified_since: meta.e_tag.is_none().then_some(meta.last_modified),
                ..GetOptions::default()
            };
            let answer = promptly(bucket.store.get_opts(&meta.location, options)).await?;
            let answer = answer.map_err(|error| bucket.refusal(&error))?;
            // Not every server that speaks the protocol obeys its conditions.
            if (&answer.meta.e_tag, answer.meta.size) != (&meta.e_tag, meta.size) {
                return Err(Refusal::Final("it changed while it was in use".into()));
            }
            let broken = |error| Refusal::Passing(cloud::explain(&bucket.url, &error));
            receive(answer.into_stream().map_err(broken), out, filled).await
        })
    }
}

pub fn list(source: &Source) -> Result<Listing> {
    let bucket = Bucket::open(&source.location)?;
    let objects = if bucket.url.ends_with(SUFFIX) {
        vec![bucket.object(bucket.url.clone(), &bucket.prefix)?]
    } else {
        let names = bucket.folder()?.iter().map(|object| object.name().to_owned()).collect();
        let chosen = source.choose(names, |index| bucket.child(index)?.read_whole())?;
        // A listing may spell an ETag otherwise than a read does.
        in_parallel(REQUESTS, &chosen, |name| bucket.child(name))?
    };
    Ok(Listing::new(bucket.url.clone(), objects.into_iter().map(Object::into_file).collect()))
}

pub fn copy_companions(url: &str, parent: &Path) -> Result<PathBuf> {
    let bucket = Bucket::open(url)?;
    let mut objects = bucket.folder()?;
    objects.retain(|object| {
        object.meta.size <= MAX_INDEX_BYTES
            && !WEIGHT_SUFFIXES.iter().any(|suffix| object.name().ends_with(suffix))
    });
    if objects.is_empty() {
        return Err(Error::Invalid(format!("{url} holds no config: name the model's folder")));
    }
    // Each version has its own folder, so a running server's files never change.
    let versions: Vec<_> = objects.iter().map(|object| &object.meta).collect();
    let hash = blake3::hash(format!("{} {versions:?}", bucket.url).as_bytes());
    let folder = parent.join(format!("{}.rewarm-config", &hash.to_hex()[..16]));
    let directory = Os.directory(&folder, true).map_err(Error::io("make", &folder))?;
    let _ = directory.remove_drafts();
    objects.retain(|object| !folder.join(object.name()).exists());
    in_parallel(REQUESTS, &objects, |object| {
        let (name, bytes) = (object.name(), bucket.child(object.name())?.read_whole()?);
        let written = directory.publish_once(name, &mut |out| out.write_all(&bytes));
        written.map_err(Error::io("write", &folder.join(name)))
    })?;
    Ok(folder)
}
