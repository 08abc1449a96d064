//! Files in S3, Google Cloud Storage or Azure Blob Storage.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::network::{Network, Refusal, promptly, receive};
use super::{File, Listing, MAX_INDEX_BYTES, REQUESTS, Reader, SUFFIX, Source, failure};
use crate::Result;
use crate::io::backend::cloud;
use crate::io::in_parallel;

pub struct Bucket {
    pub url: String,
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    network: Network,
}

pub struct Object {
    bucket: Arc<Bucket>,
    /// Its path within the model's folder.
    pub name: String,
    pub label: String,
    pub meta: ObjectMeta,
}

impl Bucket {
    pub fn open(url: &str) -> Result<Arc<Self>> {
        let (store, prefix) = cloud::open(url)?;
        let url = url.trim_end_matches('/').to_owned();
        Ok(Arc::new(Self { network: Network::start(&url)?, url, store, prefix }))
    }

    fn refusal(&self, error: &object_store::Error) -> Refusal {
        let why = cloud::explain(&self.url, error);
        match (error, cloud::status(error).and_then(|it| it.get(..3)?.parse().ok())) {
            (object_store::Error::Precondition { .. }, _) => {
                Refusal::Final("it changed while it was in use".into())
            }
            (_, Some(408 | 429 | 500..600u16)) => Refusal::Busy(why),
            // Before that, the tries that the client has made itself are enough.
            (object_store::Error::Generic { .. }, None) if self.network.has_worked() => {
                Refusal::Passing(why)
            }
            _ => Refusal::Final(why),
        }
    }

    fn key(&self, name: &str) -> Key {
        self.prefix.parts().chain(Key::from(name).parts()).collect()
    }

    /// The objects in `inner`, which is empty for the model's own folder.
    pub fn folder(self: &Arc<Self>, inner: &str) -> Result<Vec<Object>> {
        let key = self.key(inner);
        let listed = self.network.insist(&self.url, async |_| {
            let listed = promptly(self.store.list_with_delimiter(Some(&key))).await?;
            listed.map_err(|error| self.refusal(&error))
        })?;
        let object = |meta: ObjectMeta| {
            let name = Path::new(inner).join(meta.location.filename()?).display().to_string();
            let (bucket, label) = (self.clone(), format!("{}/{name}", self.url));
            (meta.location != key).then_some(Object { bucket, name, label, meta })
        };
        Ok(listed.objects.into_iter().filter_map(object).collect())
    }

    /// One object, or with no `name` the one that the URL names.
    fn object(self: &Arc<Self>, name: &str) -> Result<Object> {
        let label = format!("{}/{name}", self.url).trim_end_matches('/').to_owned();
        let meta = self.network.insist(&label, async |_| {
            promptly(self.store.head(&self.key(name))).await?.map_err(|error| self.refusal(&error))
        })?;
        Ok(Object { bucket: self.clone(), name: name.into(), label, meta })
    }
}

impl Object {
    /// A listed object as a read sees it: a listing may spell an ETag otherwise.
    pub fn current(&self) -> Result<Self> {
        self.bucket.object(&self.name)
    }

    pub fn read_whole(&self) -> Result<Vec<u8>> {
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
        let Self { bucket, label, meta, .. } = self;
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
        vec![bucket.object("")?]
    } else {
        let names = bucket.folder("")?.into_iter().map(|object| object.name).collect();
        let chosen = source.choose(names, |index| bucket.object(index)?.read_whole())?;
        in_parallel(REQUESTS, &chosen, |name| bucket.object(name))?
    };
    Ok(Listing::new(objects.into_iter().map(Object::into_file).collect()))
}
