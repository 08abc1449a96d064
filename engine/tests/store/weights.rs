//! Models in a store whose disk fills, or whose clock runs on.

use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rewarm::weights::{Checkpoint, Model, Plan, Purpose, Source};
use rewarm::{Settings, Store, TierKind};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::tempdir;

use crate::fixture::{Chain, KIB, MIB, PATIENT, open_on, settings};
use crate::rig::rigged;

/// Saves a model of one tensor, and returns its bytes too.
fn save(path: &Path) -> (Source, Vec<u8>) {
    let bytes = Chain::new(0, 1, 64 * KIB).values.remove(0);
    let tensor = TensorView::new(Dtype::U8, vec![bytes.len()], &bytes).unwrap();
    std::fs::write(path, safetensors::serialize([("a", tensor)], None).unwrap()).unwrap();
    (Source::new(path.to_str().unwrap()), bytes)
}

fn pull(store: &Store, source: &Source) -> Model {
    let model = Model::open(store, source, Purpose::Pull).unwrap();
    model.begin_pull().unwrap().finish().unwrap();
    assert_eq!(model.settle().unwrap(), model.size_bytes());
    model
}

#[test]
fn hashes_that_a_full_disk_refuses_still_give_the_digest() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let path = dir.path().join("model.safetensors");
    let (source, bytes) = save(&path);
    let wanted = Checkpoint::open(&[&path]).unwrap().digest(dir.path()).unwrap();
    let (store, _) = open_on(&settings(&dir.path().join("store"), 0, 8 * MIB), environment);
    let model = Model::open(&store, &source, Purpose::Load).unwrap();
    rig.is_full.store(true, SeqCst);
    let mut out = [vec![0; bytes.len()]];
    model.read(Plan { tensors: vec![0], hashes: true, gpu: None }, &mut out).unwrap();
    assert!(out == [bytes]);
    let other = Model::open(&store, &source, Purpose::Load).unwrap();
    std::fs::remove_file(&path).unwrap();
    assert_eq!(model.digest().unwrap(), wanted);
    assert!(other.digest().is_err(), "no hash reached the disk, so it has to read the file");
}

#[test]
fn max_age_spares_a_model_while_it_is_open_or_pinned() {
    let (dir, (rig, environment)) = (tempdir().unwrap(), rigged(PATIENT));
    let (source, _) = save(&dir.path().join("model.safetensors"));
    let max_age = Some(Duration::from_secs(3600));
    let settings = Settings { max_age, ..settings(&dir.path().join("store"), 0, 8 * MIB) };
    let (store, kv) = open_on(&settings, environment.clone());
    let model = pull(&store, &source);
    kv.put(&[b"old"], &[[1]]).unwrap();
    rig.ahead_ms.store(7_200_000, SeqCst);
    assert_eq!(store.gc(None).unwrap().local.blocks, 1);
    assert_eq!(kv.prefix(&[b"old"]).unwrap(), 0);
    model.pin().unwrap();
    drop(model);
    assert_eq!(store.gc(None).unwrap().local.blocks, 0);
    drop((store, kv));

    let (store, _) = open_on(&settings, environment);
    let model = Model::open(&store, &source, Purpose::Load).unwrap();
    assert_eq!(model.bytes_in(|_| true).unwrap(), model.size_bytes());
    assert!(source.unpin(&store).unwrap());
    drop(model);
    assert_eq!(store.gc(None).unwrap().local.blocks, 1);
}

#[test]
fn local_files_are_read_ahead_into_dram_as_far_as_they_fit_once_encoded() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("model.safetensors");
    // One exponent, so that each takes about 0.7 of its size.
    let halves = Chain::new(0, 24, MIB / 2).values;
    let values: Vec<Vec<u8>> =
        halves.iter().map(|half| half.iter().flat_map(|&byte| [byte, 0x3c]).collect()).collect();
    let views = values.iter().enumerate().map(|(at, bytes)| {
        (format!("{at:02}"), TensorView::new(Dtype::BF16, vec![bytes.len() / 2], bytes).unwrap())
    });
    std::fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    let store = Store::open(&settings(&dir.path().join("store"), 16 * MIB, 64 * MIB)).unwrap();
    let model = Model::open(&store, &Source::new(path.to_str().unwrap()), Purpose::Load).unwrap();
    model.warm(4 << 20).unwrap();
    assert_eq!(model.settle().unwrap(), 0, "a local file is not copied to the drives");
    let stats = store.stats().unwrap().dram;
    assert!(stats.used_bytes <= 12 << 20 && stats.evictions == 0, "{stats:?}");
    let lifted_bytes = model.bytes_in(|tier| tier == TierKind::Dram).unwrap();
    assert!((13 << 20..24 << 20).contains(&lifted_bytes), "{lifted_bytes}");

    let mut out = vec![vec![0; MIB]; values.len()];
    let plan = Plan { tensors: (0..out.len()).collect(), ..Plan::default() };
    let traffic = model.read(plan, &mut out).unwrap();
    assert!(out == values);
    // A batch that DRAM holds in part may be read from the file.
    assert!(traffic.cache_bytes + (8 << 20) > lifted_bytes, "{traffic:?}");

    let pulled = pull(&store, &Source::new(path.to_str().unwrap()));
    assert_eq!(pulled.settle().unwrap(), pulled.size_bytes());
}
