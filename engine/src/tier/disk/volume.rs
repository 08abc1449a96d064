//! The contents of one directory, and its budget.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::holds::Holds;
use super::journal::Journal;
use super::segments::{self, Segments};
use crate::catalog::{EVENT_BYTES, Entry, Event, Ledger, Limit};
use crate::io::gaps::Gaps;
use crate::io::{Directory, File, PAGE_BYTES, System};
use crate::record::identity::Id;
use crate::sync::{Instant, Mutex};
use crate::tier::{Counters, Tier, TierKind, slack_events};

/// A generation up to twice its snapshot, and the next snapshot beside it.
const OVERHEAD_BYTES: u64 = 3 * EVENT_BYTES as u64;
/// The directory, the small files, and the file system's own maps of the large ones.
const SMALL_FILES_BYTES: u64 = 64 << 10;

pub struct Volume {
    pub(super) directory: Arc<dyn Directory>,
    pub(super) segments: Segments,
    pub(super) system: Arc<dyn System>,
    ledger: Arc<Ledger>,
    named_budget_bytes: Option<u64>,
    /// The budget as of the last look at the file system, if none is named.
    found_budget_bytes: AtomicU64,
    counters: Counters,
    holds: Holds,
    /// When the reader last got anywhere, while it has work.
    pub(super) reading_since: Mutex<Option<Instant>>,
    /// The segments that hold what was put since the last sync, whoever wrote them.
    unsynced: Mutex<BTreeSet<u32>>,
}

/// What a budget leaves for records and their share of the log.
fn usable_bytes(budget: u64) -> u64 {
    let log_bytes = (slack_events(budget) * EVENT_BYTES) as u64;
    budget.saturating_sub(log_bytes + budget / 1024 + SMALL_FILES_BYTES.min(budget / 16))
}

impl Volume {
    pub fn open(
        directory: Arc<dyn Directory>,
        budget_bytes: Option<u64>,
        system: Arc<dyn System>,
    ) -> Result<Self> {
        let slack = slack_events(budget_bytes.unwrap_or(u64::MAX));
        let empty = Gaps::endless(PAGE_BYTES as u64);
        let volume = Self {
            ledger: Ledger::open(Box::new(Journal(directory.clone())), empty, slack)?,
            segments: Segments::new(directory.clone()),
            named_budget_bytes: budget_bytes,
            found_budget_bytes: 0.into(),
            counters: Counters::default(),
            holds: Holds::default(),
            reading_since: Mutex::default(),
            unsynced: Mutex::default(),
            directory,
            system,
        };
        volume.measure_budget();
        Ok(volume)
    }

    /// The file that holds `address`, and the offset in it.
    pub fn file_at(&self, address: u64) -> Result<(Arc<dyn File>, u64)> {
        let (segment, offset) = segments::split(address);
        Ok((self.segments.get(segment)?, offset))
    }

    pub fn directory(&self) -> &Arc<dyn Directory> {
        &self.directory
    }

    /// Takes the budget that was named last, unless this opener names one or the store outgrew it.
    pub fn inherit_budget(&mut self) {
        let last = self.ledger.view().budget_bytes();
        let last = last.filter(|&bytes| bytes >= self.used_bytes());
        self.named_budget_bytes = self.named_budget_bytes.or(last);
    }

    /// Leaves a named budget for the openers that name none.
    pub fn record_budget(&self) -> Result<()> {
        let bytes = self.named_budget_bytes;
        let changed = bytes.is_some() && self.ledger.view().budget_bytes() != bytes;
        if changed { self.ledger.commit(&[Event::Budget { bytes }]) } else { Ok(()) }
    }

    pub fn named_budget_bytes(&self) -> Option<u64> {
        self.named_budget_bytes
    }

    fn measure_budget(&self) {
        if self.named_budget_bytes.is_none() {
            let used = self.used_bytes();
            // A file system that does not answer gives no reason to evict.
            if let Ok(room) = self.directory.room() {
                let bytes = used.saturating_add_signed(room.spare_bytes());
                self.found_budget_bytes.store(bytes, Ordering::Relaxed);
            } else {
                self.found_budget_bytes.fetch_max(used + SMALL_FILES_BYTES, Ordering::Relaxed);
            }
        }
    }

    /// What the records and their share of the log may take. It may ask the file system.
    pub fn limit(&self) -> Limit {
        self.measure_budget();
        let mut bytes = usable_bytes(self.budget_bytes());
        let last_named = self.ledger.view().budget_bytes();
        // The default stops growth, but evicts nothing that a named budget keeps.
        if let (None, Some(named)) = (self.named_budget_bytes, last_named) {
            bytes = bytes.max(usable_bytes(named).min(self.used_bytes()));
        }
        Limit { bytes, overhead_bytes: OVERHEAD_BYTES, entries: u32::MAX as usize }
    }

