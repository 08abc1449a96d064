//! What operators ask of a whole store: list, verify, collect and purge.

pub mod differences;
pub mod stats;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;

use self::differences::Nearest;
use super::Store;
use super::engine::Engine;
use super::engine::descriptions;
use super::load::{self, Source};
use crate::catalog::{Entry, Event, Purge};
use crate::io::Errand;
use crate::record::identity::{NamespaceId, Tag};
use crate::tier::groups;
use crate::tier::remote::{Remote, RemoteTally};
use crate::tier::{Tier, names, total_bytes};
use crate::{Error, Result};

/// `verify` reports its progress after about this much.
const VERIFY_BYTES: usize = 256 << 20;

/// A number of blocks, and the room that they take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    /// How many blocks.
    pub blocks: u64,
    /// Their stored size.
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, entry: &Entry) {
        self.blocks += 1;
        self.bytes += u64::from(entry.bytes);
    }
}

/// One namespace of a store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Listing {
    /// A short name, which `purge` also takes.
    pub id: String,
    /// Its name, unless its description is lost.
    pub name: Option<String>,
    /// What its opener said of it.
    pub info: BTreeMap<String, String>,
    /// Its blocks on this host, each counted once however many tiers hold it.
    #[serde(flatten)]
    pub held: Tally,
    /// What the remote holds of it, if there is one.
    pub remote: Option<RemoteTally>,
    /// The other namespace with blocks that is most like it, by the dotted keys of `info`.
    pub nearest: Option<Nearest>,
}

/// What `gc` or `purge` removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Removed {
    /// From this host.
    #[serde(flatten)]
    pub local: Tally,
    /// From the remote, if there is one.
    pub remote: Option<RemoteTally>,
}

/// What `verify` found. A block in two tiers is checked, and counted, twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Verdict {
    /// All that there was to check.
    pub total: Tally,
    /// What has been checked so far.
    pub checked: Tally,
    /// How many blocks were damaged. They have been removed.
    pub damaged: u64,
    /// How many of the remote's packs were damaged. They have been deleted.
    pub damaged_packs: u64,
}

impl Engine {
    /// Calls `visit` on one entry of each block.
    fn each_block(&self, mut visit: impl FnMut(&Entry)) {
        let tiers = self.tiers();
        tiers.iter().for_each(|tier| _ = tier.ledger().refresh_within(self.write_patience));
        let catalogs: Vec<_> = tiers.iter().map(|tier| tier.ledger().view()).collect();
        for (at, catalog) in catalogs.iter().enumerate() {
            let is_first =
                |entry: &&Entry| catalogs[..at].iter().all(|other| other.get(entry.id).is_none());
            catalog.entries().iter().filter(is_first).for_each(&mut visit);
        }
    }

    fn remote(&self) -> Option<&Remote> {
        self.far.as_ref().map(|far| &*far.remote)
    }

    fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.each_block(|entry| tally.add(entry));
        tally
    }

    /// Runs a little work on the store's small files, with a deadline.
    fn errand<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let engine = self.clone();
        Errand::start(move || work(&engine))
            .wait(self.write_patience)
            .map_err(Error::io("use", &self.home))
    }

    /// Deletes the small files of one namespace, or of all.
    fn forget(&self, tag: Option<Tag>) -> Result<()> {
        // A model that is read in place has notes and no description.
        let noted = self.directories.iter().filter_map(|it| names::NOTES.list(&**it).ok());
        let noted = noted.flatten().map(|tag| tag as Tag);
        for tag in
            tag.map_or_else(|| noted.chain(self.descriptions.tags()).collect(), |tag| vec![tag])
        {
            self.descriptions.remove(tag)?;
            for directory in &self.directories {
                let forgotten = [names::PIN, names::NOTES].map(|kind| kind.name(tag));
                let removed = forgotten.iter().try_for_each(|name| directory.remove(name));
                removed.map_err(Error::io("delete from", directory.path()))?;
            }
        }
        Ok(())
    }

    /// Runs `change` on every tier, and returns by how much the store shrank.
    fn shrink(
        &self,
        action: &'static str,
        change: impl Fn(&dyn Tier) -> std::io::Result<()> + Clone + Send + 'static,
    ) -> Result<Tally> {
        let before = self.tally();
        for tier in self.tiers() {
            let (change, changed) = (change.clone(), tier.clone());
            let errand = Errand::start(move || change(&*changed));
            let outcome = errand.wait_while(self.write_patience, || tier.progress());
            outcome.flatten().map_err(Error::io(action, &self.home))?;
        }
        let after = self.tally();
        Ok(Tally {
            blocks: before.blocks.saturating_sub(after.blocks),
            bytes: before.bytes.saturating_sub(after.bytes),
        })
    }
}

