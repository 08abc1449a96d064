//! Tiers that keep records in one fixed range of memory.
//!
//! Readers pin nothing. A record may be evicted and overwritten while it is read, which its
//! checksums then show.

mod dram;
mod hbm;
mod log;
pub mod pool;

use std::io::{Error, Result};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use dram::Dram;
pub use hbm::Hbm;
use log::MemoryLog;

use super::{Counters, Tier, TierKind, slack_events, total_bytes};
use crate::catalog::{BATCH_EVENTS, Claim, EVENT_BYTES, Entry, Event, Ledger, Limit, Plan};
use crate::codec::FRAME_ALIGN;
use crate::io::gaps::Gaps;
use crate::io::{Mapping, System};
use crate::sync::{self, Instant, Mutex};

/// Two generations, each up to twice its snapshot.
const OVERHEAD_BYTES: u64 = 4 * EVENT_BYTES as u64;
/// The least that a value takes: a head, a frame and its share of the log.
const LEAST_BYTES: u64 = 3 * FRAME_ALIGN as u64 + OVERHEAD_BYTES;
const MAX_ENTRIES: u64 = 1 << 23;
/// A claim this old belongs to a process that was killed or stopped.
const CLAIM_LIFE_MS: u64 = 10_000;
/// How long a writer waits for other writers' claims to become entries that it can evict.
const CLAIM_PATIENCE: Duration = Duration::from_millis(200);
const CLAIM_POLL: Duration = Duration::from_micros(100);

/// Where a record lies in a buffer, and where it goes in a tier.
pub struct Placed {
    from: Range<usize>,
    address: u64,
}

/// The memory under a tier.
pub trait Medium: Send + Sync {
    const KIND: TierKind;
    /// Copies records from `buffer` to their addresses, which follow one another.
    fn write(&self, buffer: &[u8], records: &[Placed]) -> crate::Result<()>;
    /// Makes a range unreadable for good.
    fn wipe(&self, range: Range<u64>);
}

/// A catalog, a budget and a policy over a [`Medium`].
pub struct MemoryTier<M> {
    medium: M,
    ledger: Arc<Ledger>,
    budget_bytes: u64,
    /// Held from choosing a range to claiming it, so that our own threads do not pick the same.
    claiming: Mutex<()>,
    counters: Counters,
    system: Arc<dyn System>,
}

fn limit(budget_bytes: u64) -> Limit {
    let entries = (budget_bytes / LEAST_BYTES).min(MAX_ENTRIES) as usize;
    Limit { bytes: budget_bytes, overhead_bytes: OVERHEAD_BYTES, entries }
}

/// The slots of a generation. Only those in use take memory, so there are plenty.
fn log_slots(budget_bytes: u64) -> usize {
    let needed = 5 * limit(budget_bytes).entries + 2 * slack_events(budget_bytes);
    (needed + 64 * BATCH_EVENTS).next_multiple_of(8)
}

impl<M: Medium> MemoryTier<M> {
    /// Opens the tier whose log is at `log_offset` in `mapping`.
    fn over(
        medium: M,
        (mapping, log_offset): (Arc<Mapping>, usize),
        budget_bytes: u64,
        system: Arc<dyn System>,
    ) -> Result<Self> {
        let log = Box::new(MemoryLog::new(mapping, log_offset, log_slots(budget_bytes)));
        let empty = Gaps::searchable(budget_bytes);
        let ledger = Ledger::open(log, empty, slack_events(budget_bytes))?;
        // Until the log has begun, each lookup would ask another thread for it.
        let _ = ledger.settle();
        let (claiming, counters) = Default::default();
        Ok(Self { medium, ledger, budget_bytes, claiming, counters, system })
    }

    /// Copies in records that lie at their entries' addresses in `buffer`, and returns how many
    /// leading ones the tier then holds.
    pub fn insert(&self, entries: &[Entry], buffer: &[u8]) -> usize {
        let mut done = 0;
        while done < entries.len() {
            let catalog = self.ledger.view();
            let is_held = |entry: &&Entry| catalog.get(entry.id).is_some();
            done += entries[done..].iter().take_while(is_held).count();
            let absent =
                entries[done..].iter().take(BATCH_EVENTS).take_while(|entry| !is_held(entry));
            let rest = &entries[done..done + absent.count()];
            drop(catalog);
            match self.insert_some(rest, buffer) {
                Ok(0) => break,
                Ok(count) => done += count,
                Err(error) => {
                    self.counters
                        .failed(&format_args!("cannot store in {}: {error}", M::KIND.name()));
                    break;
                }
            }
        }
        done
    }

    fn insert_some(&self, entries: &[Entry], buffer: &[u8]) -> Result<usize> {
        let Some((claim, count)) = self.claim(entries)? else { return Ok(0) };
        let (mut address, mut copies, mut puts) = (claim.address, vec![], vec![]);
        for entry in &entries[..count] {
            copies
                .push(Placed { from: entry.address as usize..entry.range().end as usize, address });
            puts.push(Event::Put { entry: Entry { address, ..*entry }, token: claim.token });
            address += u64::from(entry.bytes);
        }
        if let Err(error) = self.medium.write(buffer, &copies) {
            self.ledger.commit(&[claim.released()])?;
            return Err(Error::other(error));
        }
        self.ledger.commit(&puts)?;
        self.counters.wrote(&entries[..count]);
        Ok(count)
    }

