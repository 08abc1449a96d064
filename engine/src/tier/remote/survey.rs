//! Work over all of the remote: list, verify and delete. Only operators' commands ever list it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Remote;
use super::pack::{self, Pack};
use crate::Result;
use crate::catalog::Entry;
use crate::io::backend::{Fault, Object};
use crate::record::Head;
use crate::record::identity::{Id, Tag};
use crate::tier::{groups, total_bytes};

/// No upload takes this long.
const DRAFT_LIFE: Duration = Duration::from_secs(600);

/// Packs on the remote, and the room that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct RemoteTally {
    /// How many packs.
    pub packs: u64,
    /// Their size, with that of the small objects beside them.
    pub bytes: u64,
}

/// One of our objects.
pub struct Listed {
    pub object: Object,
    tag: Tag,
    /// The first id, if it is a pack.
    pub first: Option<Id>,
}

impl RemoteTally {
    pub(crate) fn count(&mut self, listed: &Listed) {
        self.packs += u64::from(listed.first.is_some());
        self.bytes += listed.object.bytes;
    }
}

impl std::ops::Add for RemoteTally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { packs: self.packs + other.packs, bytes: self.bytes + other.bytes }
    }
}

impl Remote {
    /// Our objects in one namespace, or in all. Strangers' objects are left out.
    pub fn list(&self, tag: Option<Tag>) -> Result<Vec<Listed>> {
        let mut ours = Vec::new();
        let mut visit = |object: Object| {
            ours.extend(pack::recognise(&object.name).map(|(tag, first)| Listed {
                object,
                tag,
                first,
            }));
        };
        let folder = tag.map(pack::folder).unwrap_or_default();
        let listed = self.link.check().and_then(|()| self.link.backend.list(&folder, &mut visit));
        listed.map_err(|fault| self.link.error("list", fault)).map(|()| ours)
    }

    pub fn tallies(&self) -> Result<BTreeMap<Tag, RemoteTally>> {
        let mut tallies = BTreeMap::<_, RemoteTally>::new();
        self.list(None)?
            .iter()
            .for_each(|listed| tallies.entry(listed.tag).or_default().count(listed));
        Ok(tallies)
    }

    pub fn delete(&self, doomed: Vec<Listed>) -> Result<RemoteTally> {
        let mut tally = RemoteTally::default();
        doomed.iter().for_each(|listed| tally.count(listed));
        let names: Vec<_> = doomed.into_iter().map(|listed| listed.object.name).collect();
        self.link.backend.delete(&names).map_err(|fault| self.link.error("delete from", fault))?;
        *self.known.lock() = Default::default();
        Ok(tally)
    }

    fn remove_drafts(&self, tag: Option<Tag>, age: Duration) {
        let folder = tag.map(pack::folder).unwrap_or_default();
        self.link.backend.remove_drafts(&folder, age, |name| pack::recognise(name).is_some());
    }

    /// Deletes one namespace, or all.
    pub fn purge(&self, tag: Option<Tag>) -> Result<RemoteTally> {
        let doomed = self.list(tag)?;
        self.remove_drafts(tag, Duration::ZERO);
        self.delete(doomed)
    }

    /// Deletes what was written before `oldest_ms`, and then the oldest until `budget_bytes` holds.
    pub fn collect(&self, oldest_ms: u64, budget_bytes: Option<u64>) -> Result<RemoteTally> {
        let mut objects = self.list(None)?;
        self.remove_drafts(None, DRAFT_LIFE);
        objects.sort_by_key(|listed| std::cmp::Reverse(listed.object.modified_ms));
        let is_description =
            |listed: &Listed| listed.object.name == pack::description_name(listed.tag);
        let (descriptions, mut objects): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(is_description);
        let mut bytes: u64 = descriptions.iter().map(|listed| listed.object.bytes).sum();
        let stays = |listed: &&Listed| {
            bytes += listed.object.bytes;
            listed.object.modified_ms >= oldest_ms
                && budget_bytes.is_none_or(|budget| bytes <= budget)
        };
        let mut doomed = objects.split_off(objects.iter().take_while(stays).count());
        let in_use: BTreeSet<_> = objects.iter().map(|listed| listed.tag).collect();
        doomed.extend(descriptions.into_iter().filter(|listed| !in_use.contains(&listed.tag)));
        self.delete(doomed)
    }

    /// Reads a whole pack. `None` if it is damaged, and otherwise how many blocks it holds.
    pub fn verify(&self, first: Id) -> Result<Option<usize>> {
        let verify = |pack: Pack| {
            for entries in groups(pack.entries.clone(), pack::PACK_BYTES, Entry::size_bytes) {
                let mut bytes = vec![0; total_bytes(&entries)];
                self.link.read(&pack::pack_name(first), entries[0].address, &mut bytes)?;
                let record = |entry: &Entry| {
                    &bytes[(entry.address - entries[0].address) as usize..][..entry.bytes as usize]
                };
                if !entries.iter().all(|entry| Head::verified(record(entry), entry.id).is_ok()) {
                    return Ok(None);
                }
            }
            Ok(Some(pack.entries.len()))
        };
        match self.table(first).and_then(|table| table.map_or(Ok(None), verify)) {
            Err(Fault::Absent) => Ok(Some(0)),
            verdict => verdict.map_err(|fault| self.link.error("read from", fault)),
        }
    }
}
