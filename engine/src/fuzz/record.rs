//! A record's head, and its frames as the head describes them.
#![allow(unsafe_code)]

use super::reseal;
use crate::Span;
use crate::codec::{Damaged, Dtype, FRAME_BYTES, checksum, reference};
use crate::record::identity::{Id, MAX_KEY_BYTES, NamespaceId};
use crate::record::{Head, Label, MAX_VALUE_BYTES, head_bytes};

const KEY_AT: usize = 64;

pub fn sound(key: &[u8], dtype: Dtype, value: &[u8]) -> Vec<u8> {
    let (namespace, value_bytes) = (NamespaceId::of("model"), value.len());
    let label = Label { namespace, key, parent: Id::default(), depth: 0, born_ms: 1, value_bytes };
    let mut record = vec![0; label.most_bytes()];
    // SAFETY: the span is a live slice.
    let bytes = unsafe { label.encode(dtype, &[Span::of(value)], &mut record) };
    record.truncate(bytes);
    record
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(1);
    let floats: Vec<_> = (0..2100).flat_map(|_| [random.u8(..), random.u8(0x3c..0x40)]).collect();
    vec![
        sound(b"k", Dtype::Bytes, b"v"),
        sound(&[7; MAX_KEY_BYTES], Dtype::Bytes, &floats[..100]),
        sound(b"floats", Dtype::Bf16, &floats),
        sound(b"floats", Dtype::F32, &floats),
        sound(b"two frames", Dtype::F8E5M2, &[0x38; FRAME_BYTES + 65]),
    ]
}

pub fn check(input: &[u8]) -> bool {
    let mut resealed = input.to_vec();
    make_checksums_right(&mut resealed);
    let _ = read(&resealed);
    read(input).is_ok()
}

/// Reads the fields where the format's page says that they are.
fn make_checksums_right(record: &mut [u8]) -> Option<()> {
    let key_bytes = u16::from_le_bytes(*record.get(14..)?.first_chunk()?).into();
    let value_bytes = u32::from_le_bytes(*record.get(56..)?.first_chunk()?) as usize;
    let (head, mut frames) = record.split_at_mut_checked(head_bytes(key_bytes, value_bytes))?;
    for row in head[KEY_AT + key_bytes..].chunks_mut(8).take(value_bytes.div_ceil(FRAME_BYTES)) {
        let bytes = u32::from_le_bytes([row[0], row[1], row[2], 0]) as usize;
        row[4..].copy_from_slice(&checksum(&frames[..bytes.min(frames.len())]).to_le_bytes());
        let padded_bytes = bytes.next_multiple_of(64).min(frames.len());
        frames = &mut frames[padded_bytes..];
    }
    reseal(head);
    Some(())
}

fn read(record: &[u8]) -> Result<(), Damaged> {
    let head = Head::of(record)?;
    assert!(head.key().len() <= MAX_KEY_BYTES && head.value_bytes() <= MAX_VALUE_BYTES);
    // A caller brings a buffer of the value's size. Here every frame but the last shares one.
    let mut full = vec![0; if head.frames().len() > 1 { FRAME_BYTES } else { 0 }];
    let earlier = head.frames().len().saturating_sub(1);
    let mut last = vec![0; head.value_bytes() - earlier * FRAME_BYTES];
    let mut fragments = vec![Span::of_mut(&mut full); earlier];
    fragments.push(Span::of_mut(&mut last));
    // SAFETY: `Head::of` checked the record's size, and the fragments have the value's.
    let decoded = unsafe { head.decode(record.as_ptr() as usize, &fragments) };
    let verified = Head::verified(record, head.namespace().id(head.key()));
    decoded?;
    assert!(verified.is_ok(), "a record was served that `verify` would remove");
    if let Some(frame) = head.frames().last() {
        let stored = &record[head.record_bytes() - frame.padded_bytes()..];
        let stored = &stored[..frame.stored_bytes as usize];
        assert!(reference::decode(frame.codec, stored, last.len()) == Ok(last));
    }
    Ok(())
}
