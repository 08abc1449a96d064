//! A put or a get under way.

use std::time::Duration;

use pyo3::prelude::*;
use rewarm::advice::{Rival, Timing};

use crate::advice::duration;
use crate::error::raise;
use crate::memory::Hold;

/// How often a wait looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(100);

/// A put or get under way. Once it is reported, nothing touches the caller's memory.
#[pyclass(frozen, module = "rewarm")]
pub struct Transfer {
    /// Dropped first, so the memory is let go only when nothing touches it.
    running: rewarm::Transfer,
    _holds: Vec<Hold>,
}

impl Transfer {
    pub fn new(running: rewarm::Transfer, holds: Vec<Hold>) -> Self {
        Self { running, _holds: holds }
    }
}

#[pymethods]
impl Transfer {
    /// Whether `wait` would return at once.
    fn done(&self) -> bool {
        self.running.is_done()
    }

    /// Cancels a get that has had its patience, and is proving slower than computing.
    fn race(&self, recompute_seconds: f64, patience_seconds: f64) {
        self.running.race(Rival { recompute_seconds, patience_seconds });
    }

    /// Waits, but cancels it after this long without progress. Says whether it ran to its end.
    fn finish_within(&self, py: Python<'_>, patience_seconds: f64) -> bool {
        py.detach(|| self.running.finish_within(duration(patience_seconds)))
    }

    /// The seconds that it took, the seconds since its end, and the share of keys that it got to.
    fn timing(&self) -> (f64, f64, f64) {
        let Timing { took, ago, share } = self.running.timing();
        (took.as_secs_f64(), ago.as_secs_f64(), share)
    }

    /// Waits for the end. For each key: whether it hit, or whether it was accepted.
    pub fn wait(&self, py: Python<'_>) -> PyResult<Vec<bool>> {
        while !self.done() && !py.detach(|| self.running.wait_for(SIGNAL_CHECK)) {
            py.check_signals()?;
        }
        self.running.outcome().map_err(raise)
    }
}
