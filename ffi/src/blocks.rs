//! The calls that store and fetch blocks.

use crate::batch::{Batch, Call};
use crate::handle::{self, Handle};
use crate::namespace::Namespace;
use crate::pointer::outputs;
use crate::status::{Result, Status, guard};
use crate::transfer::Transfer;

#[derive(Clone, Copy)]
enum Direction {
    Put,
    Get,
}

/// # Safety
/// The contract, and the batch's memory lasts until the transfer has ended or is dropped.
#[inline]
unsafe fn begin(
    direction: Direction,
    kv: *const Namespace,
    Call { after, keys, blocks }: Call<'_>,
    caller_waits: bool,
) -> Result<rewarm::Transfer> {
    // SAFETY: the caller vouches for the handle and the memory.
    unsafe {
        let Namespace(kv) = Namespace::at(kv)?;
        Ok(match direction {
            Direction::Put => kv.begin_put(after, keys, blocks, caller_waits),
            Direction::Get => kv.begin_get(after, keys, blocks, caller_waits),
        }?)
    }
}

/// # Safety
/// The contract, by which the caller keeps the batch's memory.
unsafe fn start(
    direction: Direction,
    kv: *const Namespace,
    batch: *const Batch,
    transfer: *mut *mut Transfer,
) -> Status {
    // SAFETY: the caller vouches for all three.
    guard(|| unsafe {
        handle::make(transfer, || Ok(begin(direction, kv, Call::of(batch)?, false)?.into()))
    })
}

/// Stores blocks. When it returns, other processes see them. It waits when the disk is behind.
///
/// Ownership: the fragments may be reused when it returns. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_put(kv: *const Namespace, batch: *const Batch) -> Status {
    // SAFETY: the contract, and the transfer ends before the call does.
    guard(|| unsafe {
        begin(Direction::Put, kv, Call::of(batch)?, true)?.wait()?;
        Ok(())
    })
}

/// Fills blocks, and sets `hits[i]` for each key. A miss leaves its block's bytes unspecified.
///
/// Ownership: nothing touches the fragments once it returns, on a GPU too. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_get(
    kv: *const Namespace,
    batch: *const Batch,
    hits: *mut bool,
) -> Status {
    // SAFETY: the contract, and the transfer ends before the call does.
    guard(|| unsafe {
        let call = Call::of(batch)?;
        let hits = outputs(hits, call.keys.len(), false, "hits")?;
        hits.copy_from_slice(&begin(Direction::Get, kv, call, true)?.wait()?);
        Ok(())
    })
}

/// Starts a put, and returns at once. With a DRAM tier, the transfer ends without waiting for the
/// disk. Its results say which blocks were accepted.
///
/// Ownership: the batch and its arrays are copied. The fragments' memory is borrowed until the
/// transfer has ended or is freed. Free `*transfer` with rewarm_transfer_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_start_put(
    kv: *const Namespace,
    batch: *const Batch,
    transfer: *mut *mut Transfer,
) -> Status {
    // SAFETY: the contract.
    unsafe { start(Direction::Put, kv, batch, transfer) }
}

/// Starts a get, and returns at once. The transfer's results say which keys hit.
///
/// Ownership: as for rewarm_start_put. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_start_get(
    kv: *const Namespace,
    batch: *const Batch,
    transfer: *mut *mut Transfer,
) -> Status {
    // SAFETY: the contract.
    unsafe { start(Direction::Get, kv, batch, transfer) }
}
