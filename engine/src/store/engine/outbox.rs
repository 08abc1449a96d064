//! Records on their way to a drive. They can be read meanwhile.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use hashbrown::HashMap;

use super::Engine;
use super::losses::Losses;
use crate::catalog::Entry;
use crate::io::{Allowance, Permit};
use crate::record::identity::Id;
use crate::sync::{Mutex, RwLock};
use crate::tier::Run;
use crate::tier::disk::Drive;
use crate::tier::{Counter, Tier};
use crate::{Error, Result};

const BUSY_BYTES: usize = 40 << 20;
const MAX_BACKLOG_RUNS: usize = 1 << 16;

pub struct Outbox {
    allowance: Arc<Allowance>,
    limit_bytes: usize,
    records: RwLock<HashMap<Id, Unwritten>>,
    /// Runs that are in DRAM alone, because their caller could not wait for the disk.
    backlog: Mutex<VecDeque<Vec<Id>>>,
    /// Held while a run is on its way from the backlog, so that a flush does not miss it.
    draining: Mutex<()>,
    pub losses: Losses<Error>,
    turn: AtomicUsize,
    retries: Counter,
    /// Blocks that never reached a drive.
    pub dropped: Counter,
}

struct Unwritten {
    run: Arc<Run>,
    at: usize,
    /// Whether a later put has taken it for stored, so that a flush must hear of its loss.
    is_relied_on: AtomicBool,
}

/// Told whether a run reached a drive. Without one, a failure waits for the next flush.
pub type Receipt = Option<Box<dyn FnOnce(Result<()>) + Send>>;

impl Outbox {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            allowance: Allowance::new(limit_bytes),
            limit_bytes,
            records: RwLock::default(),
            backlog: Mutex::default(),
            draining: Mutex::default(),
            losses: Losses::default(),
            turn: AtomicUsize::new(0),
            retries: Counter::default(),
            dropped: Counter::default(),
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.allowance.held_bytes()
    }

    /// Calls `found` with the index of each of `ids` that is here.
    pub fn mark(&self, ids: &[Id], found: impl FnMut(usize)) {
        let records = self.records.read();
        if !records.is_empty() {
            (0..ids.len()).filter(|&index| records.contains_key(&ids[index])).for_each(found);
        }
    }

    /// As `mark`, for a put that will then not store them itself.
    pub fn rely_on(&self, ids: &[Id], mut found: impl FnMut(usize)) {
        let records = self.records.read();
        for (index, record) in
            ids.iter().enumerate().filter_map(|(index, id)| Some((index, records.get(id)?)))
        {
            record.is_relied_on.store(true, Ordering::Relaxed);
            found(index);
        }
    }

    pub fn get(&self, id: Id) -> Option<(Arc<Run>, Entry)> {
        self.records.read().get(&id).map(|found| (found.run.clone(), found.run.entries[found.at]))
    }
}

impl Engine {
    /// Notes values that DRAM holds and no drive does.
    pub fn defer(&self, ids: Vec<Id>) {
        let mut backlog = self.outbox.backlog.lock();
        if backlog.len() < MAX_BACKLOG_RUNS { backlog.push_back(ids) } else { self.lose(ids.len()) }
    }

    fn lose(&self, blocks: usize) {
        if blocks > 0 {
            self.outbox.dropped.add(blocks);
            let why = std::io::Error::other("blocks left DRAM before the disk could take them");
            self.outbox.losses.add(Error::io("keep up in", &self.home)(why));
        }
    }

    /// Queues a run for a drive, waiting at most `patience` for room. False if there was none.
    pub fn send(self: &Arc<Self>, run: Arc<Run>, patience: Duration, receipt: Receipt) -> bool {
        let outbox = &self.outbox;
        // Whoever can wait queues only enough to keep the drives busy, in buffers that stay warm.
        let limit_bytes =
            if patience.is_zero() { usize::MAX } else { BUSY_BYTES * self.drives.len() };
        let permit = outbox.allowance.take_within(limit_bytes, run.buffer.len(), patience);
        let Some(permit) = permit else { return false };
        let mut records = outbox.records.write();
        for (at, entry) in run.entries.iter().enumerate() {
            records.entry(entry.id).or_insert_with(|| Unwritten {
                run: run.clone(),
                at,
                is_relied_on: false.into(),
            });
        }
        // Queued before any put can rely on it, or that put's flush could get ahead of it.
        self.write(run, permit, receipt, self.drives.len());
        drop(records);
        true
    }

