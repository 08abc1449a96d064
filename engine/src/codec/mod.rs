//! Frames: the unit that is encoded, checksummed and decoded.
#![allow(unsafe_code)]

mod crc;
mod decode_tile;
mod decoder;
mod dtype;
mod encode_tile;
mod encoder;
mod fragments;
mod isa;
pub(crate) mod layout;
mod patches;
mod planes;
mod portable;
pub mod reference;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;

pub use dtype::Dtype;
pub use simd::Simd;

use crate::Span;

/// The decoded size of every frame of a value but its last.
pub const FRAME_BYTES: usize = 64 << 10;
/// Stored frames follow one another, each padded with zeros to a multiple of this.
pub const FRAME_ALIGN: usize = 64;

/// What must be kept beside a stored frame to read it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// How it is encoded; 0 is raw.
    pub codec: u8,
    /// Its stored size before padding, at most its decoded size.
    pub stored_bytes: u32,
    /// The CRC-32 of its stored bytes.
    pub crc: u32,
}

impl Frame {
    /// The distance from this stored frame to the next.
    pub fn padded_bytes(self) -> usize {
        (self.stored_bytes as usize).next_multiple_of(FRAME_ALIGN)
    }
}

/// A frame failed its checksum, or is not a valid encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damaged;

/// Gathers one frame from `source` and writes its stored form, with its padding, to `out`.
///
/// # Safety
/// `source` is readable host memory of 1 to [`FRAME_BYTES`] bytes in all. `out` must hold that many,
/// rounded up to [`FRAME_ALIGN`], and is fastest to write if it is aligned to that too.
pub unsafe fn encode(dtype: Dtype, source: &[Span], out: &mut [u8]) -> Frame {
    // SAFETY: the contract is the same.
    unsafe { Simd::active().encode(dtype, source, out) }
}

/// Verifies, decodes and scatters the frame at `stored`. The checksum is taken of the bytes that
/// were consumed, so another process may overwrite them meanwhile. After an error, `destination`
/// holds unspecified bytes.
///
/// # Safety
/// `frame.padded_bytes()` bytes are readable at `stored`. `destination` is writable host memory of
/// 1 to [`FRAME_BYTES`] bytes in all.
pub unsafe fn decode(frame: Frame, stored: *const u8, destination: &[Span]) -> Result<(), Damaged> {
    // SAFETY: the contract is the same.
    unsafe { Simd::active().decode(frame, stored, destination) }
}

/// Copies bytes that nobody will read soon, past the caches.
///
/// # Safety
/// `from.len()` bytes are writable at `to`, and lie apart from `from`.
pub(crate) unsafe fn stream(from: &[u8], to: *mut u8) {
    // SAFETY: the contract is the same.
    unsafe { Simd::active().stream(from, to) }
}

/// The CRC-32 of `bytes`, as [`Frame::crc`] holds it.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc32fast::hash(bytes)
}
