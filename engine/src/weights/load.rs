//! A load under way: threads that take the batches in order, ahead of whoever waits for tensors.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use ring::digest::Context as Sha256;

use super::fetch::{BUFFER_BYTES, Fetch, Want};
use super::layout::BATCH_BYTES;
use super::model::{Model, Opened};
use super::notes::{Seat, Slot};
use crate::io::Staging;
use crate::{Error, Result, Span, machine};

/// What to load, and where to.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Indexes into [`Model::tensors`], in rising order. No other tensor is read.
    pub tensors: Vec<usize>,
    /// The GPU that owns the destinations, and the stream whose work the load follows.
    pub gpu: Option<(u32, usize)>,
    /// Whether to hash on the way what [`Model::digest`] would otherwise have to read again.
    pub hashes: bool,
}

/// Where the bytes of a load's tensors have come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Traffic {
    /// From this host's tiers.
    pub cache_bytes: u64,
    /// From the pushed copy on the remote tier.
    pub remote_bytes: u64,
    /// From the source.
    pub source_bytes: u64,
}

impl Traffic {
    /// From anywhere.
    pub fn total_bytes(self) -> u64 {
        self.cache_bytes + self.remote_bytes + self.source_bytes
    }
}

/// What a load does with its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Aim {
    /// Fills their destinations.
    Deliver,
    /// Leaves them on the drives, unless they are read in place.
    Keep,
    /// Leaves them in DRAM too.
    Lift,
    /// Leaves those that are read in place in the page cache.
    ReadAhead,
}

/// The part that a load takes of one batch.
struct Job {
    batch: usize,
    /// Each piece, with its tensor's place in the plan if it has a destination.
    pieces: Vec<(usize, Option<usize>)>,
    /// Whether it goes into its file's SHA-256.
    verifies: bool,
}

pub(super) struct Shared {
    pub model: Arc<Opened>,
    pub plan: Plan,
    pub aim: Aim,
    /// Set once the tiers have failed: the load goes on without filling them.
    pub cache_failed: AtomicBool,
    /// Set once the load is dropped. After a mere failure, reads under way go on to fill the tiers.
    pub abandoned: AtomicBool,
    jobs: Vec<Job>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    destinations: Vec<Span>,
    /// The fewest that a thread waits for. Waking all for each small tensor would be slow.
    awaited: usize,
    started: usize,
    /// How many jobs are being fetched.
    running: usize,
    ended: Vec<bool>,
    /// How many leading jobs have ended.
    finished: usize,
    /// For each file, its SHA-256 so far and the batch that it takes next.
    sums: Vec<Option<(usize, Sha256)>>,
    traffic: Traffic,
    stopped: bool,
    error: Option<Error>,
}

/// A load under way. Give it destinations in the plan's order, and wait for them in that order.
///
/// Dropping it stops it, and waits until nothing touches the destinations.
pub struct Load {
    shared: Arc<Shared>,
    /// For each count of leading tensors, how many leading jobs fill them.
    jobs_for: Vec<usize>,
    threads: Vec<JoinHandle<()>>,
    process: u32,
}

/// How many batches are fetched at once. Each may take a buffer.
fn lanes() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let affordable = machine::memory_bytes() as usize / 64 / BATCH_BYTES;
    (2 * cores).clamp(8, 32).min(affordable).max(2)
}

fn jobs(model: &Opened, plan: &Plan, delivers: bool) -> Vec<Job> {
    let place = |tensor| plan.tensors.binary_search(&tensor).ok();
    // A SHA-256 needs the whole file. That is worth extra reads only to check a third party's copy.
    let verifies = |(file, tensors): (usize, &std::ops::Range<usize>)| {
        let wanted = tensors.clone().filter_map(place).count();
        model.files[file].sha256.is_some()
            && model.notes.get(Slot::Verified { file }).is_none()
            && (wanted == tensors.len() || wanted > 0 && model.may_use_remote_bytes())
    };
    let verified: Vec<_> = model.layout.files.iter().enumerate().map(verifies).collect();
    let jobs = model.layout.batches.iter().enumerate().map(|(index, batch)| {
        let verifies = verified[batch.file];
        let placed = batch.pieces.clone().map(|at| (at, place(model.layout.pieces[at].tensor)));
        let wanted = placed.filter(|(_, place)| verifies || place.is_some());
        let pieces = wanted.map(|(piece, place)| (piece, place.filter(|_| delivers))).collect();
        Job { batch: index, pieces, verifies }
    });
    jobs.filter(|job| !job.pieces.is_empty()).collect()
}

impl Model {
    /// Starts a load, which goes as far as it has been given destinations.
    pub fn begin(&self, plan: Plan) -> Result<Load> {
        Load::start(self.0.clone(), plan, Aim::Deliver)
    }

