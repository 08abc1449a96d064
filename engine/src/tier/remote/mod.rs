//! The remote tier: immutable packs, each named by its first key.
//!
//! There is no listing and no index of the fleet. A reader asks for the pack that starts at its
//! first key, and then for the one that starts where that leaves its chain.

mod known;
mod link;
pub mod pack;
mod survey;
mod walk;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use known::Known;
pub use known::Slot;
pub use link::Link;
pub use pack::{PACK_BYTES, PACK_RECORDS, Pack, pack_name};
pub use survey::RemoteTally;
pub use walk::Walk;

use crate::catalog::Entry;
use crate::codec::Damaged;
use crate::io::System;
use crate::io::backend::{self, Fault};
use crate::record::identity::{Id, Tag};
use crate::sync::{Instant, Mutex};
use crate::tier::names::FORMAT_VERSION;

/// Holds the table of most packs, and costs no more time than a smaller read.
const PROBE_BYTES: usize = 16 << 10;

pub struct Remote {
    pub link: Link,
    pub known: Mutex<Known>,
}

impl Remote {
    /// Each format has a folder of its own, so versions can share a bucket during an upgrade.
    pub fn new(url: &str, max_age: Option<Duration>, system: &dyn System) -> crate::Result<Self> {
        let url = backend::parse(url)?;
        let backend = system.remote(&url, &format!("rewarm-{FORMAT_VERSION}"), max_age)?;
        Ok(Self { link: Link::new(backend, backend::public(&url)), known: Mutex::default() })
    }

    /// Where each of `ids` was lately seen. Nowhere, while the remote is down.
    pub fn slots(&self, ids: &[Id], is_fresh: impl Fn(&Entry) -> bool) -> Vec<Option<Slot>> {
        let (is_up, known, now) = (self.link.is_up(), self.known.lock(), Instant::now());
        let slot =
            |&id| known.slot(id, now).filter(|slot| is_up && is_fresh(slot.entry())).cloned();
        ids.iter().map(slot).collect()
    }

    /// Reads the table of the pack that starts at `first`.
    fn table(&self, first: Id) -> Result<Result<Pack, Damaged>, Fault> {
        let (name, mut start) = (pack_name(first), vec![0; PROBE_BYTES]);
        let (filled, size) = self.link.read(&name, 0, &mut start)?;
        start.truncate(filled);
        if let Some(bytes) = Pack::table_bytes(&start).ok().filter(|&bytes| bytes > filled) {
            start.resize(bytes, 0);
            self.link.read(&name, filled as u64, &mut start[filled..])?;
        }
        let is_whole = |pack: &Pack| pack.first() == first && pack.bytes() == size;
        Ok(Pack::parse(&start).ok().filter(is_whole).ok_or(Damaged))
    }

    /// Asks for the pack that starts at `first`, and remembers the answer.
    pub fn probe(
        &self,
        first: Id,
        is_fresh: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Arc<Pack>>, Fault> {
        let found = match self.table(first) {
            Err(Fault::Absent) => None,
            table => table?.inspect_err(|_| self.link.counters.found_damaged(1, "remote")).ok(),
        };
        let mut known = self.known.lock();
        let found = found
            .filter(|pack| !known.is_spoiled(pack) && is_fresh(&pack.entries[0]))
            .map(Arc::new);
        match &found {
            Some(pack) => known.learn(pack),
            None => known.note_absent(first),
        }
        Ok(found)
    }

    /// Uploads one pack, in place of any that is damaged or too old. `None` if another node's is
    /// there and holds other keys.
    pub fn publish(
        &self,
        records: Vec<(Entry, Bytes)>,
        is_fresh: impl Fn(&Entry) -> bool,
    ) -> Result<Option<Arc<Pack>>, Fault> {
        let (entries, records): (Vec<_>, Vec<_>) = records.into_iter().unzip();
        let table = Pack::table(&entries);
        let pack = Arc::new(Pack::parse(&table).expect("the table was just made"));
        let parts: Vec<_> = [table.into()].into_iter().chain(records).collect();
        let name = pack_name(pack.first());
        match self.link.write(&name, &parts, false) {
            Err(Fault::Exists) => match self.probe(pack.first(), is_fresh)? {
                None => self.link.write(&name, &parts, true)?,
                Some(theirs) => {
                    let ids =
                        |pack: &Pack| pack.entries.iter().map(|entry| entry.id).collect::<Vec<_>>();
                    return Ok((ids(&theirs) == ids(&pack)).then_some(theirs));
                }
            },
            written => written?,
        }
        self.link.counters.wrote(&entries);
        self.known.lock().learn(&pack);
        Ok(Some(pack))
    }

    /// Leaves a namespace's description, for `ls` on other hosts.
    pub fn describe(&self, tag: Tag, text: Vec<u8>) -> Result<(), Fault> {
        self.link.write_hint(&pack::description_name(tag), text)
    }

    pub fn description(&self, tag: Tag, most_bytes: usize) -> Option<Vec<u8>> {
        self.link.read_small(&pack::description_name(tag), most_bytes).ok()?
    }
}
