//! What was measured, and its summary.

use std::collections::BTreeMap;
use std::time::Instant;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::output::{size, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Task {
    DiskLoad,
    DiskStore,
    DramLoad,
    Lookup,
    Decode,
    Encode,
    FirstLoad,
    LaterLoad,
}

/// One side's one turn at a task.
#[derive(Clone, Copy, Deserialize)]
pub struct Sample {
    /// Decoded bytes, or keys.
    pub amount: f64,
    pub seconds: f64,
    pub cpu_seconds: Option<f64>,
    /// Decoded bytes for each stored one.
    pub shrink: Option<f64>,
}

impl Sample {
    pub fn time<T>(
        bytes: usize,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let cpu = || {
            let now = clock_gettime(ClockId::ProcessCPUTime);
            now.tv_sec as f64 + now.tv_nsec as f64 / 1e9
        };
        let (cpu_before, start) = (cpu(), Instant::now());
        let value = work()?;
        let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), Some(cpu() - cpu_before));
        Ok((Self { amount: bytes as f64, seconds, cpu_seconds, shrink: None }, value))
    }

    pub fn stored_as(self, stored_bytes: u64) -> Self {
        Self { shrink: Some(self.amount / stored_bytes as f64), ..self }
    }

    pub fn rate(&self) -> f64 {
        self.amount / self.seconds
    }
}

/// Each side's name and samples, in the order of the sides.
type Sides = BTreeMap<usize, (String, Vec<Sample>)>;

pub struct Results {
    summary: Summary,
    contests: BTreeMap<(Task, usize), Sides>,
}

#[derive(Serialize)]
pub struct Summary {
    pub dtype: String,
    pub data: String,
    pub bytes: usize,
    pub rounds: u16,
    pub simd: &'static str,
    pub contests: Vec<Contest>,
}

#[derive(Serialize)]
pub struct Contest {
    pub task: Task,
    pub block_bytes: Option<usize>,
    pub unit: &'static str,
    pub sides: Vec<Score>,
}

#[derive(Serialize)]
pub struct Score {
    pub name: String,
    pub rate: Spread,
    /// How many times as fast the first side was, round by round.
    pub first_side_ratio: Spread,
    pub cpu_seconds_per_gb: Option<f64>,
    pub shrink: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = values.collect();
        sorted.sort_by(f64::total_cmp);
        let (least, most, count) = (*sorted.first()?, *sorted.last()?, sorted.len());
        Some(Self { median: sorted[count / 2].midpoint(sorted[(count - 1) / 2]), least, most })
    }

    fn describe(self, unit: &str) -> String {
        format!("{:.2}{unit} ({:.2}-{:.2})", self.median, self.least, self.most)
    }
}

impl Results {
    pub fn new(dtype: String, data: String, bytes: usize, rounds: u16) -> Self {
        let summary = Summary {
            dtype,
            data,
            bytes,
            rounds,
            simd: rewarm::codec::Simd::active().name(),
            contests: Vec::new(),
        };
        Self { summary, contests: BTreeMap::new() }
    }

    pub fn add(
        &mut self,
        block_bytes: usize,
        place: usize,
        name: &str,
        samples: Vec<(Task, Sample)>,
    ) {
        for (task, sample) in samples {
            let sides = self.contests.entry((task, block_bytes)).or_default();
            sides.entry(place).or_insert_with(|| (name.into(), Vec::new())).1.push(sample);
        }
    }

    pub fn summary(self) -> Summary {
        let contest = |((task, block_bytes), sides): ((Task, usize), Sides)| {
            let (unit, scale) =
                if task == Task::Lookup { ("M keys/s", 1e6) } else { ("GB/s", 1e9) };
            let first = sides.values().next().map_or(&[][..], |(_, samples)| samples);
            let score = |(name, samples): &(String, Vec<Sample>)| {
                let ratios =
                    first.iter().zip(samples).map(|(first, own)| first.rate() / own.rate());
                let cpu =
                    samples.iter().filter_map(|one| Some(one.cpu_seconds? / one.amount * 1e9));
                Some(Score {
                    name: name.clone(),
                    rate: Spread::of(samples.iter().map(|sample| sample.rate() / scale))?,
                    first_side_ratio: Spread::of(ratios)?,
                    cpu_seconds_per_gb: Spread::of(cpu).map(|cpu| cpu.median),
                    shrink: samples[0].shrink,
                })
            };
            let block_bytes = (task <= Task::DramLoad).then_some(block_bytes);
            Contest { task, block_bytes, unit, sides: sides.values().filter_map(score).collect() }
        };
        Summary { contests: self.contests.into_iter().map(contest).collect(), ..self.summary }
    }
}

impl Contest {
    pub fn title(&self) -> String {
        let task = match self.task {
            Task::DiskLoad => "load from disk",
            Task::DiskStore => "store to disk",
            Task::DramLoad => "load from DRAM",
            Task::Lookup => "look up 1,000 keys",
            Task::Decode => "decode, one core",
            Task::Encode => "encode, one core",
            Task::FirstLoad => "a host's first load",
            Task::LaterLoad => "its later loads",
        };
        self.block_bytes.map_or(task.into(), |bytes| format!("{task}, {}", size(bytes as u64)))
    }
}

impl Summary {
    pub fn title(&self) -> String {
        let Self { dtype, data, rounds, simd, .. } = self;
        format!(
            "{} of {dtype} ({data}), {simd}; median and range of {rounds} rounds",
            size(self.bytes as u64)
        )
    }

    pub fn describe(&self) -> String {
        let number =
            |value: Option<f64>| value.map(|value| format!("{value:.3}")).unwrap_or_default();
        let rows = self.contests.iter().flat_map(|contest| {
            contest.sides.iter().enumerate().map(move |(place, side)| {
                let (title, ratio) = match place {
                    0 => (contest.title(), String::new()),
                    _ => (String::new(), side.first_side_ratio.describe("x")),
                };
                let rate = side.rate.describe(&format!(" {}", contest.unit));
                [
                    title,
                    side.name.clone(),
                    rate,
                    ratio,
                    number(side.cpu_seconds_per_gb),
                    number(side.shrink),
                ]
            })
        });
        let heading = ["TASK", "SIDE", "RATE", "FIRST SIDE IS", "CPU S/GB", "SHRINK"];
        format!("{}\n\n{}", self.title(), table(heading, rows))
    }
}
