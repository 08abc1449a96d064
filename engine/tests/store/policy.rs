//! What eviction keeps, and what the daily budget lets through to the disk.

use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use rewarm::{DailyWrites, Replay, Settings};
use tempfile::tempdir;

use crate::fixture::*;
use crate::rig::rigged;

/// Requests as (chat, blocks), in order of arrival.
fn chats(seed: u64, count: u64, mut turns: impl FnMut(&mut Rng) -> usize) -> Vec<(u64, usize)> {
    let (mut random, mut requests) = (Rng::with_seed(seed), Vec::new());
    for chat in 0..count {
        let (mut at, first) = (chat, random.usize(2..12));
        for turn in 0..turns(&mut random) {
            requests.push((at, chat, first + turn));
            at += random.u64(1..40);
        }
    }
    requests.sort_unstable();
    requests.into_iter().map(|(_, chat, blocks)| (chat, blocks)).collect()
}

/// Most never come back, and the rest come back often.
fn few_long_chats() -> Vec<(u64, usize)> {
    chats(1, 1000, |random| if random.bool() || random.bool() { 1 } else { 8 })
}

fn replayed(requests: &[(u64, usize)], capacity: u64) -> usize {
    let mut replay = Replay::new(capacity);
    let keys = |chat, blocks| (0..blocks).map(move |depth| format!("{chat}/{depth}"));
    requests.iter().map(|&(chat, blocks)| replay.request(keys(chat, blocks))).sum()
}

fn under_lru(requests: &[(u64, usize)], capacity: usize) -> usize {
    let (mut held, mut hits) = (Vec::new(), 0);
    for &(chat, blocks) in requests {
        hits += held.extract_if(.., |&mut (of, _)| of == chat).count();
        held.splice(..0, (0..blocks).map(|depth| (chat, depth)));
        held.truncate(capacity);
    }
    hits
}

#[test]
fn where_reuse_foretells_nothing_the_policy_is_lru() {
    let pairs = chats(2, 2000, |_| 2);
    for capacity in [100, 200, 400] {
        assert_eq!(replayed(&pairs, capacity as u64), under_lru(&pairs, capacity), "{capacity}");
    }
}

#[test]
fn a_new_working_set_is_taken_for_a_scan_only_at_first() {
    let pass = |first: u64| (first..first + 90).map(|chat| (chat, 10));
    let old: Vec<_> = (0..20).flat_map(|_| pass(0)).collect();
    let with_new = |passes| [old.clone(), (0..passes).flat_map(|_| pass(100)).collect()].concat();
    assert_eq!(replayed(&with_new(4), 1000) - replayed(&with_new(3), 1000), 900);
}

#[test]
fn a_store_beats_lru_as_its_replay_does() {
    let requests = few_long_chats();
    for (dram, disk) in [(5 * MIB, 0), (0, 5 * MIB)] {
        let (dir, mut hits) = (tempdir().unwrap(), 0);
        let (store, kv) = open(dir.path(), dram, disk);
        for &(chat, blocks) in &requests {
            let chain = Chain::new(chat, blocks, 16 * KIB);
            let present = kv.prefix(&chain.keys).unwrap();
            hits += present - Chain::new(chat, present, 16 * KIB).misses(&kv);
            chain.put(&kv);
        }
        let stats = store.stats().unwrap();
        let capacity = stats.dram.blocks + stats.disk.blocks;
        let (replayed, lru) = (replayed(&requests, capacity), under_lru(&requests, capacity as _));
        assert!(hits.abs_diff(replayed) < replayed / 10, "{hits} against {replayed}");
        assert!(hits > lru + lru / 5, "{hits} against {lru}");
    }
}

#[test]
fn a_scan_leaves_reused_chains_in_place() {
    for (dram, disk) in [(8 * MIB, 0), (0, 8 * MIB)] {
        for scan_chains in [1, 200] {
            let dir = tempdir().unwrap();
            let (_store, kv) = open(dir.path(), dram, disk);
            let hot: Vec<_> = (0..20).map(|seed| Chain::new(seed, 10, 16 * KIB).put(&kv)).collect();
            (0..3).flat_map(|_| &hot).for_each(|chain| assert_eq!(chain.misses(&kv), 0));
            for seed in 0..scan_chains {
                Chain::new(100 + seed as u64, 2000 / scan_chains, 16 * KIB).put(&kv);
            }
            assert_eq!(hot.iter().map(|chain| chain.misses(&kv)).sum::<usize>(), 0);
        }
    }
}

#[test]
fn the_daily_budget_holds_across_restarts_and_lets_reused_chains_through() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    // A fifth of it may be written at once.
    let daily_writes = Some(DailyWrites::Bytes(40 * MIB as u64));
    let rationed = Settings { daily_writes, ..settings(dir.path(), 64 * MIB, 256 * MIB) };
    let on_disk = |chain: &Chain| chain.leading(&open(dir.path(), 0, 256 * MIB).1);

    let (store, kv) = open_on(&rationed, environment.clone());
    let flood = Chain::new(1, 512, 32 * KIB).put(&kv);
    store.flush().unwrap();
    let stats = store.stats().unwrap();
    assert_eq!((on_disk(&flood), stats.skipped, stats.dram.blocks), (224, 288, 512));
    assert_eq!(stats.skipped_bytes, 288 * 32 * KIB as u64);
    store.close().unwrap();

    let (store, kv) = open_on(&rationed, environment);
    let [reused, unused] = [2, 3].map(|seed| Chain::new(seed, 16, 32 * KIB).put(&kv));
    assert_eq!(reused.misses(&kv), 0);
    let exempt = Chain::new(4, 16, 32 * KIB).put(&kv.unrationed());
    store.flush().unwrap();
    assert!(on_disk(&unused) < 16);
    assert_eq!([&reused, &exempt].map(on_disk), [16, 16]);

    rig.ahead_ms.store(6 * 3_600_000, SeqCst);
    let later = Chain::new(5, 16, 32 * KIB).put(&kv);
    store.flush().unwrap();
    assert_eq!(on_disk(&later), 16);

    rig.ahead_ms.store(24 * 3_600_000, SeqCst);
    assert_eq!(unused.misses(&kv), 0);
    store.flush().unwrap();
    assert_eq!(on_disk(&unused), 16);
}