    /// Fills `out` with the plan's tensors.
    pub fn read(&self, plan: Plan, out: &mut [impl AsMut<[u8]>]) -> Result<Traffic> {
        if plan.gpu.is_some() || plan.tensors.len() != out.len() {
            return Err(Error::Invalid("give one host buffer for each tensor of the plan".into()));
        }
        let load = self.begin(plan)?;
        for buffer in out {
            // SAFETY: the buffers are borrowed until the load is dropped.
            unsafe { load.supply(Span::of_mut(buffer.as_mut())) }?;
        }
        load.finish()
    }

    /// Starts a load with no destinations, for what it leaves in the tiers and the notes.
    pub(super) fn visit(&self, plan: Plan, aim: Aim) -> Result<Load> {
        Load::start(self.0.clone(), plan, aim)
    }
}

impl Load {
    fn start(model: Arc<Opened>, plan: Plan, aim: Aim) -> Result<Self> {
        let (layout, home) = (&model.layout, model.directories[0].path().to_owned());
        if !plan.tensors.is_sorted_by(|left, right| left < right)
            || plan.tensors.last().is_some_and(|&last| last >= layout.tensors.len())
        {
            return Err(Error::Invalid(
                "a plan names tensors of the model, in rising order".into(),
            ));
        }
        let jobs = jobs(&model, &plan, aim == Aim::Deliver);
        let mut jobs_for = vec![0; plan.tensors.len() + 1];
        for (at, job) in jobs.iter().enumerate() {
            job.pieces.iter().filter_map(|it| it.1).for_each(|place| jobs_for[place + 1] = at + 1);
        }
        (1..jobs_for.len()).for_each(|at| jobs_for[at] = jobs_for[at].max(jobs_for[at - 1]));
        jobs_for[plan.tensors.len()] = jobs.len();
        let first_batch = |file| layout.batches.partition_point(|batch| batch.file < file);
        let sums = model.begun.iter().enumerate();
        let state = State {
            ended: vec![false; jobs.len()],
            sums: sums.map(|(file, begun)| Some((first_batch(file), begun.clone()))).collect(),
            ..State::default()
        };
        let count = lanes().min(jobs.len());
        let staging =
            Staging::new(count * BUFFER_BYTES).map_err(Error::io("map buffers for", &home))?;
        let (state, (changed, cache_failed, abandoned)) = (state.into(), Default::default());
        let seat = Arc::new(model.notes.attend());
        let shared =
            Arc::new(Shared { model, plan, aim, cache_failed, abandoned, jobs, state, changed });
        let mut load = Self { shared, jobs_for, threads: vec![], process: std::process::id() };
        for _ in 0..count {
            let mut buffer =
                staging.take(BUFFER_BYTES).map_err(Error::io("map buffers for", &home))?;
            let (shared, seat) = (load.shared.clone(), seat.clone());
            let thread = std::thread::Builder::new().name("rewarm-weights".into());
            let spawned = thread.spawn(move || shared.work(&mut buffer, &seat));
            load.threads.push(spawned.map_err(Error::io("start threads for", &home))?);
        }
        Ok(load)
    }

    /// Gives the next tensor of the plan its destination.
    ///
    /// # Safety
    /// The memory is writable, and is left alone until the tensor is ready or the load is dropped.
    pub unsafe fn supply(&self, destination: Span) -> Result<()> {
        let Shared { model, plan, state, changed, .. } = &*self.shared;
        let mut state = state.lock();
        let Some(&next) = plan.tensors.get(state.destinations.len()) else {
            return Err(Error::Invalid("every tensor has its destination already".into()));
        };
        let tensor = &model.layout.tensors[next];
        let (name, needed, given) = (&tensor.name, tensor.size_bytes(), destination.bytes);
        if needed != given {
            let message = format!("{name} has {needed} bytes, and its destination has {given}");
            return Err(Error::Invalid(message));
        }
        state.destinations.push(destination);
        if state.destinations.len() >= state.awaited {
            state.awaited = usize::MAX;
            changed.notify_all();
        }
        Ok(())
    }

    /// How many tensors must have destinations before a wait for the first `count`. That keeps
    /// every thread busy, and is at most 512 MiB and one tensor further.
    pub fn horizon(&self, count: usize) -> usize {
        let Shared { jobs, plan, .. } = &*self.shared;
        let count = count.min(plan.tensors.len());
        let reach = jobs.len().min(self.jobs_for[count] + 2 * self.threads.len());
        jobs[..reach].iter().rev().find_map(Job::destinations).unwrap_or(0).max(count)
    }

