//! Threads, locks, channels and the monotonic clock, as the store and its tiers use them.
//!
//! They are the system's own, unless the process has installed a [`Scheduler`]. Then no thread is
//! started and none blocks, and the scheduler decides what runs next and what time it is. Code in
//! `catalog`, `store` and `tier` must wait through this module alone, or a run would not replay.

pub mod channel;
mod clock;
mod lock;

use std::sync::OnceLock;
use std::time::Duration;

pub use clock::Instant;
pub use lock::{Condvar, Mutex, RwLock};
pub use parking_lot::{MutexGuard, RwLockReadGuard};

static SCHEDULER: OnceLock<&'static dyn Scheduler> = OnceLock::new();

/// Runs a store's threads one at a time, for a simulator. It switches only within these calls.
pub trait Scheduler: Sync {
    /// The monotonic clock.
    fn now(&self) -> std::time::Instant;
    /// Starts a thread.
    fn spawn(&self, role: &'static str, work: Box<dyn FnOnce() + Send>);
    /// Calls `work` with each number under `count`, on a thread each, and waits for them all.
    fn side_by_side(&self, count: usize, work: &(dyn Fn(usize) + Sync));
    /// How many threads a pool gets that could use `wanted`.
    fn pool_size(&self, wanted: usize) -> usize;
    /// A moment at which another thread may run.
    fn pause(&self);
    /// Returns once `is_ready` holds or `until` has come, with no switch after that was seen.
    fn wait(&self, is_ready: &dyn Fn() -> bool, until: Option<std::time::Instant>);
}

/// Hands the threads of every store in this process to `scheduler`, for good. Call it before any
/// store is opened. Only the first call counts.
pub fn install_scheduler(scheduler: &'static dyn Scheduler) {
    SCHEDULER.get_or_init(|| scheduler);
}

#[inline]
pub fn scheduler() -> Option<&'static dyn Scheduler> {
    SCHEDULER.get().copied()
}

/// Marks a step that other threads or processes can see.
#[inline]
pub fn pause() {
    if let Some(scheduler) = scheduler() {
        scheduler.pause();
    }
}

pub fn sleep(time: Duration) {
    match scheduler() {
        None => std::thread::sleep(time),
        Some(scheduler) => scheduler.wait(&|| false, Some(scheduler.now() + time)),
    }
}

/// Starts a thread that nobody joins.
pub fn spawn(role: &'static str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    match scheduler() {
        None => drop(std::thread::Builder::new().name(format!("rewarm-{role}")).spawn(work)?),
        Some(scheduler) => scheduler.spawn(role, Box::new(work)),
    }
    Ok(())
}

/// Calls `work` with each number under `count` at once: with 0 on this thread, and with each of
/// the others if a thread can be had for it.
pub fn side_by_side(count: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    match scheduler() {
        None => std::thread::scope(|scope| {
            let spawn = |at| std::thread::Builder::new().spawn_scoped(scope, move || work(at)).ok();
            let threads: Vec<_> = (1..count).filter_map(spawn).collect();
            (0..count.min(1)).for_each(work);
            // The scope would wait for their work, but not for their ends.
            for thread in threads {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }),
        Some(scheduler) => scheduler.side_by_side(count, work),
    }
}

/// How many threads to start for a pool that could use `wanted`.
pub fn pool_size(wanted: usize) -> usize {
    scheduler().map_or(wanted, |scheduler| scheduler.pool_size(wanted))
}
