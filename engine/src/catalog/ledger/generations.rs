//! Keeps a log short.
//!
//! A log is a series of generations. Each starts with a snapshot and ends at its first seal. Any
//! process that finds a seal with no successor can write one, so none depends on another's life.

use std::io::{Error, Result};
use std::sync::Arc;
use std::time::Duration;

use super::follower::Follower;
use super::lag::LongWork;
use super::{Ledger, MAX_ATTEMPTS, QUICK_SNAPSHOT_EVENTS};
use crate::catalog::{Catalog, EVENT_BYTES, Event, Generation};
use crate::sync::{self, Instant, RwLock};

/// How long a writer leaves the next generation to the process that sealed the last.
const SUCCESSION_PATIENCE: Duration = Duration::from_millis(250);

impl Ledger {
    /// Starts a new generation if the last is too long, or was sealed by a process that then died.
    pub fn shorten_if_due(&self) -> Result<()> {
        self.settle()?;
        let is_due =
            self.follower.lock().as_ref().is_some_and(|follower| self.is_overgrown(follower));
        if is_due { self.shorten() } else { Ok(()) }
    }

    pub(super) fn is_overgrown(&self, follower: &Follower) -> bool {
        follower.seen_bytes > (2 * self.view().snapshot_events() + self.slack_events) * EVENT_BYTES
    }

    /// Replaces the log with a snapshot now.
    pub fn shorten(&self) -> Result<()> {
        let (generation, _) = self.open_generation()?;
        self.seal(&*generation, &mut self.follower.lock())
    }

    pub(super) fn seal(
        &self,
        generation: &dyn Generation,
        follower: &mut Option<Follower>,
    ) -> Result<()> {
        generation.append(&Event::Seal.encode(generation.number()))?;
        self.succeed(follower)
    }

    /// The generation to append to, and a cursor at its present end.
    pub(super) fn open_generation(&self) -> Result<(Arc<dyn Generation>, u64)> {
        let deadline = Instant::now() + SUCCESSION_PATIENCE;
        let mut attempts = 0;
        while attempts < MAX_ATTEMPTS {
            let mut guard = self.follower.lock();
            if let (true, Some(follower)) = (self.advance(&mut guard)?, &*guard) {
                return Ok((follower.generation.clone(), follower.cursor));
            }
            if guard.as_ref().is_none_or(|last| !last.is_sealed) || Instant::now() > deadline {
                self.succeed(&mut guard)?;
                attempts += 1;
            } else {
                drop(guard);
                sync::sleep(Duration::from_micros(200));
            }
        }
        Err(Error::other("the index cannot be continued"))
    }

    /// Starts the next generation, if the last has ended and has no successor.
    fn succeed(&self, follower: &mut Option<Follower>) -> Result<()> {
        if self.advance(follower)? {
            return Ok(());
        }
        // Those who read it before it was damaged must learn that it has ended. Reading our seal
        // may lead on to a later generation that is damaged too.
        let mut sealed = None;
        while let Some(Follower { generation, is_sealed: false, .. }) = follower
            && sealed.replace(generation.number()) != Some(generation.number())
        {
            generation.append(&Event::Seal.encode(generation.number()))?;
            if self.advance(follower)? {
                return Ok(());
            }
        }
        let number = follower.as_ref().map_or(1, |last| last.generation.number() + 1);
        let _long_work = self.lag.long_work();
        let catalog = self.view();
        let mut events = catalog.snapshot().map(|event| event.encode(number));
        self.log.publish(number, catalog.snapshot_events(), &mut events)?;
        drop(events);
        drop(catalog);
        self.advance(follower).map(drop)
    }

    /// Reads to the end of the newest generation. Returns whether that is open.
    pub(super) fn advance(&self, current: &mut Option<Follower>) -> Result<bool> {
        let mut long_work = None;
        for _ in 0..MAX_ATTEMPTS {
            if let Some(follower) = current
                && follower.follow(&self.catalog)?
            {
                return Ok(true);
            }
            let Some(newest) = self.log.newest()? else {
                if current.take().is_some() {
                    *self.catalog.write() = Catalog::new(self.empty.clone());
                }
                return Ok(false);
            };
            let ended = current.as_ref().filter(|last| last.has_ended());
            let after =
                ended.and_then(|last| newest.number().checked_sub(last.generation.number()));
            if after == Some(0) {
                return Ok(false);
            }
            *current = Some(self.join(newest, after == Some(1), &mut long_work)?);
        }
        Ok(false)
    }

    /// Moves to `generation`. If it follows the one just read, its snapshot is usually not needed.
    fn join<'a>(
        &'a self,
        generation: Arc<dyn Generation>,
        is_next: bool,
        long_work: &mut Option<LongWork<'a>>,
    ) -> Result<Follower> {
        let mut follower = Follower::new(generation);
        let mut fresh = Catalog::new(self.empty.clone());
        if let Some(Event::Base { events, digest }) = follower.base()? {
            if events >= QUICK_SNAPSHOT_EVENTS as u64 {
                long_work.get_or_insert_with(|| self.lag.long_work());
            }
            let mut catalog = self.catalog.write();
            if is_next && digest == catalog.digest && events + 1 == catalog.snapshot_events() as u64
            {
                follower.skip_bytes = catalog.snapshot_events() * EVENT_BYTES;
                catalog.live = true;
                return Ok(follower);
            }
            drop(catalog);
            // A generation is replaced once it has two events for each entry.
            let logged = follower.generation.size_bytes().unwrap_or(0) / EVENT_BYTES as u64;
            let least = logged.saturating_sub(self.slack_events as u64) / 2;
            fresh.table.reserve(events.max(least).min(1 << 24) as usize);
        }
        // Built aside, since space is freed by what the catalog says: it must never be partial.
        let fresh = RwLock::new(fresh);
        follower.follow(&fresh)?;
        let (mut fresh, mut catalog) = (fresh.into_inner(), self.catalog.write());
        fresh.succeed(&mut catalog);
        let stale = std::mem::replace(&mut *catalog, fresh);
        // Freeing a large one takes a while, which lookups need not wait for.
        drop((catalog, stale));
        Ok(follower)
    }
}
