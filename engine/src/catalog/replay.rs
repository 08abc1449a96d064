//! Plays requests through a tier's own catalog and policy, with no bytes behind them.

use super::{Catalog, Entry, Event, Limit};
use crate::io::gaps::Gaps;
use crate::policy::{Access, History, Usage};
use crate::record::identity::{Id, NamespaceId};

/// A tier of equal blocks that stores only their keys. It shows what a tier of its size would hit.
pub struct Replay {
    catalog: Catalog,
    history: History,
    limit: Limit,
    namespace: NamespaceId,
    tick: u64,
    written: u64,
}

impl Replay {
    /// An empty tier with room for `blocks`.
    pub fn new(blocks: u64) -> Self {
        Self {
            catalog: Catalog::new(Gaps::endless(1)),
            history: History::default(),
            limit: Limit { bytes: blocks, overhead_bytes: 0, entries: usize::MAX },
            namespace: NamespaceId::of("replay"),
            tick: 0,
            written: 0,
        }
    }

    /// Gets the leading keys that are present, puts the whole chain, and says how many hit.
    pub fn request<K: AsRef<[u8]>>(&mut self, keys: impl IntoIterator<Item = K>) -> usize {
        let ids: Vec<_> = keys.into_iter().map(|key| self.namespace.id(key.as_ref())).collect();
        let hits = ids.iter().take_while(|&&id| self.catalog.get(id).is_some()).count();
        self.call(&ids[..hits], Access::Read);
        let uses = self.call(&ids, Access::Write);
        let absent = uses.into_iter().filter(|&(id, _)| self.catalog.get(id).is_none());
        let entry = |((id, usage), address)| Entry { id, address, born_ms: 0, bytes: 1, usage };
        let entries: Vec<_> = absent.zip(self.written..).map(entry).collect();
        let plan = self.catalog.make_room(self.limit, &entries, 0);
        plan.victims.iter().for_each(|victim| self.catalog.apply(victim.dropped()));
        for &entry in &entries[..plan.admitted] {
            self.catalog.apply(Event::Put { entry, token: 0 });
        }
        self.written += plan.admitted as u64;
        hits
    }

    /// How many blocks the tier has taken in.
    pub fn written_blocks(&self) -> u64 {
        self.written
    }

    fn call(&mut self, ids: &[Id], access: Access) -> Vec<(Id, Usage)> {
        self.tick += 1;
        let usages = self.history.note(ids.iter().map(|id| id.bits()), 0, access, self.tick);
        let uses: Vec<_> = ids.iter().copied().zip(usages).collect();
        for &(id, usage) in &uses {
            self.catalog.apply(Event::Touch { id, usage });
        }
        uses
    }
}
