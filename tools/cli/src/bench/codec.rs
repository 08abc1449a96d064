//! The codec alone, and zstd, frame by frame on one core. Ours includes its checksum.
#![allow(unsafe_code)]

use anyhow::{anyhow, ensure};
use rewarm::Span;
use rewarm::codec::{self, FRAME_BYTES};

use super::data::memory;
use super::results::{Sample, Task};
use super::{Job, Samples};

/// Encodes every frame, then decodes them all. `encode` returns a frame's size and its notes.
fn round_trip<T>(
    job: &Job<'_>,
    mut encode: impl FnMut(&[u8], &mut [u8]) -> anyhow::Result<(usize, T)>,
    mut decode: impl FnMut(&[u8], &T, &mut [u8]) -> anyhow::Result<()>,
) -> Samples {
    let bytes = job.bytes();
    let (mut stored, mut out) = (memory(bytes.len() * 9 / 8 + FRAME_BYTES)?, memory(bytes.len())?);
    let mut end = 0;
    let encode_next = |frame| {
        let (size, notes) = encode(frame, &mut stored[end..])?;
        end += size;
        Ok((end - size..end, notes))
    };
    let encode_all =
        || bytes.chunks(FRAME_BYTES).map(encode_next).collect::<anyhow::Result<Vec<_>>>();
    let (encoded, frames) = Sample::time(bytes.len(), encode_all)?;
    let (decoded, ()) = Sample::time(bytes.len(), || {
        let mut pairs = frames.iter().zip(out.chunks_mut(FRAME_BYTES));
        pairs.try_for_each(|((range, notes), out)| decode(&stored[range.clone()], notes, out))
    })?;
    ensure!(*out == *bytes, "the bytes did not come back");
    Ok(vec![(Task::Encode, encoded.stored_as(end as u64)), (Task::Decode, decoded)])
}

pub fn ours(job: &Job<'_>) -> Samples {
    round_trip(
        job,
        |frame, out| {
            // SAFETY: the source is a slice of at most one frame.
            let frame = unsafe { codec::encode(job.data.dtype, &[Span::of(frame)], out) };
            Ok((frame.padded_bytes(), frame))
        },
        |stored, &frame, out| {
            // SAFETY: `stored` is the padded frame, and `out` a slice of at most one frame.
            let decoded = unsafe { codec::decode(frame, stored.as_ptr(), &[Span::of_mut(out)]) };
            decoded.map_err(|_| anyhow!("a frame is damaged"))
        },
    )
}

pub fn zstd(job: &Job<'_>) -> Samples {
    let (mut encoder, mut decoder) =
        (zstd::bulk::Compressor::new(1)?, zstd::bulk::Decompressor::new()?);
    round_trip(
        job,
        |frame, out| Ok((encoder.compress_to_buffer(frame, out)?, ())),
        |stored, (), out| Ok(decoder.decompress_to_buffer(stored, out).map(drop)?),
    )
}
