//! Budgets, eviction and erasure.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rewarm::{Dtype, Settings, Store};
use tempfile::tempdir;

use crate::fixture::*;
use crate::rig::{TOTAL_BYTES, rigged};

const ONE_TIER: [(usize, usize); 2] = [(8 * MIB, 0), (0, 8 * MIB)];

#[test]
fn the_least_recently_used_chain_goes_first_and_from_its_tail() {
    for (dram, disk) in ONE_TIER {
        let dir = tempdir().unwrap();
        let (_store, kv) = open(dir.path(), dram, disk);
        let [used, unused] = [1, 2].map(|seed| Chain::new(seed, 100, 32 * KIB).put(&kv));
        assert_eq!(used.misses(&kv), 0);
        let new = Chain::new(3, 100, 32 * KIB).put(&kv);
        assert_eq!((used.leading(&kv), new.leading(&kv)), (100, 100));
        assert!((40..60).contains(&unused.leading(&kv)));
    }
}

#[test]
fn a_use_passes_the_writes_that_wait_for_the_disk() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (store, kv) = open_on(&settings(dir.path(), 64 * MIB, 8 * MIB), environment);
    let [old, _newer] = [1, 2].map(|seed| Chain::new(seed, 3, MIB).put(&kv));
    store.flush().unwrap();
    rig.holds_writes.store(true, SeqCst);
    // Its thread takes no more orders while this many writes are in flight.
    (10..140).for_each(|seed| _ = Chain::new(seed, 1, 10).put(&kv));
    Chain::new(3, 3, MIB).put(&kv);
    let old = old.put(&kv);
    rig.holds_writes.store(false, SeqCst);
    store.close().unwrap();
    assert_eq!(old.misses(&open(dir.path(), 0, 8 * MIB).1), 0);
}

#[test]
fn a_chain_longer_than_the_tier_keeps_its_head() {
    for (dram, disk) in ONE_TIER {
        let dir = tempdir().unwrap();
        let (_store, kv) = open(dir.path(), dram, disk);
        assert!(kv.prefix(&Chain::new(1, 1000, 32 * KIB).put(&kv).keys).unwrap() > 240);
    }
}

#[test]
fn churn_of_mixed_sizes_stays_within_the_budgets_and_uses_them() {
    for cannot_punch in [false, true] {
        let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
        rig.cannot_punch.store(cannot_punch, SeqCst);
        let (store, kv) = open_on(&settings(dir.path(), 8 * MIB, 16 * MIB), environment);
        let mut random = fastrand::Rng::with_seed(5);
        for seed in 0..400 {
            let sizes =
                (0..random.usize(1..20)).map(|_| random.usize(1..2 << (seed % 17))).collect();
            let chain = Chain::of_sizes(seed, sizes).put(&kv);
            assert_eq!(chain.misses(&kv), 0);
            if seed % 10 == 9 {
                store.flush().unwrap();
                assert!(allocated(dir.path()) <= 16 * MIB as u64, "{seed} {cannot_punch}");
            }
        }
        let stats = store.stats().unwrap();
        for tier in [stats.dram, stats.disk] {
            assert!(tier.evictions > 0 && tier.damaged + tier.errors == 0, "{tier:?}");
            assert!(
                (tier.budget_bytes * 3 / 4..=tier.budget_bytes).contains(&tier.used_bytes),
                "{tier:?}"
            );
        }
    }
}

#[test]
fn the_index_stays_short_however_often_blocks_are_used() {
    let dir = tempdir().unwrap();
    let (store, kv) = open(dir.path(), MIB, MIB);
    let chain = Chain::new(1, 100, 10).put(&kv);
    store.flush().unwrap();
    (0..300).for_each(|_| assert_eq!(chain.misses(&kv), 0));
    store.close().unwrap();
    assert!(allocated(dir.path()) < 100 * KIB as u64);
    assert_eq!(chain.misses(&open(dir.path(), 0, MIB).1), 0);
}

