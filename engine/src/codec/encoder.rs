//! Encoding a frame with vectors.

use super::crc::{BLOCK_BYTES, Crc, Quotient};
use super::encode_tile::encode_tile;
use super::fragments::Gather;
use super::isa::Isa;
use super::layout::{self, Layout, Tile};
use super::scratch::{self, Scratch};
use super::{Dtype, Frame};
use crate::Span;

/// Smaller frames are written through the caches, as the fence would cost more than it saves.
const MIN_STREAM_BYTES: usize = 40 << 10;

/// Writes the stored form of the `bytes` bytes of `source` to `out`, without padding.
pub fn encode<I: Isa>(
    isa: I,
    dtype: Dtype,
    source: Gather<'_>,
    bytes: usize,
    out: &mut [u8],
) -> Frame {
    scratch::with(|scratch| {
        if let Some(layout) = Layout::of_dtype(dtype)
            && let Some(stored_bytes) = encode_tiles(isa, layout, source, bytes, scratch)
        {
            let encoded = [Span::of(&scratch.encoded[..stored_bytes])];
            // SAFETY: the scratch outlives the copy.
            let encoded = unsafe { Gather::new(&encoded) };
            return copy_out(
                isa,
                layout.codec,
                encoded,
                &mut out[..stored_bytes],
                &mut scratch.quotient,
            );
        }
        copy_out(isa, 0, source, &mut out[..bytes], &mut scratch.quotient)
    })
}

/// Builds the frame in `scratch.encoded` and returns its size, unless it is better left raw.
fn encode_tiles<I: Isa>(
    isa: I,
    layout: Layout,
    mut source: Gather<'_>,
    bytes: usize,
    scratch: &mut Scratch,
) -> Option<usize> {
    let tiles = bytes.div_ceil(layout.tile_bytes());
    let (mut body_end, mut patch_end) = (layout::directory_bytes(tiles), 0);
    scratch.encoded[..body_end].fill(0);
    for index in 0..tiles {
        let mut encode = |source: &mut Gather<'_>, index: usize, body_at: usize| {
            let at = index * layout.tile_bytes();
            let spare = &mut scratch.gathered[..layout.tile_bytes().min(bytes - at)];
            let (tile, body) = (source.get(at, spare), &mut scratch.encoded[body_at..]);
            let patches = &mut scratch.patches[patch_end..];
            if tile.chunks(64).all(|line| line.iter().fold(0, |any, byte| any | byte) == 0) {
                return (Tile::Zero, 0);
            }
            let (halves, excesses) = (&mut scratch.halves, &mut scratch.found_excesses);
            let kernel = layout::kernel!(encode_tile, I, layout);
            if tile.len() == layout.tile_bytes()
                && let Some(coded) = kernel(isa, tile, halves, excesses, body, patches)
            {
                return (Tile::Coded(coded), layout.body_bytes());
            }
            body[..tile.len()].copy_from_slice(tile);
            (Tile::Raw, tile.len())
        };
        let (tile, body_bytes) = encode(&mut source, index, body_end);
        body_end += body_bytes;
        if index == 0 && tile == Tile::Raw {
            let is_raw = |index| encode(&mut { source }, index, body_end).0 == Tile::Raw;
            if layout::probes(tiles).into_iter().all(is_raw) {
                return None;
            }
        }
        if let Tile::Coded(coded) = tile {
            patch_end += coded.patch_bytes();
        }
        if body_end + patch_end > layout::max_encoded_bytes(bytes) {
            return None;
        }
        tile.write(&mut scratch.encoded, tiles, index);
    }
    scratch.encoded[body_end..][..patch_end].copy_from_slice(&scratch.patches[..patch_end]);
    (tiles > 0).then_some(body_end + patch_end)
}

/// Fills `out` from `stored`, and takes the checksum on the way.
fn copy_out<I: Isa>(
    isa: I,
    codec: u8,
    mut stored: Gather<'_>,
    out: &mut [u8],
    quotient: &mut Quotient,
) -> Frame {
    let stream = out.len() >= MIN_STREAM_BYTES && (out.as_ptr() as usize).is_multiple_of(64);
    let (blocks, tail) = out.as_chunks_mut::<BLOCK_BYTES>();
    let (mut crc, mut done, mut spare) = (Crc::after(isa, &[], quotient), 0, [0; BLOCK_BYTES]);
    while done < blocks.len() {
        let mut run = stored.run(done * BLOCK_BYTES);
        if run.len() < BLOCK_BYTES {
            run = stored.get(done * BLOCK_BYTES, &mut spare);
        }
        let count = (run.len() / BLOCK_BYTES).min(blocks.len() - done);
        let to = blocks[done..].as_mut_ptr().cast();
        // SAFETY: both sides have `count` blocks, of one frame. A stream is aligned and fenced.
        unsafe {
            if stream {
                crc.copy::<true>(run.as_ptr(), to, count);
            } else {
                crc.copy::<false>(run.as_ptr(), to, count);
            }
        }
        done += count;
    }
    stored.copy(done * BLOCK_BYTES, tail);
    let crc = crc.finish(&[tail]);
    isa.fence();
    Frame { codec, stored_bytes: out.len() as u32, crc }
}
