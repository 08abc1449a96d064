//! Follows a chain from pack to pack.
//!
//! One step is one round trip, and a chat adds a pack each turn. So every eighth pack of a chain has
//! a route that names the next eight, which a reader then asks for all at once. Routes are only
//! hints: a wrong or missing one costs time.

use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::pack::route_name;
use super::{Pack, Remote};
use crate::catalog::Entry;
use crate::io::backend::Fault;
use crate::record::identity::Id;
use crate::sync::{self, Instant};

const ROUTE_PACKS: usize = 8;
/// The first pack is often a system prompt that many chains share, so the second has the route.
const FIRST_ROUTE: usize = 1;

/// One journey along a chain.
pub struct Walk<'a> {
    pub ids: &'a [Id],
    /// Whether to go on past a key that starts no pack.
    pub may_skip: &'a dyn Fn(usize) -> bool,
    pub is_fresh: &'a (dyn Fn(&Entry) -> bool + Sync),
    /// Whether a pack that was absent a moment ago is taken to be absent still.
    pub trusts_absence: bool,
}

impl Remote {
    /// Learns of the chain's packs. Returns how far it got, and the packs on the way.
    pub fn walk(&self, walk: &Walk<'_>) -> Result<(usize, Vec<Arc<Pack>>), Fault> {
        let (mut at, mut path, mut routed, mut probed) = (0, Vec::new(), None, None);
        loop {
            at = self.pass_known(walk, at, &mut path);
            let Some(&next) = walk.ids.get(at) else { return Ok((at, path)) };
            let is_absent = walk.trusts_absence && self.known.lock().is_absent(next);
            if !is_absent
                && path.len() % ROUTE_PACKS == FIRST_ROUTE + 1
                && routed.replace(path.len()) != Some(path.len())
            {
                self.follow_route(walk, at, path[path.len() - 1].first())?;
            } else if is_absent
                || probed.replace(at) == Some(at)
                || self.probe(next, walk.is_fresh)?.is_none()
            {
                let skipped = (at..walk.ids.len()).take_while(|&at| (walk.may_skip)(at)).count();
                if skipped == 0 {
                    return Ok((at, path));
                }
                at += skipped;
            }
        }
    }

    fn pass_known(&self, walk: &Walk<'_>, from: usize, path: &mut Vec<Arc<Pack>>) -> usize {
        let (known, now) = (self.known.lock(), Instant::now());
        let slots = walk.ids[from..]
            .iter()
            .map_while(|&id| known.slot(id, now).filter(|slot| (walk.is_fresh)(slot.entry())));
        let visited = slots.inspect(|slot| {
            if path.last().is_none_or(|last| last.check != slot.pack.check) {
                path.push(slot.pack.clone());
            }
        });
        from + visited.count()
    }

    fn follow_route(&self, walk: &Walk<'_>, at: usize, pack: Id) -> Result<(), Fault> {
        let route = self
            .link
            .read_small(&route_name(pack), ROUTE_PACKS * size_of::<Id>())?
            .unwrap_or_default();
        let firsts =
            route.chunks(size_of::<Id>()).filter_map(|bytes| Id::read_from_bytes(bytes).ok());
        let firsts: Vec<_> = firsts.filter(|first| walk.ids[at..].contains(first)).collect();
        let is_fresh = walk.is_fresh;
        // What fails here is asked for again when the walk reaches it.
        sync::side_by_side(firsts.len(), |at| _ = self.probe(firsts[at], is_fresh));
        Ok(())
    }

    /// Writes the routes that the packs of `path` from `new` on have made worth their request.
    pub fn write_routes(&self, path: &[Arc<Pack>], new: usize) -> Result<(), Fault> {
        for start in (FIRST_ROUTE..path.len()).step_by(ROUTE_PACKS) {
            let end = path.len().min(start + 1 + ROUTE_PACKS);
            let firsts: Vec<_> = path[start + 1..end].iter().map(|pack| pack.first()).collect();
            let added = end.saturating_sub(new.max(start + 1));
            if added > 2 || (added > 0 && firsts.len() == ROUTE_PACKS) {
                self.link.write_hint(&route_name(path[start].first()), firsts.as_bytes().into())?;
            }
        }
        Ok(())
    }
}
