//! `rewarm place`: chooses GPUs for workloads, by their fingerprints.

mod explain;
mod fleet;
mod pack;
mod sample;
mod shares;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use explain::Report;
use fleet::Fleet;

use crate::Outcome;
use crate::input::{Document, Seconds};
use crate::output::{inert, print};

#[derive(Args)]
pub struct Options {
    /// A TOML file of nodes and workloads
    #[arg(required_unless_present = "sample")]
    file: Option<PathBuf>,
    /// Instead, watch this host's GPUs for a time such as 10s, and print their fingerprints
    #[arg(long, value_name = "TIME", conflicts_with_all = ["file", "env", "selector"])]
    sample: Option<Seconds>,
    /// Print only this workload's CUDA_VISIBLE_DEVICES, for `env`
    #[arg(long, value_name = "WORKLOAD", conflicts_with_all = ["json", "selector"])]
    env: Option<String>,
    /// Print only this workload's node selector, for a pod's spec
    #[arg(long, value_name = "WORKLOAD")]
    selector: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Outcome {
    let Some(file) = &options.file else {
        let sample = sample::take(options.sample.unwrap_or_default())?;
        return print(options.json, &sample, sample::Sample::describe).map(|()| true);
    };
    let fleet = Fleet::read(&Document::read(file)?)?;
    let report = Report::new(&fleet, &pack::pack(&fleet));
    let Some(name) = options.env.as_ref().or(options.selector.as_ref()) else {
        print(options.json, &report, Report::describe)?;
        return Ok(report.refusals.is_empty());
    };
    if let Some(refusal) = report.refusals.iter().find(|refusal| refusal.workload == *name) {
        eprintln!("rewarm: {name:?} is refused. {}", inert(&refusal.reason));
        return Ok(false);
    }
    let placement = report.placements.iter().find(|placement| placement.workload == *name);
    let placement = placement.with_context(|| format!("no workload is named {name:?}"))?;
    let spec = serde_json::json!({ "nodeSelector": placement.node_selector });
    print(options.selector.is_some(), &spec, |_| placement.assignments()).map(|()| true)
}
