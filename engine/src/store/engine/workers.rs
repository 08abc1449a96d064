//! The threads that encode and decode.

use std::io::Result;

use crate::io::Threads;
use crate::machine;
use crate::sync::channel::Sender;

pub type Task = Box<dyn FnOnce() + Send>;

/// Runs a task here. A panic costs its own call, which then stalls and is cut off, and not the thread.
pub fn perform<T: FnOnce()>(task: T) {
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(task));
}

pub struct Workers(Sender<Task>);

impl Workers {
    pub fn start(role: &'static str, threads: &Threads) -> Result<Self> {
        Self::sized(role, machine::worker_threads(), threads)
    }

    /// For work that mostly waits.
    pub fn sized(role: &'static str, count: usize, threads: &Threads) -> Result<Self> {
        threads.pool(role, count, perform::<Task>).map(Self)
    }

    pub fn spawn(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(task));
    }

    /// Runs `tasks`. A caller that would only wait runs a lone one itself, which saves two wake-ups.
    pub fn run(&self, mut tasks: Vec<Task>, caller_waits: bool) {
        if caller_waits && tasks.len() == 1 {
            tasks.remove(0)();
        }
        tasks.into_iter().for_each(|task| _ = self.0.send(task));
    }
}
