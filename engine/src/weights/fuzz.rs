//! The fuzz targets of checkpoints, and of the small files that are kept about them.
//!
//! A checkpoint's input is `H`, the size of the tensors in 8 bytes, and a header's JSON; or `I` and
//! an index of shards; or `F` and a whole file.

use super::digest::{NamedHashes, PIECE_BYTES, hash_tensor};
use super::header::{self, Tensor};
use super::layout::{BATCH_BYTES, Layout, MAX_MODEL_BYTES};
use super::memo::Memo;
use super::notes::{Notes, Slot};
use super::source::Source;
use crate::io::{Os, System};
use crate::tier::names::NOTES;

const HEADER: &str = r#"{"__metadata__":{"format":"pt"},
"embed":{"dtype":"BF16","shape":[4,3],"data_offsets":[0,24]},
"empty":{"dtype":"F32","shape":[0,2],"data_offsets":[24,24]},
"nibbles":{"dtype":"F4","shape":[2],"data_offsets":[24,25]},
"scalar":{"dtype":"F8_E8M0","shape":[],"data_offsets":[25,26]}}"#;
const LARGE: &str = r#"{"w":{"dtype":"U8","shape":[3,9000000],"data_offsets":[0,27000000]}}"#;
const INDEX: &str = r#"{"metadata":{"total_size":26},"weight_map":{
"embed":"model-00001-of-00002.safetensors","head":"more/model-00002-of-00002.safetensors"}}"#;
const SLOTS: [Slot; 4] =
    [Slot::RemoteIsWrong, Slot::RemoteWasRead, Slot::Verified { file: 0 }, Slot::Piece(1)];

fn with_length(json: &[u8]) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json].concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        [b"H", &26u64.to_le_bytes()[..], HEADER.as_bytes()].concat(),
        [b"H", &27_000_000u64.to_le_bytes()[..], LARGE.as_bytes()].concat(),
        [b"I", INDEX.as_bytes()].concat(),
        [b"F", &with_length(HEADER.as_bytes())[..], &[1; 26]].concat(),
    ]
}

pub fn check(input: &[u8]) -> bool {
    match input.split_first() {
        Some((b'H', rest)) => rest.split_first_chunk().is_some_and(|(size, json)| {
            let start = with_length(json);
            check_file(&start, u64::from_le_bytes(*size).saturating_add(start.len() as u64))
        }),
        Some((b'I', index)) => check_index(index),
        Some((b'F', file)) => check_file(file, file.len() as u64),
        _ => false,
    }
}

/// A file of `size_bytes`, as a server may claim, that has zeros after `start`.
fn check_file(start: &[u8], size_bytes: u64) -> bool {
    let read_at = |offset: u64, out: &mut [u8]| {
        assert!(offset + out.len() as u64 <= size_bytes);
        let rest = start.get(offset as usize..).unwrap_or_default();
        let count = rest.len().min(out.len());
        out[..count].copy_from_slice(&rest[..count]);
        Ok(())
    };
    let Ok(bytes) = header::read("file", size_bytes, read_at) else { return false };
    let Ok(tensors) = header::tensors("file", size_bytes, &bytes) else { return false };
    let mut named = NamedHashes::default();
    for tensor in &tensors {
        named.add(&"file", tensor, hash_tensor(tensor, [].into_iter())).expect("names differ");
    }
    // Sizes near the limit are sound, and would take all of the fuzzer's time.
    (1 << 34..=MAX_MODEL_BYTES).contains(&size_bytes)
        || check_layout(tensors, bytes.len() as u64..size_bytes)
}

fn check_layout(tensors: Vec<Tensor>, bytes: std::ops::Range<u64>) -> bool {
    let Ok(layout) = Layout::of("model", vec![tensors]) else { return false };
    let mut at = bytes.start;
    for batch in &layout.batches {
        assert!(batch.bytes.start == at && batch.bytes.end - at <= BATCH_BYTES as u64);
        for piece in &layout.pieces[batch.pieces.clone()] {
            assert!(piece.bytes.start == at && (1..=PIECE_BYTES).contains(&(piece.bytes.end - at)));
            assert!(layout.tensors[piece.tensor].bytes.contains(&at));
            at = piece.bytes.end;
        }
    }
    assert_eq!(at, bytes.end, "the pieces do not cover the file");
    true
}

fn check_index(index: &[u8]) -> bool {
    let names = vec!["model.safetensors.index.json".into()];
    let Ok(chosen) = Source::new("model").choose(names, |_| Ok(index.into())) else { return false };
    for name in chosen {
        assert!(!name.starts_with('/') && name.split('/').all(|part| part != ".."), "{name:?}");
    }
    true
}

/// Lays `bytes` down as a model's notes, runs `work` on them, and returns what the file then holds.
fn with_notes(bytes: &[u8], work: impl FnOnce(&Notes)) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join(NOTES.name(1u32));
    std::fs::write(&path, bytes).unwrap();
    work(&Notes::open(
        Os.directory(dir.path(), false).unwrap(),
        1,
        blake3::hash(b"version"),
        (1, 1),
    ));
    std::fs::read(path).unwrap()
}

pub fn sound_notes() -> Vec<u8> {
    with_notes(&[], |notes| SLOTS.into_iter().for_each(|slot| notes.mark(slot)))
}

/// A slot is accepted only as it would be written. The fuzzer does learn to forge the checks.
pub fn check_notes(bytes: &[u8]) -> bool {
    let mut found = 0;
    let rewritten = with_notes(bytes, |notes| {
        for (slot, hash) in SLOTS.into_iter().filter_map(|slot| Some((slot, notes.get(slot)?))) {
            notes.set_from(slot, &[hash]);
            found += 1;
        }
    });
    // A cut check still passes if what it lost was zeros.
    assert!(rewritten.starts_with(bytes));
    found == SLOTS.len()
}

fn with_memo<T>(work: impl FnOnce(Memo<'_>) -> T) -> T {
    let unused = Os.directory(&std::env::temp_dir(), false).unwrap();
    work(Memo::about(&*unused, "rewarm fuzz", "subject"))
}

pub fn sound_memo() -> Vec<u8> {
    with_memo(|memo| memo.seal(b"a header, a listing or some hashes"))
}

pub fn check_memo(bytes: &[u8]) -> bool {
    with_memo(|memo| memo.unseal(bytes.into()).inspect(|body| assert!(memo.seal(body) == bytes)))
        .is_some()
}
