//! What is put comes back, from every tier and on both I/O paths.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;

use rewarm::{Blocks, Dtype, Environment, Error, Span, TierKind};
use tempfile::tempdir;

use crate::fixture::*;
use crate::rig::rigged;

#[test]
fn every_size_survives_a_restart_on_both_io_paths() {
    let sizes = vec![1, 2, 63, 64, 65, 4095, 4096, 4097, 65_535, 65_536, 65_537, 3 * MIB + 1, 7];
    let (rig, on_threads) = rigged(PATIENT);
    rig.is_short.store(true, SeqCst);
    for environment in [Environment::default(), on_threads] {
        let dir = tempdir().unwrap();
        let settings = settings(dir.path(), 64 * MIB, 64 * MIB);
        let (store, kv) = open_on(&settings, environment.clone());
        let chain = Chain::of_sizes(1, sizes.clone()).put(&kv);
        assert_eq!(chain.misses(&kv), 0);
        assert_eq!(store.stats().unwrap().dram.hits, sizes.len() as u64);
        store.close().unwrap();

        let (store, kv) = open_on(&settings, environment);
        assert_eq!(chain.misses(&kv), 0);
        assert_eq!(store.stats().unwrap().disk.hits, sizes.len() as u64);
    }
}

#[test]
fn a_value_of_over_256_mib_comes_back() {
    for (dram, disk) in [(300 * MIB, 0), (0, 300 * MIB)] {
        let dir = tempdir().unwrap();
        let (_store, kv) = open(dir.path(), dram, disk);
        assert_eq!(Chain::new(1, 1, 256 * MIB + 3).put(&kv).misses(&kv), 0);
    }
}

#[test]
fn fragments_are_gathered_and_scattered_at_any_boundary() {
    let dir = tempdir().unwrap();
    let (store, _) = open(dir.path(), 0, 64 * MIB);
    let kv = store.namespace("floats", Dtype::Bf16).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for round in 0..40u8 {
        let bytes = random.usize(1..300 * KIB);
        let value: Vec<_> =
            (0..bytes).map(|at| if at % 2 == 1 { 63 } else { random.u8(..) }).collect();
        let mut cut = || {
            let (mut pieces, mut rest) = (Vec::new(), &value[..]);
            while !rest.is_empty() {
                let most = 1 << random.u8(1..18);
                let (piece, after) = rest.split_at(random.usize(..most).min(rest.len()));
                pieces.push(piece.to_vec());
                rest = after;
            }
            pieces
        };
        let (source, mut out) = (cut(), cut());
        out.iter_mut().for_each(|piece| piece.fill(0));
        let (mut from, mut to) = (Blocks::new(), Blocks::new());
        from.push(source.iter().map(|piece| Span::of(piece)));
        to.push(out.iter_mut().map(|piece| Span::of_mut(piece)));
        // SAFETY: the pieces outlive both transfers.
        let hits = unsafe {
            kv.begin_put(&[], &[[round]], from, false).unwrap().wait().unwrap();
            kv.begin_get(&[], &[[round]], to, false).unwrap().wait().unwrap()
        };
        assert!(hits == [true] && out.concat() == value);
    }
}

#[test]
fn the_first_value_of_a_key_stays_and_namespaces_are_apart() {
    let dir = tempdir().unwrap();
    for _restart in 0..2 {
        let (store, kv) = open(dir.path(), MIB, MIB);
        let other = store.namespace("other", Dtype::Bytes).unwrap();
        if kv.prefix(&[b"k"]).unwrap() == 0 {
            kv.put(&[b"k", b"k"], &[b"first", b"twice"]).unwrap();
            assert_eq!(other.prefix(&[b"k"]).unwrap(), 0);
        }
        kv.put(&[b"k"], &[b"later"]).unwrap();
        other.put(&[b"k"], &[b"other"]).unwrap();
        for (namespace, expected) in [(&kv, b"first"), (&other, b"other")] {
            let mut out = [[0; 5]];
            assert_eq!(namespace.get(&[b"k"], &mut out).unwrap(), [true]);
            assert_eq!(&out[0], expected);
        }
    }
}

