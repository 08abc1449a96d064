//! Whether vLLM is up, and the requests that use it or wait for it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Asleep,
    Starting,
    Awake,
    Stopping,
    BackingOff,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    Unauthorized,
    QueueFull,
    QueueTimeout,
    ShuttingDown,
}

impl State {
    pub const NAMES: [&str; 5] = ["asleep", "starting", "awake", "stopping", "backing_off"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl Refusal {
    pub const NAMES: [&str; 4] = ["unauthorized", "queue_full", "queue_timeout", "shutting_down"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

#[derive(Clone)]
pub struct Status {
    pub state: State,
    /// vLLM's socket, while it answers there.
    pub socket: Option<Arc<Path>>,
    pub queued: u32,
    pub active: u32,
    /// When the last request ended or gave up.
    pub used_at: Instant,
    /// Whether a client has changed this run's adapters, which a sleep would undo.
    pub has_changed_adapters: bool,
    /// When the start that is under way, or due, should be over.
    pub expected_at: Option<Instant>,
    /// Whether vLLM has come up, or was not asked to.
    pub has_started: bool,
    /// Runs that have failed in a row.
    pub failures: u32,
    /// Set when the process is to exit by then.
    pub close_by: Option<Instant>,
}

pub struct Gate {
    status: watch::Sender<Status>,
    pub queue_size: u32,
}

/// Keeps vLLM awake until it is dropped.
pub struct Ticket {
    gate: &'static Gate,
    pub socket: Arc<Path>,
    /// Whether its end starts the idle time anew.
    is_use: bool,
}

struct Place(&'static Gate);

impl Status {
    /// Whether to send requests here. One that is asleep says yes, or nothing would wake it.
    pub fn is_ready(&self) -> bool {
        let is_well = matches!(self.state, State::Awake | State::Asleep) || self.failures == 0;
        self.close_by.is_none() && self.has_started && is_well
    }

    /// When vLLM will have been idle for `time`, if no request comes.
    pub fn idle_at(&self, time: Duration) -> Option<Instant> {
        (self.active + self.queued == 0 && !self.has_changed_adapters).then(|| self.used_at + time)
    }
}

impl Gate {
    pub fn new(queue_size: u32, is_asleep: bool) -> Self {
        let status = Status {
            state: if is_asleep { State::Asleep } else { State::Starting },
            socket: None,
            queued: 0,
            active: 0,
            used_at: Instant::now(),
            has_changed_adapters: false,
            expected_at: None,
            has_started: is_asleep,
            failures: 0,
            close_by: None,
        };
        Self { status: watch::Sender::new(status), queue_size }
    }

    pub fn status(&self) -> Status {
        self.status.borrow().clone()
    }

    pub fn change(&self, change: impl FnOnce(&mut Status)) {
        self.status.send_modify(change);
    }

    /// Enters a state in which vLLM takes no requests.
    pub fn enter(&self, state: State) {
        self.change(|it| (it.state, it.socket, it.has_changed_adapters) = (state, None, false));
    }

    pub async fn until(&self, holds: impl FnMut(&Status) -> bool) -> Status {
        self.status.subscribe().wait_for(holds).await.expect("the sender is ours").clone()
    }

    /// Refuses new requests from now on. Returns the earliest deadline that has been given.
    pub fn close_by(&self, mut deadline: Instant) -> Instant {
        self.change(|status| {
            deadline = status.close_by.map_or(deadline, |other| other.min(deadline));
            status.close_by = Some(deadline);
        });
        deadline
    }

    /// Waits in the queue until vLLM is up. Dropping the call leaves the queue.
    pub async fn admit(&'static self, deadline: Instant, is_use: bool) -> Result<Ticket, Refusal> {
        // All that changes the counts and the state runs on one thread.
        let (mut status, mut _place) = (self.status(), None);
        if status.socket.is_none() && status.close_by.is_none() {
            if status.queued >= self.queue_size {
                return Err(Refusal::QueueFull);
            }
            self.change(|status| status.queued += 1);
            _place = Some(Place(self));
            let settled = self.until(|status| status.socket.is_some() || status.close_by.is_some());
            status = timeout_at(deadline, settled).await.map_err(|_| Refusal::QueueTimeout)?;
        }
        let socket = status.socket.filter(|_| status.close_by.is_none());
        let socket = socket.ok_or(Refusal::ShuttingDown)?;
        self.change(|status| status.active += 1);
        Ok(Ticket { gate: self, socket, is_use })
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.gate.change(|status| {
            status.active -= 1;
            status.used_at = if self.is_use { Instant::now() } else { status.used_at };
        });
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.change(|it| (it.queued, it.used_at) = (it.queued - 1, Instant::now()));
    }
}
