//! Disks that hang, fill or vanish.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rewarm::{Environment, Error, Settings, Span};
use tempfile::tempdir;

use crate::fixture::*;
use crate::rig::rigged;

const BRIEF: Duration = Duration::from_millis(300);

#[test]
fn a_read_that_ends_after_its_deadline_changes_nothing_in_the_callers_memory() {
    let dir = tempdir().unwrap();
    let chain = Chain::new(1, 8, 100 * KIB).put(&open(dir.path(), 0, 64 * MIB).1);
    let (rig, environment) = rigged(BRIEF);
    let (store, kv) = open_on(&settings(dir.path(), 0, 64 * MIB), environment);
    rig.holds_reads.store(true, SeqCst);
    let mut out = chain.blanks();
    assert_eq!(kv.get(&chain.keys, &mut out).unwrap(), [false; 8]);
    assert_eq!((store.stats().unwrap().stalls, rig.value_reads.load(SeqCst)), (1, 0));
    eventually("gets no longer wait for the drive", || {
        let stalls = store.stats().unwrap().stalls;
        chain.misses(&kv) == 8 && store.stats().unwrap().stalls == stalls
    });

    rig.holds_reads.store(false, SeqCst);
    eventually("the late read has ended", || rig.value_reads.load(SeqCst) > 0);
    eventually("reads work again", || chain.misses(&kv) == 0);
    store.close().unwrap();
    assert!(out == chain.blanks());
}

#[test]
fn a_hung_disk_times_puts_out_while_dram_serves() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(BRIEF));
    let (store, kv) = open_on(&settings(dir.path(), 4 * MIB, 64 * MIB), environment);
    rig.holds_writes.store(true, SeqCst);
    let small = Chain::new(1, 4, KIB);
    eventually("a put ends in DRAM", || kv.put(&small.keys, &small.values).is_ok());
    assert_eq!(small.misses(&kv), 0);
    assert!(matches!(store.flush(), Err(Error::Timeout(_))));
    let large = Chain::new(2, 1, 8 * MIB);
    assert!(matches!(kv.put(&large.keys, &large.values), Err(Error::Timeout(_))));
    rig.holds_writes.store(false, SeqCst);
    eventually("the flush works", || store.flush().is_ok());
    assert_eq!(small.misses(&open(dir.path(), 0, 64 * MIB).1), 0);
}

#[test]
fn a_put_that_may_not_wait_reaches_the_disk_later_from_dram() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), 256 * MIB, 512 * MIB), environment);
    rig.holds_writes.store(true, SeqCst);
    let chain = Chain::new(1, 200, MIB);
    let blocks = chain.values.iter().map(|value| Span::of(value)).collect();
    // SAFETY: the values outlive the transfer.
    let transfer = unsafe { kv.begin_put(&[], &chain.keys, blocks, false) }.unwrap();
    assert_eq!(transfer.wait().unwrap(), [true; 200]);
    assert!(store.stats().unwrap().unwritten_bytes <= 128 * MIB as u64);
    rig.holds_writes.store(false, SeqCst);
    store.flush().unwrap();
    assert_eq!(chain.misses(&open(dir.path(), 0, 512 * MIB).1), 0);
}

#[test]
fn a_flush_reports_blocks_that_left_dram_before_the_disk_took_them() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), 16 * MIB, 512 * MIB), environment);
    rig.holds_writes.store(true, SeqCst);
    let value = vec![1; 4 * MIB];
    for key in 0..60u8 {
        // SAFETY: the value outlives the transfer.
        let transfer =
            unsafe { kv.begin_put(&[], &[[key]], [Span::of(&value)].into_iter().collect(), false) };
        transfer.unwrap().wait().unwrap();
    }
    rig.holds_writes.store(false, SeqCst);
    assert!(store.flush().unwrap_err().to_string().contains("left DRAM"));
    store.flush().unwrap();
}

#[test]
fn a_failed_write_is_reported_and_its_keys_are_absent() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), 0, 64 * MIB), environment.clone());
    let (before, refused) = (Chain::new(1, 4, KIB).put(&kv), Chain::new(2, 4, KIB));
    rig.is_full.store(true, SeqCst);
    assert!(matches!(kv.put(&refused.keys, &refused.values), Err(Error::Io { .. })));
    assert_eq!((before.misses(&kv), refused.leading(&kv)), (0, 0));
    store.close().unwrap();

    let (store, kv) = open_on(&settings(dir.path(), MIB, 64 * MIB), environment);
    let refused = refused.put(&kv);
    assert!(matches!(store.flush(), Err(Error::Io { .. })));
    rig.is_full.store(false, SeqCst);
    let refused = refused.put(&kv);
    store.close().unwrap();
    assert_eq!(refused.misses(&open(dir.path(), 0, 64 * MIB).1), 0);
}

#[test]
fn one_threads_flush_does_not_hide_a_loss_from_the_thread_that_put() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), MIB, 64 * MIB), environment);
    rig.is_full.store(true, SeqCst);
    let lost = Chain::new(1, 4, KIB).put(&kv);
    let elsewhere = || std::thread::scope(|scope| scope.spawn(|| store.flush()).join().unwrap());
    assert!(elsewhere().is_err());
    rig.is_full.store(false, SeqCst);
    elsewhere().unwrap();
    assert!(matches!(store.flush(), Err(Error::Io { .. })));
    let stored = lost.put(&kv);
    store.flush().unwrap();
    assert_eq!(stored.misses(&open(dir.path(), 0, 64 * MIB).1), 0);
}

#[test]
fn a_put_does_not_trust_an_index_that_it_could_not_read() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), 0, 64 * MIB), environment);
    let chain = Chain::new(1, 4, KIB).put(&kv);
    store.flush().unwrap();
    rig.holds_index.store(true, SeqCst);
    open(dir.path(), 0, 64 * MIB).0.purge(None).unwrap();
    let blocks = chain.values.iter().map(|value| Span::of(value)).collect();
    // SAFETY: the values outlive the transfer.
    let transfer = unsafe { kv.begin_put(&[], &chain.keys, blocks, false) }.unwrap();
    rig.holds_index.store(false, SeqCst);
    assert_eq!(transfer.wait().unwrap(), [true; 4]);
    store.flush().unwrap();
    assert_eq!(chain.misses(&open(dir.path(), 0, 64 * MIB).1), 0);
}

#[test]
fn a_lost_drive_costs_only_its_share() {
    let dirs = [tempdir().unwrap(), tempdir().unwrap()];
    let paths = dirs.iter().map(|dir| dir.path().to_owned()).collect();
    let settings = Settings { dirs: paths, ..settings(dirs[0].path(), 0, 128 * MIB) };
    let (store, kv) = open_on(&settings, Environment::default());
    let before = Chain::new(1, 16, MIB).put(&kv);
    store.flush().unwrap();
    std::fs::remove_dir_all(&dirs[0]).unwrap();
    assert_eq!(before.misses(&kv), 8);
    let after = Chain::new(2, 16, MIB).put(&kv);
    store.close().unwrap();
    std::fs::write(&dirs[0], "no directory").unwrap();

    let (store, kv) = open_on(&settings, Environment::default());
    assert_eq!((before.misses(&kv), after.misses(&kv), store.dirs().unwrap().len()), (8, 0, 1));
    std::fs::remove_file(&dirs[0]).unwrap();
}
