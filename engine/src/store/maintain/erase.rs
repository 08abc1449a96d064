//! Erases what is too old, over the budget, or purged.

use serde::Serialize;

use super::{Listing, Tally};
use crate::catalog::{Event, Purge};
use crate::io::Errand;
use crate::record::identity::{NamespaceId, Tag};
use crate::store::Store;
use crate::store::engine::Engine;
use crate::store::settings::LEAST_BUDGET_BYTES;
use crate::tier::remote::RemoteTally;
use crate::tier::{Tier, names};
use crate::{Error, Result};

/// What `gc` or `purge` removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Removed {
    /// From this host.
    #[serde(flatten)]
    pub local: Tally,
    /// From the remote, if there is one.
    pub remote: Option<RemoteTally>,
}

impl Engine {
    fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.each_block(|entry| tally.add(entry));
        tally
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
    /// Erases what is past `max_age` or over the budget, frees what killed writers left, and
    /// shortens the index. The remote keeps its newest `remote_bytes`, if that is given.
    pub fn gc(&self, remote_bytes: Option<u64>) -> Result<Removed> {
        let engine = self.engine()?;
        if remote_bytes.is_some() && engine.remote.is_none() {
            return Err(Error::Invalid("a size for the remote needs a remote: set remote".into()));
        }
        if let Some(bytes @ 1..LEAST_BUDGET_BYTES) = remote_bytes {
            return Err(Error::Invalid(format!(
                "a remote of {bytes} bytes can hold nothing: give a unit, as in \"{bytes}GiB\""
            )));
        }
        engine.errand(Engine::heed_holds)?;
        let (is_young, ageless) = (engine.is_young(), engine.ageless.read().clone());
        let local = engine.shrink("collect", move |tier| {
            tier.erase_where(&|entry| !is_young(entry) && !ageless.contains(&entry.id.tag()))?;
            tier.collect()?;
            tier.ledger().shorten()
        })?;
        let remote =
            engine.remote_tier().map(|remote| remote.collect(engine.oldest_ms(), remote_bytes));
        Ok(Removed { local, remote: remote.transpose()? })
    }

    /// Erases one namespace, given by its name or its id, or all of them, on the remote too.
    ///
    /// Other processes erase their own GPU memory, and DRAM that we cannot reach, moments later.
    pub fn purge(&self, namespace: Option<&str>) -> Result<Removed> {
        let engine = self.engine()?;
        // What is still on its way would outlive the purge. A tier that is stuck says so below.
        let _ = engine.write_out().and_then(|()| engine.await_uploads(engine.write_patience));
        let tag = namespace.map(|namespace| self.tag(namespace)).transpose()?;
        // The remote goes first, or a reader would fill this host from it again, and last, for what
        // was uploaded meanwhile.
        let first = engine.remote_tier().map(|remote| (remote, remote.purge(tag)));
        let purge = Purge { tag, at_ms: engine.system.now_ms() };
        let local = engine.shrink("purge", move |tier| {
            tier.erase_where(&|entry| purge.names(entry))?;
            tier.ledger().shorten()?;
            tier.ledger().commit(&[Event::Purge(purge)])?;
            tier.ledger().sync()
        })?;
        engine.errand(move |engine| engine.forget(tag))??;
        let remote = first.map(|(remote, first)| Ok::<_, Error>(first? + remote.purge(tag)?));
        if let Some(dir) = engine.passed_over.first() {
            let why = std::io::Error::other("it could not be opened; the other drives are purged");
            return Err(Error::io("purge", dir)(why));
        }
        Ok(Removed { local, remote: remote.transpose()? })
    }

    fn tag(&self, namespace: &str) -> Result<Tag> {
        let ids = [format!("{:08x}", NamespaceId::of(namespace).tag()), namespace.to_lowercase()];
        let find = |listings: Vec<Listing>| {
            ids.iter().find(|id| listings.iter().any(|listing| listing.id == **id))
        };
        let known = match find(self.list(false)?) {
            None => find(self.list(true)?),
            here => here,
        };
        known.and_then(|id| Tag::from_str_radix(id, 16).ok()).ok_or_else(|| {
            Error::Invalid(format!(
                "the store has no namespace {namespace:?}: `rewarm ls` lists them"
            ))
        })
    }
}
