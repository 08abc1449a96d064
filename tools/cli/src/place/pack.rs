//! Packs workloads onto GPUs: a best fit, then a seeded search that empties a few GPUs at a time and
//! fills them again.

use std::cmp::Reverse;

use fastrand::Rng;

use super::fleet::{Fleet, Workload};
use super::shares::{Shares, WHOLE};

const ROUNDS_PER_WORKLOAD: usize = 100;
/// Bounds rounds × GPUs, and so the time that a large fleet takes.
const MAX_EFFORT: usize = 20_000_000;

/// Why a GPU cannot take a workload.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// A latency-sensitive workload has it.
    Reserved,
    /// The workload is latency-sensitive, and it is in use.
    InUse,
    /// This share would pass its limit.
    Limit(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goal {
    FewestGpus,
    NearWeights,
}

/// Lower is better, and earlier fields count first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score {
    sensitive_refused: usize,
    refused: usize,
    gpus: usize,
    far: usize,
    /// Full GPUs beside nearly empty ones are closer to freeing one than even ones are.
    unevenness: Reverse<u64>,
}

pub struct Packing<'a> {
    fleet: &'a Fleet,
    /// Each workload's GPUs; none if it is refused.
    pub homes: Vec<Vec<usize>>,
    /// Each GPU's workloads.
    pub tenants: Vec<Vec<usize>>,
    /// Each GPU's shares.
    pub loads: Vec<Shares>,
}

