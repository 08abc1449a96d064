//! `rewarm bench load`: one model, read straight from its source and through each tier.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use rewarm::weights::{Model, Purpose, Source};
use rewarm::{Settings, Store, TierKind, machine};

use super::load_target::{Target, evict_from_page_cache};
use super::results::{Results, Sample, Task};
use super::{Output, erase, interruption, scratch};
use crate::Outcome;
use crate::output::{inert, progress, size};
use crate::pull::SourceFlags;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: SourceFlags,
    /// Where to keep the copy; repeat it for several drives. A store that is there is left alone
    #[arg(long, value_name = "PATH")]
    dir: Vec<PathBuf>,
    /// Also push the model to this remote tier, where it stays, and load it from there
    #[arg(long, value_name = "URL")]
    remote: Option<String>,
    /// Load into the memory of this GPU [default: host memory]
    #[arg(long, value_name = "NUMBER")]
    gpu: Option<u32>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "mapped,parallel,tiers,remote")]
    only: Vec<Part>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    /// Map each file and copy its tensors, as most loaders do
    Mapped,
    /// Read the files in 8 streams of 16 MiB reads
    Parallel,
    /// rewarm's first load, and then its loads from disk and from DRAM
    Tiers,
    /// rewarm's first load of the pushed copy
    Remote,
}

struct Bench<'a> {
    source: Source,
    /// The source's files, if they can be read without rewarm.
    files: Vec<(PathBuf, std::ops::Range<u64>)>,
    remote: Option<&'a str>,
    target: Target,
    checksum: Option<u32>,
    results: Results,
}

fn settings(dirs: &[PathBuf], dram: Option<u64>, remote: Option<&str>) -> Settings {
    let remote = remote.map(Into::into);
    Settings { dirs: dirs.into(), hbm: Some(0), dram, remote, ..Settings::default() }
}

impl Bench<'_> {
    /// Times `load` from a cold start, checks what it loaded, and enters it in `contests`.
    fn measure<T>(
        &mut self,
        name: &str,
        contests: &[(Task, usize)],
        dirs: &[PathBuf],
        load: impl FnOnce(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.target.wipe()?;
        let stored = dirs.iter().map(|dir| dir.read_dir()).collect::<Result<Vec<_>, _>>()?;
        let stored = stored.into_iter().flatten().flatten().map(|entry| entry.path());
        let sources = self.files.iter().map(|(path, _)| path.clone());
        sources.chain(stored).try_for_each(|path| evict_from_page_cache(&path))?;
        let (sample, kept) =
            Sample::time(self.target.bytes(), || load(self)).context(name.to_owned())?;
        let checksum = self.target.checksum()?;
        ensure!(*self.checksum.get_or_insert(checksum) == checksum, "{name} loaded other bytes");
        for &(task, place) in contests {
            self.results.add(0, place, name, vec![(task, sample)]);
        }
        Ok(kept)
    }

    /// Opening the store and checking the source are part of a load.
    fn open_and_load(
        &self,
        settings: &Settings,
        purpose: Purpose,
    ) -> anyhow::Result<(Store, rewarm::weights::Traffic)> {
        let store = Store::open(settings)?;
        let traffic = self.target.load(&Model::open(&store, &self.source, purpose)?)?;
        Ok((store, traffic))
    }

    fn pull(&self, store: &Store) -> anyhow::Result<Model> {
        let model = Model::open(store, &self.source, Purpose::Pull)?;
        model.begin_pull()?.finish()?;
        ensure!(model.settle()? == model.size_bytes(), "the model does not fit in --dir");
        Ok(model)
    }

    fn tiers(&mut self, dirs: &[PathBuf]) -> anyhow::Result<()> {
        let load =
            |dram| move |it: &Self| it.open_and_load(&settings(dirs, dram, None), Purpose::Load);
        let (store, _) =
            self.measure("rewarm, first load", &[(Task::FirstLoad, 0)], dirs, load(None))?;
        drop((self.pull(&store)?, store));
        let (_, traffic) =
            self.measure("rewarm from disk", &[(Task::LaterLoad, 0)], dirs, load(Some(0)))?;
        ensure!(traffic.source_bytes == 0, "the disk tier lost part of the model");

        let bytes = self.target.bytes() as u64;
        let dram = Some(bytes + bytes / 8 + (64 << 20));
        if bytes > machine::memory_bytes() / 3 {
            tracing::warn!(
                "the load from DRAM is left out: the model is over a third of the memory"
            );
            return Ok(());
        }
        let store = Store::open(&settings(dirs, dram, None))?;
        let model = Model::open(&store, &self.source, Purpose::Load)?;
        model.warm(0)?;
        ensure!(
            model.bytes_in(|tier| tier == TierKind::Dram)? == bytes,
            "DRAM did not take it all"
        );
        self.measure("rewarm from DRAM", &[(Task::LaterLoad, 1)], dirs, load(dram)).map(drop)
    }

    fn turn(&mut self, part: Part, dirs: &[PathBuf]) -> anyhow::Result<()> {
        let both = |place| [(Task::FirstLoad, place), (Task::LaterLoad, place)];
        match part {
            Part::Tiers => self.tiers(dirs),
            Part::Remote => {
                let pushed = settings(dirs, None, self.remote);
                let load = |it: &Self| it.open_and_load(&pushed, Purpose::Pull);
                let (_, traffic) =
                    self.measure("rewarm, pushed copy", &[(Task::FirstLoad, 1)], dirs, load)?;
                ensure!(traffic.source_bytes == 0, "the remote tier lost part of the model");
                Ok(())
            }
            Part::Parallel => self.measure("8 x 16 MiB reads", &both(2), dirs, |it| {
                it.target.read_parallel(&it.files)
            }),
            Part::Mapped => {
                self.measure("mapped file", &both(3), dirs, |it| it.target.copy_mapped(&it.files))
            }
        }
    }
}

