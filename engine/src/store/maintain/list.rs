//! Lists the namespaces of a store.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Tally;
use super::differences::{self, Nearest};
use crate::Result;
use crate::store::Store;
use crate::store::engine::{Engine, descriptions};
use crate::tier::remote::{Remote, RemoteTally};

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

    pub(super) fn list(&self, asks_remote: bool) -> Result<Vec<Listing>> {
        let engine = self.engine()?;
        let remote = engine.remote_tier().filter(|_| asks_remote);
        let mut described: BTreeMap<_, _> = engine.errand(|Engine { descriptions, .. }| {
            descriptions.tags().into_iter().map(|tag| (tag, descriptions.get(tag))).collect()
        })?;
        let mut held: BTreeMap<_, _> =
            described.keys().map(|&tag| (tag, Tally::default())).collect();
        engine.each_block(|entry| held.entry(entry.id.tag()).or_default().add(entry));
        let tallies = remote.map(Remote::tallies).transpose()?;
        tallies.iter().flat_map(BTreeMap::keys).for_each(|&tag| _ = held.entry(tag).or_default());
        let listing = |(tag, held)| {
            let from_remote = || {
                descriptions::parse(
                    &remote?.description(tag, descriptions::MAX_BYTES as usize)?,
                    tag,
                )
            };
            let description = described.remove(&tag).flatten().or_else(from_remote);
            let (name, info) = description.map(|found| (found.name, found.info)).unzip();
            let remote = tallies.as_ref().map(|all| all.get(&tag).copied().unwrap_or_default());
            let (id, info) = (format!("{tag:08x}"), info.unwrap_or_default());
            Listing { id, name, info, held, remote, nearest: None }
        };
        let mut listings: Vec<_> = held.into_iter().map(listing).collect();
        listings.sort_by_key(|listing| std::cmp::Reverse(listing.held.bytes));
        Ok(listings)
    }
}
