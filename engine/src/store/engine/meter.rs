//! A tier's speed: the bytes that it delivered, over the time that it had work.

use crate::sync::{Instant, Mutex, MutexGuard};
use crate::tier::remote::Remote;

/// Work older than about this much busy time no longer counts.
const MEMORY_SECONDS: f64 = 1.0;
/// Less than both of these shows latency or a hiccup, and not a speed.
const ENOUGH_SECONDS: f64 = 0.2;
const ENOUGH_BYTES: f64 = (32 << 20) as f64;
/// A measurement holds for this many times what it took, so that trying a slow tier again costs
/// about a twentieth of the time.
const LIFE_FACTOR: f64 = 20.0;
const SHORTEST_LIFE_SECONDS: f64 = 2.0;
const LONGEST_LIFE_SECONDS: f64 = 30.0;

#[derive(Default)]
pub struct Meter {
    bytes: f64,
    seconds: f64,
    busy_until: Option<Instant>,
}

impl Meter {
    /// Counts a piece of work. Time that it shares with earlier work counts once.
    pub fn add(&mut self, bytes: f64, start: Instant, end: Instant) {
        if !self.holds_at(start) {
            *self = Self::default();
        }
        let start = self.busy_until.map_or(start, |until| until.max(start));
        let seconds = end.saturating_duration_since(start).as_secs_f64();
        let kept = (-seconds / MEMORY_SECONDS).exp();
        self.bytes = self.bytes * kept + bytes;
        self.seconds = self.seconds * kept + seconds;
        self.busy_until = Some(start.max(end));
    }

    /// `None` if too little was measured, or too long ago.
    pub fn bytes_per_second(&self, now: Instant) -> Option<f64> {
        let is_enough = self.seconds >= ENOUGH_SECONDS || self.bytes >= ENOUGH_BYTES;
        (is_enough && self.holds_at(now)).then(|| self.bytes / self.seconds)
    }

    fn holds_at(&self, now: Instant) -> bool {
        let life = (LIFE_FACTOR * self.seconds).clamp(SHORTEST_LIFE_SECONDS, LONGEST_LIFE_SECONDS);
        self.busy_until.is_some_and(|at| now.saturating_duration_since(at).as_secs_f64() < life)
    }
}

/// The speed of the remote's downloads, all together, as their bytes arrive.
#[derive(Default)]
pub struct Pace(Mutex<Downloads>);

#[derive(Default)]
pub struct Downloads {
    pub meter: Meter,
    under_way: usize,
    last_look: Option<(Instant, u64)>,
}

impl Pace {
    /// Runs one download.
    pub fn during<T>(&self, remote: &Remote, download: impl FnOnce() -> T) -> T {
        self.look(remote).under_way += 1;
        let outcome = download();
        self.look(remote).under_way -= 1;
        outcome
    }

    pub fn bytes_per_second(&self, remote: &Remote) -> Option<f64> {
        self.look(remote).meter.bytes_per_second(Instant::now())
    }

    /// Brings the meter up to now.
    pub fn look(&self, remote: &Remote) -> MutexGuard<'_, Downloads> {
        let mut downloads = self.0.lock();
        let (now, arrived_bytes) = (Instant::now(), remote.link.backend.arrived_bytes());
        let last_look = downloads.last_look.replace((now, arrived_bytes));
        if let Some((then, before)) = last_look.filter(|_| downloads.under_way > 0) {
            downloads.meter.add((arrived_bytes - before) as f64, then, now);
        }
        downloads
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn clock() -> impl Fn(f64) -> Instant {
        let zero = Instant::now();
        move |seconds| zero + Duration::from_secs_f64(seconds)
    }

    #[test]
    fn loads_that_overlap_add_up() {
        let (at, mut meter) = (clock(), Meter::default());
        meter.add(1e6, at(0.0), at(1.0));
        meter.add(3e6, at(0.0), at(0.9));
        assert_eq!(meter.bytes_per_second(at(1.0)), Some(4e6));
    }

    #[test]
    fn one_small_load_is_no_measurement() {
        let (at, mut meter) = (clock(), Meter::default());
        meter.add(1e3, at(0.0), at(0.05));
        assert_eq!(meter.bytes_per_second(at(0.05)), None);
    }

    #[test]
    fn a_slow_tier_is_forgotten_and_measured_afresh() {
        let (at, mut meter) = (clock(), Meter::default());
        meter.add(0.0, at(0.0), at(0.5));
        assert_eq!(meter.bytes_per_second(at(10.0)), Some(0.0));
        assert_eq!(meter.bytes_per_second(at(11.0)), None);
        meter.add(1e9, at(11.0), at(11.5));
        assert_eq!(meter.bytes_per_second(at(12.0)), Some(2e9));
    }

    #[test]
    fn a_busy_tier_that_slows_is_soon_seen_to() {
        let (at, mut meter) = (clock(), Meter::default());
        for tenth in 0..200 {
            let bytes = if tenth < 100 { 1e8 } else { 1e6 };
            meter.add(bytes, at(f64::from(tenth) / 10.0), at(f64::from(tenth + 1) / 10.0));
        }
        assert!((1e7..1.01e7).contains(&meter.bytes_per_second(at(20.0)).unwrap()));
    }
}
