//! The nodes and workloads of a fleet's file.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::num::NonZeroU16;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use toml::{Spanned, Value};

use super::sample::{Fingerprint, Sample};
use super::shares::{NAMES, Shares, WHOLE};
use crate::input::{self, Document, Share};

const DEFAULT_HEADROOM: Share = Share(0.05);
/// Of GPUs, and of workloads.
const MAX_COUNT: usize = 10_000;
/// A sampled GPU with no share above this runs nothing: the driver keeps some memory for itself.
const IDLE: u32 = WHOLE / 50;

pub struct Fleet {
    /// What no GPU's shares may pass.
    pub limits: Shares,
    pub nodes: Vec<Node>,
    pub gpus: Vec<Gpu>,
    pub workloads: Vec<Workload>,
}

pub struct Node {
    pub name: String,
    pub gpus: Range<usize>,
}

pub struct Gpu {
    pub node: usize,
    /// What `CUDA_VISIBLE_DEVICES` calls it.
    pub id: String,
    /// What already runs on it.
    pub running: Shares,
}

pub struct Workload {
    pub name: String,
    /// Of each of its GPUs.
    pub shares: Shares,
    pub gpus: usize,
    pub latency_sensitive: bool,
    pub model: Option<String>,
    /// The nodes that hold its weights, in rising order.
    pub holders: Vec<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    headroom: Headroom,
    node: Vec<Spanned<NodeEntry>>,
    workload: Vec<Spanned<WorkloadEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Headroom {
    memory: Option<Share>,
    bandwidth: Option<Share>,
    compute: Option<Share>,
    link: Option<Share>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NodeEntry {
    name: String,
    gpus: Option<Value>,
    running: Option<PathBuf>,
    #[serde(default)]
    models: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WorkloadEntry {
    name: String,
    model: Option<String>,
    gpus: Option<NonZeroU16>,
    #[serde(default)]
    latency_sensitive: bool,
    fingerprint: Option<PathBuf>,
    fingerprint_gpu: Option<usize>,
    memory: Option<Share>,
    bandwidth: Option<Share>,
    compute: Option<Share>,
    link: Option<Share>,
}

fn sampled(document: &Document<'_>, path: &Path) -> anyhow::Result<Vec<Fingerprint>> {
    let text = input::text(&document.beside(path))?;
    let sample: Sample = serde_json::from_str(&text).with_context(|| {
        format!("{} is not the JSON of `rewarm place --sample`", input::name(path))
    })?;
    let shares = sample.gpus.iter().flat_map(Fingerprint::shares).flatten();
    let valid = shares.into_iter().all(|share| (0.0..=1.0).contains(&share));
    ensure!(valid, "{} has a share that is not from 0 to 1", input::name(path));
    Ok(sample.gpus)
}

impl NodeEntry {
    /// Each GPU's id, and what runs on it.
    fn gpus(&self, document: &Document<'_>) -> anyhow::Result<Vec<(String, Shares)>> {
        let sample = self.running.as_ref().map(|path| sampled(document, path)).transpose()?;
        let id = |value: &Value| match value {
            Value::Integer(index @ 0..) => Ok(index.to_string()),
            Value::String(id) => Ok(id.clone()),
            _ => bail!("a GPU is named by its number or its UUID"),
        };
        let ids: Vec<String> = match (&self.gpus, &sample) {
            (Some(Value::Integer(count @ 1..=1024)), _) => {
                (0..*count).map(|index| index.to_string()).collect()
            }
            (Some(Value::Array(ids)), _) => ids.iter().map(id).collect::<Result<_, _>>()?,
            (None, Some(sample)) => sample.iter().map(|gpu| gpu.id.clone()).collect(),
            _ => bail!("`gpus` must be a count from 1 to 1024, or a list of numbers or UUIDs"),
        };
        let mut seen = HashSet::new();
        let mut gpus = Vec::new();
        for mut id in ids {
            let mut running = Shares::default();
            if let Some(sample) = &sample {
                let gpu = sample.iter().find(|gpu| gpu.id == id || gpu.index.to_string() == id);
                let gpu = gpu.with_context(|| format!("the sample has no GPU {id:?}"))?;
                let shares = Shares::from_fractions(gpu.shares().map(Option::unwrap_or_default));
                running = if shares.most() > IDLE { shares } else { running };
                id.clone_from(&gpu.id);
            }
            let plain = |c: char| c.is_ascii_alphanumeric() || c == '-';
            ensure!(!id.is_empty() && id.chars().all(plain), "{id:?} is no GPU's number or UUID");
            ensure!(seen.insert(id.clone()), "GPU {id} is listed twice");
            gpus.push((id, running));
        }
        Ok(gpus)
    }
}

impl WorkloadEntry {
    fn shares(&self, document: &Document<'_>) -> anyhow::Result<Shares> {
        let mut found = [None; 4];
        if let Some(path) = &self.fingerprint {
            let gpus = sampled(document, path)?;
            let gpu = match (self.fingerprint_gpu, &gpus[..]) {
                (None, [only]) => only,
                (None, _) => bail!("the sample has {} GPUs: set `fingerprint_gpu`", gpus.len()),
                (Some(index), _) => (gpus.iter().find(|gpu| gpu.index == index))
                    .with_context(|| format!("the sample has no GPU {index}"))?,
            };
            found = gpu.shares();
        }
        let typed = [self.memory, self.bandwidth, self.compute, self.link];
        let mut shares = [0.0; 4];
        for (share, name) in NAMES.iter().enumerate() {
            let value = typed[share].map(|typed| typed.0).or(found[share]);
            shares[share] = value.with_context(|| {
                format!("{:?} has no {name} share: add one, like {name} = \"30%\"", self.name)
            })?;
        }
        Ok(Shares::from_fractions(shares))
    }
}

impl Fleet {
    pub fn read(document: &Document<'_>) -> anyhow::Result<Self> {
        let file: File = document.parse()?;
        let Headroom { memory, bandwidth, compute, link } = file.headroom;
        let limit = |headroom: Option<Share>| 1.0 - headroom.unwrap_or(DEFAULT_HEADROOM).0;
        let limits = Shares::from_fractions([memory, bandwidth, compute, link].map(limit));
        let mut fleet = Self { limits, nodes: Vec::new(), gpus: Vec::new(), workloads: Vec::new() };

        let (mut names, mut holders) = (HashSet::new(), HashMap::<_, BTreeSet<_>>::new());
        for (node, entry) in file.node.iter().enumerate() {
            let (fail, entry) = (|cause| document.error(entry.span().start, cause), entry.as_ref());
            let gpus = entry.gpus(document).map_err(|error| format!("{error:#}"));
            let gpus = gpus.as_ref().map_err(|cause| fail(cause))?;
            ensure!(!entry.name.trim().is_empty(), fail("a node needs a name"));
            ensure!(names.insert(&entry.name), fail("another node has this one's name"));
            let first = fleet.gpus.len();
            ensure!(first + gpus.len() <= MAX_COUNT, fail("a fleet has at most 10,000 GPUs"));
            fleet.gpus.extend(gpus.iter().cloned().map(|(id, running)| Gpu { node, id, running }));
            fleet.nodes.push(Node { name: entry.name.clone(), gpus: first..fleet.gpus.len() });
            for model in &entry.models {
                holders.entry(model.to_ascii_lowercase()).or_default().insert(node);
            }
        }
        names.clear();
        for entry in &file.workload {
            let (fail, entry) = (|cause| document.error(entry.span().start, cause), entry.as_ref());
            let shares = entry.shares(document).map_err(|error| format!("{error:#}"));
            ensure!(!entry.name.trim().is_empty(), fail("a workload needs a name"));
            ensure!(names.insert(&entry.name), fail("another workload has this one's name"));
            ensure!(names.len() <= MAX_COUNT, fail("a fleet has at most 10,000 workloads"));
            let held = entry.model.as_ref().and_then(|it| holders.get(&it.to_ascii_lowercase()));
            fleet.workloads.push(Workload {
                name: entry.name.clone(),
                shares: *shares.as_ref().map_err(|cause| fail(cause))?,
                gpus: entry.gpus.map_or(1, |count| count.get().into()),
                latency_sensitive: entry.latency_sensitive,
                model: entry.model.clone(),
                holders: held.into_iter().flatten().copied().collect(),
            });
        }
        Ok(fleet)
    }
}

impl Workload {
    /// Whether on `node` it would have to fetch weights that another node holds.
    pub fn is_far_on(&self, node: usize) -> bool {
        !self.holders.is_empty() && self.holders.binary_search(&node).is_err()
    }
}