impl Store {
    /// Every namespace, the largest first. With a remote, this lists all of that.
    pub fn namespaces(&self) -> Result<Vec<Listing>> {
        let mut listings = self.list(true)?;
        for at in 0..listings.len() {
            listings[at].nearest = differences::find(&listings[at].info, &listings);
        }
        Ok(listings)
    }

    /// If the namespace `name` has no blocks on this host, the one most like it that has.
    pub fn explain_empty(&self, name: &str) -> Result<Option<Nearest>> {
        let listings = self.list(false)?;
        let own = listings.iter().find(|it| it.name.as_deref() == Some(name));
        Ok(own
            .filter(|own| own.held.blocks == 0)
            .and_then(|it| differences::find(&it.info, &listings)))
    }

    fn list(&self, asks_remote: bool) -> Result<Vec<Listing>> {
        let engine = self.engine()?;
        let remote = engine.remote().filter(|_| asks_remote);
        let mut described: BTreeMap<_, _> = engine.errand(|Engine { descriptions, .. }| {
            descriptions.tags().into_iter().map(|tag| (tag, descriptions.get(tag))).collect()
        })?;
        let mut held: BTreeMap<_, _> =
            described.keys().map(|&tag| (tag, Tally::default())).collect();
        engine.each_block(|entry| held.entry(entry.id.tag()).or_default().add(entry));
        let far = remote.map(Remote::tallies).transpose()?;
        far.iter().flat_map(BTreeMap::keys).for_each(|&tag| _ = held.entry(tag).or_default());
        let listing = |(tag, held)| {
            let from_remote = || {
                descriptions::parse(
                    &remote?.description(tag, descriptions::MAX_BYTES as usize)?,
                    tag,
                )
            };
            let description = described.remove(&tag).flatten().or_else(from_remote);
            let (name, info) = description.map(|found| (found.name, found.info)).unzip();
            let remote = far.as_ref().map(|far| far.get(&tag).copied().unwrap_or_default());
            let (id, info) = (format!("{tag:08x}"), info.unwrap_or_default());
            Listing { id, name, info, held, remote, nearest: None }
        };
        let mut listings: Vec<_> = held.into_iter().map(listing).collect();
        listings.sort_by_key(|listing| std::cmp::Reverse(listing.held.bytes));
        Ok(listings)
    }

