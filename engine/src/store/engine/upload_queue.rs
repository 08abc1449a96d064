//! The chains that wait to be uploaded. They hold ids only: the bytes stay in the local tiers.

use std::sync::Arc;
use std::time::Duration;

use super::losses::Losses;
use crate::io::Allowance;
use crate::record::identity::Id;
use crate::store::transfer::Progress;
use crate::sync::channel::Sender;
use crate::sync::{Condvar, Instant, Mutex};
use crate::tier::Counter;

const MAX_JOBS: usize = 8192;
const MAX_IDS: usize = 1 << 21;
/// A prompt is put in steps, so its chain waits this long for the next, to make one pack of them.
const QUIET: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);
/// Stores fail a request now and then, so a flush gives up only after several.
const FAILURES_PER_WAIT: u64 = 3;
/// A chain that the remote refuses this often is given up: the keys may not replace its pack.
const MAX_REFUSALS: u32 = 30;
/// The packs being uploaded at once.
const WINDOW_BYTES: usize = 128 << 20;

pub struct Job {
    pub ids: Arc<[Id]>,
    /// Chains that have been used again go first, and are given up last.
    reused: bool,
    /// Whether a flush must hear of it, if it is given up.
    was_put: bool,
    /// The puts that are still storing its values.
    puts: Vec<Arc<Progress>>,
    number: u64,
    pub refusals: u32,
    queued_at: Instant,
    extended_at: Instant,
}

pub struct Uploads {
    state: Mutex<State>,
    changed: Condvar,
    pub window: Arc<Allowance>,
    /// Told of each chain that is put, so that it outlives this process.
    pub spool: Mutex<Option<Sender<Arc<[Id]>>>>,
    /// Chains that were given up.
    pub dropped: Counter,
    /// Those of them that were put, and not only reused.
    pub losses: Losses<()>,
}

#[derive(Default)]
struct State {
    waiting: Vec<Job>,
    waiting_ids: usize,
    active: Vec<(u64, Arc<[Id]>)>,
    next_number: u64,
    /// Jobs under this number are awaited, and start at once.
    hurried: u64,
    failures: u64,
    failure: String,
    is_stopped: bool,
}

/// Why a wait for uploads ended early.
pub enum Unsent {
    Failed(String),
    Stalled,
}

fn starts_with(chain: &[Id], start: &[Id]) -> bool {
    chain.get(start.len() - 1) == start.last() && chain.starts_with(start)
}

impl Default for Uploads {
    fn default() -> Self {
        let (state, changed, spool, dropped, losses) = Default::default();
        Self { state, changed, window: Allowance::new(WINDOW_BYTES), spool, dropped, losses }
    }
}

impl State {
    fn take(&mut self, at: usize) -> Job {
        let job = self.waiting.swap_remove(at);
        self.waiting_ids -= job.ids.len();
        job
    }

    /// Adds a job, or joins it to a waiting one that is its start or its continuation.
    fn add(&mut self, mut job: Job) {
        let overlaps =
            |other: &Job| starts_with(&job.ids, &other.ids) || starts_with(&other.ids, &job.ids);
        if let Some(at) = self.waiting.iter().position(overlaps) {
            let other = self.take(at);
            job.ids = std::cmp::max_by_key(job.ids, other.ids, |ids| ids.len());
            job.reused |= other.reused;
            job.was_put |= other.was_put;
            job.refusals = job.refusals.max(other.refusals);
            job.puts.extend(other.puts.into_iter().filter(|put| !put.is_over()));
            (job.number, job.queued_at) =
                (job.number.min(other.number), job.queued_at.min(other.queued_at));
        }
        self.waiting_ids += job.ids.len();
        self.waiting.push(job);
    }

    fn best(&self, is_eligible: impl Fn(&Job) -> bool) -> Option<usize> {
        let mut best: Option<((bool, u64), usize)> = None;
        for (at, job) in self.waiting.iter().enumerate() {
            let place = (!job.reused, job.number);
            if best.is_none_or(|(best, _)| place < best) && is_eligible(job) {
                best = Some((place, at));
            }
        }
        best.map(|(_, at)| at)
    }
}

impl Uploads {
    /// Queues a chain. `put` is the call that is storing it, if one is.
    pub fn add(&self, ids: Arc<[Id]>, reused: bool, put: Option<Arc<Progress>>) {
        if ids.is_empty() {
            return;
        }
        if !reused {
            self.losses.note_put();
            let _ = self.spool.lock().as_ref().map(|spool| spool.send(ids.clone()));
        }
        let (mut state, now) = (self.state.lock(), Instant::now());
        let (number, puts) = (state.next_number, put.into_iter().collect());
        state.next_number += 1;
        state.add(Job {
            ids,
            reused,
            was_put: !reused,
            puts,
            number,
            refusals: 0,
            queued_at: now,
            extended_at: now,
        });
        while state.waiting.len() > MAX_JOBS
            || (state.waiting_ids > MAX_IDS && state.waiting.len() > 1)
        {
            let jobs = state.waiting.iter().enumerate();
            let worst =
                jobs.min_by_key(|(_, job)| (job.reused, job.number)).map_or(0, |(at, _)| at);
            if state.take(worst).was_put {
                self.losses.add(());
            }
            self.dropped.add(1);
        }
        // Once one thread is awake, it looks again every few milliseconds.
        if state.waiting.len() <= 1 {
            self.changed.notify_all();
        }
    }

