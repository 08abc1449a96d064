//! The progress of one call, and the gate in front of the caller's memory.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Duration;

use crate::io::{Alarm, process_id};
use crate::sync::{Condvar, Instant, Mutex, MutexGuard};
use crate::tier::Counter;
use crate::{Error, Result};

/// What a call that stalls turns into.
pub enum OnStall {
    Miss,
    Fail,
}

pub struct Progress {
    state: Mutex<State>,
    changed: Condvar,
    patience: Duration,
    on_stall: OnStall,
    stalls: Arc<Counter>,
    process: u32,
}

struct State {
    results: Vec<bool>,
    remaining: usize,
    /// Threads that are touching the caller's memory.
    inside: usize,
    closed: bool,
    error: Option<Error>,
    started_at: Instant,
    advanced_at: Instant,
    /// Rings at the end or at a stall, for a caller that polls.
    alarm: Option<Alarm>,
}

impl State {
    fn is_over(&self) -> bool {
        (self.remaining == 0 || self.closed) && self.inside == 0
    }
}

/// The right to touch the caller's memory. The call is not reported while one exists.
pub struct Pass<'a>(&'a Progress);

impl Progress {
    pub fn new(
        keys: usize,
        patience: Duration,
        on_stall: OnStall,
        stalls: Arc<Counter>,
    ) -> Arc<Self> {
        let state = State {
            results: vec![false; keys],
            remaining: keys,
            inside: 0,
            closed: false,
            error: None,
            started_at: Instant::now(),
            advanced_at: Instant::now(),
            alarm: None,
        };
        Arc::new(Self {
            state: state.into(),
            changed: Condvar::new(),
            patience,
            on_stall,
            stalls,
            process: process_id(),
        })
    }

    pub fn is_open(&self) -> bool {
        !self.state.lock().closed
    }

    pub fn is_over(&self) -> bool {
        self.state.lock().is_over()
    }

    /// How many keys have no outcome yet, of how many.
    pub fn remaining(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.remaining, state.results.len())
    }

    /// When the call started, and when it last made progress.
    pub fn times(&self) -> (Instant, Instant) {
        let state = self.state.lock();
        (state.started_at, state.advanced_at)
    }

    /// Ends the call early. Keys that have no outcome yet miss.
    pub fn cancel(&self) {
        self.update(|state| state.closed = true);
    }

    /// `None` once the call has been cut off or cancelled.
    pub fn enter(&self) -> Option<Pass<'_>> {
        let mut state = self.state.lock();
        (!state.closed).then(|| {
            state.inside += 1;
            Pass(self)
        })
    }

    /// Gives keys their outcome. Each key gets one, once.
    pub fn settle(&self, indexes: impl IntoIterator<Item = usize>, outcome: bool) {
        self.update(|state| {
            for index in indexes.into_iter().filter(|_| !state.closed) {
                state.results[index] = outcome;
                state.remaining -= 1;
            }
            state.advanced_at = Instant::now();
        });
    }

    /// Ends the call with an error, unless it has ended.
    pub fn fail(&self, error: Error) {
        self.update(|state| {
            if !std::mem::replace(&mut state.closed, true) {
                state.error = Some(error);
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        if state.alarm.is_some() {
            // If the alarm has rung, the call has ended for whoever heard it.
            self.cut_off_if_stalled(&mut state, Instant::now());
        }
        change(&mut state);
        self.set_alarm(&state);
        if state.is_over() {
            self.changed.notify_all();
        }
    }

    fn set_alarm(&self, state: &State) {
        let Some(alarm) = &state.alarm else { return };
        let left = self.patience.saturating_sub(state.advanced_at.elapsed());
        alarm.ring_in(if state.is_over() { Duration::ZERO } else { left });
    }

    /// Says whether it did.
    fn cut_off_if_stalled(&self, state: &mut State, now: Instant) -> bool {
        if state.closed || state.is_over() || now < state.advanced_at + self.patience {
            return false;
        }
        state.closed = true;
        state.error =
            matches!(self.on_stall, OnStall::Fail).then_some(Error::Timeout(self.patience));
        self.stalls.add(1);
        tracing::warn!("a transfer made no progress for {:?}, and was cut off", self.patience);
        true
    }

    /// Waits for the end until `until`, and cuts the call off if it has stalled.
    fn wait(&self, until: Option<Instant>) -> Option<MutexGuard<'_, State>> {
        let mut state = self.state.lock();
        while !state.is_over() {
            let (now, stalled_at) = (Instant::now(), state.advanced_at + self.patience);
            if self.cut_off_if_stalled(&mut state, now) {
                continue;
            }
            if until.is_some_and(|until| now >= until) {
                return None;
            }
            let wake_at = if state.closed { now + self.patience } else { stalled_at };
            self.changed.wait_until(&mut state, until.map_or(wake_at, |until| until.min(wake_at)));
        }
        Some(state)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.update(|state| {
            state.inside -= 1;
            state.advanced_at = Instant::now();
        });
    }
}

/// A put or a get under way. Once it has ended, nothing touches the caller's memory.
///
/// Dropping it cancels it, and waits only for a copy that has already begun.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer(pub(super) Arc<Progress>);

impl Transfer {
    /// Whether it has ended.
    pub fn is_done(&self) -> bool {
        self.wait_for(Duration::ZERO)
    }

    /// Waits at most `patience`, and says whether it has ended.
    pub fn wait_for(&self, patience: Duration) -> bool {
        self.is_forked() || self.0.wait(Instant::now().checked_add(patience)).is_some()
    }

    /// A descriptor for `poll` or `epoll`, which becomes readable when the transfer has ended or
    /// has stalled. A wait then takes no longer than a copy that has begun.
    ///
    /// It is closed when the transfer is dropped. Do not read it or close it.
    pub fn descriptor(&self) -> Result<RawFd> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        let mut state = self.0.state.lock();
        if let Some(alarm) = &state.alarm {
            return Ok(alarm.descriptor());
        }
        let alarm = Alarm::new().map_err(Error::io("make", "a descriptor".as_ref()))?;
        let descriptor = state.alarm.insert(alarm).descriptor();
        self.0.set_alarm(&state);
        Ok(descriptor)
    }

    /// Waits for the end. For each key: whether it hit, or whether it was accepted.
    pub fn wait(self) -> Result<Vec<bool>> {
        self.outcome()
    }

    /// As [`Transfer::wait`], for a transfer that threads share. It may be repeated.
    pub fn outcome(&self) -> Result<Vec<bool>> {
        if self.is_forked() {
            return Err(Error::Forked);
        }
        let mut state = self.0.wait(None).expect("a wait with no limit ends");
        state.closed = true;
        state.error.clone().map_or_else(|| Ok(state.results.clone()), Err)
    }

    fn is_forked(&self) -> bool {
        process_id() != self.0.process
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        let mut state = self.0.state.lock();
        (state.closed, state.alarm) = (true, None);
        drop(state);
        self.0.wait(None);
    }
}