    /// Claims one range for some leading `entries`, evicting what is worth less than they are.
    fn claim(&self, entries: &[Entry]) -> Result<Option<(Claim, usize)>> {
        let deadline = Instant::now() + CLAIM_PATIENCE;
        let limit = limit(self.budget_bytes);
        if entries.first().is_none_or(|first| u64::from(first.bytes) + OVERHEAD_BYTES > limit.bytes)
        {
            return Ok(None);
        }
        let mut awaited = None;
        loop {
            let claiming = self.claiming.lock();
            self.ledger.catch_up()?;
            let Plan { victims, admitted, is_hasty } =
                self.ledger.view().make_room(limit, entries, 0);
            // Only those that came first, or busy writers would keep a refusal waiting.
            let awaited = awaited.get_or_insert_with(|| self.young_claims());
            awaited.retain(|&token| self.ledger.view().has_claim(token));
            let may_wait = !awaited.is_empty() && Instant::now() < deadline;
            if is_hasty && may_wait {
                self.ledger.view().spare(&victims);
                drop(claiming);
                sync::sleep(CLAIM_POLL);
                continue;
            }
            self.evict(&victims)?;
            let mut fit = self.fit(&entries[..admitted]);
            // There are enough free bytes, but not side by side.
            while fit.is_none() && admitted > 0 {
                let next = self.ledger.view().next_victim(entries.first(), None);
                let Some(victim) = next else { break };
                self.evict(&[victim])?;
                fit = self.fit(&entries[..admitted]);
            }
            if let Some((claim, _)) = fit {
                self.ledger.commit(&[Event::Claim(claim)])?;
                if self.ledger.view().has_claim(claim.token) {
                    return Ok(fit);
                }
                continue;
            }
            drop(claiming);
            if !may_wait {
                return Ok(None);
            }
            sync::sleep(CLAIM_POLL);
        }
    }

    /// The claims that are about to become entries.
    fn young_claims(&self) -> Vec<u64> {
        let (now_ms, young_ms) = (self.system.now_ms(), CLAIM_PATIENCE.as_millis() as u64);
        let catalog = self.ledger.view();
        catalog
            .claims()
            .filter(|claim| claim.born_ms.abs_diff(now_ms) < young_ms)
            .map(|claim| claim.token)
            .collect()
    }

    /// A claim on the smallest gap that holds all of `entries`, or on the largest that holds some.
    fn fit(&self, entries: &[Entry]) -> Option<(Claim, usize)> {
        let catalog = self.ledger.view();
        let gaps = catalog.gaps();
        let gap = gaps.best_fit(total_bytes(entries) as u64).or_else(|| gaps.largest())?;
        let ends = entries.iter().scan(gap.start, |end, entry| {
            *end += u64::from(entry.bytes);
            Some(*end)
        });
        let (last, end) = ends.take_while(|&end| end <= gap.end).enumerate().last()?;
        Some((self.new_claim(gap.start..end), last + 1))
    }

    fn new_claim(&self, range: Range<u64>) -> Claim {
        let (token, born_ms) = (self.system.random(), self.system.now_ms());
        Claim { token, address: range.start, bytes: range.end - range.start, born_ms }
    }

    fn evict(&self, entries: &[Entry]) -> Result<()> {
        self.counters.evictions.add(entries.len());
        self.ledger.commit_all(&entries.iter().map(Entry::dropped).collect::<Vec<_>>())
    }
}

impl<M: Medium> Tier for MemoryTier<M> {
    fn kind(&self) -> TierKind {
        M::KIND
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn budget_bytes(&self) -> u64 {
        self.budget_bytes
    }

    fn used_bytes(&self) -> u64 {
        limit(self.budget_bytes).used_bytes(&self.ledger.view())
    }

    /// If a claim's writer was only stopped, its late copy costs misses.
    fn collect(&self) -> Result<()> {
        let now_ms = self.system.now_ms();
        let old = |claim: &&Claim| claim.born_ms.abs_diff(now_ms) > CLAIM_LIFE_MS;
        let releases: Vec<_> =
            self.ledger.view().claims().filter(old).map(Claim::released).collect();
        self.ledger.commit_all(&releases)
    }

    /// Each range is claimed as it is dropped, so that no new record is wiped with it.
    fn erase(&self, entries: &[Entry]) -> Result<()> {
        for entries in entries.chunks(BATCH_EVENTS / 2) {
            let claims: Vec<_> =
                entries.iter().map(|entry| self.new_claim(entry.range())).collect();
            let drops = entries.iter().map(Entry::dropped);
            let events: Vec<_> = drops.chain(claims.iter().copied().map(Event::Claim)).collect();
            self.ledger.commit(&events)?;
            for claim in claims.iter().filter(|claim| self.ledger.view().has_claim(claim.token)) {
                self.medium.wipe(claim.range());
            }
            self.ledger.commit(&claims.iter().map(Claim::released).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}
