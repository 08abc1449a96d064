//! The caller's memory, described block by block.

use crate::record::MAX_VALUE_BYTES;
use crate::{Error, Result, Span};

/// Blocks in the caller's memory, each a list of fragments, all on the host or all on one GPU.
#[derive(Clone, Debug, Default)]
pub struct Blocks {
    fragments: Vec<Span>,
    /// For each block, the end of its fragments in the list, and its size.
    blocks: Vec<(usize, usize)>,
    gpu: Option<(u32, usize)>,
}

impl Blocks {
    /// No blocks yet, on the host.
    pub fn new() -> Self {
        Self::default()
    }

    /// Host blocks that take `counts` of the `fragments` each, in order.
    pub fn counted(
        mut fragments: impl ExactSizeIterator<Item = Span>,
        counts: impl Iterator<Item = usize> + Clone,
    ) -> Result<Self> {
        let (total, sum) = (fragments.len(), counts.clone().fold(0, usize::saturating_add));
        if sum != total {
            return Err(Error::Invalid(format!(
                "{total} fragments, but the counts add up to {sum}"
            )));
        }
        let mut blocks = Self::new();
        counts.for_each(|count| blocks.push(fragments.by_ref().take(count)));
        Ok(blocks)
    }

    /// A host block for each of `keys` keys, which share the `fragments` evenly, in order.
    pub fn evenly(fragments: impl ExactSizeIterator<Item = Span>, keys: usize) -> Result<Self> {
        let total = fragments.len();
        if !total.is_multiple_of(keys) {
            return Err(Error::Invalid(format!(
                "{total} fragments do not divide among {keys} keys"
            )));
        }
        Self::counted(fragments, std::iter::repeat_n(total / keys.max(1), keys))
    }

    /// Adds a block. Fragments that lie side by side are joined.
    pub fn push(&mut self, fragments: impl IntoIterator<Item = Span>) {
        let (first, mut bytes) = (self.fragments.len(), 0usize);
        for fragment in fragments.into_iter().filter(|fragment| fragment.bytes > 0) {
            bytes = bytes.saturating_add(fragment.bytes);
            match self.fragments[first..].last_mut() {
                Some(last) if last.address.checked_add(last.bytes) == Some(fragment.address) => {
                    last.bytes = last.bytes.saturating_add(fragment.bytes);
                }
                _ => self.fragments.push(fragment),
            }
        }
        self.blocks.push((self.fragments.len(), bytes));
    }

    /// Says that the memory is a GPU's. Transfers follow the work queued on `stream` before them.
    pub fn on_gpu(self, ordinal: u32, stream: usize) -> Self {
        Self { gpu: Some((ordinal, stream)), ..self }
    }

    /// The number of blocks.
    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// Whether there are no blocks.
    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub(crate) fn gpu(&self) -> Option<(u32, usize)> {
        self.gpu
    }

    pub(crate) fn fragments(&self, block: usize) -> &[Span] {
        let start = block.checked_sub(1).map_or(0, |before| self.blocks[before].0);
        &self.fragments[start..self.blocks[block].0]
    }

    pub(crate) fn bytes(&self, block: usize) -> usize {
        self.blocks[block].1
    }

    pub(crate) fn check(&self, keys: usize) -> Result<()> {
        let invalid = |message| Err(Error::Invalid(message));
        if keys != self.len() {
            return invalid(format!("{keys} keys but {} blocks: give one block a key", self.len()));
        }
        for (block, &(_, bytes)) in self.blocks.iter().enumerate() {
            if !(1..=MAX_VALUE_BYTES).contains(&bytes) {
                return invalid(format!(
                    "block {block} has {bytes} bytes: the limits are 1 and 1 GiB"
                ));
            }
            let wild =
                |span: &Span| span.address == 0 || span.address.checked_add(span.bytes).is_none();
            if self.fragments(block).iter().any(wild) {
                return invalid(format!("block {block} has a null or impossible address"));
            }
        }
        Ok(())
    }

    /// Refuses destinations that share memory: a hit would hold another block's bytes.
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        let ordered =
            |spans: &[Span]| spans.is_sorted_by(|left, right| left.end() <= right.address);
        if ordered(&self.fragments) {
            return Ok(());
        }
        let by_sorting = || {
            let mut sorted = self.fragments.clone();
            sorted.sort_unstable_by_key(|span| span.address);
            ordered(&sorted)
        };
        if disjoint_on_a_grid(&self.fragments).unwrap_or_else(by_sorting) {
            return Ok(());
        }
        Err(Error::Invalid("two destinations overlap: each block needs memory of its own".into()))
    }
}

/// Whether `spans` are disjoint, if they lie on a coarse grid as a paged cache's do. Marking cells
/// takes a fraction of a sort's time, which would be a twentieth of a restore to a GPU.
fn disjoint_on_a_grid(spans: &[Span]) -> Option<bool> {
    let first = spans.first()?.address;
    let (start, end, bits) = spans.iter().fold((first, 0, 0), |(start, end, bits), span| {
        let bits = bits | span.address.wrapping_sub(first) | span.bytes;
        (span.address.min(start), span.end().max(end), bits)
    });
    let shift = usize::trailing_zeros(bits);
    let words = ((end - start) >> shift).div_ceil(64);
    let mut marks = (words <= 4 * spans.len()).then(|| vec![0u64; words])?;
    let mut mark = |cell: usize| {
        marks[cell / 64] ^= 1 << (cell % 64);
        marks[cell / 64] >> (cell % 64) & 1 == 1
    };
    let cells = |span: &Span| (span.address - start) >> shift..(span.end() - start) >> shift;
    Some(spans.iter().all(|span| cells(span).all(&mut mark)))
}

impl FromIterator<Span> for Blocks {
    /// Host blocks of one fragment each.
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut blocks = Self::new();
        spans.into_iter().for_each(|span| blocks.push([span]));
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_overlap_check_agrees_with_comparing_every_pair() {
        let mut random = fastrand::Rng::with_seed(1);
        for unit in [1, 48, 4096].into_iter().cycle().take(3000) {
            let reach = random.choice([30, 100_000]).unwrap();
            let mut span = || Span {
                address: 7 + unit * random.usize(1..reach),
                bytes: unit * random.usize(1..4),
            };
            let spans = [span(), span(), span(), span()];
            let apart = |a: &Span, b: &Span| a.end() <= b.address || b.end() <= a.address;
            let disjoint = (0..4).all(|i| spans[..i].iter().all(|other| apart(other, &spans[i])));
            assert_eq!(Blocks::from_iter(spans).check_disjoint().is_ok(), disjoint, "{spans:?}");
        }
    }
}
