//! Chooses what to evict so that a tier keeps to its budget.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Catalog, Entry};
use crate::policy::{self, Order, Rank};
use crate::record::identity::{Id, Tag};

/// One scan of the catalog finds this share of it, so an eviction costs a constant amount.
const SHARE_PER_SCAN: usize = 32;
const LEAST_PER_SCAN: usize = 64;
/// Above every rank that the policy gives.
const HELD: Rank = 1 << 127;

/// How much a tier may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    pub bytes: u64,
    /// What each entry takes in the log.
    pub overhead_bytes: u64,
    pub entries: usize,
}

impl Limit {
    pub fn used_bytes(&self, catalog: &Catalog) -> u64 {
        catalog.gaps().used_bytes() + catalog.entries().len() as u64 * self.overhead_bytes
    }

    fn cost(&self, entry: &Entry) -> u64 {
        u64::from(entry.bytes) + self.overhead_bytes
    }
}

/// Every entry ranked up to the watermark, and some that have since moved. Keeping all entries in
/// order would cost more memory than the entries do.
#[derive(Default)]
pub struct Candidates {
    heap: BinaryHeap<Reverse<(Rank, Id)>>,
    watermark: Rank,
    ranking: Ranking,
}

#[derive(Clone, Default)]
struct Ranking {
    order: Order,
    held: Vec<Tag>,
}

impl Ranking {
    fn key(&self, entry: &Entry) -> (Rank, Id) {
        let held = if self.held.contains(&entry.id.tag()) { HELD } else { 0 };
        (self.order.rank(entry.usage) | held, entry.id)
    }

    /// What `incoming` may displace ranks under this. A held value displaces any that is not.
    fn ceiling(&self, incoming: Option<&Entry>) -> Rank {
        incoming.map_or(Rank::MAX, |entry| self.key(entry).0.min(HELD))
    }
}

/// How to make room for some values.
pub struct Plan {
    pub victims: Vec<Entry>,
    /// How many leading values are admitted.
    pub admitted: usize,
    /// Whether values that are claimed but not yet listed might make a better plan: these may be
    /// deeper blocks of the same chain, which must go before those that lead to them.
    pub is_hasty: bool,
}

impl Candidates {
    pub fn reorder(&mut self, order: Order) {
        if self.ranking.order != order {
            self.ranking.order = order;
            self.forget();
        }
    }

    fn forget(&mut self) {
        (self.heap, self.watermark) = Default::default();
    }

    /// Takes note of an entry's new rank, in a catalog of `entries`.
    pub fn offer(&mut self, entry: &Entry, entries: usize) {
        let key = self.ranking.key(entry);
        if key.0 > self.watermark {
            return;
        }
        self.heap.push(Reverse(key));
        // A process that has stopped evicting need not keep track.
        if self.heap.len() > 4 * scan_count(entries) {
            self.forget();
        }
    }
}

fn scan_count(entries: usize) -> usize {
    LEAST_PER_SCAN.max(entries / SHARE_PER_SCAN)
}

impl Catalog {
    /// Names the namespaces that give way to no new value, and go last when a budget shrinks.
    pub fn hold(&self, held: &[Tag]) {
        let mut candidates = self.candidates.lock();
        if candidates.ranking.held != held {
            candidates.ranking.held = held.into();
            candidates.forget();
        }
    }

    /// The order in which the tier evicts at present.
    pub fn order(&self) -> Order {
        self.duel.order()
    }

    /// Plans room for `incoming` and for `extra_bytes`. No value displaces one that is worth more,
    /// so the tail of a chain that is too long for the tier is refused, and its head stays.
    pub fn make_room(&self, limit: Limit, incoming: &[Entry], extra_bytes: u64) -> Plan {
        let mut chosen = Vec::new();
        let mut bytes = limit.used_bytes(self) + extra_bytes;
        let mut count = self.entries().len();
        for (admitted, entry) in incoming.iter().enumerate() {
            let needed = chosen.len();
            (bytes, count) = (bytes + limit.cost(entry), count + 1);
            while bytes > limit.bytes || count > limit.entries {
                let Some(victim) = self.next_victim(Some(entry), chosen.last()) else {
                    self.spare(&chosen.split_off(needed));
                    return Plan { victims: chosen, admitted, is_hasty: true };
                };
                (bytes, count) = (bytes.saturating_sub(limit.cost(&victim)), count - 1);
                chosen.push(victim);
            }
        }
        let tick = |entry: &Entry| entry.usage.tick;
        let is_hasty = chosen.last().is_some_and(|last| tick(last) == tick(&incoming[0]));
        Plan { victims: chosen, admitted: incoming.len(), is_hasty }
    }

    /// Chooses victims until the tier is within `limit`.
    pub fn excess(&self, limit: Limit) -> Vec<Entry> {
        let (mut chosen, mut bytes) = (Vec::new(), limit.used_bytes(self));
        while bytes > limit.bytes
            && let Some(victim) = self.next_victim(None, chosen.last())
        {
            bytes = bytes.saturating_sub(limit.cost(&victim));
            chosen.push(victim);
        }
        chosen
    }

    /// The lowest entry above `last`, if it is worth less than `incoming`. Evict it, or spare it.
    pub fn next_victim(&self, incoming: Option<&Entry>, last: Option<&Entry>) -> Option<Entry> {
        let mut candidates = self.candidates.lock();
        let ranking = candidates.ranking.clone();
        let key = |entry: &Entry| ranking.key(entry);
        let (floor, ceiling) = (last.map(key), ranking.ceiling(incoming));
        loop {
            if candidates.heap.is_empty() {
                let ranked = self.entries().iter().map(key).filter(|&key| Some(key) > floor);
                let lowest = policy::lowest(ranked, scan_count(self.entries().len()));
                candidates.watermark = lowest.peek()?.0;
                candidates.heap = lowest.into_iter().map(Reverse).collect();
            }
            let Reverse(candidate @ (rank, id)) = *candidates.heap.peek()?;
            let entry =
                self.get(id).filter(|entry| key(entry) == candidate && Some(candidate) > floor);
            if entry.is_some() && rank >= ceiling {
                return None;
            }
            candidates.heap.pop();
            if entry.is_some() {
                return entry.copied();
            }
        }
    }

    /// Puts back victims that were not evicted after all.
    pub fn spare(&self, victims: &[Entry]) {
        let mut candidates = self.candidates.lock();
        victims.iter().for_each(|victim| candidates.offer(victim, self.entries().len()));
    }
}
