//! Picks a tier's [`Order`] by trying each on a sample of its traffic.
//!
//! Each rival is a cache of ids alone, as large as the tier's share of the sample. The tier follows
//! the one that has served the most, but leaves LRU only for a lead that chance cannot explain.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;

use super::average::Average;
use super::scan::ScanWatch;
use super::{Order, Rank, Usage};

/// Each rival's credit for a doubling of uses, as a share of how long LRU keeps a block. Of the two
/// with none, the first is plain LRU and the second differs only in a scan.
const CREDITS: [f64; 8] = [0.0, 0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0];
const LRU: usize = 0;
/// The sample is thinned when a rival would hold more than this.
const MAX_HELD: usize = 2048;
/// How many standard deviations of a lead are put down to chance.
const DOUBT: f64 = 4.0;
/// How many fillings of the tier a lead takes to fade.
const MEMORY_FILLS: f64 = 32.0;
/// A new order costs the tier a scan, so it is chosen only this often in a filling.
const VERDICTS_PER_FILL: usize = 32;

struct Block {
    usage: Usage,
    /// A bit for each rival that holds it.
    holders: u8,
}

#[derive(Default)]
struct Rival {
    order: Order,
    /// What it holds. A use leaves a rank too low, which is mended when it comes to the top.
    queue: BinaryHeap<Reverse<(Rank, u64)>>,
    /// Hits more than LRU's in the present call. A call's blocks hit together, so it is one sample.
    call_lead: f64,
    calls: Lead,
    blocks: Lead,
}

impl Rival {
    /// Where chains differ much in length, a true lead shows in calls won long before it does in
    /// blocks. Those are what counts, so they must agree.
    fn is_proven(&self) -> bool {
        self.blocks.exceeds(if self.calls.exceeds(DOUBT) { DOUBT / 2.0 } else { DOUBT })
    }
}

/// How far a rival is ahead of LRU.
#[derive(Default)]
struct Lead {
    sum: f64,
    variance: f64,
}

impl Lead {
    fn add(&mut self, sample: f64) {
        (self.sum, self.variance) = (self.sum + sample, self.variance + sample * sample);
    }

    fn fade(&mut self, kept: f64) {
        (self.sum, self.variance) = (self.sum * kept, self.variance * kept * kept);
    }

    fn exceeds(&self, deviations: f64) -> bool {
        self.sum > deviations * self.variance.sqrt()
    }
}

#[derive(Default)]
pub struct Duel {
    /// One id in two to this power is sampled.
    shift: u32,
    /// How many blocks each rival may hold.
    capacity: usize,
    blocks: HashMap<u64, Block>,
    rivals: [Rival; CREDITS.len()],
    winner: usize,
    call: u64,
    /// What LRU or the winner has missed since the last verdict.
    misses: usize,
    lifetime_ticks: Average,
    /// The lifetime that the rivals' orders were last made from.
    scale_ticks: f64,
    watch: ScanWatch,
}

impl Duel {
    /// The order that the tier should evict by.
    pub fn order(&self) -> Order {
        self.rivals[self.winner].order
    }

    /// Whether a use of `id` is wanted even if the tier does not hold it. The far end of a chain
    /// that no rival could hold is not.
    pub fn wants(&self, id: u64, usage: Usage) -> bool {
        self.samples(id) && usize::from(usage.depth) >> self.shift <= MAX_HELD
    }

    fn samples(&self, id: u64) -> bool {
        (id >> 32).trailing_zeros() >= self.shift
    }

    /// Takes note of a value that came into the tier, which now holds `entries`.
    pub fn stored(&mut self, id: u64, usage: Usage, entries: usize) {
        if self.samples(id) && !self.blocks.contains_key(&id) {
            self.admit(id, usage);
            self.settle(entries);
        }
    }

    /// Takes note of a use of a value, held or not, in a tier that holds `entries`.
    pub fn used(&mut self, id: u64, usage: Usage, entries: usize) {
        if !self.samples(id) {
            return;
        }
        // Not sooner, or a chain's head would push out its tail before that is asked for.
        if usage.tick != self.call || self.rivals[LRU].queue.len() > self.capacity + MAX_HELD {
            self.settle(entries);
            self.call = usage.tick;
        }
        let (holders, reuses) = match self.blocks.get_mut(&id) {
            Some(block) if block.usage.tick >= usage.tick => return,
            Some(block) => {
                block.usage.touch(usage);
                (block.holders, block.usage.reuses)
            }
            None => (0, usage.reuses),
        };
        if usage.is_demand {
            let depth = f64::from(usage.depth) / (1u64 << self.shift) as f64;
            self.watch.note(reuses > 0, depth, self.capacity as f64);
            self.score(holders);
            self.admit(id, usage);
        }
    }

