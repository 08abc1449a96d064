//! The packer on seeded, generated fleets. `--nocapture` shows the figures of `docs/place.md`.

use fastrand::Rng;

use super::explain::Report;
use super::fleet::{Fleet, Gpu, Node, Workload};
use super::pack::pack;
use super::shares::{Shares, WHOLE};

/// Workloads whose busiest share is 10% to 50%, and whose others are 10% to 70% of that, on as many
/// GPUs as there are workloads.
fn generate(seed: u64, count: usize, gpus_per_node: usize) -> Fleet {
    let mut rng = Rng::with_seed(seed);
    let workload = |index: usize| {
        let (busiest, most) = (rng.usize(..4), rng.u32(WHOLE / 10..=WHOLE / 2));
        let share = |share| if share == busiest { most } else { most * rng.u32(10..=70) / 100 };
        Workload {
            name: index.to_string(),
            shares: Shares(std::array::from_fn(share)),
            gpus: 1,
            latency_sensitive: false,
            model: None,
            holders: Vec::new(),
        }
    };
    let node = |node: usize| Node {
        name: node.to_string(),
        gpus: node * gpus_per_node..count.min((node + 1) * gpus_per_node),
    };
    let gpu = |gpu: usize| Gpu {
        node: gpu / gpus_per_node,
        id: gpu.to_string(),
        running: Shares::default(),
    };
    Fleet {
        limits: Shares::from_fractions([0.95; 4]),
        nodes: (0..count.div_ceil(gpus_per_node)).map(node).collect(),
        gpus: (0..count).map(gpu).collect(),
        workloads: (0..count).map(workload).collect(),
    }
}

/// Places the fleet, and checks every rule from the placements alone.
fn place(fleet: &Fleet) -> Report {
    let report = Report::new(fleet, &pack(fleet));
    assert_eq!(report.placements.len() + report.refusals.len(), fleet.workloads.len());
    let mut tenants = vec![Vec::new(); fleet.gpus.len()];
    for placement in &report.placements {
        let workload = &fleet.workloads[placement.workload.parse::<usize>().unwrap()];
        assert_eq!(placement.gpus.len(), workload.gpus);
        assert!(placement.gpus.windows(2).all(|pair| pair[0] != pair[1]));
        for gpu in placement.gpus.iter().map(|id| id.parse::<usize>().unwrap()) {
            assert_eq!(fleet.nodes[fleet.gpus[gpu].node].name, placement.node);
            tenants[gpu].push(workload);
        }
    }
    for (gpu, tenants) in fleet.gpus.iter().zip(tenants) {
        for share in 0..4 {
            let added: u32 = tenants.iter().map(|workload| workload.shares.0[share]).sum();
            assert!(gpu.running.0[share] + added <= fleet.limits.0[share]);
        }
        let alone = tenants.len() == 1 && gpu.running == Shares::default();
        assert!(alone || tenants.iter().all(|workload| !workload.latency_sensitive));
    }
    report
}

/// The fewest GPUs for `rest`, by trying every way to add them to `loads`.
fn optimum(rest: &[Workload], loads: &mut Vec<Shares>, limits: Shares, mut best: usize) -> usize {
    let Some((next, rest)) = rest.split_first() else { return loads.len() };
    for gpu in 0..loads.len() {
        let before = loads[gpu];
        loads[gpu] = before.plus(next.shares);
        if loads[gpu].within(limits) && loads.len() < best {
            best = optimum(rest, loads, limits, best);
        }
        loads[gpu] = before;
    }
    if loads.len() + 1 < best {
        loads.push(next.shares);
        best = optimum(rest, loads, limits, best);
        loads.pop();
    }
    best
}

#[test]
fn fleets_at_30_percent_reach_85() {
    let (mut before, mut after, mut used, mut bound) = (0.0, Vec::new(), 0, 0);
    for seed in 0..10 {
        let fleet = generate(seed, 64, 8);
        let report = place(&fleet);
        assert!(report.refusals.is_empty());
        let shares = || fleet.workloads.iter().map(|workload| workload.shares);
        before += f64::from(shares().map(Shares::most).sum::<u32>()) / f64::from(WHOLE) / 640.0;
        bound += shares().fold(Shares::default(), Shares::plus).most().div_ceil(fleet.limits.0[0]);
        used += report.gpus.len();
        after.push(report.busiest_share);
    }
    println!("busiest share {before:.3} -> {after:.3?}; {used} GPUs of 640, at least {bound}");
    assert!((0.28..0.32).contains(&before));
    assert!(after.iter().all(|&share| share >= 0.85), "{after:?}");
}

#[test]
fn small_fleets_match_the_exhaustive_optimum() {
    let (mut used, mut fewest, mut matched) = (0, 0, 0);
    for seed in 0..100 {
        let fleet = generate(seed, 8 + seed as usize % 9, 4);
        let ours = place(&fleet).gpus.len();
        let best = optimum(&fleet.workloads, &mut Vec::new(), fleet.limits, usize::MAX);
        assert!(ours >= best);
        (used, fewest, matched) = (used + ours, fewest + best, matched + usize::from(ours == best));
    }
    println!("{used} GPUs against the optimum's {fewest}; equal in {matched} of 100 fleets");
    assert!(used * 100 <= fewest * 105);
}

#[test]
fn every_rule_holds_in_crowded_and_mixed_fleets() {
    let mut refusals = 0;
    for seed in 0..20 {
        let (mut fleet, mut rng) = (generate(seed, 16, 4), Rng::with_seed(seed));
        for workload in &mut fleet.workloads {
            workload.gpus = [1, 1, 2, 4][rng.usize(..4)];
            workload.latency_sensitive = rng.u8(..4) == 0;
            workload.holders = (0..4).filter(|_| rng.u8(..3) == 0).collect();
        }
        fleet.gpus[rng.usize(..16)].running = Shares([4000, 1000, 6000, 0]);
        refusals += place(&fleet).refusals.len();
    }
    assert!(refusals > 0);
}

#[test]
fn weights_are_preferred_at_no_cost_in_gpus() {
    for seed in 0..10 {
        let mut fleet = generate(seed, 12, 4);
        let fewest = place(&fleet).gpus.len();
        fleet.workloads.iter_mut().take(3).for_each(|workload| workload.holders = vec![2]);
        let report = place(&fleet);
        assert_eq!(report.gpus.len(), fewest);
        assert!(report.placements.iter().take(3).all(|placement| placement.node == "2"));
    }
}
