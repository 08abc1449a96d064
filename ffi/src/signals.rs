//! Keeps the engine's threads and sockets out of the program's signal handling.

use std::mem::MaybeUninit;

use rewarm::Error;
use rewarm::io::Caller;

use crate::status::Result;

/// A thread's own faults, which must still reach a crash handler.
const FAULTS: [i32; 6] =
    [libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSEGV, libc::SIGSYS, libc::SIGTRAP];

/// Runs `work` on a thread that takes no signals, as do the threads that it starts.
///
/// Rust and Python ignore `SIGPIPE`, but it kills a C program whose remote hangs up. And a program
/// that blocks `SIGTERM` to wait for it would lose it to any thread that does not.
pub fn masked<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let caller = Caller::current();
    let work = || {
        caller.adopt();
        let mut set = MaybeUninit::uninit();
        // SAFETY: the first call initialises the set.
        unsafe {
            libc::sigfillset(set.as_mut_ptr());
            for fault in FAULTS {
                libc::sigdelset(set.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
        }
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("rewarm-call".into());
        let refused = |cause| Error::Io { action: "start", path: "a thread".into(), cause };
        let running = thread.spawn_scoped(scope, work).map_err(refused)?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