    fn score(&mut self, holders: u8) {
        let hit = |rival: usize| f64::from(holders >> rival & 1);
        for (at, rival) in self.rivals.iter_mut().enumerate() {
            rival.call_lead += hit(at) - hit(LRU);
        }
        self.misses += usize::from(hit(LRU) == 0.0 || hit(self.winner) == 0.0);
        if self.misses * VERDICTS_PER_FILL > self.capacity {
            self.judge();
        }
    }

    fn admit(&mut self, id: u64, usage: Usage) {
        let block = self.blocks.entry(id).or_insert(Block { usage, holders: 0 });
        for (at, rival) in self.rivals.iter_mut().enumerate() {
            if block.holders >> at & 1 == 0 {
                rival.queue.push(Reverse((rival.order.rank(block.usage), id)));
            }
        }
        block.holders = u8::MAX;
    }

    /// Ends a call: counts its hits, and has each rival make room.
    fn settle(&mut self, entries: usize) {
        for rival in &mut self.rivals {
            let lead = std::mem::take(&mut rival.call_lead);
            rival.blocks.add(lead);
            rival.calls.add(lead.clamp(-1.0, 1.0));
        }
        self.resize(entries);
        (0..self.rivals.len()).for_each(|at| self.evict(at));
    }

    fn resize(&mut self, entries: usize) {
        let shift = (entries / MAX_HELD).checked_ilog2().map_or(0, |log| log + 1);
        if shift > self.shift {
            self.shift = shift;
            let mut blocks = std::mem::take(&mut self.blocks);
            blocks.retain(|&id, _| self.samples(id));
            self.blocks = blocks;
            (0..self.rivals.len()).for_each(|at| self.reorder(at, self.rivals[at].order));
        }
        // A tier that has lost most of its values is sampled more densely again.
        self.shift = self.shift.min(shift + 1);
        self.capacity = entries >> self.shift;
    }

    fn evict(&mut self, at: usize) {
        let rival = &mut self.rivals[at];
        while rival.queue.len() > self.capacity
            && let Some(Reverse((rank, id))) = rival.queue.pop()
            && let Entry::Occupied(mut block) = self.blocks.entry(id)
        {
            let usage = block.get().usage;
            if rival.order.rank(usage) > rank {
                rival.queue.push(Reverse((rival.order.rank(usage), id)));
                continue;
            }
            if at == LRU {
                let age_ticks = self.call.saturating_sub(usage.tick);
                self.lifetime_ticks.add(age_ticks as f64, self.capacity as f64 / 2.0);
            }
            block.get_mut().holders &= !(1 << at);
            if block.get().holders == 0 {
                block.remove();
            }
        }
    }

    fn judge(&mut self) {
        let fills = std::mem::take(&mut self.misses) as f64 / self.capacity.max(1) as f64;
        let kept = (-fills / MEMORY_FILLS).exp();
        for rival in &mut self.rivals {
            rival.blocks.fade(kept);
            rival.calls.fade(kept);
        }
        let entrants =
            if self.rivals.iter().any(Rival::is_proven) { CREDITS.len() } else { LRU + 2 };
        let lead = |at: usize| self.rivals[at].blocks.sum;
        let better = |best, at| if lead(at) > lead(best) { at } else { best };
        self.winner = (0..entrants).fold(LRU + 1, better);

        if (self.lifetime_ticks.value - self.scale_ticks).abs() > self.scale_ticks / 4.0 {
            self.scale_ticks = self.lifetime_ticks.value;
        }
        let is_scan = self.watch.is_scan();
        for (at, credit) in CREDITS.iter().enumerate().skip(LRU + 1) {
            let credit_ticks = (credit * self.scale_ticks) as u64;
            let order = if is_scan { Order::BY_REUSES } else { Order { credit_ticks } };
            if order != self.rivals[at].order {
                self.reorder(at, order);
            }
        }
    }

    fn reorder(&mut self, at: usize, order: Order) {
        let held = self.blocks.iter().filter(|(_, block)| block.holders >> at & 1 == 1);
        let queue = held.map(|(&id, block)| Reverse((order.rank(block.usage), id))).collect();
        (self.rivals[at].order, self.rivals[at].queue) = (order, queue);
    }
}
