//! Calls under way.

use std::ffi::c_int;
use std::time::Duration;

use crate::handle::Handle;
use crate::pointer::{output, outputs};
use crate::status::{Status, guard, invalid};

/// A put, get, lookup or prefetch under way. Once it has ended, nothing touches your memory.
pub struct Transfer {
    running: rewarm::Transfer,
}

impl Handle for Transfer {
    const KIND: &str = "transfer";
    const HOLDS_STORE: bool = false;
}

impl From<rewarm::Transfer> for Transfer {
    fn from(running: rewarm::Transfer) -> Self {
        Self { running }
    }
}

/// A timeout as `poll` takes it: a negative one is a century.
pub fn patience(timeout_ms: c_int) -> Duration {
    u64::try_from(timeout_ms).map_or(Duration::from_secs(u32::MAX.into()), Duration::from_millis)
}

/// A descriptor for poll or epoll. It becomes readable when the transfer has ended or has stalled,
/// and rewarm_transfer_wait then waits at most for a copy that has begun.
///
/// Ownership: the transfer's, which closes it. Do not read it or close it. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_transfer_descriptor(
    transfer: *const Transfer,
    descriptor: *mut c_int,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        let descriptor = output(descriptor, -1, "descriptor")?;
        *descriptor = Transfer::at(transfer)?.running.descriptor()?;
        Ok(())
    })
}

/// Waits at most `timeout_ms` for the end, well or badly, and says whether it has come. 0 only
/// looks, and a negative timeout has no limit.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_transfer_poll(
    transfer: *const Transfer,
    timeout_ms: c_int,
    has_ended: *mut bool,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        let has_ended = output(has_ended, false, "has_ended")?;
        *has_ended = Transfer::at(transfer)?.running.wait_for(patience(timeout_ms));
        Ok(())
    })
}

/// Waits for the end, and returns the transfer's status. `count` is its number of keys, to get a
/// result for each, or 0 to get none. It may be repeated.
///
/// Ownership: the transfer must still be freed. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_transfer_wait(
    transfer: *const Transfer,
    results: *mut bool,
    count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the contract.
        let Transfer { running } = unsafe { Transfer::at(transfer) }?;
        // The wait comes before any refusal, since the caller will reuse its memory next.
        let outcome = running.outcome();
        let keys = outcome.as_ref().map_or(count, Vec::len);
        if count != 0 && count != keys {
            return Err(invalid(format!("count is {count}, and the transfer has {keys} keys")));
        }
        // SAFETY: the contract.
        let results = unsafe { outputs(results, count, false, "results") }?;
        results.copy_from_slice(&outcome?[..count]);
        Ok(())
    })
}

/// Frees a transfer, or does nothing with NULL. One that has not ended is cancelled: this waits
/// only for a copy that has begun, and then nothing touches your memory.
///
/// Ownership: takes `transfer`. Threads: any, once no other call is using `transfer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_transfer_free(transfer: *mut Transfer) {
    // SAFETY: the contract.
    unsafe { Transfer::free(transfer) }
}