/// Runs `work` in empty directories, one under each of `roots`.
fn in_scratch<T>(
    roots: &[PathBuf],
    work: impl FnOnce(&[PathBuf]) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let scratches = roots.iter().map(|dir| scratch(dir)).collect::<Result<Vec<_>, _>>()?;
    let value = work(&scratches.iter().map(|dir| dir.path().to_owned()).collect::<Vec<_>>())?;
    erase(scratches).map(|()| value)
}

#[allow(unsafe_code)]
pub fn run(options: &Options) -> Outcome {
    // SAFETY: the command has one thread so far. Only the side that `--remote` adds may use one.
    unsafe { std::env::remove_var(Settings::variable("remote")) };
    let roots = Settings { dirs: options.dir.clone(), ..Settings::default() }.resolve()?.dirs;
    let (source, rounds) = (options.source.source(), options.output.rounds);
    let (check_interruption, bar) = (interruption()?, progress("{bar:30} {elapsed}"));
    let mut bench = in_scratch(&roots, |dirs| {
        let remote = options.remote.as_deref().filter(|_| options.only.contains(&Part::Remote));
        let store = Store::open(&settings(dirs, Some(0), remote))?;
        let model = Model::open(&store, &source, Purpose::Pull)?;
        let bytes = model.size_bytes();
        ensure!(bytes > 0, "the model has no bytes to load");
        let fits = options.gpu.is_some() || bytes < machine::memory_bytes() / 4 * 3;
        ensure!(fits, "a model of {} does not fit in this machine's memory", size(bytes));
        let is_mounted = |(label, _): &(&str, _)| Path::new(label).is_absolute();
        let files = model.files().filter(is_mounted).map(|(label, bytes)| (label.into(), bytes));
        let largest = model.tensors().iter().max_by_key(|tensor| tensor.size_bytes());
        let dtype = largest.map(|tensor| tensor.dtype.clone()).unwrap_or_default();
        let place = options.gpu.map_or("host memory".into(), |gpu| format!("GPU {gpu}"));
        let origin = format!("{} into {place}", inert(&source.location));
        let bench = Bench {
            results: Results::new(dtype, origin, bytes as usize, rounds),
            target: Target::new(bytes as usize, options.gpu)?,
            files: files.collect(),
            source: source.clone(),
            checksum: None,
            remote,
        };
        if remote.is_some() {
            bench.pull(&store)?.push()?;
        }
        Ok(bench)
    })?;
    let can_run = |part: &Part| match part {
        Part::Mapped | Part::Parallel => !bench.files.is_empty(),
        Part::Remote => bench.remote.is_some(),
        Part::Tiers => true,
    };
    let mut parts: Vec<_> = options.only.iter().copied().filter(can_run).collect();
    ensure!(!parts.is_empty(), "nothing to measure: plain reads need files, and `remote` --remote");
    bar.set_length(parts.len() as u64 * u64::from(rounds));
    for _ in 0..rounds {
        for &part in &parts {
            check_interruption()?;
            in_scratch(&roots, |dirs| bench.turn(part, dirs))?;
            bar.inc(1);
        }
        // Each round starts with another side, so that none is always the first.
        parts.rotate_left(1);
    }
    drop(bar);
    options.output.present(bench.results)
}
