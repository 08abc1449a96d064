//! `rewarm plan`: what each way of running a model costs, and whether it keeps the SLA.
//!
//! Each module builds on the one before: [`traffic`], [`scenario`], [`simulation`], [`report`].

mod report;
mod scenario;
mod simulation;
mod traffic;

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use report::Report;
use scenario::Scenario;

use crate::Outcome;
use crate::input::{self, Document};
use crate::output::{print, progress};

#[derive(Args)]
pub struct Options {
    /// A TOML file with the SLA, the traffic, prices and measurements
    file: PathBuf,
    /// Also write the report as one page with charts
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Outcome {
    let (scenario, inputs) = Scenario::read(&Document::read(&options.file)?)?;
    let bar = progress("{spinner} simulating {elapsed}");
    let report = Report::new(&scenario, inputs);
    drop(bar);
    print(options.json, &report, Report::describe)?;
    if let Some(path) = &options.html {
        std::fs::write(path, report::page::render(&report))
            .with_context(|| format!("cannot write {}", input::name(path)))?;
    }
    Ok(report.recommendation.is_some())
}
