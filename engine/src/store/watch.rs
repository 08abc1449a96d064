//! Which keys have arrived in DRAM or on disk, and which have left, for cache-aware routers.

use hashbrown::HashMap;

use super::engine::Engine;
use super::{Namespace, call};
use crate::record::identity::Id;
use crate::{Result, TierKind};

const TIERS: [TierKind; 2] = [TierKind::Dram, TierKind::Disk];

/// The keys that a caller has announced. Any process may evict them, so they are checked in turns.
/// It forgets a key that has left both tiers, and so holds no more keys than they do.
pub struct Watch {
    namespace: Namespace,
    watched: Vec<Watched>,
    places: HashMap<Id, usize>,
    next: usize,
}

struct Watched {
    id: Id,
    key: Box<[u8]>,
    held: [bool; 2],
}

fn held(engine: &Engine, ids: &[Id]) -> Vec<[bool; 2]> {
    engine.refresh();
    let (mut held, is_fresh) = (vec![[false; 2]; ids.len()], engine.is_fresh());
    for tier in engine.tiers() {
        let Some(column) = TIERS.iter().position(|&kind| kind == tier.kind()) else { continue };
        let catalog = tier.ledger().view();
        for (held, &id) in held.iter_mut().zip(ids) {
            held[column] |= catalog.get(id).is_some_and(is_fresh);
        }
    }
    held
}

impl Watch {
    /// A watch of no keys yet.
    pub fn new(namespace: Namespace) -> Self {
        Self { namespace, watched: Vec::new(), places: HashMap::new(), next: 0 }
    }

    /// Starts watching those of `keys` that are in DRAM or on disk. Returns the index and the tier
    /// of each copy that was not watched before, and whether every key is on disk.
    pub fn arrivals(
        &mut self,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<(Vec<(usize, TierKind)>, bool)> {
        let (engine, ids) = (self.namespace.store.engine()?, call::ids(self.namespace.id, keys)?);
        let (held, mut arrivals) = (held(&engine, &ids), Vec::new());
        for (index, &id) in ids.iter().enumerate().filter(|&(at, _)| held[at].contains(&true)) {
            let place = *self.places.entry(id).or_insert_with(|| {
                self.watched.push(Watched {
                    id,
                    key: keys[index].as_ref().into(),
                    held: [false; 2],
                });
                self.watched.len() - 1
            });
            for column in (0..TIERS.len()).filter(|&column| held[index][column]) {
                if !std::mem::replace(&mut self.watched[place].held[column], true) {
                    arrivals.push((index, TIERS[column]));
                }
            }
        }
        Ok((arrivals, engine.drives.is_empty() || held.iter().all(|&[_, on_disk]| on_disk)))
    }

    /// Checks the next `most_keys` keys, and returns each copy that has left its tier.
    pub fn departures(&mut self, most_keys: usize) -> Result<Vec<(Vec<u8>, TierKind)>> {
        let engine = self.namespace.store.engine()?;
        // From the end backwards, so that a removal moves only a key that has had its turn.
        let end = if self.next == 0 { self.watched.len() } else { self.next };
        self.next = end.saturating_sub(most_keys);
        let ids: Vec<_> = self.watched[self.next..end].iter().map(|watched| watched.id).collect();
        let mut departures = Vec::new();
        for (place, held) in (self.next..end).zip(held(&engine, &ids)).rev() {
            let watched = &mut self.watched[place];
            for column in (0..TIERS.len()).filter(|&column| !held[column]) {
                if std::mem::take(&mut watched.held[column]) {
                    departures.push((watched.key.to_vec(), TIERS[column]));
                }
            }
            if watched.held == [false; 2] {
                self.places.remove(&self.watched.swap_remove(place).id);
                self.watched.get(place).map(|moved| self.places.insert(moved.id, place));
            }
        }
        Ok(departures)
    }
}
