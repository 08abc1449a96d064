//! A value as every tier holds it: a head, then its frames.
//!
//! The head's checksum covers the value's identity and the table of frames, and the table holds each
//! frame's codec, size and CRC in order. So a frame is sound only in its own place in its own value.
#![allow(unsafe_code)]

pub mod identity;

use xxhash_rust::xxh3::xxh3_64;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use self::identity::{Id, MAX_KEY_BYTES, NamespaceId};
use crate::Span;
use crate::codec::{self, Damaged, Dtype, FRAME_ALIGN, FRAME_BYTES, Frame};
use crate::span::Cutter;

/// The largest value, in bytes.
pub const MAX_VALUE_BYTES: usize = 1 << 30;
const MAGIC: [u8; 6] = *b"rewarm";
const CHECK_BYTES: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    check: U64,
    magic: [u8; 6],
    key_bytes: U16,
    namespace: NamespaceId,
    parent: Id,
    born_ms: U64,
    value_bytes: U32,
    depth: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Row {
    codec_and_bytes: U32,
    crc: U32,
}

/// What a head says of its value.
pub struct Label<'a> {
    pub namespace: NamespaceId,
    pub key: &'a [u8],
    /// The value before this one in its chain, or zeros.
    pub parent: Id,
    pub depth: u32,
    pub born_ms: u64,
    pub value_bytes: usize,
}

pub fn head_bytes(key_bytes: usize, value_bytes: usize) -> usize {
    let table_bytes = value_bytes.div_ceil(FRAME_BYTES) * size_of::<Row>();
    (size_of::<Header>() + key_bytes + table_bytes).next_multiple_of(FRAME_ALIGN)
}

fn frames_bytes(frames: &[Frame]) -> usize {
    frames.iter().map(|frame| frame.padded_bytes()).sum()
}

impl Label<'_> {
    pub fn head_bytes(&self) -> usize {
        head_bytes(self.key.len(), self.value_bytes)
    }

    /// The size of the record if no frame shrinks.
    pub fn most_bytes(&self) -> usize {
        self.head_bytes() + self.value_bytes.next_multiple_of(FRAME_ALIGN)
    }

    /// Writes the head for `frames` at the start of `out`, and returns the size of the record.
    pub fn write_head(&self, frames: &[Frame], out: &mut [u8]) -> usize {
        let header = Header {
            check: U64::ZERO,
            magic: MAGIC,
            key_bytes: (self.key.len() as u16).into(),
            namespace: self.namespace,
            parent: self.parent,
            born_ms: self.born_ms.into(),
            value_bytes: (self.value_bytes as u32).into(),
            depth: self.depth.into(),
        };
        let head = &mut out[..self.head_bytes()];
        let (fixed, rest) = head.split_at_mut(size_of::<Header>());
        let (key, table) = rest.split_at_mut(self.key.len());
        fixed.copy_from_slice(header.as_bytes());
        key.copy_from_slice(self.key);
        table.fill(0);
        for (frame, place) in frames.iter().zip(table.chunks_exact_mut(size_of::<Row>())) {
            let codec_and_bytes = (u32::from(frame.codec) << 24 | frame.stored_bytes).into();
            place.copy_from_slice(Row { codec_and_bytes, crc: frame.crc.into() }.as_bytes());
        }
        let (check, covered) = head.split_at_mut(CHECK_BYTES);
        check.copy_from_slice(&xxh3_64(covered).to_le_bytes());
        head.len() + frames_bytes(frames)
    }

    /// Gathers and encodes the value at the start of `out`, and returns the size of the record.
    ///
    /// # Safety
    /// `fragments` are readable host memory of `value_bytes` in all.
    pub unsafe fn encode(&self, dtype: Dtype, fragments: &[Span], out: &mut [u8]) -> usize {
        let (mut cutter, mut pieces, mut at) = (Cutter::new(fragments), vec![], self.head_bytes());
        let encode_next = |_| {
            cutter.cut(FRAME_BYTES, &mut pieces);
            // SAFETY: the pieces are part of the caller's fragments.
            let frame = unsafe { codec::encode(dtype, &pieces, &mut out[at..]) };
            at += frame.padded_bytes();
            frame
        };
        let frames: Vec<_> = (0..self.value_bytes.div_ceil(FRAME_BYTES)).map(encode_next).collect();
        self.write_head(&frames, out)
    }
}

/// A verified, private copy of a record's head.
pub struct Head {
    header: Header,
    bytes: Vec<u8>,
    frames: Vec<Frame>,
}

