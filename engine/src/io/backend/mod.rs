//! Stores that hosts share, behind one blocking interface.

mod aws;
pub mod cloud;
mod mount;
mod objects;
mod valkey;

use std::time::Duration;

use bytes::Bytes;
use url::Url;

use crate::{Error, Result};

/// Why a request did not succeed. The texts are safe to log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// There is no such object.
    Absent,
    /// There is one already.
    Exists,
    /// The store answered, and refuses.
    Denied(String),
    /// The store did not answer, or not properly.
    Failed(String),
}

impl Fault {
    /// It in words.
    pub fn into_cause(self) -> String {
        match self {
            Self::Denied(why) | Self::Failed(why) => why,
            Self::Absent => "it does not exist".into(),
            Self::Exists => "another writer is in the way".into(),
        }
    }
}

/// An object in a listing.
pub struct Object {
    /// Its name under the root.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// When it was written, in Unix milliseconds.
    pub modified_ms: u64,
}

/// Named objects, each written whole.
pub trait Backend: Send + Sync {
    /// Fills `into` from `offset`, or as much of it as the object has, and returns the object's
    /// size. `filled` grows as bytes arrive. Fails when none has for `patience`.
    fn read(
        &self,
        name: &str,
        offset: u64,
        into: &mut [u8],
        filled: &mut usize,
        patience: Duration,
    ) -> Result<u64, Fault>;
    /// The bytes that all reads have received so far, those under way included.
    fn arrived_bytes(&self) -> u64;
    /// Makes an object of `parts`. Unless it may `replace` one, that fails with `Exists`.
    fn write(&self, name: &str, parts: &[Bytes], replace: bool) -> Result<(), Fault>;
    /// Deletes those of `names` that exist.
    fn delete(&self, names: &[String]) -> Result<(), Fault>;
    /// Deletes from a folder the drafts older than `age` of those names that are ours.
    fn remove_drafts(&self, _folder: &str, _age: Duration, _is_ours: fn(&str) -> bool) {}
    /// Visits every object in a folder, at any depth.
    fn list(&self, folder: &str, visit: &mut dyn FnMut(Object)) -> Result<(), Fault>;
}

/// Where the next step of a read ends, for stores that show no progress within one. The first
/// steps are short, so that a slow link is soon seen to be slow.
fn step_end(filled: usize, wanted: usize) -> usize {
    wanted.min(filled + filled.clamp(128 << 10, 2 << 20))
}

/// Checks a remote's URL, without sending anything.
pub fn parse(text: &str) -> Result<Url> {
    const SCHEMES: [&str; 6] = ["s3", "gs", "az", "file", "redis", "rediss"];
    // The text may hold a password, so no message repeats it.
    let invalid = |why: &str| Error::Invalid(format!("remote: {why}"));
    let url = Url::parse(text).ok().filter(|url| SCHEMES.contains(&url.scheme()));
    let url = url.ok_or_else(|| {
        invalid("give an s3://, gs://, az://, file://, redis:// or rediss:// URL")
    })?;
    match url.scheme() {
        "file" if url.to_file_path().is_err() => Err(invalid("write a mount as file:///path")),
        "s3" | "gs" | "az" if url.password().is_some() => {
            Err(invalid("keys belong where the cloud's own tools keep them, not in the URL"))
        }
        "s3" | "gs" | "az" | "file" if url.query().or(url.fragment()).is_some() => {
            Err(invalid("the URL takes no options: write ? as %3F and # as %23"))
        }
        "file" => Ok(url),
        "redis" | "rediss" if url[url::Position::BeforePath..].contains('@') => {
            Err(invalid("in a password, write / as %2F, ? as %3F and # as %23"))
        }
        _ if url.host_str().is_none_or(str::is_empty) => {
            Err(invalid("the URL names no bucket or host"))
        }
        _ => Ok(url),
    }
}

/// A URL as it may be shown.
pub fn public(url: &Url) -> String {
    let mut url = url.clone();
    let _ = (url.set_password(None), url.set_username(""));
    url.set_query(None);
    url.set_fragment(None);
    url.into()
}

/// Prepares a client for the objects under `root` at `url`. Nothing is sent yet.
pub fn connect(url: &Url, root: &str, max_age: Option<Duration>) -> Result<Box<dyn Backend>> {
    Ok(match url.scheme() {
        "redis" | "rediss" => Box::new(valkey::Valkey::new(url, root, max_age)?),
        "file" => Box::new(mount::Mount::new(url, root)?),
        _ => Box::new(objects::Objects::new(url, cloud::open(url.as_str())?, root)?),
    })
}

/// The TLS library wants its cryptography chosen once for the process.
#[allow(deprecated, reason = "the successor adds only post-quantum keys, and minutes to a build")]
pub fn choose_cryptography() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}
