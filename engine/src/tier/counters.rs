//! What this process has done with a tier.

use std::sync::atomic::{AtomicU64, Ordering};

use super::total_bytes;
use crate::catalog::Entry;

/// A count that any thread may add to.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What this process has done with a tier.
#[derive(Default)]
pub struct Counters {
    pub hits: Counter,
    pub read_bytes: Counter,
    pub writes: Counter,
    pub written_bytes: Counter,
    pub evictions: Counter,
    pub damaged: Counter,
    pub errors: Counter,
}

impl Counters {
    pub fn wrote(&self, entries: &[Entry]) {
        self.writes.add(entries.len());
        self.written_bytes.add(total_bytes(entries));
    }

    /// Counts damage, and logs it each time that the count has doubled.
    pub fn found_damaged(&self, blocks: usize, tier: &str) {
        let before = self.damaged.get();
        self.damaged.add(blocks);
        let count = self.damaged.get();
        if count.checked_ilog2() > before.checked_ilog2() {
            tracing::warn!("{count} damaged blocks so far in the {tier} tier: none was served");
        }
    }

    /// Counts a failure, and logs the 1st, 2nd, 4th, 8th and so on.
    pub fn failed(&self, error: &dyn std::fmt::Display) {
        self.errors.add(1);
        let count = self.errors.get();
        if count.is_power_of_two() {
            tracing::warn!("{error} (failure {count} of this tier; the cache goes on without it)");
        }
    }
}
