//! Object stores and shared mounts, through `object_store`.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    Error as Refusal, GetOptions, GetResultPayload, ObjectStore, PutMode, PutPayload,
};
use tokio::runtime::Runtime;
use url::Url;

use super::{Backend, Fault, Object, cloud};
use crate::io::machine;
use crate::{Error, Result};

/// For a whole upload, a page of a listing, or a batch of deletions.
const LONG_PATIENCE: Duration = Duration::from_secs(120);

pub struct Objects {
    store: PrefixStore<Arc<dyn ObjectStore>>,
    url: String,
    runtime: Option<Runtime>,
    arrived_bytes: AtomicU64,
}

impl Objects {
    pub fn new(url: &Url, (store, path): (Arc<dyn ObjectStore>, Path), root: &str) -> Result<Self> {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(machine::worker_threads()).thread_name("rewarm-remote").enable_all();
        Ok(Self {
            store: PrefixStore::new(store, path.join(root)),
            runtime: Some(
                runtime.build().map_err(Error::io("start threads for", url.as_str().as_ref()))?,
            ),
            url: url.to_string(),
            arrived_bytes: AtomicU64::new(0),
        })
    }

    fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.as_ref().expect("it is taken only on drop").block_on(work)
    }

    async fn within<T>(
        &self,
        patience: Duration,
        step: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Fault> {
        let silent = |_| Fault::Failed(format!("the endpoint sent nothing for {patience:?}"));
        tokio::time::timeout(patience, step).await.map_err(silent)?.map_err(|why| self.fault(&why))
    }

    pub fn fault(&self, refusal: &Refusal) -> Fault {
        let explained = || cloud::explain(&self.url, refusal);
        let causes =
            || std::iter::successors(Some(refusal as &dyn std::error::Error), |why| why.source());
        let is_unwritable = |why: &std::io::Error| {
            matches!(why.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem)
        };
        match (refusal, cloud::code(refusal).as_deref()) {
            (_, Some("NoSuchBucket" | "ContainerNotFound")) => Fault::Failed(explained()),
            (Refusal::NotFound { .. }, _) => Fault::Absent,
            (Refusal::AlreadyExists { .. } | Refusal::Precondition { .. }, _) => Fault::Exists,
            (
                Refusal::PermissionDenied { .. },
                None | Some("AccessDenied" | "AuthorizationPermissionMismatch"),
            ) => Fault::Denied(explained()),
            _ if causes().filter_map(|why| why.downcast_ref()).any(is_unwritable) => {
                Fault::Denied(explained())
            }
            _ => Fault::Failed(explained()),
        }
    }
}

impl Backend for Objects {
    fn read(
        &self,
        name: &str,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        patience: Duration,
    ) -> Result<u64, Fault> {
        let range = offset + *filled as u64..offset + into.len() as u64;
        let (path, options) =
            (name.into(), GetOptions { range: Some(range.into()), ..Default::default() });
        self.block_on(async {
            let answer = match self.within(patience, self.store.get_opts(&path, options)).await {
                // Stores word a range past the end in many ways; the object's size settles it.
                Err(Fault::Failed(why)) if !why.contains("endpoint") => {
                    let head = GetOptions { head: true, ..Default::default() };
                    let size = self
                        .within(patience, self.store.get_opts(&path, head))
                        .await
                        .map(|head| head.meta.size);
                    return size
                        .ok()
                        .filter(|&size| size <= offset + *filled as u64)
                        .ok_or(Fault::Failed(why));
                }
                answer => answer?,
            };
            let size = answer.meta.size;
            let mut chunks = match answer.payload {
                // A file streams in 8 KiB pieces, a thread's wake-up each.
                GetResultPayload::File(..) => stream::once(answer.bytes()).boxed(),
                GetResultPayload::Stream(chunks) => chunks,
            };
            while let Some(chunk) = self.within(patience, chunks.try_next()).await? {
                let room = into.get_mut(*filled..*filled + chunk.len());
                room.ok_or(Fault::Failed("the service sent more than was asked".into()))?
                    .copy_from_slice(&chunk);
                *filled += chunk.len();
                self.arrived_bytes.fetch_add(chunk.len() as u64, Ordering::Relaxed);
            }
            Ok(size)
        })
    }

    fn arrived_bytes(&self) -> u64 {
        self.arrived_bytes.load(Ordering::Relaxed)
    }

    fn write(&self, name: &str, parts: &[Bytes], replace: bool) -> Result<(), Fault> {
        let (path, payload): (Path, PutPayload) = (name.into(), parts.iter().cloned().collect());
        let put = |mode: PutMode| self.store.put_opts(&path, payload.clone(), mode.into());
        self.block_on(self.within(LONG_PATIENCE, async {
            match put(if replace { PutMode::Overwrite } else { PutMode::Create }).await {
                // Without conditional writes, the last of two racing writers wins, which costs misses.
                Err(why) if cloud::code(&why).as_deref() == Some("NotImplemented") => {
                    put(PutMode::Overwrite).await
                }
                outcome => outcome,
            }
        }))
        .map(drop)
    }

    fn delete(&self, names: &[String]) -> Result<(), Fault> {
        let paths: Vec<_> = names.iter().map(|name| Ok(name.as_str().into())).collect();
        self.block_on(async {
            let mut outcomes = self.store.delete_stream(stream::iter(paths).boxed());
            loop {
                match self.within(LONG_PATIENCE, outcomes.try_next()).await {
                    Ok(Some(_)) | Err(Fault::Absent) => {}
                    end => return end.map(drop),
                }
            }
        })
    }

    fn list(&self, folder: &str, visit: &mut dyn FnMut(Object)) -> Result<(), Fault> {
        self.block_on(async {
            let mut objects = self.store.list(Some(&folder.into()));
            while let Some(found) = self.within(LONG_PATIENCE, objects.try_next()).await? {
                let modified_ms = found.last_modified.timestamp_millis() as u64;
                visit(Object { name: found.location.into(), bytes: found.size, modified_ms });
            }
            Ok(())
        })
    }
}

impl Drop for Objects {
    /// A thread may be stuck in a hung mount.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
