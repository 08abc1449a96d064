//! The machine as the engine sees it, so that a test can stand between the two.

use std::io::Result;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{Backend, Directory, Mapping, Owners, backend, machine};

/// The machine that the engine runs on.
pub trait System: Send + Sync {
    /// Milliseconds since the Unix epoch.
    fn now_ms(&self) -> u64;
    /// A number that no other process will draw.
    fn random(&self) -> u64;
    /// Opens a directory. With `create`, it is made if missing, and must be ours to write.
    fn directory(&self, path: &Path, create: bool) -> Result<Arc<dyn Directory>>;
    /// The memory that this process may use.
    fn memory_bytes(&self) -> u64 {
        machine::memory_bytes()
    }
    /// The memory for one store's buffers.
    fn buffers(&self) -> Result<Mapping> {
        Mapping::private((self.memory_bytes() / 32).clamp(32 << 20, 256 << 20) as usize)
    }
    /// Makes zeroed memory that lasts while any process has it, and returns the id to attach it by.
    fn create_shared(&self, key: i32, bytes: usize, owners: Owners) -> Result<(i32, Mapping)> {
        Mapping::create_shared(key, bytes, owners)
    }
    /// Attaches shared memory, if it has that size.
    fn attach_shared(&self, id: i32, bytes: usize) -> Result<Mapping> {
        Mapping::attach_shared(id, bytes)
    }
    /// Frees what a process left that was killed in `create_shared`.
    fn remove_abandoned(&self, key: i32, is_our_size: &dyn Fn(usize) -> bool) {
        Mapping::remove_abandoned(key, is_our_size);
    }
    /// Prepares a client for the objects under `root` at `url`. Nothing is sent yet.
    fn remote(
        &self,
        url: &url::Url,
        root: &str,
        max_age: Option<Duration>,
    ) -> crate::Result<Box<dyn Backend>> {
        backend::connect(url, root, max_age)
    }
}
