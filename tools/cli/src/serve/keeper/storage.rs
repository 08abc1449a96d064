//! What a keeper does with the store. It runs in threads, so that a hung disk holds up no stop.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use rewarm::weights::{Model, Purpose, Source};
use rewarm::{Description, Settings, Store};

use super::Event;
use super::messages::Report;
use crate::serve::compiled::{Scope, Wish, Workspace};

const LOOK_EVERY: Duration = Duration::from_secs(15);

pub struct Job {
    pub settings: Settings,
    pub weights: Option<Source>,
    pub model: Option<String>,
    pub wish: Wish,
}

/// vLLM is gone.
pub struct Finish {
    /// Whether it ended by its own hand, and so left no file half written.
    pub was_orderly: bool,
}

pub fn start(job: Job, events: Sender<Event>) -> Sender<Finish> {
    let (finish, finished) = channel();
    std::thread::spawn(move || events.send(Event::Flushed(run(job, &events, &finished))).ok());
    finish
}

fn run(job: Job, events: &Sender<Event>, finished: &Receiver<Finish>) -> rewarm::Result<()> {
    let Job { settings, weights, model, wish } = job;
    let (began, settings) = (Instant::now(), Settings { hbm: Some(0), ..settings });
    let prepared = |restored| _ = events.send(Event::Prepared(restored));
    if wish.scope == Scope::Off {
        prepared(None);
    }
    // This keeps the DRAM tier alive until vLLM opens it, which it does late.
    let store = match Store::open(&settings) {
        Ok(store) => store,
        Err(error) => {
            // The plug-in meets the same obstacle, but deep in vLLM's log.
            tracing::warn!("{error}; unless that is mended, vLLM will serve without the cache");
            prepared(None);
            let _ = finished.recv();
            return Ok(());
        }
    };
    let (warmed, reports) = (store.clone(), events.clone());
    let _keeps_the_weights = std::thread::spawn(move || {
        warm(&warmed, weights, model, |report| {
            _ = reports.send(Event::Report(report(began.elapsed())));
        })
        .inspect_err(|error| tracing::debug!("cannot read ahead of vLLM: {error}"))
    });

    let opened = Workspace::open(&store, wish).unwrap_or_else(|error| {
        tracing::warn!("vLLM's compile caches are not kept in the store: {error:#}");
        None
    });
    let (mut workspace, restored) = opened.unzip();
    prepared(restored);
    let was_orderly = loop {
        match finished.recv_timeout(LOOK_EVERY) {
            Err(RecvTimeoutError::Timeout) => {
                workspace.iter_mut().for_each(Workspace::save_if_settled)
            }
            end => break end.is_ok_and(|finish| finish.was_orderly),
        }
    };
    workspace.iter_mut().filter(|_| was_orderly).for_each(Workspace::save);
    if settings.remote.is_some() {
        // A store takes over the uploads of dead processes as it opens.
        Store::open(&settings)?.flush()?;
    }
    store.flush().and_then(|()| store.close())?;
    // Last, since this waits for any other replica that is unpacking its cache.
    drop(workspace);
    Ok(())
}

/// Brings the model's hottest prefixes into DRAM, and then as much of its weights as there is room for.
fn warm(
    store: &Store,
    weights: Option<Source>,
    model: Option<String>,
    done: impl Fn(fn(Duration) -> Report),
) -> rewarm::Result<Option<Model>> {
    let is_of_model = |it: &Description| {
        it.info.get("model").zip(model.as_ref()).is_some_and(|(theirs, ours)| {
            // Offline, vLLM names a model of the hub by its folder in the hub's cache.
            theirs == ours || theirs.contains(&format!("/models--{}/", ours.replace('/', "--")))
        })
    };
    let prefix_bytes = store.warm(is_of_model)?;
    done(Report::Prefixes);
    let Some(source) = weights else { return Ok(None) };
    let model = Model::open(store, &source, Purpose::Load)?;
    model.warm(prefix_bytes)?;
    done(Report::Weights);
    Ok(Some(model))
}
