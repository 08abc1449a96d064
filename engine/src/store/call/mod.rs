//! What a put and a get have in common: a chain of keys, and the caller's memory.

pub mod blocks;
pub mod gpu_frames;

use std::ops::Range;
use std::sync::Arc;

use super::Blocks;
use super::engine::Engine;
use super::engine::gpus::OnGpu;
use crate::policy::{Access, Usage};
use crate::record::identity::{Id, MAX_KEY_BYTES, NamespaceId};
use crate::{Error, Result};

/// The keys of one call, after those that come before them in their prefix.
pub struct Chain {
    ids: Vec<Id>,
    first: usize,
    usages: Vec<Usage>,
}

impl Chain {
    /// `ids` holds `first` earlier keys, then the call's own.
    pub fn new(engine: &Engine, ids: Vec<Id>, first: usize, access: Access) -> Self {
        engine.refresh();
        let (bits, tick) = (ids.iter().map(|id| id.bits()), engine.next_tick());
        let usages = engine.history.lock().note(bits, first, access, tick);
        Self { ids, first, usages }
    }

    /// The call's own ids.
    pub fn ids(&self) -> &[Id] {
        &self.ids[self.first..]
    }

    /// The earlier ids, then the call's own.
    pub fn whole(&self) -> &[Id] {
        &self.ids
    }

    pub fn depth(&self, index: usize) -> usize {
        self.first + index
    }

    pub fn parent(&self, index: usize) -> Id {
        self.depth(index).checked_sub(1).map_or_else(Id::default, |parent| self.ids[parent])
    }

    pub fn usage(&self, index: usize) -> Usage {
        self.usages[self.depth(index)]
    }

    /// This call's use of every key, the earlier ones included.
    pub fn uses(&self) -> impl Iterator<Item = (Id, Usage)> + Clone {
        self.ids.iter().copied().zip(self.usages.iter().copied())
    }
}

pub fn ids<'a, K: AsRef<[u8]> + 'a>(
    namespace: NamespaceId,
    keys: impl IntoIterator<Item = &'a K>,
) -> Result<Vec<Id>> {
    let id = |key: &K| match key.as_ref() {
        key if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(namespace.id(key)),
        key => Err(Error::Invalid(format!(
            "a key has {} bytes: the limits are 1 and {MAX_KEY_BYTES}",
            key.len()
        ))),
    };
    keys.into_iter().map(id).collect()
}

/// Which tiers the calls of a handle reach.
#[derive(Clone, Copy)]
pub struct Route {
    /// Whether what is put or reused goes to the remote unasked.
    pub uploads: bool,
    pub reads_remote: bool,
    /// Whether what is put, or downloaded, goes to the drives alone.
    pub skips_dram: bool,
    /// Whether what is put goes to memory alone.
    pub skips_drives: bool,
    /// Whether the daily budget of writes may keep blocks off the drives.
    pub is_rationed: bool,
}

impl Default for Route {
    fn default() -> Self {
        Self {
            uploads: true,
            reads_remote: true,
            skips_dram: false,
            skips_drives: false,
            is_rationed: true,
        }
    }
}

/// The caller's side of a transfer.
pub struct Payload {
    pub namespace: NamespaceId,
    key_bytes: Vec<u8>,
    keys: Vec<Range<usize>>,
    pub blocks: Blocks,
    pub gpu: Option<OnGpu>,
    pub route: Route,
}

impl Payload {
    pub fn new(
        engine: &Arc<Engine>,
        namespace: NamespaceId,
        keys: &[impl AsRef<[u8]>],
        blocks: Blocks,
        route: Route,
    ) -> Result<Self> {
        blocks.check(keys.len())?;
        let mut key_bytes = Vec::new();
        let keep = |key: &[u8]| {
            key_bytes.extend_from_slice(key);
            key_bytes.len() - key.len()..key_bytes.len()
        };
        let keys = keys.iter().map(AsRef::as_ref).map(keep).collect();
        let gpu = blocks.gpu().map(|(ordinal, stream)| engine.gpus.fence(ordinal, stream));
        let route = Route { skips_dram: route.skips_dram && !engine.drives.is_empty(), ..route };
        Ok(Self { namespace, key_bytes, keys, blocks, gpu: gpu.transpose()?, route })
    }

    pub fn key(&self, index: usize) -> &[u8] {
        &self.key_bytes[self.keys[index].clone()]
    }
}