    /// Waits at most `patience` for the first `count` tensors, and says whether they are ready.
    pub fn wait_for(&self, count: usize, patience: Duration) -> Result<bool> {
        if std::process::id() != self.process {
            return Err(Error::Forked);
        }
        let needed = self.jobs_for[count.min(self.jobs_for.len() - 1)];
        let (mut state, deadline) = (self.shared.state.lock(), Instant::now() + patience);
        while state.finished < needed {
            if state.stopped && state.running == 0 {
                return Err(state.error.take().unwrap_or(Error::Closed));
            }
            let starved = self.shared.jobs[state.finished].destinations();
            if !state.stopped && starved.is_some_and(|needed| needed > state.destinations.len()) {
                return Err(Error::Invalid("the load needs more destinations to go on".into()));
            }
            if self.shared.changed.wait_until(&mut state, deadline).timed_out() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits for every tensor.
    pub fn finish(self) -> Result<Traffic> {
        while !self.wait_for(usize::MAX, Duration::from_secs(1))? {}
        Ok(self.traffic())
    }

    /// What has been loaded so far.
    pub fn traffic(&self) -> Traffic {
        self.shared.state.lock().traffic
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if std::process::id() != self.process {
            return std::mem::forget(threads);
        }
        self.shared.stop(Error::Closed);
        self.shared.abandoned.store(true, Ordering::Relaxed);
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Job {
    /// How many of the plan's tensors must have destinations before it can start.
    fn destinations(&self) -> Option<usize> {
        self.pieces.iter().rev().find_map(|(_, place)| place.map(|place| place + 1))
    }
}

impl Shared {
    pub fn is_wanted(&self) -> bool {
        !self.state.lock().stopped
    }

    fn stop(&self, error: Error) {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.stopped, true) {
            state.error = Some(error);
        }
        self.changed.notify_all();
    }

    fn work(&self, buffer: &mut [u8], seat: &Seat) {
        while let Some((at, wants)) = self.next() {
            let Job { batch, verifies, .. } = self.jobs[at];
            let fetch = Fetch::new(self, batch, buffer, seat.has_company());
            // SAFETY: `supply`'s caller vouches for the destinations until the job has ended.
            let fetch = || unsafe { fetch.run(&wants, verifies) };
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(fetch));
            let moved = outcome.unwrap_or(Err(Error::Closed)).map_err(|error| self.stop(error));
            let mut state = self.state.lock();
            state.running -= 1;
            if let Ok(moved) = moved {
                state.traffic.cache_bytes += moved.cache_bytes;
                state.traffic.remote_bytes += moved.remote_bytes;
                state.traffic.source_bytes += moved.source_bytes;
                state.ended[at] = true;
                state.finished +=
                    state.ended[state.finished..].iter().take_while(|it| **it).count();
            }
            self.changed.notify_all();
        }
    }

    /// The next job, once it has its destinations.
    fn next(&self) -> Option<(usize, Vec<Want>)> {
        let mut state = self.state.lock();
        let at = state.started;
        let job = self.jobs.get(at)?;
        state.started += 1;
        let needed = job.destinations().unwrap_or(0);
        while !state.stopped && state.destinations.len() < needed {
            state.awaited = state.awaited.min(needed);
            self.changed.wait(&mut state);
        }
        let want = |&(index, place): &(usize, Option<usize>)| {
            let piece = &self.model.layout.pieces[index];
            let offset = piece.bytes.start - self.model.layout.tensors[piece.tensor].bytes.start;
            let address = place.map(|place| state.destinations[place].address + offset as usize);
            let to = address.map(|address| Span { address, bytes: piece.size_bytes() });
            Want { piece: index, to }
        };
        let next = (!state.stopped).then(|| (at, job.pieces.iter().map(want).collect()))?;
        state.running += 1;
        Some(next)
    }

    /// Adds a batch to its file's SHA-256 in its turn, and compares that after the last.
    pub fn verify(&self, index: usize, bytes: &[u8]) -> Result<()> {
        let (model, mut state) = (&self.model, self.state.lock());
        let batch = &model.layout.batches[index];
        let is_due = |it: &State| it.sums[batch.file].as_ref().is_some_and(|sum| sum.0 == index);
        self.changed.wait_while(&mut state, |it| !it.stopped && !is_due(it));
        let turn = if state.stopped { None } else { state.sums[batch.file].take() };
        drop(state);
        let (_, mut sum) = turn.ok_or(Error::Closed)?;
        sum.update(bytes);
        let file = &model.files[batch.file];
        if batch.bytes.end < file.size_bytes {
            self.state.lock().sums[batch.file] = Some((index + 1, sum));
            self.changed.notify_all();
        } else if file.sha256.is_some_and(|wanted| wanted == sum.finish().as_ref()) {
            model.notes.mark(Slot::Verified { file: batch.file });
        } else {
            return Err(model.reject(batch.file, "its bytes do not match the source's SHA-256"));
        }
        Ok(())
    }
}
