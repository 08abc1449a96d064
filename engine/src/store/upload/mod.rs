//! The threads that send chains to the remote: whatever part of each it does not have yet.

pub mod spool;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::engine::Engine;
use super::engine::remote::RemoteAccess;
use super::engine::upload_queue::{Unsent, Uploads};
use super::load;
use crate::io::backend::Fault;
use crate::io::{Threads, in_parallel};
use crate::record::identity::{Id, Tag};
use crate::sync::{self, Instant, Mutex};
use crate::tier::remote::{PACK_BYTES, PACK_RECORDS, Pack, Remote, Walk};
use crate::{Error, Result};

const UPLOAD_THREADS: usize = 8;
/// The packs of one chain that go up at once.
const STREAMS: usize = 4;
/// A round ends early only where another node was faster, or a value was evicted.
const MAX_ROUNDS: usize = 8;
const READ_ONLY_FOR: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(1);
const WATCH_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Learned {
    denied_at: Option<Instant>,
    described: BTreeSet<Tag>,
}

struct Uploader {
    engine: Weak<Engine>,
    remote: Arc<Remote>,
    uploads: Arc<Uploads>,
    learned: Mutex<Learned>,
}

/// Starts the uploaders, the spool, and the check that ends an outage.
pub fn start(engine: &Arc<Engine>, threads: &Threads) -> std::io::Result<()> {
    let Some(RemoteAccess { tier, uploads, .. }) = &engine.remote else { return Ok(()) };
    let (remote, uploads, weak) = (tier.clone(), uploads.clone(), Arc::downgrade(engine));
    spool::start(engine, &uploads, threads)?;
    let uploader = Arc::new(Uploader { engine: weak, remote, uploads, learned: Mutex::default() });
    for _ in 0..sync::pool_size(UPLOAD_THREADS) {
        let uploader = uploader.clone();
        threads.spawn("upload", move || uploader.run())?;
    }
    // Not among the threads that a close waits for, since a hung remote may hold it.
    let watch = move || {
        while uploader.engine.strong_count() > 0 {
            if !uploader.remote.link.is_up() {
                // It may come back empty.
                uploader.remote.known.lock().forget_all();
                uploader.remote.link.recover();
            }
            sync::sleep(WATCH_EVERY);
        }
    };
    sync::spawn("watch", watch)
}

impl Uploader {
    fn run(&self) {
        while let Some(mut job) = self.uploads.next(|| self.remote.link.is_up()) {
            let Some(engine) = self.engine.upgrade() else { return };
            let is_denied =
                self.learned.lock().denied_at.is_some_and(|at| at.elapsed() < READ_ONLY_FOR);
            let send =
                || engine.upload(&job.ids).and_then(|()| self.describe(&engine, job.ids[0].tag()));
            let (outcome, link) = (if is_denied { Ok(()) } else { send() }, &self.remote.link);
            drop(engine);
            match outcome {
                Ok(()) => self.uploads.finish(job, None),
                // Keys that have written before are not read-only, so for them it is an outage.
                Err(Fault::Denied(why)) if link.counters.written_bytes.get() == 0 => {
                    if self.learned.lock().denied_at.replace(Instant::now()).is_none() {
                        tracing::warn!("{} is used read-only: {why}", link.name);
                    }
                    self.uploads.finish(job, None);
                }
                Err(fault) => {
                    job.refusals += u32::from(!matches!(fault, Fault::Failed(_)));
                    let why = fault.into_cause();
                    link.counters.failed(&link.error("upload to", Fault::Failed(why.clone())));
                    self.uploads.finish(job, Some(why));
                    sync::sleep(PAUSE_AFTER_FAILURE);
                }
            }
        }
    }

    fn describe(&self, engine: &Engine, tag: Tag) -> Result<(), Fault> {
        let is_new = self.learned.lock().described.insert(tag);
        is_new
            .then(|| engine.descriptions.text(tag))
            .flatten()
            .map_or(Ok(()), |text| self.remote.describe(tag, text))
    }
}

impl Engine {
    /// Puts first in line for the remote that start of a chain which is on this host alone.
    pub fn upload_reused(&self, ids: &[Id]) {
        let Some(remote) = &self.remote else { return };
        let ids = &ids[..self.locate(ids).iter().take_while(|tier| tier.is_some()).count()];
        if remote.tier.slots(ids, self.is_fresh()).iter().any(Option::is_none) {
            remote.uploads.add(ids.into(), true, None);
        }
    }

