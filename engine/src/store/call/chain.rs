//! The keys of a call, and its use of them.

use crate::policy::{Access, Usage};
use crate::record::identity::{Id, MAX_KEY_BYTES, NamespaceId};
use crate::store::engine::Engine;
use crate::tier::Tier;
use crate::{Error, Result};

/// The keys of one call, after those that come before them in their prefix.
pub struct Chain {
    ids: Vec<Id>,
    first: usize,
    usages: Vec<Usage>,
    /// Whether every catalog had caught up with its log when the call began.
    pub is_informed: bool,
}

impl Chain {
    /// `ids` holds `first` earlier keys, then the call's own.
    pub fn new(engine: &Engine, ids: Vec<Id>, first: usize, access: Access) -> Self {
        let is_informed = engine.refresh();
        let (bits, tick) = (ids.iter().map(|id| id.bits()), engine.next_tick());
        let usages = engine.history.lock().note(bits, first, access, tick);
        Self { ids, first, usages, is_informed }
    }

    /// The call's own ids.
    pub fn ids(&self) -> &[Id] {
        &self.ids[self.first..]
    }

    /// The earlier ids, then the call's own.
    pub fn whole(&self) -> &[Id] {
        &self.ids
    }

    /// Counts a use of the whole chain in every tier, so that each keeps what the others serve.
    pub fn touch(&self, engine: &Engine) {
        let uses = || self.ids.iter().copied().zip(self.usages.iter().copied());
        for tier in engine.memory_tiers() {
            let events = tier.ledger().view().touches(uses());
            tier.ledger().offer(&events);
        }
        for drive in &engine.drives {
            let catalog = drive.volume.ledger().view();
            let heeded: Vec<_> = uses().filter(|&(id, usage)| catalog.heeds(id, usage)).collect();
            if !heeded.is_empty() {
                drive.touch(heeded);
            }
        }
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
