//! `rewarm pull`: copies a model into the store ahead of its first load.

use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::Args;
use rewarm::weights::{Model, Purpose, Source, Traffic};
use rewarm::{Settings, Store};
use serde::Serialize;

use crate::Outcome;
use crate::flags::Report;
use crate::output::{inert, print, progress, size};

const BAR_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct SourceFlags {
    /// A safetensors file, a folder, a Hugging Face model id, or an s3://, gs:// or az:// URL
    #[arg(value_name = "SOURCE")]
    location: String,
    /// A Hugging Face branch, tag or commit [default: main]
    #[arg(long)]
    revision: Option<String>,
}

impl SourceFlags {
    /// The files that vLLM would take.
    pub fn source(&self) -> Source {
        let Self { location, revision } = self;
        Source {
            location: location.clone(),
            revision: revision.clone(),
            prefers_consolidated: true,
        }
    }
}

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    source: SourceFlags,
    /// Also send the encoded copy to the remote tier, for other hosts
    #[arg(long)]
    push: bool,
    /// Never evict this version; it takes over the pin of the source's earlier versions
    #[arg(long)]
    pin: bool,
    /// Remove the source's pin, and fetch nothing
    #[arg(long, conflicts_with_all = ["pin", "push"])]
    unpin: bool,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Pulled {
    source: String,
    namespace: String,
    digest: String,
    tensors: usize,
    bytes: u64,
    #[serde(flatten)]
    traffic: Traffic,
    seconds: f64,
    pinned: bool,
    pushed: bool,
}

impl Pulled {
    fn describe(&self) -> String {
        let Traffic { cache_bytes, remote_bytes, source_bytes } = self.traffic;
        let parts = [
            (source_bytes, "from the source"),
            (remote_bytes, "from the remote tier"),
            (cache_bytes, "already here"),
        ];
        let parts = parts
            .iter()
            .filter(|part| part.0 > 0)
            .map(|(bytes, origin)| format!("{} {origin}", size(*bytes)));
        let notes = [(self.pinned, "pinned"), (self.pushed, "pushed")];
        let notes = notes.iter().filter(|note| note.0).map(|note| note.1.to_owned());
        let (source, details) =
            (inert(&self.source), parts.chain(notes).collect::<Vec<_>>().join(", "));
        format!("Pulled {source} ({} tensors) in {:.1} s: {details}.", self.tensors, self.seconds)
    }
}

pub fn run(options: &Options) -> Outcome {
    let (start, json) = (Instant::now(), options.report.json);
    let settings = Settings { hbm: Some(0), ..options.report.store.settings()? };
    ensure!(!options.push || settings.remote.is_some(), "--push needs --remote, or REWARM_REMOTE");
    ensure!(settings.disk != Some(0), "a pull needs the disk tier, and --disk is 0");
    let store = Store::open(&settings)?;
    let source = options.source.source().name()?;
    if options.unpin {
        let was_pinned = options.source.source().unpin(&store)?;
        let report = serde_json::json!({"source": source, "was_pinned": was_pinned});
        let describe = |_: &_| match was_pinned {
            true => format!("Unpinned {}.", inert(&source)),
            false => format!("{} was not pinned: `rewarm ls` shows each source.", inert(&source)),
        };
        return print(json, &report, describe).map(|()| true);
    }
    let model = Model::open(&store, &options.source.source(), Purpose::Pull)?;
    let (bytes, pull) = (model.size_bytes(), model.begin_pull()?);
    let bar = progress("{msg} {bar:30} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    bar.set_message("pulling");
    bar.set_length(bytes);
    while !pull.wait_for(usize::MAX, BAR_INTERVAL)? {
        bar.set_position(pull.traffic().total_bytes());
    }
    let traffic = pull.finish()?;
    drop(bar);
    let missing = bytes - model.settle()?;
    ensure!(
        missing == 0,
        "{} of its {} found no room in the store: raise --disk, or unpin another model. \
         Loads read the rest from the source",
        size(missing),
        size(bytes)
    );
    if options.pin {
        model.pin()?;
    }
    if options.push {
        let _bar = progress("pushing {spinner} {elapsed}");
        model.push()?;
    }
    let pulled = Pulled {
        namespace: model.description().name.clone(),
        digest: model.digest()?.to_string(),
        tensors: model.tensors().len(),
        seconds: start.elapsed().as_secs_f64(),
        pinned: options.pin,
        pushed: options.push,
        source,
        bytes,
        traffic,
    };
    print(json, &pulled, Pulled::describe).map(|()| true)
}
