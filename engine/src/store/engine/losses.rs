//! Writes that were lost, and the flushes that have yet to hear of them.
//!
//! A loss is reported by the next flush, by all that are under way, and by the next flush of each
//! thread that had put before it. So one thread's flush never hides a loss from another's.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use thread_local::ThreadLocal;

use crate::sync::Mutex;

pub struct Losses<Cause> {
    count: AtomicU64,
    /// How many of them some flush has reported.
    reported: AtomicU64,
    /// The count at each thread's first put since its last flush.
    at_first_put: ThreadLocal<Cell<Option<u64>>>,
    last: Mutex<Option<Cause>>,
}

/// The count of losses that a flush need not report.
pub struct Mark(u64);

impl<Cause> Default for Losses<Cause> {
    fn default() -> Self {
        let (count, reported, at_first_put, last) = Default::default();
        Self { count, reported, at_first_put, last }
    }
}

impl<Cause: Clone> Losses<Cause> {
    /// Call this on the caller's thread, before any of its put can be lost.
    pub fn note_put(&self) {
        let first = self.at_first_put.get_or_default();
        first.set(first.get().or_else(|| Some(self.count.load(SeqCst))));
    }

    pub fn add(&self, cause: Cause) {
        *self.last.lock() = Some(cause);
        self.count.fetch_add(1, SeqCst);
    }

    pub fn begin_flush(&self) -> Mark {
        let first = self.at_first_put.get().and_then(Cell::get);
        Mark(self.reported.load(SeqCst).min(first.unwrap_or(u64::MAX)))
    }

    /// Ends a flush that has waited for all writes, with the last loss if it must report any.
    pub fn end_flush(&self, Mark(before): Mark) -> Result<(), Cause> {
        self.at_first_put.get().map(Cell::take);
        let count = self.count.load(SeqCst);
        self.reported.fetch_max(count, SeqCst);
        self.last.lock().clone().filter(|_| count > before).map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flushes_under_way_all_hear_of_a_loss_and_a_later_one_does_not() {
        let losses = Losses::default();
        let marks = [losses.begin_flush(), losses.begin_flush()];
        losses.add("full");
        assert_eq!(marks.map(|mark| losses.end_flush(mark)), [Err("full"); 2]);
        losses.note_put();
        assert_eq!(losses.end_flush(losses.begin_flush()), Ok(()));
    }
}
