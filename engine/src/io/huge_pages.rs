//! Huge pages under memory that is large, and written whole or read at random.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use allocator_api2::alloc::{AllocError, Allocator, Global, Layout};

use super::{HUGE_PAGE_BYTES, PAGE_BYTES};
use crate::Span;

/// From this size on, a last huge page that is hardly used wastes little.
const LARGE_BYTES: usize = 16 << 20;

/// Asks for huge pages under host `memory` that is untouched. Faulting it in by small pages takes
/// longer than filling it.
pub fn prefer_huge_pages(memory: Span) {
    // Whole pages, or the mapping would be split and could no longer grow in place.
    let start = memory.address - memory.address % rustix::param::page_size();
    // SAFETY: this advice changes no byte, and the kernel refuses it where nothing is mapped.
    unsafe { libc::madvise(start as *mut _, memory.end() - start, libc::MADV_HUGEPAGE) };
}

/// Faults in `memory` that prefers huge pages, while another thread may be filling it.
/// `madvise` would hold the lock that the process's every `mmap` needs.
///
/// # Safety
/// `memory` is writable.
pub unsafe fn fault_in(memory: Span) {
    let first = memory.address.next_multiple_of(HUGE_PAGE_BYTES).min(memory.end());
    let last = first.max(memory.end() - memory.end() % HUGE_PAGE_BYTES);
    let edges = [memory.address..first, last..memory.end()].map(|it| it.step_by(PAGE_BYTES));
    for address in (first..last).step_by(HUGE_PAGE_BYTES).chain(edges.into_iter().flatten()) {
        // Hidden, or the compiler would make a plain read of it.
        let nothing = std::hint::black_box(0);
        // SAFETY: the byte is writable, and is written back as it was in one atomic step.
        unsafe { AtomicU8::from_ptr(address as *mut u8) }.fetch_or(nothing, Ordering::Relaxed);
    }
}

/// The global allocator, with huge pages for what is large.
#[derive(Clone, Copy, Default)]
pub struct HugePages;

fn advise(memory: &NonNull<[u8]>) {
    if memory.len() >= LARGE_BYTES {
        prefer_huge_pages(Span { address: memory.addr().get(), bytes: memory.len() });
    }
}

// SAFETY: every call goes on to `Global`, under the same contract.
unsafe impl Allocator for HugePages {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        Global.allocate(layout).inspect(advise)
    }

    unsafe fn grow(
        &self,
        memory: NonNull<u8>,
        old: Layout,
        new: Layout,
    ) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: as above.
        unsafe { Global.grow(memory, old, new) }.inspect(advise)
    }

    unsafe fn deallocate(&self, memory: NonNull<u8>, layout: Layout) {
        // SAFETY: as above.
        unsafe { Global.deallocate(memory, layout) }
    }
}