    /// Reads and checks every block in DRAM, on disk and on the remote, and removes those that are damaged.
    pub fn verify(&self, mut progress: impl FnMut(&Verdict)) -> Result<Verdict> {
        let engine = self.engine()?;
        engine
            .tiers()
            .iter()
            .for_each(|tier| _ = tier.ledger().refresh_within(engine.write_patience));
        let drives = (0..engine.drives.len()).map(Source::Drive);
        let (mut verdict, mut work) = (Verdict::default(), Vec::new());
        for source in engine.dram.clone().map(Source::Dram).into_iter().chain(drives) {
            let tier = source.tier(&engine).expect("DRAM and drives are tiers");
            let mut entries = tier.ledger().view().entries().to_vec();
            entries.sort_unstable_by_key(|entry| entry.address);
            entries.iter().for_each(|entry| verdict.total.add(entry));
            work.push((source, entries));
        }
        let mut packs =
            engine.remote().map(|remote| remote.list(None)).transpose()?.unwrap_or_default();
        packs.retain(|listed| listed.first.is_some());
        verdict.total.bytes += packs.iter().map(|listed| listed.object.bytes).sum::<u64>();
        for (source, entries) in work {
            let damaged = &source.tier(&engine).expect("as above").counters().damaged;
            for group in groups(entries, VERIFY_BYTES, |entry| (entry.bytes as usize).max(4096)) {
                let (before, ids) = (damaged.get(), group.iter().map(|entry| entry.id).collect());
                load::check(&engine, ids, vec![source.clone()]).wait()?;
                verdict.damaged += damaged.get() - before;
                verdict.checked.blocks += group.len() as u64;
                verdict.checked.bytes += total_bytes(&group) as u64;
                progress(&verdict);
            }
        }
        for listed in packs {
            let (Some(remote), Some(first)) = (engine.remote(), listed.first) else { continue };
            verdict.checked.bytes += listed.object.bytes;
            match remote.verify(first)? {
                Some(blocks) => {
                    verdict.checked.blocks += blocks as u64;
                    verdict.total.blocks += blocks as u64;
                }
                None => verdict.damaged_packs += remote.delete(vec![listed])?.packs,
            }
            progress(&verdict);
        }
        Ok(verdict)
    }

    /// Erases what is past `max_age` or over the budget, frees what killed writers left, and
    /// shortens the index. The remote keeps its newest `remote_bytes`, if that is given.
    pub fn gc(&self, remote_bytes: Option<u64>) -> Result<Removed> {
        let engine = self.engine()?;
        if remote_bytes.is_some() && engine.far.is_none() {
            return Err(Error::Invalid("a size for the remote needs a remote: set remote".into()));
        }
        engine.errand(Engine::heed_holds)?;
        let (is_young, ageless) = (engine.is_young(), engine.ageless.read().clone());
        let local = engine.shrink("collect", move |tier| {
            tier.erase_where(&|entry| !is_young(entry) && !ageless.contains(&entry.id.tag()))?;
            tier.collect()?;
            tier.ledger().shorten()
        })?;
        let remote = engine.remote().map(|remote| remote.collect(engine.oldest_ms(), remote_bytes));
        Ok(Removed { local, remote: remote.transpose()? })
    }

    /// Erases one namespace, given by its name or its id, or all of them, on the remote too.
    ///
    /// Other processes erase their own GPU memory, and DRAM that we cannot reach, moments later.
    pub fn purge(&self, namespace: Option<&str>) -> Result<Removed> {
        let engine = self.engine()?;
        engine.outbox.report_later(self.flush());
        let tag = namespace.map(|namespace| self.tag(namespace)).transpose()?;
        let purge = Purge { tag, at_ms: engine.system.now_ms() };
        let local = engine.shrink("purge", move |tier| {
            tier.erase_where(&|entry| purge.names(entry))?;
            tier.ledger().shorten()?;
            tier.ledger().commit(&[Event::Purge(purge)])?;
            tier.ledger().sync()
        })?;
        engine.errand(move |engine| engine.forget(tag))??;
        let remote = engine.remote().map(|remote| remote.purge(tag));
        Ok(Removed { local, remote: remote.transpose()? })
    }

    fn tag(&self, namespace: &str) -> Result<Tag> {
        let listings = self.namespaces()?;
        let ids = [format!("{:08x}", NamespaceId::of(namespace).tag()), namespace.to_lowercase()];
        let known = ids.iter().find(|id| listings.iter().any(|listing| listing.id == **id));
        known.and_then(|id| Tag::from_str_radix(id, 16).ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "the store has no namespace {namespace:?}: `rewarm ls` lists them"
            ))
        })
    }
}