    /// Tells the catalog which namespaces are held, if `incoming_bytes` may evict anything.
    pub(super) fn heed_holds(&self, limit: Limit, incoming_bytes: u64) {
        if limit.used_bytes(&self.ledger.view()) + incoming_bytes > limit.bytes {
            let held = self.holds.current(&*self.directory);
            self.ledger.view().hold(&held);
        }
    }

    /// Whether its reads have got nowhere for `patience`, so that more would only wait as long.
    pub fn is_stuck(&self, patience: Duration) -> bool {
        self.reading_since.lock().is_some_and(|since| since.elapsed() >= patience)
    }

    /// Has the next sync cover those of `ids` that are listed. Call it after finding them stored,
    /// or one that is listed in between would be left out.
    pub fn rely_on(&self, ids: impl Iterator<Item = Id>) {
        let catalog = self.ledger.view();
        let mut unsynced = self.unsynced.lock();
        unsynced.extend(ids.filter_map(|id| Some(segments::split(catalog.get(id)?.address).0)));
    }

    /// Makes durable all that is relied on.
    pub(super) fn sync(&self) -> Result<()> {
        let unsynced = std::mem::take(&mut *self.unsynced.lock());
        if unsynced.is_empty() {
            return Ok(());
        }
        let sync = |&segment: &u32| match self.segments.get(segment) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            file => file?.sync(),
        };
        // Names come last: until its own sync, the log may move to a file whose name is new.
        let synced = (unsynced.iter().try_for_each(sync))
            .and_then(|()| self.ledger.sync())
            .and_then(|()| self.directory.sync());
        // A failed sync is tried again, but a drive that has vanished is reported once.
        if synced.as_ref().is_err_and(|error| error.kind() != ErrorKind::NotFound) {
            self.unsynced.lock().extend(unsynced);
        }
        synced
    }

    /// Evicts until the volume is within its budget.
    pub fn trim(&self) -> Result<()> {
        // Taken once: some file systems show freed space late, and would seem to need ever more.
        let limit = self.limit();
        loop {
            self.heed_holds(limit, 0);
            let excess = self.ledger.view().excess(limit);
            if excess.is_empty() {
                return Ok(());
            }
            self.evict(&excess)?;
        }
    }

    pub(super) fn evict(&self, entries: &[Entry]) -> Result<()> {
        self.erase(entries).inspect_err(|_| self.ledger.view().spare(entries))?;
        self.counters.evictions.add(entries.len());
        Ok(())
    }
}

impl Tier for Volume {
    fn kind(&self) -> TierKind {
        TierKind::Disk
    }

    fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn budget_bytes(&self) -> u64 {
        self.named_budget_bytes.unwrap_or_else(|| self.found_budget_bytes.load(Ordering::Relaxed))
    }

    fn used_bytes(&self) -> u64 {
        let catalog = self.ledger.view();
        catalog.gaps().used_bytes() + catalog.entries().len() as u64 * OVERHEAD_BYTES
    }

    fn progress(&self) -> u64 {
        self.ledger.commits() + self.segments.steps.get()
    }

    fn collect(&self) -> Result<()> {
        // On a full disk, it takes an eviction to make room for what a sweep logs.
        let swept = self.sweep();
        self.trim()?;
        swept.or_else(|_| self.sweep())
    }

    fn erase(&self, entries: &[Entry]) -> Result<()> {
        let mut entries = entries.to_vec();
        if !self.directory.abilities().hole_punching && !entries.is_empty() {
            // Only whole files can be freed, so the neighbours go too.
            let segment = |entry: &Entry| segments::split(entry.address).0;
            let doomed: BTreeSet<_> = entries.iter().map(segment).collect();
            let is_doomed = |entry: &Entry| doomed.contains(&segment(entry));
            entries = self.ledger.view().entries().iter().copied().filter(is_doomed).collect();
        }
        self.unlist(&entries)
    }

    fn unlist(&self, entries: &[Entry]) -> Result<()> {
        let drops: Vec<_> = entries.iter().map(Entry::dropped).collect();
        let ranges: Vec<_> = entries.iter().map(Entry::range).collect();
        match self.ledger.commit_all(&drops) {
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                    && self.directory.abilities().hole_punching =>
            {
                // The log needs room to say so. Meanwhile, an entry over a hole is only a miss.
                self.punch_listed(ranges.clone())?;
                self.ledger.commit_all(&drops)?;
            }
            committed => committed?,
        }
        self.free(ranges)
    }
}
