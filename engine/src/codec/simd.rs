//! Choosing the instruction set at run time.

use std::fmt;
use std::sync::LazyLock;

use super::isa::Isa;
#[cfg(target_arch = "aarch64")]
use super::isa::neon::Neon;
#[cfg(target_arch = "x86_64")]
use super::isa::x86::{Avx2, Avx512};
use super::{Damaged, Dtype, FRAME_BYTES, Frame, decoder, encoder, portable};
use crate::Span;

/// One of the codec's code paths that this processor can run. Each reads what the others write.
#[derive(Clone, Copy)]
pub struct Simd(Path);

#[derive(Clone, Copy)]
enum Path {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2Wide(Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2<false>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable,
}

/// Evaluates `$vector` with `$isa` bound to the path's instruction set, or else `$portable`.
macro_rules! dispatch {
    ($path:expr, $isa:ident => $vector:expr, $portable:expr) => {
        match $path {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512($isa) => $vector,
            #[cfg(target_arch = "x86_64")]
            Path::Avx2Wide($isa) => $vector,
            #[cfg(target_arch = "x86_64")]
            Path::Avx2($isa) => $vector,
            #[cfg(target_arch = "aarch64")]
            Path::Neon($isa) => $vector,
            Path::Portable => $portable,
        }
    };
}

impl Simd {
    /// Every path that this processor can run, fastest first. Tests and benchmarks pick from these.
    pub fn available() -> impl Iterator<Item = Self> {
        let paths = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Path::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::<true>::detect().map(Path::Avx2Wide),
            #[cfg(target_arch = "x86_64")]
            Avx2::<false>::detect().map(Path::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Path::Neon),
            Some(Path::Portable),
        ];
        paths.into_iter().flatten().map(Self)
    }

    /// The path that [`encode`](super::encode) and [`decode`](super::decode) take.
    pub fn active() -> Self {
        static FASTEST: LazyLock<Simd> =
            LazyLock::new(|| Simd::available().next().unwrap_or(Simd(Path::Portable)));
        *FASTEST
    }

    /// `avx512`, `avx2+vpclmul`, `avx2`, `neon`, or `portable`, which stores every frame raw.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Path::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Path::Avx2Wide(_) => "avx2+vpclmul",
            #[cfg(target_arch = "x86_64")]
            Path::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Path::Neon(_) => "neon",
            Path::Portable => "portable",
        }
    }

    /// [`encode`](super::encode), on this path.
    ///
    /// # Safety
    /// As for [`encode`](super::encode).
    pub unsafe fn encode(self, dtype: Dtype, source: &[Span], out: &mut [u8]) -> Frame {
        let bytes = frame_bytes(source);
        // SAFETY: the caller vouches for `source`.
        let source = unsafe { super::fragments::Gather::new(source) };
        let frame = dispatch!(
            self.0,
            isa => encoder::encode(isa, dtype, source, bytes, out),
            portable::encode(source, &mut out[..bytes])
        );
        out[frame.stored_bytes as usize..frame.padded_bytes()].fill(0);
        frame
    }

    /// [`decode`](super::decode), on this path.
    ///
    /// # Safety
    /// As for [`decode`](super::decode).
    pub unsafe fn decode(
        self,
        frame: Frame,
        stored: *const u8,
        destination: &[Span],
    ) -> Result<(), Damaged> {
        let bytes = frame_bytes(destination);
        let stored_bytes = frame.stored_bytes as usize;
        if stored_bytes > bytes || (frame.codec == 0 && stored_bytes != bytes) {
            return Err(Damaged);
        }
        // SAFETY: the caller vouches for `stored` and `destination`.
        let crc = unsafe {
            dispatch!(
                self.0,
                isa => decoder::decode(isa, frame, stored, destination, bytes),
                portable::decode(frame, stored, destination, bytes)
            )
        }?;
        if crc == frame.crc { Ok(()) } else { Err(Damaged) }
    }

    /// # Safety
    /// As for [`stream`](super::stream).
    pub(super) unsafe fn stream(self, from: &[u8], to: *mut u8) {
        // SAFETY: the caller vouches for `to`, and the fence follows.
        unsafe {
            dispatch!(
                self.0,
                isa => {
                    super::fragments::write_run(isa, from, to);
                    isa.fence();
                },
                to.copy_from_nonoverlapping(from.as_ptr(), from.len())
            )
        }
    }
}

fn frame_bytes(fragments: &[Span]) -> usize {
    let bytes = fragments.iter().map(|span| span.bytes).sum();
    assert!(bytes <= FRAME_BYTES, "a frame of {bytes} bytes exceeds {FRAME_BYTES}");
    bytes
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Debug for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
