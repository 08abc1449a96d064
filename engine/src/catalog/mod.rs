//! What a tier holds, and where.
//!
//! Each process keeps its own [`Catalog`] of a tier, and changes it only by applying the events of
//! the tier's shared log, in order. All copies therefore agree, with no lock between processes: of
//! two events that conflict, the later is void for everyone.

mod apply;
mod event;
mod ledger;
mod log;
mod replay;
mod table;
mod victims;

use std::collections::BTreeMap;
use std::ops::Range;

pub use event::{EVENT_BYTES, Event};
pub use ledger::{BATCH_EVENTS, Ledger};
pub use log::{Generation, Log, Tail};
pub use replay::Replay;
pub use table::Standing;
use table::Table;
use victims::Candidates;
pub use victims::{Limit, Plan};

use crate::io::gaps::Gaps;
use crate::policy::{Duel, Usage, Wear};
use crate::record::identity::{Id, Tag};
use crate::sync::Mutex;

/// One stored value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: Id,
    pub address: u64,
    pub born_ms: u64,
    /// The room that it takes: its record, and any padding after that.
    pub bytes: u32,
    pub usage: Usage,
}

impl Entry {
    pub fn size_bytes(&self) -> usize {
        self.bytes as usize
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.address + u64::from(self.bytes)
    }

    pub fn dropped(&self) -> Event {
        Event::Drop { id: self.id, address: self.address }
    }
}

/// A range that one writer is filling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim {
    pub token: u64,
    pub address: u64,
    pub bytes: u64,
    pub born_ms: u64,
}

impl Claim {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.bytes
    }

    pub fn released(&self) -> Event {
        Event::Release { token: self.token }
    }
}

/// An order to erase what one namespace, or every one, held at a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Purge {
    pub tag: Option<Tag>,
    pub at_ms: u64,
}

impl Purge {
    pub fn names(&self, entry: &Entry) -> bool {
        self.tag.is_none_or(|tag| tag == entry.id.tag())
    }

    /// An entry from after `now_ms` was put before the clock went back.
    pub fn covers(&self, entry: &Entry, now_ms: u64) -> bool {
        !(self.at_ms..=now_ms).contains(&entry.born_ms) && self.names(entry)
    }
}

/// One process's copy of a tier's contents.
pub struct Catalog {
    candidates: Mutex<Candidates>,
    duel: Duel,
    table: Table,
    gaps: Gaps,
    claims: BTreeMap<u64, Claim>,
    /// Equal in catalogs that hold the same entries and claims.
    digest: u64,
    tick: u64,
    uses: u64,
    budget_bytes: Option<u64>,
    wear: Wear,
    purges: Vec<Purge>,
    /// False while the past is replayed.
    live: bool,
}

impl Catalog {
    fn new(gaps: Gaps) -> Self {
        Self {
            candidates: Mutex::default(),
            duel: Duel::default(),
            table: Table::default(),
            gaps,
            claims: BTreeMap::new(),
            digest: 0,
            tick: 0,
            uses: 0,
            budget_bytes: None,
            wear: Wear::default(),
            purges: Vec::new(),
            live: false,
        }
    }

    pub fn get(&self, id: Id) -> Option<&Entry> {
        self.table.get(id)
    }

    /// Whether `entry` is still where it was.
    pub fn holds(&self, entry: &Entry) -> bool {
        self.get(entry.id).is_some_and(|found| found.address == entry.address)
    }

    pub fn entries(&self) -> &[Entry] {
        self.table.entries()
    }

    pub fn standing(&self, id: Id) -> Option<Standing> {
        self.table.standing(id)
    }

    pub fn gaps(&self) -> &Gaps {
        &self.gaps
    }

    pub fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    pub fn has_claim(&self, token: u64) -> bool {
        self.claims.contains_key(&token)
    }

    /// The number of the latest call that used a value.
    pub fn tick(&self) -> u64 {
        self.tick
    }

    /// A count that changes whenever any process uses a value that the tier holds.
    pub fn uses(&self) -> u64 {
        self.uses
    }

    pub fn budget_bytes(&self) -> Option<u64> {
        self.budget_bytes
    }

    pub fn wear(&self) -> Wear {
        self.wear
    }

    /// The events for those of `uses` that are worth logging.
    pub fn touches(&self, uses: impl Iterator<Item = (Id, Usage)>) -> Vec<Event> {
        uses.filter(|&(id, usage)| self.heeds(id, usage))
            .map(|(id, usage)| Event::Touch { id, usage })
            .collect()
    }

    /// Whether a use of `id` is worth logging.
    pub fn heeds(&self, id: Id, usage: Usage) -> bool {
        match self.get(id) {
            Some(entry) => usage.tick >= entry.usage.tick,
            None => usage.is_demand && self.duel.wants(id.bits(), usage),
        }
    }

    /// Takes over what `last` knew that no snapshot holds.
    fn succeed(&mut self, last: &mut Self) {
        (self.live, self.purges) = (true, std::mem::take(&mut last.purges));
        if last.live {
            self.duel = std::mem::take(&mut last.duel);
            self.candidates.get_mut().reorder(self.duel.order());
        }
    }

    /// The number of events in a snapshot.
    fn snapshot_events(&self) -> usize {
        3 + self.claims.len() + self.entries().len()
    }

    /// The fewest events that rebuild this catalog.
    fn snapshot(&self) -> impl Iterator<Item = Event> {
        let base = Event::Base { events: self.snapshot_events() as u64 - 1, digest: self.digest };
        let claims = self.claims().map(|&claim| Event::Claim(claim));
        let entries = self.entries().iter().map(|&entry| Event::Put { entry, token: 0 });
        let totals = [Event::Budget { bytes: self.budget_bytes }, Event::Wear(self.wear)];
        [base].into_iter().chain(claims).chain(totals).chain(entries)
    }
}
