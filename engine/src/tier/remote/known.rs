//! What this process has lately learned of the remote. It is bounded, whatever the fleet stores.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::Pack;
use crate::catalog::Entry;
use crate::record::identity::Id;
use crate::sync::Instant;

/// Packs may be deleted at any time, so what was seen is trusted only this long.
const PRESENT_FOR: Duration = Duration::from_secs(60);
const ABSENT_FOR: Duration = Duration::from_secs(1);
const SPOILED_FOR: Duration = Duration::from_secs(3600);
const GENERATION_ENTRIES: usize = 1 << 17;

/// A map that forgets: when its newer half is full or old, the older half is dropped.
struct Recent<K, V> {
    halves: [HashMap<K, (Instant, V)>; 2],
    turned_at: Instant,
    life: Duration,
}

impl<K: Hash + Eq, V> Recent<K, V> {
    fn new(life: Duration) -> Self {
        Self { halves: Default::default(), turned_at: Instant::now(), life }
    }

    fn get(&self, key: &K, now: Instant) -> Option<&V> {
        let (at, value) = self.halves.iter().find_map(|half| half.get(key))?;
        (now.saturating_duration_since(*at) < self.life).then_some(value)
    }

    fn insert(&mut self, key: K, value: V, now: Instant) {
        if self.halves[0].len() >= GENERATION_ENTRIES || now > self.turned_at + self.life {
            self.halves[1] = std::mem::take(&mut self.halves[0]);
            self.turned_at = now;
        }
        self.halves[0].insert(key, (now, value));
    }

    fn remove(&mut self, key: &K) {
        self.halves.iter_mut().for_each(|half| _ = half.remove(key));
    }
}

/// One record of a pack.
#[derive(Clone)]
pub struct Slot {
    pub pack: Arc<Pack>,
    row: usize,
}

impl Slot {
    pub fn entry(&self) -> &Entry {
        &self.pack.entries[self.row]
    }
}

pub struct Known {
    slots: Recent<Id, Slot>,
    absent: Recent<Id, ()>,
    /// The checks of packs whose table is sound and whose records are not.
    spoiled: Recent<u64, ()>,
}

impl Default for Known {
    fn default() -> Self {
        Self {
            slots: Recent::new(PRESENT_FOR),
            absent: Recent::new(ABSENT_FOR),
            spoiled: Recent::new(SPOILED_FOR),
        }
    }
}

impl Known {
    pub fn slot(&self, id: Id, now: Instant) -> Option<&Slot> {
        self.slots.get(&id, now)
    }

    pub fn learn(&mut self, pack: &Arc<Pack>) {
        let now = Instant::now();
        self.spoiled.remove(&pack.check);
        for (row, entry) in pack.entries.iter().enumerate() {
            self.slots.insert(entry.id, Slot { pack: pack.clone(), row }, now);
        }
    }

    pub fn forget(&mut self, pack: &Pack) {
        pack.entries.iter().for_each(|entry| self.slots.remove(&entry.id));
    }

    pub fn forget_all(&mut self) {
        self.slots = Recent::new(PRESENT_FOR);
    }

    /// Passes a pack over from now on, so that the next upload of its keys replaces it.
    pub fn spoil(&mut self, pack: &Pack) {
        self.forget(pack);
        self.spoiled.insert(pack.check, (), Instant::now());
    }

    pub fn is_spoiled(&self, pack: &Pack) -> bool {
        self.spoiled.get(&pack.check, Instant::now()).is_some()
    }

    pub fn note_absent(&mut self, first: Id) {
        self.absent.insert(first, (), Instant::now());
    }

    pub fn is_absent(&self, first: Id) -> bool {
        self.absent.get(&first, Instant::now()).is_some()
    }
}