#[test]
fn a_lower_budget_applies_at_the_next_open_but_not_to_an_inspection() {
    let dir = tempdir().unwrap();
    let chain = Chain::new(1, 300, 32 * KIB).put(&open(dir.path(), 0, 64 * MIB).1);
    let unnamed = Settings { disk: None, ..settings(dir.path(), 0, 0) };
    let disk = Store::inspect(&unnamed).unwrap().stats().unwrap().disk;
    assert_eq!((disk.blocks, disk.budget_bytes), (300, 64 * MIB as u64));
    let (_store, kv) = open(dir.path(), 0, 4 * MIB);
    assert!(allocated(dir.path()) <= 4 * MIB as u64);
    assert!(chain.leading(&kv) > 110);
}

#[test]
fn with_no_budget_a_fifth_of_the_disk_stays_free() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    rig.free_bytes.store(TOTAL_BYTES / 5 + 8 * MIB as u64, SeqCst);
    let (store, kv) = open_on(&Settings { disk: None, ..settings(dir.path(), 0, 0) }, environment);
    (0..40).for_each(|seed| _ = Chain::new(seed, 16, 32 * KIB).put(&kv));
    assert!((6 * MIB as u64..=8 * MIB as u64).contains(&allocated(dir.path())));

    rig.free_bytes.store(TOTAL_BYTES / 10, SeqCst);
    let error = kv.put(&[b"k"], &[b"v"]).unwrap_err().to_string();
    assert!(error.contains("80% full"), "{error}");
    store.gc(None).unwrap();
    assert_eq!(store.stats().unwrap().disk.blocks, 0);
}

#[test]
fn an_opener_with_no_budget_evicts_nothing_that_a_named_one_keeps() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let open =
        |disk| open_on(&Settings { disk, ..settings(dir.path(), 0, 0) }, environment.clone());
    let chain = Chain::new(0, 16, 32 * KIB).put(&open(Some(8 << 20)).1);
    for free_bytes in [TOTAL_BYTES / 2, TOTAL_BYTES / 10, TOTAL_BYTES / 10] {
        rig.free_bytes.store(free_bytes, SeqCst);
        assert_eq!(chain.leading(&open(None).1), 16);
    }
    let (_store, kv) = open(None);
    (1..9).for_each(|seed| _ = Chain::new(seed, 4, 32 * KIB).put(&kv));
    assert!(allocated(dir.path()) < 640 * KIB as u64, "it grew on a disk that is over 80% full");
}

#[test]
fn blocks_past_max_age_miss_are_erased_and_can_be_put_again() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let max_age = Some(Duration::from_secs(3600));
    let (store, kv) =
        open_on(&Settings { max_age, ..settings(dir.path(), 16 * MIB, 16 * MIB) }, environment);
    let [again, old] = [1, 2].map(|seed| Chain::new(seed, 32, 32 * KIB).put(&kv));
    store.flush().unwrap();
    rig.ahead_ms.store(3_601_000, SeqCst);
    assert_eq!((old.leading(&kv), old.misses(&kv)), (0, 32));
    let again = again.put(&kv);
    store.flush().unwrap();
    store.gc(None).unwrap();
    let stats = store.stats().unwrap();
    assert_eq!((again.misses(&kv), stats.dram.blocks, stats.disk.blocks), (0, 32, 32));
    assert!(allocated(dir.path()) < 1200 * KIB as u64);
}

#[test]
fn purge_erases_one_namespace_bytes_and_all() {
    let dir = tempdir().unwrap();
    let (store, kv) = open(dir.path(), 16 * MIB, 16 * MIB);
    let secret = store.namespace("private", Dtype::Bytes).unwrap();
    let kept = Chain::new(1, 10, 1000).put(&kv);
    secret.put(&[b"a secret key"], &[b"a secret prompt"]).unwrap();
    assert_eq!(store.purge(Some("private")).unwrap().local.blocks, 1);
    assert_eq!((secret.prefix(&[b"a secret key"]).unwrap(), kept.misses(&kv)), (0, 0));
    for file in files(dir.path(), "") {
        let bytes = std::fs::read(&file).unwrap();
        assert!(
            !bytes.windows(8).any(|text| text == b"a secret" || text == b"private\""),
            "{file:?}"
        );
    }
    assert!(store.purge(Some("private")).unwrap_err().to_string().contains("no namespace"));
    assert_eq!(store.purge(None).unwrap().local.blocks, 10);
    assert_eq!(store.namespaces().unwrap(), []);
}
