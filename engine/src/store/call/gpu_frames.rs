//! Moves records to and from GPU memory.
#![allow(unsafe_code)]

use super::Payload;
use crate::codec::Dtype;
use crate::device::{Capture, Place, Restore};
use crate::record::{Head, Label};
use crate::store::engine::gpus::OnGpu;
use crate::{Result, Span};

/// One call to the GPU decodes about this much, so that several threads parse heads meanwhile.
pub const RESTORE_BYTES: usize = 256 << 20;
/// One call to the GPU encodes about this much, into one staging buffer.
pub const CAPTURE_BYTES: usize = 16 << 20;

impl OnGpu {
    /// Decodes records into their blocks, and says of each whether it was sound.
    ///
    /// # Safety
    /// Each record is readable at its address in `place`, and its block is writable.
    pub unsafe fn decode(
        &self,
        payload: &Payload,
        place: Place,
        records: &[(usize, &Head, Span)],
    ) -> Result<Vec<bool>> {
        let values = records.iter().map(|&(index, head, record)| Restore {
            place,
            stored: record.address + head.head_bytes(),
            frames: head.frames(),
            fragments: payload.blocks.fragments(index),
        });
        // SAFETY: the caller vouches for both sides.
        unsafe { self.gpu.restore(&self.fence, &values.collect::<Vec<_>>()) }
    }

    /// Encodes blocks as records, one after another in `out`, and returns their sizes.
    ///
    /// # Safety
    /// The blocks are readable.
    pub unsafe fn encode(
        &self,
        payload: &Payload,
        dtype: Dtype,
        labels: &[(usize, Label<'_>)],
        out: &mut [u8],
    ) -> Result<Vec<usize>> {
        let values = labels.iter().map(|(index, label)| Capture {
            head_bytes: label.head_bytes(),
            fragments: payload.blocks.fragments(*index),
        });
        // SAFETY: the caller vouches for the blocks.
        let frames =
            unsafe { self.gpu.capture(&self.fence, dtype, &values.collect::<Vec<_>>(), out) }?;
        let mut at = 0;
        let sizes = labels.iter().zip(&frames).map(|((_, label), frames)| {
            let bytes = label.write_head(frames, &mut out[at..]);
            at += bytes;
            bytes
        });
        Ok(sizes.collect())
    }
}
