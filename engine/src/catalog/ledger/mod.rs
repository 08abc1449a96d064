//! Keeps a catalog in step with its tier's log.

mod follower;
mod generations;
mod lag;

use std::io::{Error, ErrorKind, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use self::follower::{Follower, precedes_seal};
use self::lag::{Lag, Patience};
use super::{Catalog, Event, Generation, Log, Purge, Standing};
use crate::io::gaps::Gaps;
use crate::record::identity::Id;
use crate::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

/// How long a lookup waits for another thread that is reading the log, or writing a snapshot.
const LOOKUP_PATIENCE: Duration = Duration::from_millis(5);
/// How long it waits for work that takes microseconds, unless the disk is hung.
const HELPER_PATIENCE: Duration = Duration::from_millis(250);
/// The most events of one commit, so that a generation in memory cannot overflow unnoticed.
pub const BATCH_EVENTS: usize = 4096;
/// A snapshot in memory of this many events takes about a millisecond.
const QUICK_SNAPSHOT_EVENTS: usize = 1 << 15;
const MAX_ATTEMPTS: usize = 64;

/// A tier's catalog, and the only way to change it.
pub struct Ledger {
    log: Box<dyn Log>,
    /// The address space with nothing in it.
    empty: Gaps,
    catalog: RwLock<Catalog>,
    follower: Mutex<Option<Follower>>,
    /// How far a generation may outgrow twice its snapshot.
    slack_events: usize,
    lag: Lag,
    commits: AtomicU64,
    this: Weak<Self>,
}

impl Ledger {
    /// Replays `log` into a catalog of the address space `empty`.
    pub fn open(log: Box<dyn Log>, empty: Gaps, slack_events: usize) -> Result<Arc<Self>> {
        let catalog = RwLock::new(Catalog::new(empty.clone()));
        let (follower, lag, commits) = Default::default();
        let ledger = Arc::new_cyclic(|this| Self {
            log,
            empty,
            catalog,
            follower,
            slack_events,
            lag,
            commits,
            this: this.clone(),
        });
        ledger.catch_up()?;
        Ok(ledger)
    }

    /// The catalog as of the last refresh. Hold it briefly, and never across I/O.
    pub fn view(&self) -> RwLockReadGuard<'_, Catalog> {
        self.catalog.read()
    }

    /// Takes in other processes' changes, if that can be done now. This thread waits for no disk,
    /// and reads no snapshot. Says whether the catalog has caught up.
    pub fn refresh(&self) -> bool {
        self.refresh_with(Patience { usual: HELPER_PATIENCE, behind_long_work: LOOKUP_PATIENCE })
    }

    /// As `refresh`, for a caller who can wait.
    pub fn refresh_within(&self, patience: Duration) -> bool {
        self.refresh_with(Patience { usual: patience, behind_long_work: patience })
    }

    /// Whether a refresh has given up, and is still unanswered.
    pub fn is_behind(&self) -> bool {
        self.lag.is_behind()
    }

    fn refresh_with(&self, patience: Patience) -> bool {
        self.glance().is_some() || {
            let this = self.this.clone();
            let help = move || _ = this.upgrade().map(|it| it.lag.answer(|| _ = it.catch_up()));
            self.lag.ask(patience, help)
        }
    }

    /// Our place at the end of an open generation, if a little reading from memory gets there.
    fn glance(&self) -> Option<MutexGuard<'_, Option<Follower>>> {
        let wait = || self.follower.try_lock_for(LOOKUP_PATIENCE);
        let mut guard =
            self.follower.try_lock().or_else(|| (!self.lag.is_behind()).then(wait).flatten())?;
        guard.as_mut()?.glance(&self.catalog).then_some(guard)
    }

    /// How many commits this process has made. It grows while long work is getting on.
    pub fn commits(&self) -> u64 {
        self.commits.load(Ordering::Relaxed)
    }

    /// Takes in all of other processes' changes.
    pub fn catch_up(&self) -> Result<()> {
        self.advance(&mut self.follower.lock()).map(drop)
    }

    /// Catches up, and fails unless the log can be written: only then is the catalog sure to be whole.
    pub fn settle(&self) -> Result<()> {
        self.open_generation().map(drop)
    }

    /// Logs `events`, and applies them after all that the log holds before them.
    pub fn commit(&self, events: &[Event]) -> Result<()> {
        let Some(&last) = events.last() else { return Ok(()) };
        let mut tried: Option<(Arc<dyn Generation>, u64)> = None;
        for _ in 0..MAX_ATTEMPTS {
            let (generation, cursor) = self.open_generation()?;
            // Puts that did count may since have been evicted: logged again, they would list bytes
            // that are gone. Damage can fake either sign that they counted, so it takes both.
            if let Some((ended, cursor)) = tried.replace((generation.clone(), cursor))
                && matches!(last, Event::Put { token, .. } if !self.view().has_claim(token))
                && precedes_seal(&*ended, cursor, last)
            {
                return Ok(());
            }
            let number = generation.number();
            let bytes: Vec<_> = events.iter().map(|event| event.encode(number)).collect();
            match generation.append(bytes.as_flattened()) {
                Err(error) if error.kind() == ErrorKind::FileTooLarge => {
                    self.seal(&*generation, &mut self.follower.lock())?;
                    continue;
                }
                appended => appended?,
            }
            let mut guard = self.follower.lock();
            let open = self.advance(&mut guard)?;
            // If the generation has ended meanwhile, the events may lie past its seal.
            let current = |follower: &&Follower| Arc::ptr_eq(&follower.generation, &generation);
            let Some(follower) = guard.as_ref().filter(current).filter(|_| open) else { continue };
            self.commits.fetch_add(1, Ordering::Relaxed);
            if self.is_overgrown(follower)
                && let Err(error) = self.seal(&*generation, &mut guard)
            {
                tracing::warn!("cannot shorten an index: {error}");
            }
            return Ok(());
        }
        Err(Error::other("the index is replaced faster than it can be written"))
    }

    /// Logs events that may be lost, for a caller that must not wait. It gives way to a change of
    /// generation, and leaves a large snapshot to [`Ledger::shorten_if_due`].
    pub fn offer(&self, events: &[Event]) {
        for events in events.chunks(BATCH_EVENTS) {
            let Some(mut guard) = self.glance() else { return };
            let Some(follower) = &mut *guard else { return };
            let (generation, is_overgrown) =
                (follower.generation.clone(), self.is_overgrown(follower));
            let bytes: Vec<_> =
                events.iter().map(|event| event.encode(generation.number())).collect();
            let _ = generation.append(bytes.as_flattened());
            follower.glance(&self.catalog);
            if is_overgrown && self.view().snapshot_events() < QUICK_SNAPSHOT_EVENTS {
                let _ = self.seal(&*generation, &mut guard);
            }
        }
    }

    /// Commits any number of events that need not be applied together.
    pub fn commit_all(&self, events: &[Event]) -> Result<()> {
        events.chunks(BATCH_EVENTS).try_for_each(|events| self.commit(events))
    }

    /// Makes what was committed durable.
    pub fn sync(&self) -> Result<()> {
        self.open_generation()?.0.sync()
    }

    /// Raises the standing of `ids`, and says of each whether it had it already. This is a hint, so it
    /// does not wait behind a snapshot.
    pub fn raise(&self, ids: impl Iterator<Item = Id>, standing: Standing) -> Vec<bool> {
        let Some(mut catalog) = self.catalog.try_write_for(LOOKUP_PATIENCE) else { return vec![] };
        ids.map(|id| catalog.table.raise(id, standing) >= Some(standing)).collect()
    }

    /// The purges that were logged since the last call.
    pub fn take_purges(&self) -> Vec<Purge> {
        if self.view().purges.is_empty() {
            return Vec::new();
        }
        // Waiting behind a snapshot that a hung disk holds up would keep every lookup out.
        let catalog = self.catalog.try_write_for(LOOKUP_PATIENCE);
        catalog.map_or_else(Vec::new, |mut catalog| std::mem::take(&mut catalog.purges))
    }
}