    /// Sends the part of a chain that is on this host and not on the remote.
    pub fn upload(self: &Arc<Self>, ids: &[Id]) -> Result<(), Fault> {
        let Some(RemoteAccess { tier: remote, uploads, .. }) = &self.remote else { return Ok(()) };
        let (is_fresh, mut old_packs) = (self.is_fresh(), None);
        for _ in 0..MAX_ROUNDS {
            let sizes = self.stored_bytes(ids);
            let walk = Walk {
                ids,
                may_skip: &|at| sizes[at].is_none(),
                is_fresh: &is_fresh,
                trusts_absence: old_packs.is_some(),
            };
            let (end, path) = remote.walk(&walk)?;
            if end == ids.len() {
                return old_packs.map_or(Ok(()), |old_packs| remote.write_routes(&path, old_packs));
            }
            old_packs.get_or_insert(path.len());
            let slots = remote.slots(ids, is_fresh);
            let wanted = (end..ids.len()).filter(|&at| slots[at].is_none());
            let cuts = cut(wanted.filter_map(|at| Some((at, sizes[at]?))));
            let packs = in_parallel(STREAMS, &cuts, |(range, bytes)| {
                // The packs ahead each have a deadline.
                let _permit = loop {
                    match uploads.window.take(*bytes, self.write_patience) {
                        None if self.closing.load(Relaxed) => {
                            return Err(Fault::Failed(Error::Closed.to_string()));
                        }
                        None => {}
                        Some(permit) => break permit,
                    }
                };
                self.send_pack(remote, &ids[range.clone()])
            })?;
            // Past another node's pack, readers will not ask for ours: the next round finds out.
            let unreachable = packs.iter().skip_while(|pack| pack.is_some()).flatten();
            unreachable.for_each(|pack| remote.known.lock().forget(pack));
        }
        uploads.give_up();
        Ok(())
    }

    fn send_pack(
        self: &Arc<Self>,
        remote: &Remote,
        ids: &[Id],
    ) -> Result<Option<Arc<Pack>>, Fault> {
        let records =
            load::export(self, ids.to_vec()).map_err(|why| Fault::Failed(why.to_string()))?;
        if records.is_empty() { Ok(None) } else { remote.publish(records, self.is_fresh()) }
    }

    /// Waits until the remote has all that was put, as far as this host still holds it.
    pub fn flush_remote(&self, patience: Duration) -> Result<()> {
        let Some(RemoteAccess { tier, uploads, .. }) = &self.remote else { return Ok(()) };
        let mark = uploads.losses.begin_flush();
        self.await_uploads(patience)?;
        uploads.losses.end_flush(mark).map_err(|()| {
            let why = "the link could not keep up, and some chains were given up";
            tier.link.error("upload to", Fault::Failed(why.into()))
        })
    }

    /// Waits until each chain in the queue is sent or given up.
    pub fn await_uploads(&self, patience: Duration) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let link = &remote.tier.link;
        if !link.is_up() && !remote.uploads.unsent().is_empty() {
            link.check().map_err(|fault| link.error("upload to", fault))?;
        }
        let progress = || link.requests.get() + link.counters.written_bytes.get();
        remote.uploads.wait(patience, progress, || link.problem()).map_err(|unsent| match unsent {
            Unsent::Failed(why) => link.error("upload to", Fault::Failed(why)),
            Unsent::Stalled => Error::Timeout(patience),
        })
    }
}

/// Cuts positions, each with its size, into packs of neighbours.
fn cut(wanted: impl Iterator<Item = (usize, usize)>) -> Vec<(Range<usize>, usize)> {
    let mut cuts: Vec<(Range<usize>, usize)> = Vec::new();
    for (at, bytes) in wanted {
        match cuts.last_mut() {
            Some((range, held))
                if range.end == at && range.len() < PACK_RECORDS && *held < PACK_BYTES =>
            {
                range.end += 1;
                *held += bytes;
            }
            _ => cuts.push((at..at + 1, bytes)),
        }
    }
    cuts
}