impl Head {
    /// Reads the head of the record in `memory`, which may change meanwhile.
    ///
    /// # Safety
    /// `memory` is readable host memory.
    pub unsafe fn read(memory: Span) -> Result<Self, Damaged> {
        if memory.bytes < size_of::<Header>() {
            return Err(Damaged);
        }
        // SAFETY: the header is in bounds, has no alignment, and any bytes are a valid one.
        let header = unsafe { std::ptr::read(memory.address as *const Header) };
        let key_bytes = usize::from(header.key_bytes.get());
        let value_bytes = header.value_bytes.get() as usize;
        let size = head_bytes(key_bytes, value_bytes);
        if key_bytes > MAX_KEY_BYTES || value_bytes > MAX_VALUE_BYTES || size > memory.bytes {
            return Err(Damaged);
        }
        let mut bytes = Vec::with_capacity(size);
        bytes.extend_from_slice(header.as_bytes());
        let rest = Span { address: memory.address + bytes.len(), bytes: size - bytes.len() };
        // SAFETY: `size` is within `memory`.
        unsafe { rest.copy_into(&mut bytes) };
        if header.magic != MAGIC || header.check != xxh3_64(&bytes[CHECK_BYTES..]) {
            return Err(Damaged);
        }
        let table = &bytes[size_of::<Header>() + key_bytes..];
        let count = value_bytes.div_ceil(FRAME_BYTES);
        let (rows, _) = <[Row]>::ref_from_prefix_with_elems(table, count).or(Err(Damaged))?;
        let frame = |row: &Row| Frame {
            codec: (row.codec_and_bytes.get() >> 24) as u8,
            stored_bytes: row.codec_and_bytes.get() & 0xFF_FFFF,
            crc: row.crc.get(),
        };
        let head = Self { frames: rows.iter().map(frame).collect(), header, bytes };
        let oversized = |frame: &Frame| frame.stored_bytes as usize > FRAME_BYTES;
        if head.frames.iter().any(oversized) || head.record_bytes() > memory.bytes {
            return Err(Damaged);
        }
        Ok(head)
    }

    pub fn namespace(&self) -> NamespaceId {
        self.header.namespace
    }

    pub fn key(&self) -> &[u8] {
        &self.bytes[size_of::<Header>()..][..usize::from(self.header.key_bytes.get())]
    }

    pub fn value_bytes(&self) -> usize {
        self.header.value_bytes.get() as usize
    }

    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// The distance from the start of the record to its first frame.
    pub fn head_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn record_bytes(&self) -> usize {
        self.bytes.len() + frames_bytes(&self.frames)
    }

    /// Verifies, decodes and scatters the frames of the record at `address`.
    ///
    /// # Safety
    /// `record_bytes` are readable at `address`. `fragments` are writable host memory of
    /// `value_bytes` in all.
    pub unsafe fn decode(&self, address: usize, fragments: &[Span]) -> Result<(), Damaged> {
        let (mut cutter, mut pieces) = (Cutter::new(fragments), Vec::new());
        let mut stored = address + self.head_bytes();
        for &frame in &self.frames {
            crate::sync::pause();
            cutter.cut(FRAME_BYTES, &mut pieces);
            // SAFETY: the frame lies within the record, and the pieces within the fragments.
            unsafe { codec::decode(frame, stored as *const u8, &pieces) }?;
            stored += frame.padded_bytes();
        }
        Ok(())
    }

    /// Checks, without decoding it, that a private copy of a record is the value called `id`.
    pub fn verified(record: &[u8], id: Id) -> Result<Self, Damaged> {
        let head = Self::of(record)?;
        let mut at = head.head_bytes();
        let is_sound = |frame: &Frame| {
            let stored = &record[at..at + frame.stored_bytes as usize];
            at += frame.padded_bytes();
            codec::checksum(stored) == frame.crc
        };
        let sound = head.namespace().id(head.key()) == id && head.frames.iter().all(is_sound);
        if sound { Ok(head) } else { Err(Damaged) }
    }

    /// Reads the head of a private copy of a record.
    pub fn of(record: &[u8]) -> Result<Self, Damaged> {
        // SAFETY: a slice is readable.
        unsafe { Self::read(Span::of(record)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(key: &[u8], value: &[u8]) -> Vec<u8> {
        let namespace = NamespaceId::of("model");
        let (parent, value_bytes) = (Id::default(), value.len());
        let label = Label { namespace, key, parent, depth: 0, born_ms: 1, value_bytes };
        let mut out = vec![0xAA; label.most_bytes()];
        // SAFETY: the span is a live slice.
        let bytes = unsafe { label.encode(Dtype::Bytes, &[Span::of(value)], &mut out) };
        out.truncate(bytes);
        out
    }

    fn read(record: &[u8]) -> Result<Vec<u8>, Damaged> {
        let head = Head::of(record)?;
        let mut value = vec![0; head.value_bytes()];
        // SAFETY: `Head::of` checked the record's size, and the value has the head's.
        unsafe { head.decode(record.as_ptr() as usize, &[Span::of_mut(&mut value)]) }?;
        Ok(value)
    }

    fn noise(seed: u64, bytes: usize) -> Vec<u8> {
        let mut value = vec![0; bytes];
        fastrand::Rng::with_seed(seed).fill(&mut value);
        value
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_noticed() {
        let value = noise(1, 192);
        let sound = record(b"key", &value);
        assert_eq!(read(&sound), Ok(value));
        for bit in 0..sound.len() * 8 {
            let mut damaged = sound.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(read(&damaged), Err(Damaged), "bit {bit}");
            assert_eq!(read(&sound[..bit / 8]), Err(Damaged));
        }
    }

    #[test]
    fn a_frame_is_sound_only_in_its_own_place() {
        let first = record(b"key", &noise(1, 2 * FRAME_BYTES));
        let second = record(b"key", &noise(2, 2 * FRAME_BYTES));
        let last = first.len() - FRAME_BYTES;
        let spliced = [&first[..last], &second[last..]].concat();
        let head = last - FRAME_BYTES;
        let swapped = [&first[..head], &first[last..], &first[head..last]].concat();
        for damaged in [spliced, swapped] {
            assert_eq!(read(&damaged), Err(Damaged));
            assert!(Head::verified(&damaged, NamespaceId::of("model").id(b"key")).is_err());
        }
    }
}