#[test]
fn a_prefetch_or_a_second_read_brings_blocks_into_dram() {
    let dir = tempdir().unwrap();
    let (store, kv) = open(dir.path(), 0, 64 * MIB);
    let chains = [1, 2].map(|seed| Chain::new(seed, 50, 100 * KIB).put(&kv));
    store.close().unwrap();
    let (store, kv) = open(dir.path(), 64 * MIB, 64 * MIB);
    let all_in = |chain: &Chain, tier| kv.locate(&chain.keys).unwrap() == [Some(tier); 50];
    assert!(chains[0].misses(&kv) == 0 && all_in(&chains[0], TierKind::Disk));
    assert_eq!(chains[0].misses(&kv), 0);
    kv.prefetch(&chains[1].keys).unwrap();
    for chain in &chains {
        eventually("in DRAM", || all_in(chain, TierKind::Dram));
        assert_eq!(chain.misses(&kv), 0);
    }
    assert_eq!(store.stats().unwrap().dram.hits, 100);
}

#[test]
fn a_warm_up_takes_the_latest_chains_heads_first() {
    let dir = tempdir().unwrap();
    let (store, kv) = open(dir.path(), 0, 64 * MIB);
    let [old, recent, latest] = [1, 2, 3].map(|seed| Chain::new(seed, 10, 300 * KIB).put(&kv));
    store.close().unwrap();
    let (store, kv) = open(dir.path(), 8 * MIB, 64 * MIB);
    kv.warm().unwrap();
    eventually("half full", || store.stats().unwrap().dram.blocks == 13);
    let in_dram = |chain: &Chain| {
        let tiers = kv.locate(&chain.keys).unwrap();
        tiers.into_iter().take_while(|&tier| tier == Some(TierKind::Dram)).count()
    };
    assert_eq!([&old, &recent, &latest].map(in_dram), [0, 3, 10]);
}

#[test]
fn opening_reads_no_value_and_neighbours_are_read_together() {
    let dir = tempdir().unwrap();
    let chain = Chain::new(1, 2000, 4 * KIB).put(&open(dir.path(), 0, 64 * MIB).1);
    let (rig, environment) = rigged(PATIENT);
    let (_store, kv) = open_on(&settings(dir.path(), 0, 64 * MIB), environment);
    assert_eq!((chain.leading(&kv), rig.value_reads.load(SeqCst)), (2000, 0));
    assert_eq!(chain.misses(&kv), 0);
    assert!(rig.value_reads.load(SeqCst) <= 12);
}

#[test]
fn a_destination_of_the_wrong_size_is_an_error_and_loses_nothing() {
    let dir = tempdir().unwrap();
    let (_store, kv) = open(dir.path(), 0, MIB);
    let chain = Chain::new(1, 1, 100).put(&kv);
    let error = kv.get(&chain.keys, &mut [[0; 99]]).unwrap_err();
    assert!(matches!(&error, Error::Invalid(why) if why.contains("100") && why.contains("99")));
    assert_eq!(chain.misses(&kv), 0);
}

#[test]
fn a_prefetch_of_any_length_is_read_whole_and_one_behind_it_ends_at_once() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    // With the large values between them, each small one takes a read of its own.
    let chain = Chain::of_sizes(1, [10, 24 * KIB].repeat(4400));
    let chain = chain.put(&open(dir.path(), 0, 256 * MIB).1);
    let (store, kv) = open_on(&settings(dir.path(), 16 * MIB, 256 * MIB), environment);
    rig.holds_reads.store(true, SeqCst);
    let small_keys: Vec<_> = chain.keys.iter().step_by(2).collect();
    let long = kv.begin_prefetch(&small_keys).unwrap();
    let is_refused = kv.begin_prefetch(&chain.keys[1..2]).unwrap().is_done();
    rig.holds_reads.store(false, SeqCst);
    assert!(is_refused && !long.wait().unwrap().contains(&false));
    assert_eq!(store.stats().unwrap().dram.blocks, 4400);
}
