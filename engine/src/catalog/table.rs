//! Entries by id, in under 64 bytes each.

use hashbrown::HashTable;

use super::Entry;
use crate::io::HugePages;
use crate::record::identity::Id;

/// A table of this many stays in the processor's caches by itself.
const CACHED_ENTRIES: usize = 1 << 14;

/// What this process knows of an entry's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It was there before this process: a power cut or damage may have taken its bytes.
    Inherited,
    /// This process saw it stored, or verified it.
    Sound,
    /// This process has served it.
    Served,
}

/// A dense list of 48-byte entries, a byte of standing each, and a hash table of their positions
/// that takes 6 to 12 bytes each.
pub struct Table {
    entries: allocator_api2::vec::Vec<Entry, HugePages>,
    standings: Vec<Standing>,
    positions: HashTable<u32, HugePages>,
}

impl Default for Table {
    fn default() -> Self {
        let entries = allocator_api2::vec::Vec::new_in(HugePages);
        Self { entries, standings: Vec::new(), positions: HashTable::new_in(HugePages) }
    }
}

const _: () = assert!(size_of::<Entry>() == 48);

impl Table {
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// Makes room for `count` more, if there is memory: the count comes from a file.
    pub fn reserve(&mut self, count: usize) {
        let entries = &self.entries;
        let _ = self.positions.try_reserve(count, |&at| entries[at as usize].id.bits());
    }

    fn position(&self, id: Id) -> Option<usize> {
        let found = self.positions.find(id.bits(), |&at| self.entries[at as usize].id == id);
        found.map(|&at| at as usize)
    }

    /// Brings into the processor's caches what a search for each of `ids` will read. In a loop
    /// this short the misses overlap, where otherwise each would wait for the last.
    pub fn foresee(&self, ids: impl Iterator<Item = Id>) {
        if self.entries.len() > CACHED_ENTRIES {
            ids.for_each(|id| _ = std::hint::black_box(self.position(id)));
        }
    }

    pub fn get(&self, id: Id) -> Option<&Entry> {
        self.position(id).map(|at| &self.entries[at])
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Entry> {
        self.position(id).map(|at| &mut self.entries[at])
    }

    pub fn standing(&self, id: Id) -> Option<Standing> {
        self.position(id).map(|at| self.standings[at])
    }

    /// Raises an entry's standing, and returns the one that it had.
    pub fn raise(&mut self, id: Id, standing: Standing) -> Option<Standing> {
        let at = self.position(id)?;
        let before = self.standings[at];
        self.standings[at] = before.max(standing);
        Some(before)
    }

    /// Adds an entry whose id is absent.
    pub fn insert(&mut self, entry: Entry, standing: Standing) {
        let (entries, at) = (&self.entries, self.entries.len() as u32);
        self.positions.insert_unique(entry.id.bits(), at, |&at| entries[at as usize].id.bits());
        self.entries.push(entry);
        self.standings.push(standing);
    }

    pub fn remove(&mut self, id: Id) {
        let entries = &self.entries;
        let Ok(found) = self.positions.find_entry(id.bits(), |&at| entries[at as usize].id == id)
        else {
            return;
        };
        let (at, _) = found.remove();
        self.entries.swap_remove(at as usize);
        self.standings.swap_remove(at as usize);
        if let Some(moved) = self.entries.get(at as usize) {
            let last = self.entries.len() as u32;
            let position = self.positions.find_mut(moved.id.bits(), |&other| other == last);
            *position.expect("every entry has a position") = at;
        }
    }
}
