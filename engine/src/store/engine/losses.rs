//! Writes that were lost, and the flushes that have yet to hear of them.
//!
//! A loss is reported by the next flush, by all that are under way, and by the next flush of each
//! thread that had put before it. So one thread's flush never hides a loss from another's.

use std::collections::BTreeMap;

use crate::io::Caller;
use crate::sync::Mutex;

/// Past this many threads, the one that has not put for longest is forgotten. Most have ended.
const MAX_WRITERS: usize = 4096;

pub struct Losses<Cause>(Mutex<State<Cause>>);

struct State<Cause> {
    count: u64,
    last: Option<Cause>,
    /// How many of them some flush has reported.
    reported: u64,
    puts: u64,
    writers: BTreeMap<Caller, Writer>,
}

struct Writer {
    /// The losses that came before its first put, or that it has been told of.
    known: u64,
    last_put: u64,
}

/// The count of losses that a flush need not report.
pub struct Mark(u64);

impl<Cause> Default for Losses<Cause> {
    fn default() -> Self {
        let (count, last, reported, puts, writers) = Default::default();
        Self(State { count, last, reported, puts, writers }.into())
    }
}

impl<Cause: Clone> Losses<Cause> {
    /// Call this on the caller's thread, before any of its put can be lost.
    pub fn note_put(&self) {
        let State { count, puts, writers, .. } = &mut *self.0.lock();
        *puts += 1;
        let new = Writer { known: *count, last_put: 0 };
        writers.entry(Caller::current()).or_insert(new).last_put = *puts;
        if writers.len() > MAX_WRITERS
            && let Some((&idlest, _)) = writers.iter().min_by_key(|(_, writer)| writer.last_put)
        {
            writers.remove(&idlest);
        }
    }

    pub fn add(&self, cause: Cause) {
        let mut state = self.0.lock();
        (state.count, state.last) = (state.count + 1, Some(cause));
    }

    pub fn begin_flush(&self) -> Mark {
        let state = self.0.lock();
        let known = state.writers.get(&Caller::current()).map_or(u64::MAX, |writer| writer.known);
        Mark(state.reported.min(known))
    }

    /// Ends a flush that has waited for all writes, with the last loss if it must report any.
    pub fn end_flush(&self, Mark(before): Mark) -> Result<(), Cause> {
        let State { count, last, reported, writers, .. } = &mut *self.0.lock();
        *reported = *count;
        writers.entry(Caller::current()).and_modify(|writer| writer.known = *count);
        last.clone().filter(|_| *count > before).map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::io::Errand;

    #[test]
    fn flushes_under_way_all_hear_of_a_loss_and_a_later_one_does_not() {
        let losses = Losses::default();
        let marks = [losses.begin_flush(), losses.begin_flush()];
        losses.add("full");
        assert_eq!(marks.map(|mark| losses.end_flush(mark)), [Err("full"); 2]);
        losses.note_put();
        assert_eq!(losses.end_flush(losses.begin_flush()), Ok(()));
    }

    #[test]
    fn a_thread_that_acts_for_a_writer_hears_what_that_would() {
        let (losses, writer) = (Losses::default(), Caller::current());
        let flush_for = |caller: Caller| {
            caller.adopt();
            losses.end_flush(losses.begin_flush())
        };
        let other = Errand::start(Caller::current).wait(Duration::from_secs(60)).unwrap();
        losses.note_put();
        losses.add("full");
        let outcomes = [other, other, writer, writer].map(flush_for);
        assert_eq!(outcomes, [Err("full"), Ok(()), Err("full"), Ok(())]);
    }
}
