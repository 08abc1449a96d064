//! Gives a volume's unused space back to the file system.

use std::collections::BTreeSet;
use std::io::Result;
use std::ops::Range;

use super::journal::Journal;
use super::{Volume, segments};
use crate::catalog::Claim;
use crate::io::{File, PAGE_BYTES};
use crate::tier::Tier;

impl Volume {
    /// Gives the file system the pages in `ranges` that nothing uses any more.
    pub(super) fn free(&self, ranges: Vec<Range<u64>>) -> Result<()> {
        let ranges = joined(ranges, PAGE_BYTES as u64);
        let touched: BTreeSet<_> =
            ranges.iter().map(|range| segments::split(range.start).0).collect();
        touched.into_iter().try_for_each(|segment| self.remove_if_vacant(segment))?;
        ranges.into_iter().try_for_each(|range| self.punch_unused(range))
    }

    pub(super) fn remove_if_vacant(&self, segment: u32) -> Result<()> {
        if self.is_vacant(segment)
            && let Some(file) = self.segments.lock_finished(segment)?
        {
            self.tidy(segment, &*file)?;
        }
        Ok(())
    }

    fn unused(&self, range: Range<u64>) -> Vec<Range<u64>> {
        self.ledger().view().gaps().free_granules(range).collect()
    }

    fn is_vacant(&self, segment: u32) -> bool {
        let all = segments::addresses(segment);
        self.ledger().view().gaps().free_granules(all.clone()).next() == Some(all)
    }

    fn punch_unused(&self, range: Range<u64>) -> Result<()> {
        if !self.directory.abilities().hole_punching {
            return Ok(());
        }
        self.unused(range).into_iter().try_for_each(|pages| self.segments.punch(pages))
    }

    /// Frees what writers that were killed left behind.
    pub(super) fn sweep(&self) -> Result<()> {
        self.directory.remove_drafts()?;
        Journal(self.directory.clone()).remove_old()?;
        self.ledger().catch_up()?;
        let claimed: Vec<_> = self.ledger().view().claims().copied().collect();
        let listed = self.segments.list()?;
        let lost = |claim: &&Claim| !listed.contains(&segments::split(claim.address).0);
        self.ledger()
            .commit(&claimed.iter().filter(lost).map(Claim::released).collect::<Vec<_>>())?;
        for segment in listed {
            if let Some(file) = self.segments.lock_finished(segment)? {
                self.tidy(segment, &*file)?;
            }
        }
        Ok(())
    }

    /// Makes a locked segment take no more space than its entries do.
    fn tidy(&self, segment: u32, file: &dyn File) -> Result<()> {
        // Its writer may have logged more before it let go.
        self.ledger().settle()?;
        let all = segments::addresses(segment);
        let inside = |claim: &&Claim| all.contains(&claim.address);
        let releases: Vec<_> =
            self.ledger().view().claims().filter(inside).map(Claim::released).collect();
        self.ledger().commit(&releases)?;
        if self.is_vacant(segment) {
            return self.segments.remove(segment, file);
        }
        let unused_bytes: u64 =
            self.unused(all.clone()).iter().map(|pages| pages.end - pages.start).sum();
        let live_bytes = all.end - all.start - unused_bytes;
        let status = file.status()?;
        if status.allocated_bytes > live_bytes + live_bytes / 1024 {
            self.punch_unused(all.start..all.end.min(all.start + status.bytes))?;
        }
        Ok(())
    }

    /// Frees the whole pages of ranges that the log still lists.
    pub(super) fn punch_listed(&self, ranges: Vec<Range<u64>>) -> Result<()> {
        for range in joined(ranges, 1) {
            let pages = self.ledger().view().gaps().inward(range);
            (!pages.is_empty()).then(|| self.segments.punch(pages)).transpose()?;
        }
        Ok(())
    }
}

/// Joins ranges that touch once their ends are rounded up to `granule_bytes`.
fn joined(mut ranges: Vec<Range<u64>>, granule_bytes: u64) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touching = next.start <= last.end.next_multiple_of(granule_bytes);
        last.end = if touching { last.end.max(next.end) } else { last.end };
        touching
    });
    ranges
}
