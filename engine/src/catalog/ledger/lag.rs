//! Lookups that wait for another thread to read the log, because they may not wait for a disk.

use std::time::Duration;

use crate::sync::channel::{self, Sender};
use crate::sync::{self, Condvar, Instant, Mutex};

/// How long lookups wait for a helper. Time counts from the first that is unanswered, so a hung
/// disk costs this once and not once a lookup.
#[derive(Clone, Copy)]
pub struct Patience {
    pub usual: Duration,
    /// While a snapshot is written, or a large one is read.
    pub behind_long_work: Duration,
}

#[derive(Default)]
pub struct Lag {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// Wakes the helper, which starts at the first need and ends when this is dropped.
    helper: Option<Sender<()>>,
    asked: u64,
    answered: u64,
    unanswered_since: Option<Instant>,
    long_works: usize,
}

/// Tells lookups, while it lasts, that an answer is far off.
pub struct LongWork<'a>(&'a Lag);

impl Lag {
    pub fn is_behind(&self) -> bool {
        self.state.lock().unanswered_since.is_some()
    }

    /// Has a thread run `help`, which must call [`Lag::answer`]. Says whether that came in time.
    pub fn ask(&self, patience: Patience, help: impl Fn() + Send + 'static) -> bool {
        let mut state = self.state.lock();
        if state.helper.is_none() {
            let (wake, woken) = channel::bounded(1);
            let work = move || std::iter::from_fn(|| woken.recv().ok()).for_each(|()| help());
            state.helper = sync::spawn("follow", work).ok().map(|()| wake);
        }
        let Some(helper) = &state.helper else { return false };
        let _ = helper.send(());
        state.asked += 1;
        let (turn, since) = (state.asked, *state.unanswered_since.get_or_insert_with(Instant::now));
        while state.answered < turn {
            let wait =
                if state.long_works > 0 { patience.behind_long_work } else { patience.usual };
            let Some(left) = wait.checked_sub(since.elapsed()).filter(|left| !left.is_zero())
            else {
                return false;
            };
            self.changed.wait_for(&mut state, left);
        }
        true
    }

    /// Runs `catch_up` for all who have asked so far.
    pub fn answer(&self, catch_up: impl FnOnce()) {
        let turn = self.state.lock().asked;
        catch_up();
        let mut state = self.state.lock();
        state.answered = turn;
        state.unanswered_since = (state.asked > turn).then(Instant::now);
        self.changed.notify_all();
    }

    pub fn long_work(&self) -> LongWork<'_> {
        self.state.lock().long_works += 1;
        self.changed.notify_all();
        LongWork(self)
    }
}

impl Drop for LongWork<'_> {
    fn drop(&mut self) {
        self.0.state.lock().long_works -= 1;
    }
}
