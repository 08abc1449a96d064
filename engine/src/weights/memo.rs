//! Something small that is remembered of one version of a source: hashes, a header or a listing.
//!
//! `<fingerprint>.rewarm-digest` holds it, then a hash of it keyed by the fingerprint.

use std::io;

use blake3::{Hash, OUT_LEN};

use crate::io::Directory;

const SUFFIX: &str = ".rewarm-digest";
const MAX_BYTES: u64 = 128 << 20;

pub(super) struct Memo<'a> {
    pub dir: &'a dyn Directory,
    pub fingerprint: Hash,
}

impl<'a> Memo<'a> {
    /// The memo of this `kind` about `subject`.
    pub fn about(dir: &'a dyn Directory, kind: &str, subject: &str) -> Self {
        Self { dir, fingerprint: blake3::derive_key(kind, subject.as_bytes()).into() }
    }

    /// What was remembered, unless it is absent or damaged.
    pub fn recall(&self) -> Option<Vec<u8>> {
        self.unseal(self.dir.read(&self.name(), MAX_BYTES).ok()?)
    }

    pub fn seal(&self, body: &[u8]) -> Vec<u8> {
        [body, self.check(body).as_bytes()].concat()
    }

    pub fn unseal(&self, mut body: Vec<u8>) -> Option<Vec<u8>> {
        let check = body.split_off(body.len().checked_sub(OUT_LEN)?);
        (self.check(&body) == *check).then_some(body)
    }

    /// A memo only saves work, so a failure is only logged.
    pub fn remember(&self, body: &[u8]) {
        if self.recall().as_deref() != Some(body)
            && let Err(cause) = self.write(body)
        {
            let dir = self.dir.path().display();
            tracing::warn!("cannot keep a note on weights in {dir}: {cause}");
        }
    }

    pub fn forget(&self) {
        let _ = self.dir.remove(&self.name());
    }

    fn write(&self, body: &[u8]) -> io::Result<()> {
        let content = self.seal(body);
        self.dir.remove(&self.name())?;
        self.dir.publish_once(&self.name(), &mut |out| out.write_all(&content))
    }

    fn check(&self, body: &[u8]) -> Hash {
        blake3::keyed_hash(self.fingerprint.as_bytes(), body)
    }

    fn name(&self) -> String {
        format!("{}{SUFFIX}", self.fingerprint)
    }
}