    pub fn give_up(&self) {
        self.dropped.add(1);
        self.losses.add(());
    }

    /// Waits for a job that can start while `may_start`. `None` once the store has closed.
    pub fn next(&self, may_start: impl Fn() -> bool) -> Option<Job> {
        let mut state = self.state.lock();
        while !state.is_stopped {
            let now = Instant::now();
            let is_ready = |job: &Job| {
                let settled = now > job.extended_at + QUIET || now > job.queued_at + LONGEST_WAIT;
                (settled || job.number < state.hurried)
                    && job.puts.iter().all(|put| put.is_over())
                    && !state.active.iter().any(|(_, active)| starts_with(&job.ids, active))
            };
            if let Some(at) = may_start().then(|| state.best(is_ready)).flatten() {
                let job = state.take(at);
                state.active.push((job.number, job.ids.clone()));
                return Some(job);
            }
            if state.waiting.is_empty() {
                self.changed.wait(&mut state);
            } else {
                self.changed.wait_for(&mut state, POLL);
            }
        }
        None
    }

    /// Ends a job. One that failed waits again, unless it has been refused too often.
    pub fn finish(&self, job: Job, failure: Option<String>) {
        let mut state = self.state.lock();
        state.active.retain(|(number, _)| *number != job.number);
        if let Some(failure) = failure {
            (state.failures, state.failure) = (state.failures + 1, failure);
            if job.refusals < MAX_REFUSALS { state.add(job) } else { self.give_up() }
        }
        self.changed.notify_all();
    }

    /// Waits until all that is queued now has been sent, for as long as `progress` keeps growing.
    pub fn wait(
        &self,
        patience: Duration,
        progress: impl Fn() -> u64,
        problem: impl Fn() -> Option<String>,
    ) -> Result<(), Unsent> {
        let mut state = self.state.lock();
        let (end, failures) = (state.next_number, state.failures);
        state.hurried = end;
        self.changed.notify_all();
        let (mut seen, mut seen_at) = (progress(), Instant::now());
        while state.waiting.iter().any(|job| job.number < end)
            || state.active.iter().any(|job| job.0 < end)
        {
            if let Some(why) = problem()
                .or((state.failures >= failures + FAILURES_PER_WAIT).then(|| state.failure.clone()))
            {
                return Err(Unsent::Failed(why));
            }
            if progress() != seen {
                (seen, seen_at) = (progress(), Instant::now());
            } else if seen_at.elapsed() > patience {
                return Err(Unsent::Stalled);
            }
            self.changed.wait_for(&mut state, POLL);
        }
        Ok(())
    }

    /// The chains that are waiting or under way.
    pub fn unsent(&self) -> Vec<Arc<[Id]>> {
        let state = self.state.lock();
        let active = state.active.iter().map(|(_, ids)| ids.clone());
        state.waiting.iter().map(|job| job.ids.clone()).chain(active).collect()
    }

    pub fn stop(&self) {
        self.spool.lock().take();
        self.state.lock().is_stopped = true;
        self.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::identity::NamespaceId;

    fn chain(name: &str, length: u8) -> Arc<[Id]> {
        (0..length).map(|depth| NamespaceId::of(name).id(&[depth])).collect()
    }

    #[test]
    fn steps_of_a_chain_are_joined_and_reused_chains_go_first() {
        let uploads = Uploads::default();
        for (name, length, reused) in
            [("new", 2, false), ("hot", 3, true), ("new", 5, false), ("hot", 4, false)]
        {
            uploads.add(chain(name, length), reused, None);
        }
        uploads.state.lock().hurried = u64::MAX;
        let order = [(); 2].map(|()| uploads.next(|| true).unwrap().ids);
        assert_eq!(order, [chain("hot", 4), chain("new", 5)]);
        assert!(uploads.state.lock().waiting.is_empty());
    }

    #[test]
    fn a_chain_that_is_always_refused_is_given_up_and_reported() {
        let uploads = Uploads::default();
        uploads.add(chain("stale", 1), false, None);
        uploads.state.lock().hurried = u64::MAX;
        for _ in 0..MAX_REFUSALS {
            let mut job = uploads.next(|| true).unwrap();
            job.refusals += 1;
            uploads.finish(job, Some("denied".into()));
        }
        assert!(uploads.unsent().is_empty());
        assert!(uploads.losses.end_flush(uploads.losses.begin_flush()).is_err());
    }

    #[test]
    fn a_full_queue_gives_up_old_chains_that_were_never_reused() {
        let uploads = Uploads::default();
        (0..MAX_JOBS + 1)
            .for_each(|number| uploads.add(chain(&number.to_string(), 1), number == 0, None));
        let unsent = uploads.unsent();
        assert!(unsent.contains(&chain("0", 1)) && !unsent.contains(&chain("1", 1)));
        assert_eq!((unsent.len(), uploads.dropped.get()), (MAX_JOBS, 1));
    }
}
