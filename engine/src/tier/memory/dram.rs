//! The DRAM tier: records in memory that the processes of a store share.

use std::io::Result;
use std::ops::Range;
use std::sync::{Arc, Once};

use super::pool::{Pool, log_offset};
use super::{Medium, MemoryTier, Placed};
use crate::catalog::Entry;
use crate::io::{Directory, HUGE_PAGE_BYTES, System};
use crate::tier::TierKind;
use crate::{Span, codec};

/// The DRAM tier.
pub type Dram = MemoryTier<Shared>;

pub struct Shared {
    pool: Pool,
    /// Which huge pages this process has backed and mapped. Threads wait for each other, since
    /// a page that is being written cannot be collapsed.
    populated: Vec<Once>,
}

impl Shared {
    fn populate(&self, range: Range<usize>) {
        for page in range.start / HUGE_PAGE_BYTES..range.end.div_ceil(HUGE_PAGE_BYTES) {
            self.populated[page].call_once(|| {
                let end = ((page + 1) * HUGE_PAGE_BYTES).min(self.pool.budget_bytes as usize);
                self.pool.mapping.populate(page * HUGE_PAGE_BYTES..end);
            });
        }
    }
}

impl Medium for Shared {
    const KIND: TierKind = TierKind::Dram;

    #[allow(unsafe_code)]
    fn write(&self, buffer: &[u8], records: &[Placed]) -> crate::Result<()> {
        for run in records.chunk_by(|left, right| left.from.end == right.from.start) {
            let from = &buffer[run[0].from.start..run[run.len() - 1].from.end];
            let range = run[0].address as usize..run[0].address as usize + from.len();
            self.populate(range.clone());
            // SAFETY: the range is mapped, and its readers verify what they took.
            unsafe { codec::stream(from, self.pool.mapping.part(range).address as *mut u8) };
        }
        Ok(())
    }

    fn wipe(&self, range: Range<u64>) {
        let range = range.start as usize..range.end as usize;
        self.populate(range.clone());
        self.pool.mapping.wipe(range);
    }
}

impl Dram {
    /// Joins the store's pool, whose budget is its first opener's, or makes one of `budget_bytes`.
    pub fn open(
        directory: &dyn Directory,
        budget_bytes: u64,
        system: Arc<dyn System>,
    ) -> Result<Self> {
        let budget_bytes = budget_bytes.min(super::pool::MAX_POOL_BYTES);
        Self::on(Pool::join_or_create(directory, budget_bytes, &*system)?, system)
    }

    /// Joins the store's pool, if another process has it open.
    pub fn join(directory: &dyn Directory, system: Arc<dyn System>) -> Result<Option<Self>> {
        Pool::join(directory, &*system)?.map(|pool| Self::on(pool, system)).transpose()
    }

    fn on(pool: Pool, system: Arc<dyn System>) -> Result<Self> {
        let budget_bytes = pool.budget_bytes;
        let log = (pool.mapping.clone(), log_offset(budget_bytes));
        let pages = (budget_bytes as usize).div_ceil(HUGE_PAGE_BYTES);
        let populated = (0..pages).map(|_| Once::new()).collect();
        Self::over(Shared { pool, populated }, log, budget_bytes, system)
    }

    /// The memory that holds records.
    pub fn span(&self) -> Span {
        self.medium.pool.mapping.part(0..self.budget_bytes as usize)
    }

    /// Backs part of that memory now, with huge pages if it can.
    pub fn populate(&self, range: Range<usize>) {
        self.medium.populate(range);
    }

    /// Where an entry's record is, or was.
    pub fn record(&self, entry: &Entry) -> Span {
        let range = entry.address as usize..entry.range().end as usize;
        // Another process may have written it, and mapping it page by page takes longer than a copy.
        self.medium.populate(range.clone());
        self.medium.pool.mapping.part(range)
    }

    /// Copies out an entry's record, or what has replaced it.
    pub fn copy(&self, entry: &Entry, out: &mut [u8]) {
        self.medium.pool.mapping.read_into(entry.address as usize, out);
    }
}
