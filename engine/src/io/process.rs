//! Which process this is, so that what a parent opened is refused after `fork`.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static ID: AtomicU32 = AtomicU32::new(0);

extern "C" fn ask() {
    ID.store(std::process::id(), Relaxed);
}

/// This process's id, with no system call. A small get would make several.
pub fn process_id() -> u32 {
    // SAFETY: the handler takes no lock, so a child may run it. Registering it twice does no harm.
    if ID.load(Relaxed) == 0 && unsafe { libc::pthread_atfork(None, None, Some(ask)) } == 0 {
        ask();
    }
    Some(ID.load(Relaxed)).filter(|&id| id != 0).unwrap_or_else(std::process::id)
}
