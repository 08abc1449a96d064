//! Which process and which thread a call comes from.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

static ID: AtomicU32 = AtomicU32::new(0);

extern "C" fn ask() {
    ID.store(std::process::id(), Relaxed);
}

/// This process's id, with no system call. A small get would make several.
///
/// In a `fork` handler that was registered before ours, it is still the parent's.
pub fn process_id() -> u32 {
    // SAFETY: the handler takes no lock, so a child may run it. Registering it twice does no harm.
    if ID.load(Relaxed) == 0 && unsafe { libc::pthread_atfork(None, None, Some(ask)) } == 0 {
        ask();
    }
    Some(ID.load(Relaxed)).filter(|&id| id != 0).unwrap_or_else(std::process::id)
}

thread_local! {
    /// It has no destructor, so it still works while the process exits.
    static CALLER: Cell<Option<Caller>> = const { Cell::new(None) };
}

/// A thread, as a flush knows it: each that has put hears of a loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Caller(u64);

impl Caller {
    /// This thread, or the one that it acts for.
    pub fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let caller = CALLER.get().unwrap_or_else(|| Self(NEXT.fetch_add(1, Relaxed)));
        caller.adopt();
        caller
    }

    /// Has this thread act for that one from now on.
    pub fn adopt(self) {
        CALLER.set(Some(self));
    }
}
