//! Explains an empty namespace: how it differs from the filled one that is most like it.
//!
//! Only keys of `info` with a dot in them are compared. They are the fields of an identity, and
//! the other keys are labels.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;

use crate::store::Listing;

/// Namespaces that differ in this hold different parts of a model, so neither explains the other.
const RANK: &str = "worker.rank";
/// A value that begins with this is a hash, which tells people less than any other.
const HASH_MARK: char = '#';
const SHOWN_DIFFERENCES: usize = 3;

type Info = BTreeMap<String, String>;

/// The namespace with blocks whose fields are most like another's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Nearest {
    /// Its short name.
    pub id: String,
    /// Where it differs, the most telling field first.
    pub differences: Vec<Difference>,
}

/// One field in which two namespaces differ.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Difference {
    /// The field's key in `info`.
    pub field: String,
    /// Its value in the namespace that is being explained, if it is set.
    pub here: Option<String>,
    /// Its value in the nearest, if it is set.
    pub there: Option<String>,
}

impl Listing {
    /// The entries of `info` that are not fields.
    pub fn labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.info.iter().filter(|(key, _)| !is_field(key))
    }

    fn is_filled(&self) -> bool {
        self.held.blocks > 0 || self.remote.is_some_and(|remote| remote.packs > 0)
    }
}

fn is_field(key: &str) -> bool {
    key.contains('.')
}

/// `None` unless the two have a field in common, and one that differs.
fn differences(here: &Info, there: &Info) -> Option<Vec<Difference>> {
    let are_kin = here.keys().any(|key| is_field(key) && there.contains_key(key));
    if !are_kin || here.get(RANK) != there.get(RANK) {
        return None;
    }
    let differs = |key: &&String| is_field(key) && here.get(*key) != there.get(*key);
    let fields: BTreeSet<_> = here.keys().chain(there.keys()).filter(differs).collect();
    let difference = |field: &String| Difference {
        field: field.clone(),
        here: here.get(field).cloned(),
        there: there.get(field).cloned(),
    };
    let mut differences: Vec<_> = fields.into_iter().map(difference).collect();
    differences.sort_by_key(|it| {
        let is_hash = it.here.iter().chain(&it.there).any(|value| value.starts_with(HASH_MARK));
        (is_hash, it.field.matches('.').count())
    });
    (!differences.is_empty()).then_some(differences)
}

/// Of equally near ones, the first of `listings`.
pub fn find(info: &Info, listings: &[Listing]) -> Option<Nearest> {
    let compare = |other: &Listing| {
        Some(Nearest { differences: differences(info, &other.info)?, id: other.id.clone() })
    };
    let filled = listings.iter().filter(|listing| listing.is_filled());
    filled.filter_map(compare).min_by_key(|nearest| nearest.differences.len())
}

impl fmt::Display for Difference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [here, there] = [&self.here, &self.there].map(|it| it.as_deref().unwrap_or("unset"));
        write!(formatter, "{} ({here} here, {there} there)", self.field)
    }
}

impl fmt::Display for Nearest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.differences.iter().take(SHOWN_DIFFERENCES).map(Difference::to_string);
        write!(formatter, "differs from {} in {}", self.id, shown.collect::<Vec<_>>().join(", "))?;
        match self.differences.len().saturating_sub(SHOWN_DIFFERENCES) {
            0 => Ok(()),
            more => write!(formatter, " and {more} more"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tally;

    fn info(text: &str) -> Info {
        let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.into(), value.into())).collect()
    }

    fn listing(id: &str, blocks: u64, text: &str) -> Listing {
        let held = Tally { blocks, bytes: blocks };
        Listing { id: id.into(), name: None, info: info(text), held, remote: None, nearest: None }
    }

    #[test]
    fn the_nearest_is_filled_and_of_the_same_rank_and_kind() {
        let ours = "worker.rank=0 m.a=1 m.b=1 m.c=1 path=x";
        let listings = [
            listing("itself", 1, ours),
            listing("empty", 0, "worker.rank=0 m.a=2 m.b=1 m.c=1"),
            listing("other rank", 1, "worker.rank=1 m.a=1 m.b=1 m.c=1"),
            listing("far", 1, "worker.rank=0 m.a=2 m.b=2 m.c=2"),
            listing("near", 1, "worker.rank=0 m.a=1 m.b=2 path=y"),
        ];
        assert_eq!(
            find(&info(ours), &listings).unwrap().to_string(),
            "differs from near in m.b (1 here, 2 there), m.c (1 here, unset there)"
        );
        assert_eq!(find(&info(ours), &listings[..3]), None);
        assert_eq!(find(&info("m.a=1 path=x"), &[listing("stranger", 1, "n.a=1 path=y")]), None);
    }

    #[test]
    fn plain_and_shallow_fields_come_first() {
        let other = [listing("x", 1, "a.hash=#1 b.c.deep=1 c.plain=1 d.hash=#1 e.hash=#1")];
        let nearest = find(&info("a.hash=#2 b.c.deep=2 c.plain=2 d.hash=#2 e.hash=#2"), &other);
        assert_eq!(
            nearest.unwrap().to_string(),
            "differs from x in c.plain (2 here, 1 there), b.c.deep (2 here, 1 there), \
             a.hash (#2 here, #1 there) and 2 more"
        );
    }
}
