//! One request's download, which is also the measurement of the remote that counts for it.

use crate::store::Transfer;
use crate::store::engine::Engine;
use crate::sync::Instant;

/// A download is judged once its bytes have flowed for this long, or a third of the allowance.
const TRIAL_SECONDS: f64 = 0.05;

pub struct Download {
    pub transfers: Vec<Transfer>,
    known_bytes_per_second: Option<f64>,
    start: Mark,
    /// When bytes were first seen. The wait for those is latency, and no part of the speed.
    flow: Option<Mark>,
}

/// A moment, and all that the remote had sent by then.
#[derive(Clone, Copy)]
struct Mark(Instant, u64);

impl Mark {
    fn now(engine: &Engine) -> Self {
        let arrived_bytes = engine.remote_tier().map(|remote| remote.link.backend.arrived_bytes());
        Self(Instant::now(), arrived_bytes.unwrap_or(0))
    }

    fn seconds_since(self, earlier: Self) -> f64 {
        self.0.saturating_duration_since(earlier.0).as_secs_f64()
    }

    /// Over a moment, one chunk would pass for any speed.
    fn rate_since(self, earlier: Self) -> f64 {
        (self.1 - earlier.1) as f64 / self.seconds_since(earlier).max(TRIAL_SECONDS / 5.0)
    }
}

impl Download {
    pub fn new(engine: &Engine, known_bytes_per_second: Option<f64>) -> Self {
        Self { transfers: Vec::new(), known_bytes_per_second, start: Mark::now(engine), flow: None }
    }

    pub fn is_done(&self) -> bool {
        self.transfers.iter().all(Transfer::is_done)
    }

    /// The remote's speed since this began, or during its trial, what was known before. The trial
    /// ends early when the request has waited for its allowance.
    pub fn bytes_per_second(
        &mut self,
        engine: &Engine,
        allowance_seconds: f64,
        waited_seconds: f64,
    ) -> f64 {
        let now = Mark::now(engine);
        self.flow = self.flow.or((now.1 > self.start.1).then_some(now));
        let flow = self.flow.unwrap_or(now);
        // A remote that is known to be fast is not made to pay for a long lookup.
        let spent_seconds = match self.known_bytes_per_second {
            Some(_) => now.seconds_since(self.start),
            None => waited_seconds,
        };
        let trial_seconds = TRIAL_SECONDS.max(allowance_seconds / 3.0);
        match now.seconds_since(flow) < trial_seconds && spent_seconds < allowance_seconds {
            true => self.known_bytes_per_second.unwrap_or(f64::INFINITY),
            false => now.rate_since(self.start).max(now.rate_since(flow)),
        }
    }
}
