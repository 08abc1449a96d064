//! Finds the end of a chain that has holes.
//!
//! Sliding-window and recurrent layers keep only the blocks just before the end of a prompt. No
//! pack leads to those, so their pack is sought by asking for each key in turn, backwards.

use crate::record::identity::Id;
use crate::store::engine::Engine;
use crate::store::engine::remote::RemoteAccess;
use crate::sync;

/// How far before a chain's end an earlier prompt's window is still found.
const REACH_BLOCKS: usize = 64;
const MOST_PROBES: usize = 256;
const PROBES_AT_ONCE: usize = 32;

impl Engine {
    /// Learns of the last `window` keys in a row that the remote has of a chain.
    pub fn discover_window(
        &self,
        remote: &RemoteAccess,
        ids: &[Id],
        window: usize,
        trusts_absence: bool,
    ) {
        let last_start = ids.len().saturating_sub(window);
        let furthest = last_start.saturating_sub((window + REACH_BLOCKS).min(MOST_PROBES));
        let is_whole_from = |start: usize| {
            let mut runs = self.locate(&ids[start..]).into_iter().scan(0, |run, tier| {
                *run = if tier.is_some() { *run + 1 } else { 0 };
                Some(*run)
            });
            runs.any(|run| run >= window.min(ids.len()))
        };
        if ids.is_empty() || is_whole_from(last_start) {
            return;
        }
        // Most often the same prompt was stored, and sometimes a chain has no holes after all.
        let (mut starts, mut from) = (vec![0, last_start], last_start);
        starts.dedup();
        loop {
            let discover = |at: usize| self.discover(remote, &ids[starts[at]..], trusts_absence);
            sync::side_by_side(starts.len(), discover);
            if from == furthest || is_whole_from(from) || !remote.tier.link.is_up() {
                return;
            }
            let next = from.saturating_sub(PROBES_AT_ONCE).max(furthest);
            // A walk from a key that is present goes where one from the next key does.
            let tiers = self.locate(&ids[next..from]);
            starts = (next..from).filter(|&at| tiers[at - next].is_none()).collect();
            from = next;
        }
    }
}
