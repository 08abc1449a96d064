//! The caller's side of a transfer: its keys, its memory, and the tiers that it may reach.

use std::ops::Range;
use std::sync::Arc;

use super::Blocks;
use crate::Result;
use crate::record::identity::NamespaceId;
use crate::store::engine::Engine;
use crate::store::engine::gpus::OnGpu;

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
