//! The calls that take keys alone: where their blocks lie, and bringing those nearer.

use rewarm::TierKind;

use crate::batch::{CheckedKey, Key, checked_keys};
use crate::handle::{self, Handle};
use crate::namespace::Namespace;
use crate::pointer::{output, outputs};
use crate::status::{Result, Status, guard};
use crate::transfer::Transfer;

/// Where a block lies.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "C has no scopes")]
pub enum Tier {
    /// Nowhere that is known.
    RewarmTierNone = 0,
    /// GPU memory.
    RewarmTierHbm = 1,
    /// Host memory.
    RewarmTierDram = 2,
    /// A local drive.
    RewarmTierDisk = 3,
    /// The store that hosts share.
    RewarmTierRemote = 4,
}

/// The arguments that every call on a list of keys has.
///
/// # Safety
/// The contract.
unsafe fn with_keys<'a>(
    kv: *const Namespace,
    keys: *const Key,
    count: usize,
) -> Result<(&'a rewarm::Namespace, &'a [CheckedKey])> {
    // SAFETY: the contract.
    unsafe { Ok((&Namespace::at(kv)?.0, checked_keys(keys, count, "keys")?)) }
}

/// Counts the leading keys that are present in any tier. It is a hint: a get may still miss. With a
/// remote, it waits up to three seconds for that one's answer.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_prefix(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
    present: *mut usize,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        let present = output(present, 0, "present")?;
        let (kv, keys) = with_keys(kv, keys, key_count)?;
        *present = kv.prefix(keys)?;
        Ok(())
    })
}

/// Moves as much of a chain into DRAM as fits, and waits for that.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_prefetch(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the contract.
        let (kv, keys) = unsafe { with_keys(kv, keys, key_count) }?;
        kv.begin_prefetch(keys)?.wait()?;
        Ok(())
    })
}

/// Sets `tiers[i]` to the fastest tier of each key. It is a hint, and asks no remote.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_locate(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
    tiers: *mut Tier,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        let (kv, keys) = with_keys(kv, keys, key_count)?;
        let tiers = outputs(tiers, key_count, Tier::RewarmTierNone, "tiers")?;
        for (tier, found) in tiers.iter_mut().zip(kv.locate(keys)?) {
            *tier = match found {
                None => Tier::RewarmTierNone,
                Some(TierKind::Hbm) => Tier::RewarmTierHbm,
                Some(TierKind::Dram) => Tier::RewarmTierDram,
                Some(TierKind::Disk) => Tier::RewarmTierDisk,
                Some(TierKind::Remote) => Tier::RewarmTierRemote,
            };
        }
        Ok(())
    })
}

/// Counts a use of a chain, for eviction, without reading it.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_touch(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the contract.
        let (kv, keys) = unsafe { with_keys(kv, keys, key_count) }?;
        Ok(kv.touch(keys)?)
    })
}

/// Starts what rewarm_prefix does, and returns at once. The transfer's results say which keys are
/// present, so the prefix ends at the first that is false.
///
/// Ownership: the keys are copied. Free `*transfer` with rewarm_transfer_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_start_lookup(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
    transfer: *mut *mut Transfer,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        handle::make(transfer, || {
            let (kv, keys) = with_keys(kv, keys, key_count)?;
            Ok(kv.begin_lookup(keys)?.into())
        })
    })
}

/// Starts a prefetch, and returns at once. The transfer's results say which blocks it moved. If
/// `transfer` is NULL, the prefetch runs to its end by itself.
///
/// Ownership: the keys are copied. Free `*transfer` with rewarm_transfer_free. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_start_prefetch(
    kv: *const Namespace,
    keys: *const Key,
    key_count: usize,
    transfer: *mut *mut Transfer,
) -> Status {
    // SAFETY: the contract.
    guard(|| unsafe {
        if transfer.is_null() {
            let (kv, keys) = with_keys(kv, keys, key_count)?;
            return Ok(kv.prefetch(keys)?);
        }
        handle::make(transfer, || {
            let (kv, keys) = with_keys(kv, keys, key_count)?;
            Ok(kv.begin_prefetch(keys)?.into())
        })
    })
}

/// Starts moving the most recently used blocks into DRAM, until that is half full. Call it as the
/// engine starts, so that its first requests need not wait for the disk.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rewarm_start_warming(kv: *const Namespace) -> Status {
    // SAFETY: the contract.
    guard(|| Ok(unsafe { Namespace::at(kv) }?.0.warm()?))
}