    /// The drives take turns, so that a prefix is read from all at once. One that has failed, or
    /// that has its share waiting already and may be hung, is passed over.
    fn next_drive(&self) -> usize {
        let turn = || self.outbox.turn.fetch_add(1, Ordering::Relaxed) % self.drives.len();
        let share_bytes = BUSY_BYTES.min(self.outbox.limit_bytes / self.drives.len());
        let burden = |&at: &usize| (self.drives[at].is_resting(), self.drives[at].queued_bytes());
        let is_ready = |at: &usize| burden(at) < (false, share_bytes);
        let ready = self.drives.iter().map(|_| turn()).find(is_ready);
        ready.or_else(|| (0..self.drives.len()).min_by_key(burden)).expect("there is a drive")
    }

    fn write(self: &Arc<Self>, run: Arc<Run>, permit: Permit, receipt: Receipt, attempts: usize) {
        let (engine, at) = (self.clone(), self.next_drive());
        let sent = run.clone();
        let written = move |outcome: std::io::Result<()>| {
            let (drive, outbox) = (&engine.drives[at], &engine.outbox);
            let outcome = outcome.map_err(Error::io("write to", drive.volume.directory().path()));
            if let Err(error) = &outcome {
                drive.volume.counters().failed(error);
                drive.rest();
                if attempts > 1 {
                    engine.write(run, permit, receipt, attempts - 1);
                    return outbox.retries.add(1);
                }
                outbox.dropped.add(run.entries.len());
            }
            let (mut records, mut is_awaited) = (outbox.records.write(), receipt.is_none());
            for entry in &run.entries {
                if records.get(&entry.id).is_some_and(|found| Arc::ptr_eq(&found.run, &run)) {
                    is_awaited |= records
                        .remove(&entry.id)
                        .is_some_and(|found| found.is_relied_on.into_inner());
                }
            }
            drop((records, run, permit));
            if let (Err(error), true) = (&outcome, is_awaited) {
                outbox.losses.add(error.clone());
            }
            receipt.into_iter().zip([outcome]).for_each(|(receipt, outcome)| receipt(outcome));
        };
        self.drives[at].write(sent, Box::new(written));
    }

    /// Sends the oldest run of the backlog. False if there was none.
    pub fn drain_one(self: &Arc<Self>) -> Result<bool> {
        let timeout = || Error::Timeout(self.write_patience);
        let _draining =
            self.outbox.draining.try_lock_for(self.write_patience).ok_or_else(timeout)?;
        let Some(deferred) = self.outbox.backlog.lock().pop_front() else { return Ok(false) };
        self.outbox.rely_on(&deferred, drop);
        let ids = self.unwritten(&deferred);
        self.rely_on(&deferred);
        let run = self.copy_from_dram(&ids);
        if run.as_ref().map_or(0, |run| run.entries.len()) < ids.len() {
            self.lose(self.locate(&ids).iter().filter(|tier| tier.is_none()).count());
        }
        if run.is_some_and(|run| !self.send(Arc::new(run), self.write_patience, None)) {
            self.outbox.backlog.lock().push_front(ids);
            return Err(timeout());
        }
        Ok(true)
    }

    /// Waits until all that was put is durable, and reports any write that was lost.
    pub fn flush(self: &Arc<Self>) -> Result<()> {
        let mark = self.outbox.losses.begin_flush();
        self.write_out()?;
        self.outbox.losses.end_flush(mark)
    }

    /// Waits until all that was put is durable or lost, and leaves the losses for a flush to report.
    pub fn write_out(self: &Arc<Self>) -> Result<()> {
        let backlog_runs = self.outbox.backlog.lock().len();
        for _ in 0..=backlog_runs {
            self.drain_one()?;
        }
        loop {
            let (retries, mut has_failed) = (self.outbox.retries.get(), false);
            let flushes: Vec<_> = self.drives.iter().map(Drive::flush).collect();
            for (drive, outcome) in self.drives.iter().zip(flushes) {
                let progress = || drive.volume.counters().written_bytes.get();
                let outcome = loop {
                    let before = progress();
                    match outcome.recv_timeout(self.write_patience) {
                        Ok(outcome) => break outcome,
                        Err(_) if progress() > before => {}
                        Err(_) => return Err(Error::Timeout(self.write_patience)),
                    }
                };
                if let Err(cause) = outcome {
                    self.outbox
                        .losses
                        .add(Error::io("flush", drive.volume.directory().path())(cause));
                    has_failed = true;
                }
            }
            // A run that moved to another drive may have arrived there after its flush.
            if self.outbox.retries.get() == retries || has_failed {
                return Ok(());
            }
        }
    }
}
