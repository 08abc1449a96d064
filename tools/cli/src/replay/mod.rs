//! `rewarm replay`: what tiers of several sizes would hit and write on a trace.

mod baselines;
mod chart;

use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use rewarm::Replay;
use serde::Serialize;

use crate::input::trace::Trace;
use crate::output::{self, size};

const DAY_SECONDS: f64 = 86_400.0;

#[derive(Args)]
pub struct Options {
    /// Requests in Mooncake's format: a JSON object a line, with `timestamp` (ms) and `hash_ids`
    trace: PathBuf,
    /// The tiers' sizes, each a size or a share of the trace's distinct blocks
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = capacity)]
    #[arg(default_value = "1%,2%,5%,10%,20%,50%,100%")]
    capacity: Vec<Capacity>,
    /// The tokens that each of the trace's ids stands for
    #[arg(long, value_name = "N", default_value_t = 512)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 24))]
    block_tokens: u64,
    /// A token's KV as it is stored; the default is a 70B Llama's in bf16, before the codec
    #[arg(long, value_name = "SIZE", default_value = "320KiB", value_parser = token_bytes)]
    token_bytes: u64,
    /// Draw the results in this SVG file
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
enum Capacity {
    Share(f64),
    Bytes(u64),
}

fn capacity(text: &str) -> Result<Capacity, &'static str> {
    let capacity = match text.trim().strip_suffix('%') {
        Some(percent) => (percent.trim().parse().ok())
            .filter(|&percent| percent > 0.0 && percent <= 100.0)
            .map(|percent: f64| Capacity::Share(percent / 100.0)),
        // A bare number could be a share, blocks or gigabytes, or the start of a decimal comma.
        None if text.trim().parse::<f64>().is_ok() => None,
        None => rewarm::parse_size(text).ok().map(Capacity::Bytes),
    };
    capacity.ok_or("give a size such as 500GiB, or a share up to 100% such as 2.5%")
}

fn token_bytes(text: &str) -> anyhow::Result<u64> {
    let bytes = rewarm::parse_size(text)?;
    anyhow::ensure!((1..=1 << 30).contains(&bytes), "a token takes from 1 byte to 1 GiB");
    Ok(bytes)
}

#[derive(Serialize)]
struct Results {
    requests: usize,
    distinct_blocks: usize,
    block_tokens: u64,
    block_bytes: u64,
    seconds: Option<f64>,
    capacities: Vec<Outcome>,
}

/// Hit rates are shares of all blocks asked for, and count only those of a whole cached prefix.
#[derive(Serialize)]
struct Outcome {
    share: f64,
    blocks: u64,
    bytes: u64,
    hit_rate: f64,
    lru_hit_rate: f64,
    optimal_hit_rate: f64,
    written_bytes_per_day: Option<u64>,
}

pub fn run(options: &Options) -> crate::Outcome {
    let trace = Trace::read(&options.trace)?;
    let block_bytes = options.block_tokens * options.token_bytes;
    let blocks = |capacity: &Capacity| match *capacity {
        Capacity::Share(share) => Ok(((share * trace.distinct_blocks as f64) as u64).max(1)),
        Capacity::Bytes(bytes) if bytes >= block_bytes => Ok(bytes / block_bytes),
        Capacity::Bytes(bytes) => {
            anyhow::bail!("{} cannot hold one block of {}", size(bytes), size(block_bytes))
        }
    };
    let mut capacities = options.capacity.iter().map(blocks).collect::<Result<Vec<_>, _>>()?;
    capacities.sort_unstable();
    capacities.dedup();
    let bar = output::progress("replaying {bar} {pos}/{len}");
    bar.set_length(capacities.len() as u64);
    let outcomes = capacities.into_iter().map(|blocks| play(&trace, blocks, block_bytes));
    let results = Results {
        requests: trace.requests.len(),
        distinct_blocks: trace.distinct_blocks,
        block_tokens: options.block_tokens,
        block_bytes,
        seconds: trace.seconds(),
        capacities: outcomes.inspect(|_| bar.inc(1)).collect(),
    };
    drop(bar);
    output::print(options.json, &results, describe)?;
    if let Some(path) = &options.chart {
        chart::draw(&results, path).with_context(|| format!("cannot draw {}", path.display()))?;
    }
    Ok(true)
}

fn play(trace: &Trace, blocks: u64, block_bytes: u64) -> Outcome {
    let (mut tier, mut hits, mut asked) = (Replay::new(blocks), 0, 0);
    for request in &trace.requests {
        hits += tier.request(request.blocks.iter().map(|block| block.to_le_bytes()));
        asked += request.blocks.len();
    }
    let rate = |hits: usize| hits as f64 / asked as f64;
    let written_bytes = tier.written_blocks() as f64 * block_bytes as f64;
    Outcome {
        share: blocks as f64 / trace.distinct_blocks as f64,
        blocks,
        bytes: blocks.saturating_mul(block_bytes),
        hit_rate: rate(hits),
        lru_hit_rate: rate(baselines::lru(trace, blocks as usize)),
        optimal_hit_rate: rate(baselines::optimum(trace, blocks as usize)),
        written_bytes_per_day: (trace.seconds())
            .map(|seconds| (written_bytes * DAY_SECONDS / seconds) as u64),
    }
}

fn describe(results: &Results) -> String {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let row = |outcome: &Outcome| {
        let written = outcome.written_bytes_per_day;
        let fills = |bytes| format!("{:.0}", bytes as f64 / outcome.bytes as f64);
        [
            size(outcome.bytes),
            percent(outcome.share),
            percent(outcome.hit_rate),
            percent(outcome.lru_hit_rate),
            percent(outcome.optimal_hit_rate),
            written.map_or("-".into(), size),
            written.map_or("-".into(), fills),
        ]
    };
    let heading =
        ["capacity", "of all blocks", "hits", "LRU", "optimum", "written a day", "fills a day"];
    let span = match results.seconds {
        Some(seconds) => format!("over {:.1} minutes", seconds / 60.0),
        None => "with no times".into(),
    };
    format!(
        "{} requests {span}, and {} distinct blocks of {}\n\n{}",
        results.requests,
        results.distinct_blocks,
        size(results.block_bytes),
        output::table(heading, results.capacities.iter().map(row))
    )
}
