//! Reading a frame from the caller's fragments, and writing one to them.

use super::isa::Isa;
use super::layout::MAX_TILE_BYTES;
use crate::Span;

const LINE_BYTES: usize = 64;
const PAGE_BYTES: usize = 4096;
/// Shorter runs are written through the caches: their partial lines would cost more than it saves.
const MIN_STREAM_BYTES: usize = 512;

/// Readable fragments, as one run of bytes.
#[derive(Clone, Copy)]
pub struct Gather<'a> {
    fragments: &'a [Span],
    /// The offset in the frame of the first of `fragments`.
    start: usize,
}

impl<'a> Gather<'a> {
    /// # Safety
    /// `fragments` are readable for `'a`.
    pub unsafe fn new(fragments: &'a [Span]) -> Self {
        Self { fragments, start: 0 }
    }

    /// The bytes from `at` to the end of its fragment. `at` never decreases between calls.
    #[inline]
    pub fn run(&mut self, at: usize) -> &'a [u8] {
        while self.start + self.fragments[0].bytes <= at {
            self.start += self.fragments[0].bytes;
            self.fragments = &self.fragments[1..];
        }
        let Span { address, bytes } = self.fragments[0];
        // SAFETY: `new`'s caller vouched for the fragment, which is not empty.
        let fragment = unsafe { std::slice::from_raw_parts(address as *const u8, bytes) };
        &fragment[at - self.start..]
    }

    /// Fills `out` with the bytes from `at`.
    pub fn copy(mut self, mut at: usize, mut out: &mut [u8]) {
        while !out.is_empty() {
            let run = self.run(at);
            let (piece, rest) = out.split_at_mut(run.len().min(out.len()));
            piece.copy_from_slice(&run[..piece.len()]);
            (at, out) = (at + piece.len(), rest);
        }
    }

    /// The `spare.len()` bytes from `at`: in place, or in `spare` if they span fragments.
    #[inline]
    pub fn get<'b>(&mut self, at: usize, spare: &'b mut [u8]) -> &'b [u8]
    where
        'a: 'b,
    {
        self.run(at).get(..spare.len()).unwrap_or_else(|| {
            self.copy(at, spare);
            spare
        })
    }
}

/// Room for a tile, after a line for the end of the tile before.
#[repr(align(64))]
pub struct Stage(pub [u8; LINE_BYTES + MAX_TILE_BYTES]);

/// Writes a frame to fragments, a tile at a time. Whole cache lines bypass the caches, which saves
/// reading them first: a restore is far larger than the caches.
pub struct Scatter<'a, I: Isa> {
    isa: I,
    /// What is left of the current fragment.
    current: Span,
    rest: &'a [Span],
    stage: &'a mut Stage,
    /// How many bytes, just before the stage's tile, wait for the rest of their line.
    held_bytes: usize,
}

impl<'a, I: Isa> Scatter<'a, I> {
    /// # Safety
    /// `fragments` are writable, and nothing else accesses them until this is dropped.
    pub unsafe fn new(isa: I, fragments: &'a [Span], stage: &'a mut Stage) -> Self {
        Self { isa, current: Span::default(), rest: fragments, stage, held_bytes: 0 }
    }

    /// Where to put the bytes for the next [`Self::write`].
    #[inline]
    pub fn tile(&mut self) -> &mut [u8] {
        &mut self.stage.0[LINE_BYTES..]
    }

    /// Hands out the next `bytes` bytes for the caller to stream to, if they are whole lines.
    #[inline]
    pub fn claim(&mut self, bytes: usize) -> Option<*mut u8> {
        let Span { address, bytes: room } = self.fragment();
        let fits = self.held_bytes == 0 && (MIN_STREAM_BYTES..=room).contains(&bytes);
        (fits && (address | bytes).is_multiple_of(LINE_BYTES)).then(|| self.advance(bytes))
    }

    /// Writes the first `bytes` bytes of the tile. A partial line at the end may wait for the next.
    pub fn write(&mut self, bytes: usize) {
        let (mut at, end) = (LINE_BYTES - self.held_bytes, LINE_BYTES + bytes);
        self.held_bytes = 0;
        while at < end {
            let Span { address, bytes: room } = self.fragment();
            let mut taken = room.min(end - at);
            if taken < room && taken >= MIN_STREAM_BYTES {
                self.held_bytes = (address + taken) % LINE_BYTES;
                taken -= self.held_bytes;
            }
            let to = self.advance(taken);
            // SAFETY: `new`'s caller vouched for the fragment, and `drop` fences.
            unsafe { write_run(self.isa, &self.stage.0[at..at + taken], to) };
            at += taken + self.held_bytes;
        }
        if self.held_bytes > 0 {
            self.stage.0.copy_within(end - LINE_BYTES..end, 0);
        }
    }

    #[inline]
    fn fragment(&mut self) -> Span {
        while self.current.bytes == 0 {
            (self.current, self.rest) = (self.rest[0], &self.rest[1..]);
        }
        self.current
    }

    #[inline]
    fn advance(&mut self, bytes: usize) -> *mut u8 {
        let address = self.current.address;
        // A store to a page that is not in the TLB holds up all behind it, and a prefetch does not.
        if address % PAGE_BYTES < bytes && self.current.bytes > 2 * PAGE_BYTES {
            self.isa.prefetch((address + 2 * PAGE_BYTES) as *const u8);
        }
        self.current = Span { address: address + bytes, bytes: self.current.bytes - bytes };
        address as *mut u8
    }
}

impl<I: Isa> Drop for Scatter<'_, I> {
    fn drop(&mut self) {
        self.isa.fence();
    }
}

/// # Safety
/// `from.len()` bytes are writable at `to`, and a fence follows.
#[inline]
pub unsafe fn write_run<I: Isa>(isa: I, from: &[u8], to: *mut u8) {
    let head_bytes = if from.len() + LINE_BYTES <= MIN_STREAM_BYTES {
        from.len()
    } else {
        (to as usize).wrapping_neg() % LINE_BYTES
    };
    let (head, rest) = from.split_at(head_bytes);
    let (lines, tail) = rest.as_chunks::<LINE_BYTES>();
    for (part, at) in [(head, 0), (tail, from.len() - tail.len())] {
        if !part.is_empty() {
            // SAFETY: the part lies within the run.
            unsafe { to.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        }
    }
    isa.enter(
        #[inline(always)]
        move || {
            for (index, line) in lines.iter().enumerate() {
                for vector in 0..LINE_BYTES / I::BYTES {
                    let at = head_bytes + index * LINE_BYTES + vector * I::BYTES;
                    // SAFETY: the line lies within the run, and the head has aligned it.
                    unsafe { isa.stream(to.add(at), isa.load(line, vector * I::BYTES)) };
                }
            }
        },
    );
}
