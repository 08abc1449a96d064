//! Figures from the JSON of `rewarm bench`, `rewarm replay` and `vllm bench serve`.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::input;

/// A figure, and where it came from.
pub type Found = Option<(f64, String)>;

#[derive(Deserialize)]
struct Bench {
    bytes: f64,
    contests: Vec<Contest>,
}

#[derive(Deserialize)]
struct Contest {
    task: String,
    block_bytes: Option<u64>,
    sides: Vec<Side>,
}

#[derive(Deserialize)]
struct Side {
    name: String,
    rate: Spread,
}

#[derive(Deserialize)]
struct Spread {
    median: f64,
}

#[derive(Deserialize)]
struct Replay {
    block_tokens: f64,
    capacities: Vec<Capacity>,
}

#[derive(Deserialize)]
struct Capacity {
    blocks: f64,
    hit_rate: f64,
    lru_hit_rate: f64,
}

#[derive(Deserialize)]
struct Serving {
    completed: f64,
    duration: f64,
    total_input_tokens: f64,
    total_output_tokens: f64,
    mean_ttft_ms: f64,
    mean_tpot_ms: f64,
}

impl Serving {
    fn prefill_tokens_per_second(&self) -> f64 {
        self.total_input_tokens / self.completed / (self.mean_ttft_ms / 1e3)
    }

    /// How many requests were past their first token at once, by Little's law.
    fn decoding(&self) -> f64 {
        (self.total_output_tokens - self.completed) * self.mean_tpot_ms / 1e3 / self.duration
    }
}

/// Each file's content, beside its name.
#[derive(Default)]
pub struct Measurements {
    benches: Vec<(Bench, String)>,
    replay: Option<(Replay, String)>,
    servings: Vec<(Serving, String)>,
}

impl Measurements {
    /// Reads a file, which may hold several results, as vLLM's `--append-result` writes it.
    pub fn read(&mut self, path: &Path) -> anyhow::Result<()> {
        // Python writes an infinite setting in a way that JSON does not allow.
        let text = input::text(path)?.replace(": Infinity", ": null");
        let name = input::name(Path::new(path.file_name().unwrap_or_default()));
        ensure!(!text.trim().is_empty(), "{name} is empty");
        for value in serde_json::Deserializer::from_str(&text).into_iter::<Value>() {
            let added = value.map_err(Into::into).and_then(|value| self.add(&value, &name));
            added.with_context(|| name.clone())?;
        }
        Ok(())
    }

    fn add(&mut self, value: &Value, name: &str) -> anyhow::Result<()> {
        if value.get("contests").is_some() {
            let bench = Bench::deserialize(value)?;
            let mut sides = bench.contests.iter().flat_map(|contest| &contest.sides);
            ensure!(
                bench.bytes > 0.0 && sides.all(|it| it.rate.median > 0.0),
                "it has a rate of 0"
            );
            self.benches.push((bench, name.into()));
        } else if value.get("capacities").is_some() {
            let mut replay = Replay::deserialize(value)?;
            replay.capacities.sort_by(|one, other| one.blocks.total_cmp(&other.blocks));
            let mut rates = replay.capacities.iter().flat_map(|it| [it.hit_rate, it.lru_hit_rate]);
            ensure!(rates.all(|rate| (0.0..=1.0).contains(&rate)), "a hit rate is not from 0 to 1");
            ensure!(self.replay.is_none(), "a plan takes one replay, and this is the second");
            self.replay = Some((replay, name.into()));
        } else if value.get("completed").is_some() {
            let run = Serving::deserialize(value)?;
            let figures = [run.completed, run.duration, run.total_input_tokens, run.mean_ttft_ms];
            ensure!(figures.iter().all(|&figure| figure > 0.0), "no request of this run completed");
            self.servings.push((run, name.into()));
        } else {
            bail!("this is not the JSON of `rewarm bench`, `rewarm replay` or `vllm bench serve`");
        }
        Ok(())
    }

    /// The best rate of the sides that are `wanted`, at `task`'s largest blocks, in bytes a second.
    fn rate(&self, task: &str, wanted: impl Fn(&str) -> bool) -> Found {
        self.benches.iter().rev().find_map(|(bench, file)| {
            let contests = bench.contests.iter().filter(|contest| contest.task == task);
            let sides = &contests.max_by_key(|contest| contest.block_bytes)?.sides;
            let sides = sides.iter().filter(|side| wanted(&side.name));
            let best = sides.max_by(|one, other| one.rate.median.total_cmp(&other.rate.median))?;
            Some((best.rate.median * 1e9, format!("{file}: {}", best.name)))
        })
    }

    pub fn weights_bytes(&self) -> Found {
        let is_load = |bench: &Bench| bench.contests.iter().any(|it| it.task == "first_load");
        let (bench, file) = self.benches.iter().rfind(|(bench, _)| is_load(bench))?;
        Some((bench.bytes, file.clone()))
    }

    /// A bucket has no plain reads, so there rewarm's first load stands for them.
    pub fn source_rate(&self) -> Found {
        let plain = self.rate("first_load", |name| !name.starts_with("rewarm"));
        plain.or_else(|| self.rate("first_load", |name| name == "rewarm, first load"))
    }

    pub fn remote_rate(&self) -> Found {
        self.rate("first_load", |name| name.starts_with("rewarm"))
    }

    pub fn disk_rate(&self) -> Found {
        self.rate("later_load", |name| name == "rewarm from disk")
    }

    pub fn restore_rate(&self) -> Found {
        let from_python = self.rate("disk_load", |name| name == "rewarm from Python");
        from_python.or_else(|| self.rate("disk_load", |name| name == "rewarm"))
    }

    /// The hit rate with room for `tokens`: a straight line between the replay's capacities, and
    /// level beyond its largest.
    pub fn hit_rate(&self, tokens: Option<f64>, lru: bool) -> Found {
        let (replay, file) = self.replay.as_ref()?;
        let (blocks, mut below) = (tokens? / replay.block_tokens, (0.0, 0.0));
        for capacity in &replay.capacities {
            let rate = if lru { capacity.lru_hit_rate } else { capacity.hit_rate };
            if blocks < capacity.blocks {
                below.1 += (rate - below.1) * (blocks - below.0) / (capacity.blocks - below.0);
                break;
            }
            below = (capacity.blocks, rate);
        }
        Some((below.1, file.clone()))
    }

    pub fn has_replay(&self) -> bool {
        self.replay.is_some()
    }

    fn serving(&self, most: fn(&Serving) -> f64, figure: impl Fn(&Serving) -> f64) -> Found {
        let (run, file) = self.servings.iter().max_by(|a, b| most(&a.0).total_cmp(&most(&b.0)))?;
        Some((figure(run), file.clone()))
    }

    /// From the run in which prompts waited least.
    pub fn prefill_tokens_per_second(&self) -> Found {
        self.serving(Serving::prefill_tokens_per_second, Serving::prefill_tokens_per_second)
    }

    /// From the busiest run, as is the concurrency.
    pub fn output_token_seconds(&self) -> Found {
        self.serving(Serving::decoding, |run| run.mean_tpot_ms / 1e3)
    }

    pub fn concurrency(&self) -> Found {
        let prefill_rate = self.prefill_tokens_per_second()?.0;
        let prefilling = |run: &Serving| run.total_input_tokens / prefill_rate / run.duration;
        self.serving(Serving::decoding, |run| (run.decoding() + prefilling(run)).round().max(1.0))
    }
}
