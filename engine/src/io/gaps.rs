//! The free ranges of an address space.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

/// Free ranges, merged with their neighbours. Space is counted in granules: one is in use while
/// any byte of it is.
#[derive(Clone, Debug)]
pub struct Gaps {
    /// By their ends, which stay as ranges are taken in rising order.
    starts_by_end: BTreeMap<u64, u64>,
    by_size: Option<BTreeSet<(u64, u64)>>,
    granule_bytes: u64,
    used_bytes: u64,
}

impl Gaps {
    /// A space of `bytes` that is allocated from with [`Gaps::best_fit`].
    pub fn searchable(bytes: u64) -> Self {
        Self::new(bytes, 1, Some(BTreeSet::new()))
    }

    /// An endless space whose users choose their own addresses.
    pub fn endless(granule_bytes: u64) -> Self {
        Self::new(u64::MAX - u64::MAX % granule_bytes, granule_bytes, None)
    }

    fn new(bytes: u64, granule_bytes: u64, by_size: Option<BTreeSet<(u64, u64)>>) -> Self {
        let mut gaps =
            Self { starts_by_end: BTreeMap::new(), by_size, granule_bytes, used_bytes: bytes };
        gaps.insert(0..bytes);
        gaps
    }

    pub fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    /// Marks `range` used. False, with nothing changed, unless all of it was free.
    pub fn take(&mut self, range: Range<u64>) -> bool {
        let next = self.starts_by_end.range_mut((Excluded(range.start), Unbounded)).next();
        let Some((&end, start)) = next else { return false };
        let gap = *start..end;
        if range.is_empty() || range.start < gap.start || range.end > end {
            return false;
        }
        *start = range.end;
        if range.end == end {
            self.starts_by_end.remove(&end);
        }
        self.uncount(gap.clone());
        self.count(range.end..end);
        self.insert(gap.start..range.start);
        true
    }

    /// Frees a range that was taken.
    pub fn give(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let before = range.start.checked_sub(1).and_then(|address| self.around(address));
        for gap in [before, self.around(range.end)].into_iter().flatten() {
            range = range.start.min(gap.start)..range.end.max(gap.end);
            self.starts_by_end.remove(&gap.end);
            self.uncount(gap);
        }
        self.insert(range);
    }

    /// The smallest gap of at least `bytes`.
    pub fn best_fit(&self, bytes: u64) -> Option<Range<u64>> {
        let (size, start) = self.by_size.as_ref()?.range((bytes, 0)..).next()?;
        Some(*start..start + size)
    }

    pub fn largest(&self) -> Option<Range<u64>> {
        let (size, start) = self.by_size.as_ref()?.last()?;
        Some(*start..start + size)
    }

    /// The free granules among those that `range` touches.
    pub fn free_granules(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let start = range.start - range.start % self.granule_bytes;
        let end = range.end.next_multiple_of(self.granule_bytes);
        let gaps = self.ending_after(start).take_while(move |gap| gap.start < end);
        gaps.map(move |gap| self.inward(gap.start.max(start)..gap.end.min(end)))
            .filter(|granules| !granules.is_empty())
    }

    fn ending_after(&self, address: u64) -> impl Iterator<Item = Range<u64>> {
        self.starts_by_end.range((Excluded(address), Unbounded)).map(|(&end, &start)| start..end)
    }

    fn around(&self, address: u64) -> Option<Range<u64>> {
        self.ending_after(address).next().filter(|gap| gap.start <= address)
    }

    /// The whole granules within `range`.
    pub fn inward(&self, range: Range<u64>) -> Range<u64> {
        let start = range.start.next_multiple_of(self.granule_bytes);
        start..start.max(range.end - range.end % self.granule_bytes)
    }

    fn insert(&mut self, gap: Range<u64>) {
        if !gap.is_empty() {
            self.starts_by_end.insert(gap.end, gap.start);
            self.count(gap);
        }
    }

    fn count(&mut self, gap: Range<u64>) {
        if gap.is_empty() {
            return;
        }
        if let Some(by_size) = &mut self.by_size {
            by_size.insert((gap.end - gap.start, gap.start));
        }
        let granules = self.inward(gap);
        self.used_bytes -= granules.end - granules.start;
    }

    fn uncount(&mut self, gap: Range<u64>) {
        if let Some(by_size) = &mut self.by_size {
            by_size.remove(&(gap.end - gap.start, gap.start));
        }
        let granules = self.inward(gap);
        self.used_bytes += granules.end - granules.start;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_map_of_every_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut gaps, mut used, mut taken) = (Gaps::endless(8), [false; 256], Vec::new());
        for _ in 0..5000 {
            if random.bool() || taken.is_empty() {
                let start = random.usize(..236);
                let range = start..start + random.usize(1..20);
                let free = !used[range.clone()].contains(&true);
                assert_eq!(gaps.take(range.start as u64..range.end as u64), free);
                if free {
                    used[range.clone()].fill(true);
                    taken.push(range);
                }
            } else {
                let range = taken.swap_remove(random.usize(..taken.len()));
                gaps.give(range.start as u64..range.end as u64);
                used[range].fill(false);
            }
            let expected: Vec<_> =
                (0..256).filter(|at| !used[at / 8 * 8..][..8].contains(&true)).collect();
            let free: Vec<_> = gaps.free_granules(3..250).flatten().map(|at| at as usize).collect();
            assert_eq!(free, expected);
            assert_eq!(gaps.used_bytes(), 256 - expected.len() as u64);
        }
    }

    #[test]
    fn finds_the_smallest_gap_that_fits() {
        let mut gaps = Gaps::searchable(100);
        assert!(gaps.take(30..40) && gaps.take(50..55));
        assert_eq!(gaps.best_fit(10), Some(40..50));
        assert_eq!(gaps.best_fit(11), Some(0..30));
        assert_eq!(gaps.best_fit(46), None);
        assert_eq!(gaps.largest(), Some(55..100));
    }
}