impl Packing<'_> {
    pub fn in_use(&self, gpu: usize) -> bool {
        !self.tenants[gpu].is_empty() || self.loads[gpu] != Shares::default()
    }

    pub fn obstacle(&self, workload: &Workload, gpu: usize) -> Option<Obstacle> {
        let sum = self.loads[gpu].plus(workload.shares);
        if self.tenants[gpu].first().is_some_and(|&it| self.fleet.workloads[it].latency_sensitive) {
            Some(Obstacle::Reserved)
        } else if workload.latency_sensitive && self.in_use(gpu) {
            Some(Obstacle::InUse)
        } else if !sum.within(self.fleet.limits) {
            Some(Obstacle::Limit(sum.minus(self.fleet.limits).busiest()))
        } else {
            None
        }
    }

    fn add(&mut self, workload: usize, gpus: Vec<usize>) {
        for &gpu in &gpus {
            self.tenants[gpu].push(workload);
            self.loads[gpu] = self.loads[gpu].plus(self.fleet.workloads[workload].shares);
        }
        self.homes[workload] = gpus;
    }

    fn remove(&mut self, workload: usize) -> Vec<usize> {
        for &gpu in &self.homes[workload] {
            self.tenants[gpu].retain(|&tenant| tenant != workload);
            self.loads[gpu] = self.loads[gpu].minus(self.fleet.workloads[workload].shares);
        }
        std::mem::take(&mut self.homes[workload])
    }

    /// Puts a workload where it leaves the least room, if anywhere. Room counts by its square in
    /// each share, so a GPU whose free shares are the workload's busy ones wins.
    fn insert(&mut self, index: usize, goal: Goal) {
        let workload = &self.fleet.workloads[index];
        let (mut best, mut chosen, mut open) = (None, Vec::new(), Vec::new());
        for (node, entry) in self.fleet.nodes.iter().enumerate() {
            open.clear();
            for gpu in entry.gpus.clone().filter(|&gpu| self.obstacle(workload, gpu).is_none()) {
                let room = self.fleet.limits.minus(self.loads[gpu].plus(workload.shares));
                let room: u64 = room.0.iter().map(|&share| u64::from(share).pow(2)).sum();
                open.push((!self.in_use(gpu), room, gpu));
            }
            if open.len() < workload.gpus {
                continue;
            }
            open.select_nth_unstable(workload.gpus - 1);
            let picked = &open[..workload.gpus];
            let fresh = picked.iter().filter(|(is_fresh, ..)| *is_fresh).count();
            let room: u64 = picked.iter().map(|(_, room, _)| room).sum();
            let far = workload.is_far_on(node);
            let rank = (far && goal == Goal::NearWeights, fresh, room, far);
            if best.is_none_or(|best| rank < best) {
                best = Some(rank);
                chosen.clear();
                chosen.extend(picked.iter().map(|(.., gpu)| *gpu));
            }
        }
        chosen.sort_unstable();
        self.add(index, chosen);
    }

    fn score(&self, goal: Goal) -> Score {
        let workloads = || self.fleet.workloads.iter().zip(&self.homes);
        let refused = || workloads().filter(|(_, home)| home.is_empty());
        let is_far = |(workload, home): &(&Workload, &Vec<usize>)| {
            home.first().is_some_and(|&gpu| workload.is_far_on(self.fleet.gpus[gpu].node))
        };
        Score {
            sensitive_refused: refused().filter(|(it, _)| it.latency_sensitive).count(),
            refused: refused().count(),
            gpus: (0..self.loads.len()).filter(|&gpu| self.in_use(gpu)).count(),
            far: if goal == Goal::NearWeights { workloads().filter(is_far).count() } else { 0 },
            unevenness: Reverse(self.loads.iter().map(|load| load.sum().pow(2)).sum()),
        }
    }

    /// The tenants of a few GPUs, and perhaps a refused workload.
    fn pick(&self, rng: &mut Rng) -> Vec<usize> {
        let count = self.homes.len();
        let used = (0..self.loads.len()).filter(|&gpu| !self.tenants[gpu].is_empty());
        let emptiest = used.min_by_key(|&gpu| self.loads[gpu].sum()).filter(|_| rng.bool());
        let mut picked = emptiest.map_or(Vec::new(), |gpu| self.tenants[gpu].clone());
        for _ in 0..rng.usize(2..5) {
            let workload = rng.usize(..count);
            picked.push(workload);
            picked.extend(self.homes[workload].iter().flat_map(|&gpu| &self.tenants[gpu]));
        }
        rng.shuffle(&mut picked);
        picked.truncate(32);
        picked.sort_unstable();
        picked.dedup();
        picked
    }

    fn search(&mut self, goal: Goal, rng: &mut Rng) {
        let most = MAX_EFFORT / (self.loads.len() + self.homes.len());
        let mut best = self.score(goal);
        for _ in 0..(ROUNDS_PER_WORKLOAD * self.homes.len()).min(most) {
            if goal == Goal::NearWeights && best.far == 0 {
                return;
            }
            let mut picked = self.pick(rng);
            let before: Vec<_> = picked.iter().map(|&it| (it, self.remove(it))).collect();
            let size = |it: usize| self.fleet.workloads[it].size();
            picked.sort_by_cached_key(|&it| Reverse(size(it) * rng.u64(10..100)));
            for workload in picked {
                self.insert(workload, if rng.bool() { goal } else { Goal::FewestGpus });
            }
            let score = self.score(goal);
            if score <= best {
                best = score;
            } else {
                before.iter().for_each(|(workload, _)| drop(self.remove(*workload)));
                before.into_iter().for_each(|(workload, gpus)| self.add(workload, gpus));
            }
        }
    }
}

impl Workload {
    fn size(&self) -> u64 {
        let each = if self.latency_sensitive { 4 * u64::from(WHOLE) } else { self.shares.sum() };
        each * self.gpus as u64
    }
}

/// The fewest refusals, on the fewest GPUs, nearest to their weights, as far as the search finds.
pub fn pack(fleet: &Fleet) -> Packing<'_> {
    let mut packing = Packing {
        fleet,
        homes: vec![Vec::new(); fleet.workloads.len()],
        tenants: vec![Vec::new(); fleet.gpus.len()],
        loads: fleet.gpus.iter().map(|gpu| gpu.running).collect(),
    };
    let mut order: Vec<_> = (0..fleet.workloads.len()).collect();
    order.sort_by_key(|&it| {
        (!fleet.workloads[it].latency_sensitive, Reverse(fleet.workloads[it].size()))
    });
    let mut rng = Rng::with_seed(0);
    for goal in [None, Some(Goal::FewestGpus), Some(Goal::NearWeights)] {
        if let Some(goal) = goal.filter(|_| !order.is_empty()) {
            packing.search(goal, &mut rng);
        }
        // A workload stays refused only if it fits nowhere as things stand.
        for &workload in &order {
            if packing.homes[workload].is_empty() {
                packing.insert(workload, Goal::FewestGpus);
            }
        }
    }
    packing
}
