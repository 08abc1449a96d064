//! `rewarm bench kv`, and what `bench load` shares with it: every side does the same work in turn,
//! round after round.

mod chart;
mod codec;
mod data;
mod fio;
pub mod load;
mod load_target;
mod native;
mod python;
mod results;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use data::Data;
use results::{Results, Sample, Task};
use rewarm::io::{Os, System};
use rewarm::{Dtype, Settings};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::Outcome;
use crate::output::{print, progress, size};

#[derive(Args)]
pub struct Options {
    /// Where to measure; repeat it for several drives. A store that is there is left alone
    #[arg(long, value_name = "PATH")]
    dir: Vec<PathBuf>,
    /// The size of a block
    #[arg(long, value_name = "SIZE", value_delimiter = ',', default_value = "32KiB,256KiB,2MiB", value_parser = rewarm::parse_size)]
    block: Vec<u64>,
    /// How much each side moves in a round
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = rewarm::parse_size)]
    size: u64,
    /// What the blocks hold; `bytes` is random, and turns the codec off
    #[arg(long, default_value = "bfloat16")]
    dtype: Dtype,
    /// A file of raw values to use, repeated as needed [default: normally distributed values]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "disk,dram,lookup,codec")]
    only: Vec<Part>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Output {
    /// How often each side is measured
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Also draw the results in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Output {
    fn present(&self, results: Results) -> Outcome {
        let summary = results.summary();
        print(self.json, &summary, results::Summary::describe)?;
        if let Some(path) = &self.chart {
            chart::draw(&summary, path)
                .with_context(|| format!("cannot draw {}", path.display()))?;
        }
        Ok(true)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Disk,
    Dram,
    Lookup,
    Codec,
}

/// The work of one round.
struct Job<'a> {
    data: &'a Data,
    block_bytes: usize,
    /// Empty directories, one a drive.
    dirs: &'a [PathBuf],
}

impl Job<'_> {
    /// As much of the data as makes whole blocks.
    fn bytes(&self) -> &[u8] {
        &self.data.bytes[..self.data.bytes.len() / self.block_bytes * self.block_bytes]
    }
}

type Samples = anyhow::Result<Vec<(Task, Sample)>>;
/// A contender's name, and its turn.
type Side<'a> = (String, Box<dyn Fn(&Job<'_>) -> Samples + 'a>);

fn side<'a>(name: &str, turn: impl Fn(&Job<'_>) -> Samples + 'a) -> Side<'a> {
    (name.into(), Box::new(turn))
}

/// The sides of one part. The first is the one that the others are compared with.
fn sides<'a>(part: Part, dtype: Dtype, drives: usize, python: &'a python::Python) -> Vec<Side<'a>> {
    let through_python = |name, command| {
        python.offers(command).then(|| side(name, move |job| python.run(command, job)))
    };
    let codec_off = |turn: fn(&Job<'_>, Dtype) -> Samples| {
        (dtype != Dtype::Bytes)
            .then(|| side("rewarm, codec off", move |job| turn(job, Dtype::Bytes)))
    };
    let sides = match part {
        Part::Disk => vec![
            through_python("rewarm from Python", "disk"),
            Some(side("rewarm", move |job| native::disk(job, dtype))),
            codec_off(native::disk),
            (drives > 1).then(|| {
                side("rewarm, one drive", move |job| {
                    native::disk(&Job { dirs: &job.dirs[..1], ..*job }, dtype)
                })
            }),
            through_python("vLLM's file tier", "vllm"),
            fio::is_installed().then(|| side("fio", fio::run)),
        ],
        Part::Dram => vec![
            through_python("rewarm from Python", "dram"),
            Some(side("rewarm", move |job| native::dram(job, dtype))),
            codec_off(native::dram),
            Some(side("plain copy", |job| native::copy(job, &[Task::DramLoad]))),
        ],
        Part::Lookup => {
            vec![through_python("rewarm from Python", "prefix"), through_python("os.stat", "stat")]
        }
        Part::Codec => vec![
            Some(side("rewarm", codec::ours)),
            Some(side("plain copy", |job| native::copy(job, &[Task::Encode, Task::Decode]))),
            Some(side("zstd level 1", codec::zstd)),
        ],
    };
    sides.into_iter().flatten().collect()
}

fn scratch(dir: &Path) -> anyhow::Result<tempfile::TempDir> {
    let made =
        Os.directory(dir, true).and_then(|_| tempfile::TempDir::with_prefix_in("bench-", dir));
    made.with_context(|| format!("cannot write to {}", dir.display()))
}

/// What one side deleted must not be freed in the next side's time.
fn erase(scratches: Vec<tempfile::TempDir>) -> anyhow::Result<()> {
    let roots = scratches.iter().map(std::fs::File::open).collect::<Result<Vec<_>, _>>()?;
    drop(scratches);
    Ok(roots.iter().try_for_each(rustix::fs::syncfs)?)
}

/// Returns a check that fails after Ctrl-C, so that the scratch directories are removed.
fn interruption() -> anyhow::Result<impl Fn() -> anyhow::Result<()>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    Ok(move || {
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
        Ok(())
    })
}

pub fn run(options: &Options) -> Outcome {
    let dirs = Settings { dirs: options.dir.clone(), ..Settings::default() }.resolve()?.dirs;
    let largest = options.size.min(rewarm::MAX_VALUE_BYTES as u64);
    let fits = options.block.iter().all(|block| (1..=largest).contains(block));
    ensure!(fits, "--block must be from 1 byte to {}", size(largest));
    let most = rewarm::machine::memory_bytes() / 8;
    ensure!(options.size <= most, "--size must be at most {}, an eighth of the memory", size(most));
    let (check_interruption, rounds) = (interruption()?, options.output.rounds);
    let bar = progress("{bar:30} {msg}");
    let data = Data::new(options.size as usize, options.dtype, options.data.as_deref())?;
    let python = python::Python::start(&data);
    let mut results =
        Results::new(data.dtype.to_string(), data.origin.clone(), data.bytes.len(), rounds);
    let contests = options.only.iter().flat_map(|&part| {
        let blocks =
            if matches!(part, Part::Disk | Part::Dram) { &options.block[..] } else { &[1] };
        blocks.iter().map(move |&block| (part, block as usize))
    });
    bar.set_length((contests.clone().count() * usize::from(rounds)) as u64);
    for (part, block_bytes) in contests {
        let sides = sides(part, options.dtype, dirs.len(), &python);
        for round in 0..usize::from(rounds) {
            // Each round starts with another side, so that none always follows the same one.
            for place in (0..sides.len()).map(|turn| (turn + round) % sides.len()) {
                let (name, turn) = &sides[place];
                check_interruption()?;
                bar.set_message(name.clone());
                let scratches =
                    dirs.iter().map(|dir| scratch(dir)).collect::<Result<Vec<_>, _>>()?;
                let dirs: Vec<_> = scratches.iter().map(|dir| dir.path().to_owned()).collect();
                let samples =
                    turn(&Job { data: &data, block_bytes, dirs: &dirs }).context(name.clone())?;
                results.add(block_bytes, place, name, samples);
                erase(scratches)?;
            }
            bar.inc(1);
        }
    }
    drop(bar);
    options.output.present(results)
}
