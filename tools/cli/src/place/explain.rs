//! A packing as the user sees it, with the reason for each choice and each refusal.

use std::collections::BTreeMap;

use serde::Serialize;

use super::fleet::{Fleet, Workload};
use super::pack::{Obstacle, Packing};
use super::shares::{NAMES, Shares, WHOLE};
use crate::output::{inert, table};

#[derive(Serialize)]
pub struct Report {
    pub placements: Vec<Placement>,
    pub refusals: Vec<Refusal>,
    /// Those in use.
    pub gpus: Vec<GpuLoad>,
    pub free_gpus: usize,
    pub limits: Shares,
    /// The mean, over the GPUs in use, of each one's busiest share.
    pub busiest_share: f64,
}

#[derive(Serialize)]
pub struct Placement {
    pub workload: String,
    pub node: String,
    pub gpus: Vec<String>,
    pub env: BTreeMap<&'static str, String>,
    pub node_selector: BTreeMap<&'static str, String>,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Refusal {
    pub workload: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct GpuLoad {
    pub node: String,
    pub id: String,
    pub workloads: Vec<String>,
    pub shares: Shares,
}

/// The first few names, and a count of the rest.
fn list(names: &[&str]) -> String {
    match names.split_at_checked(4) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

fn why_here(fleet: &Fleet, packing: &Packing<'_>, index: usize) -> String {
    let (workload, home) = (&fleet.workloads[index], &packing.homes[index]);
    let mut others: Vec<_> = home.iter().flat_map(|&gpu| packing.tenants[gpu].clone()).collect();
    others.sort_unstable();
    others.dedup();
    others.retain(|&other| other != index);
    let mut names: Vec<_> = others.iter().map(|&other| &*fleet.workloads[other].name).collect();
    if home.iter().any(|&gpu| fleet.gpus[gpu].running != Shares::default()) {
        names.insert(0, "what already runs");
    }
    let company = if workload.latency_sensitive {
        "Alone, since it is latency-sensitive.".into()
    } else if names.is_empty() {
        "Alone: no sharing was found that saves a GPU.".into()
    } else {
        let own = workload.shares.busiest();
        let loads = home.iter().map(|&gpu| packing.loads[gpu]);
        let load = loads.max_by_key(|load| load.most()).unwrap_or_default();
        format!(
            "It needs {} most ({}), and {} {} only {} of that. Together, {} is busiest: {} of {}.",
            NAMES[own],
            workload.shares.percent(own),
            list(&names),
            if names.len() == 1 { "takes" } else { "take" },
            load.minus(workload.shares).percent(own),
            NAMES[load.busiest()],
            load.percent(load.busiest()),
            fleet.limits.percent(load.busiest()),
        )
    };
    let holders: Vec<_> = workload.holders.iter().map(|&node| &*fleet.nodes[node].name).collect();
    if workload.is_far_on(fleet.gpus[home[0]].node) {
        let holders = list(&holders);
        format!("{company} Its weights are on {holders}, but no packing as tight had it there.")
    } else if !holders.is_empty() {
        format!("{company} This node holds its weights.")
    } else if let Some(model) = &workload.model {
        format!("{company} No node lists its model, {model:?}.")
    } else {
        company
    }
}

fn why_not(fleet: &Fleet, packing: &Packing<'_>, workload: &Workload) -> String {
    if !workload.shares.within(fleet.limits) {
        let share = workload.shares.minus(fleet.limits).busiest();
        let (needs, limit) = (workload.shares.percent(share), fleet.limits.percent(share));
        return format!("Even alone, its {} of {needs} passes the limit of {limit}.", NAMES[share]);
    }
    if fleet.nodes.iter().all(|node| node.gpus.len() < workload.gpus) {
        return format!("No node has {} GPUs.", workload.gpus);
    }
    let mut counts = BTreeMap::new();
    for gpu in 0..fleet.gpus.len() {
        *counts.entry(packing.obstacle(workload, gpu)).or_insert(0) += 1;
    }
    let causes = counts.into_iter().map(|(obstacle, count)| match obstacle {
        None => format!("{count} with room, but never {} on one node", workload.gpus),
        Some(Obstacle::Reserved) => format!("{count} kept for a latency-sensitive workload"),
        Some(Obstacle::InUse) => format!("{count} in use, and it must be alone"),
        Some(Obstacle::Limit(share)) => {
            format!("{count} where {} would pass {}", NAMES[share], fleet.limits.percent(share))
        }
    });
    format!("No GPU can take it: {}.", causes.collect::<Vec<_>>().join("; "))
}

impl Placement {
    fn new(fleet: &Fleet, packing: &Packing<'_>, index: usize) -> Self {
        let home = &packing.homes[index];
        let node = fleet.nodes[fleet.gpus[home[0]].node].name.clone();
        let gpus: Vec<_> = home.iter().map(|&gpu| fleet.gpus[gpu].id.clone()).collect();
        let mut env = BTreeMap::from([("CUDA_VISIBLE_DEVICES", gpus.join(","))]);
        if gpus.iter().any(|id| id.parse::<u32>().is_ok()) {
            // Otherwise CUDA numbers the fastest first, which need not be nvidia-smi's order.
            env.insert("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into());
        }
        Self {
            workload: fleet.workloads[index].name.clone(),
            node_selector: BTreeMap::from([("kubernetes.io/hostname", node.clone())]),
            reason: why_here(fleet, packing, index),
            node,
            gpus,
            env,
        }
    }

    /// The environment as a shell takes it. GPUs' ids hold nothing that needs quotes.
    pub fn assignments(&self) -> String {
        let pairs: Vec<_> =
            self.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        pairs.join(" ")
    }
}

impl Report {
    pub fn new(fleet: &Fleet, packing: &Packing<'_>) -> Self {
        let (mut placements, mut refusals) = (Vec::new(), Vec::new());
        for (index, workload) in fleet.workloads.iter().enumerate() {
            if packing.homes[index].is_empty() {
                let reason = why_not(fleet, packing, workload);
                refusals.push(Refusal { workload: workload.name.clone(), reason });
            } else {
                placements.push(Placement::new(fleet, packing, index));
            }
        }
        let load = |gpu: usize| {
            let mut tenants = packing.tenants[gpu].clone();
            tenants.sort_unstable();
            GpuLoad {
                node: fleet.nodes[fleet.gpus[gpu].node].name.clone(),
                id: fleet.gpus[gpu].id.clone(),
                workloads: tenants.iter().map(|&it| fleet.workloads[it].name.clone()).collect(),
                shares: packing.loads[gpu],
            }
        };
        let gpus: Vec<_> =
            (0..fleet.gpus.len()).filter(|&it| packing.in_use(it)).map(load).collect();
        let busiest: u32 = gpus.iter().map(|gpu| gpu.shares.most()).sum();
        Self {
            busiest_share: f64::from(busiest) / f64::from(WHOLE) / gpus.len().max(1) as f64,
            free_gpus: fleet.gpus.len() - gpus.len(),
            limits: fleet.limits,
            placements,
            refusals,
            gpus,
        }
    }

    pub fn describe(&self) -> String {
        let rows = self.gpus.iter().map(|gpu| {
            let [memory, bandwidth, compute, link] = [0, 1, 2, 3].map(|it| gpu.shares.percent(it));
            let workloads = inert(&gpu.workloads.join(", "));
            [inert(&gpu.node), gpu.id.clone(), memory, bandwidth, compute, link, workloads]
        });
        let heading = ["NODE", "GPU", "MEMORY", "BANDWIDTH", "COMPUTE", "LINK", "WORKLOADS"];
        let mut text = table(heading, rows) + "\n";
        for it in &self.placements {
            let (name, node, reason) = (inert(&it.workload), inert(&it.node), inert(&it.reason));
            let gpus = it.gpus.join(",");
            text += &format!("\n{name}: {node}, CUDA_VISIBLE_DEVICES={gpus}\n    {reason}");
        }
        for it in &self.refusals {
            text += &format!("\n{}: REFUSED\n    {}", inert(&it.workload), inert(&it.reason));
        }
        let (used, free, busiest) = (self.gpus.len(), self.free_gpus, self.busiest_share * 100.0);
        text + &format!("\n\nGPUs: {used} in use, {free} free. Mean busiest share: {busiest:.0}%.")
    }
}
