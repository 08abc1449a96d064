//! The engine's own buffers: the only memory that disk I/O ever targets.
#![allow(unsafe_code)]

use std::io::Result;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use super::gaps::Gaps;
use super::{Mapping, PAGE_BYTES};
use crate::Span;
use crate::sync::Mutex;

/// One arena of page-aligned buffers, so that a GPU can pin them all at once.
///
/// It never waits: its users bound what they take. What does not fit gets a mapping of its own.
pub struct Staging {
    arena: Mapping,
    gaps: Mutex<Gaps>,
}

impl Staging {
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        Mapping::private(bytes).map(Self::over)
    }

    pub fn over(arena: Mapping) -> Arc<Self> {
        let gaps = Mutex::new(Gaps::searchable(arena.span().bytes as u64));
        Arc::new(Self { arena, gaps })
    }

    pub fn span(&self) -> Span {
        self.arena.span()
    }

    /// Backs the start of the arena, which is what gets used first. In a virtual machine, the first
    /// touch of a window of buffers can take as long as reading 300 MB through it.
    pub fn populate(&self, bytes: usize) {
        let bytes = bytes.min(self.arena.span().bytes);
        if bytes > 0 {
            self.arena.populate(0..bytes);
        }
    }

    /// A buffer of `bytes`, rounded up to whole pages, with unspecified contents.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let bytes = bytes.next_multiple_of(PAGE_BYTES);
        let mut gaps = self.gaps.lock();
        if let Some(gap) = gaps.best_fit(bytes as u64) {
            let range = gap.start..gap.start + bytes as u64;
            gaps.take(range.clone());
            let span = self.arena.part(range.start as usize..range.end as usize);
            return Ok(Buffer { span, home: Home::Arena(self.clone(), range) });
        }
        drop(gaps);
        let mapping = Mapping::private(bytes)?;
        Ok(Buffer { span: mapping.span(), home: Home::Own { _mapping: mapping } })
    }
}

/// Page-aligned bytes that return to their arena when dropped.
pub struct Buffer {
    span: Span,
    home: Home,
}

enum Home {
    Arena(Arc<Staging>, Range<u64>),
    Own { _mapping: Mapping },
}

impl Buffer {
    /// Keeps the pages that hold the first `bytes`, zeroed after those, and gives the rest back.
    pub fn truncate(&mut self, bytes: usize) {
        let kept = bytes.next_multiple_of(PAGE_BYTES);
        self[bytes..kept].fill(0);
        self.span.bytes = kept;
        if let Home::Arena(staging, range) = &mut self.home {
            let end = range.start + kept as u64;
            staging.gaps.lock().give(end..range.end);
            range.end = end;
        }
    }
}

/// Drops the bytes from the processor's caches, for the device that fills them next. On AMD,
/// that write must otherwise take each line back from another core complex, which slowed reads
/// by 10 to 20%. Intel's devices write into the cache.
pub fn uncache(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::__cpuid_count as cpuid;
        const CLFLUSHOPT: u32 = 1 << 23;
        static PAYS: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
            cpuid(0, 0).ebx.to_le_bytes() == *b"Auth" && cpuid(7, 0).ebx & CLFLUSHOPT != 0
        });
        for line in bytes.chunks(64).take_while(|_| *PAYS) {
            // SAFETY: the line is mapped, and the instruction changes no byte.
            unsafe {
                std::arch::asm!("clflushopt [{}]", in(reg) line.as_ptr(), options(nostack, preserves_flags))
            };
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, and belongs to this buffer alone.
        unsafe { std::slice::from_raw_parts(self.span.address as *const u8, self.span.bytes) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `self` is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.span.address as *mut u8, self.span.bytes) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Home::Arena(staging, range) = &self.home {
            staging.gaps.lock().give(range.clone());
        }
    }
}
