//! What an open store does by itself: follow the logs, write the backlog, erase what is too old.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::engine::Engine;
use crate::catalog::Claim;
use crate::io::Threads;
use crate::sync::Instant;
use crate::sync::channel::{Receiver, RecvTimeoutError};
use crate::tier::disk::Drive;
use crate::tier::{Tier, names};

const TICK: Duration = Duration::from_millis(50);
const TIDY_EVERY: Duration = Duration::from_secs(5);
const SWEEP_EVERY: Duration = Duration::from_secs(300);
/// A claim this old is probably a dead writer's. Its segment's lock decides.
const SUSPECT_CLAIM_MS: u64 = 2000;

/// Says when a period has passed.
struct Every(Duration, Instant);

impl Every {
    fn new(period: Duration) -> Self {
        Self(period, Instant::now())
    }

    fn is_due(&mut self) -> bool {
        let due = self.1.elapsed() >= self.0;
        self.1 = if due { Instant::now() } else { self.1 };
        due
    }
}

/// Starts a thread for the tiers in memory and one for each drive, so that a hung drive holds up
/// no other tier. They run until `stop` has no sender.
pub fn start(engine: &Arc<Engine>, threads: &Threads, stop: &Receiver<()>) -> std::io::Result<()> {
    let drives = (0..engine.drives.len().max(1)).map(Some);
    drives.chain([None]).try_for_each(|drive| {
        let (weak, max_age, stop) = (Arc::downgrade(engine), engine.max_age, stop.clone());
        threads.spawn("upkeep", move || run(&weak, drive, max_age, &stop))
    })
}

fn run(
    engine: &Weak<Engine>,
    drive: Option<usize>,
    max_age: Option<Duration>,
    stop: &Receiver<()>,
) {
    let (mut tidy, mut sweep) = (Every::new(TIDY_EVERY), Every::new(SWEEP_EVERY));
    let mut expire =
        Every::new(max_age.map_or(Duration::MAX, |age| (age / 8).min(12 * TIDY_EVERY)));
    let mut pause = TICK;
    while stop.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        let Some(engine) = engine.upgrade() else { return };
        let (expires, tidies) = (expire.is_due(), tidy.is_due());
        let Some(at) = drive else {
            engine.tend_memory(expires, tidies);
            pause = if engine.drain_one().unwrap_or(false) { Duration::ZERO } else { TICK };
            continue;
        };
        if let Some(drive @ Drive { volume, .. }) = engine.drives.get(at) {
            drive.log_touches();
            // So that no lookup has much to read. A drive that cannot be read fails its gets too.
            let _ = volume.ledger().catch_up();
            if expires {
                volume.report(engine.erase_expired(&**volume));
            }
            if tidies {
                engine.tidy(drive, sweep.is_due());
            }
        }
        if tidies && at == 0 {
            engine.restore_descriptions();
        }
    }
}

impl Engine {
    /// Keeps up with the logs, and obeys other processes' purges.
    fn tend_memory(&self, expires: bool, tidies: bool) {
        let purges: Vec<_> =
            self.tiers().iter().flat_map(|tier| tier.ledger().take_purges()).collect();
        if let Some(remote) = self.remote_tier().filter(|_| !purges.is_empty()) {
            remote.known.lock().forget_all();
        }
        for tier in self.memory_tiers() {
            tier.report(tier.ledger().shorten_if_due());
            for purge in &purges {
                tier.report(tier.erase_where(&|entry| purge.covers(entry, self.system.now_ms())));
            }
            if expires {
                tier.report(self.erase_expired(&*tier));
            }
        }
        if let Some(dram) = self.dram.as_ref().filter(|_| tidies) {
            dram.report(dram.collect());
        }
    }

    fn tidy(&self, drive: &Drive, sweeps: bool) {
        drive.close_deleted();
        let (volume, now_ms) = (&*drive.volume, self.system.now_ms());
        let is_old = |claim: &Claim| claim.born_ms.abs_diff(now_ms) > SUSPECT_CLAIM_MS;
        let suspect = volume.ledger().view().claims().any(is_old);
        volume.report(if sweeps || suspect { volume.collect() } else { volume.trim() });
        // If it was emptied and has filled again, `rewarm purge` must still know it for a store.
        if !volume.ledger().view().entries().is_empty() {
            volume.report(names::mark_as_store(&**volume.directory()));
        }
    }

    fn restore_descriptions(&self) {
        let holds = |tier: &Arc<dyn Tier>, tag| {
            tier.ledger().view().entries().iter().any(|entry| entry.id.tag() == tag)
        };
        self.descriptions.restore(|tag| self.tiers().iter().any(|tier| holds(tier, tag)));
    }
}
