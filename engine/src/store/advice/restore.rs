//! One request, from its arrival to the end of its load.

use std::sync::Arc;

use super::choice::{Prefill, Reach, Shape};
use super::request::{Course, Request};
use super::sought::Sought;
use super::{Queued, RISK, Rival, Shared, Timing};
use crate::store::{Namespace, call};
use crate::sync::Instant;
use crate::tier::Tier;
use crate::{Result, TierKind};

/// A worker's load is judged after at least this, since drives have hiccups.
const LOAD_PATIENCE_SECONDS: f64 = 0.5;
/// For the wait behind other loads, while the disk has not been measured.
const MODEST_DISK_BYTES_PER_SECOND: f64 = 5e8;
/// A scheduler may ask in a tight loop.
const RETHINK_SECONDS: f64 = 0.005;

/// One chain of a prompt's blocks. There is one for each kind of layer, in each rank's namespace.
pub struct Strand<'a, K> {
    /// Where its blocks are kept.
    pub namespace: &'a Namespace,
    /// Its keys, from the start of the prompt.
    pub keys: &'a [K],
    /// How they cover the prompt.
    pub shape: Shape,
}

/// What a request could load.
pub struct Prompt<'a, K> {
    /// A position is restored when every strand has its part.
    pub strands: &'a [Strand<'a, K>],
    /// The furthest position that may be restored.
    pub tokens: usize,
    /// What computing it costs.
    pub prefill: Prefill,
    /// Whether the remote may be used.
    pub reads_remote: bool,
}

/// What to do with a request whose turn it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Advice {
    /// The remote is being asked or read. Serve others, and ask again.
    Wait,
    /// Load all that is stored.
    Load,
    /// Load no further than this position, and compute the rest.
    LoadUpTo(usize),
}

/// One request's way to its blocks. It pins nothing, and dropping it stops all that it started.
pub struct Restore(Arc<Request>);

impl Restore {
    pub(super) fn begin<K: AsRef<[u8]>>(
        shared: Arc<Shared>,
        prompt: &Prompt<'_, K>,
    ) -> Result<Self> {
        let (engine, sought) = (shared.engine()?, Sought::new(prompt)?);
        let number = {
            let mut state = shared.state.lock();
            state.next_number += 1;
            let number = state.next_number;
            state.queue.insert(number, Queued::default());
            number
        };
        let course = Course { prefill: prompt.prefill, ..Course::default() }.into();
        let (reads_remote, begun_at) = (prompt.reads_remote, Instant::now());
        let request = Arc::new(Request { shared, number, sought, reads_remote, begun_at, course });
        request.look_up(&engine);
        Ok(Self(request))
    }

    /// Starts moving its blocks from disk to DRAM, for a request that has to wait its turn.
    /// Returns false, and does nothing, while others' prefetches would leave it no room.
    pub fn prefetch(&self) -> Result<bool> {
        let (request, engine) = (&self.0, self.0.shared.engine()?);
        let Some(dram) = &engine.dram else { return Ok(true) };
        let mut course = request.course.lock();
        let reaches = request.sought.reaches(&engine, course.computed);
        let room_bytes = dram.budget_bytes() / 2;
        let fits = reaches.iter().rfind(|reach| reach.disk_bytes <= room_bytes);
        let Some(reach) = fits.filter(|reach| reach.disk_bytes > 0) else { return Ok(true) };
        let others: u64 =
            request.shared.state.lock().queue.values().map(|it| it.prefetched_bytes).sum();
        if others + reach.disk_bytes > room_bytes {
            return Ok(false);
        }
        request.queue(|queued| queued.prefetched_bytes = reach.disk_bytes);
        let started = request.sought.lift(&engine, course.computed..reach.tokens, TierKind::Disk);
        course.prefetches.extend(started.into_iter().map(|(transfer, _)| transfer));
        Ok(true)
    }

    /// Decides, for a request that has `computed` tokens already. Ask at each of its turns.
    pub fn advise(&self, computed: usize, prefill: Prefill) -> Result<Advice> {
        let (request, engine, now) = (&self.0, self.0.shared.engine()?, Instant::now());
        let mut course = request.course.lock();
        let has_just_waited =
            course.told_to_wait_at.is_some_and(|at| at.elapsed().as_secs_f64() < RETHINK_SECONDS);
        if has_just_waited && (course.lookups > 0 || course.is_fetching()) {
            return Ok(Advice::Wait);
        }
        (course.computed, course.prefill) = (computed, prefill);
        course.first_asked_at.get_or_insert(now);
        let (advice, advised) = request.decide(&engine, &mut course);
        course.advised = advised;
        course.told_to_wait_at = (advice == Advice::Wait).then_some(now);
        Ok(advice)
    }

    /// Stops fetching ahead, since the request starts now: with the load that was last advised, if
    /// `loads`. Returns what that load has to beat, unless it is to be left alone.
    pub fn admit(&self, loads: bool) -> Result<Option<Rival>> {
        let (request, engine) = (&self.0, self.0.shared.engine()?);
        let mut course = request.course.lock();
        course.end();
        let Reach { tokens, disk_bytes, remote_bytes, .. } = course.advised;
        let rate = request.shared.bytes_per_second(&engine, TierKind::Disk);
        let ahead_bytes = request.shared.state.lock().loading_bytes();
        let loading_bytes = if loads { disk_bytes } else { 0 };
        request.queue(|queued| *queued = Queued { loading_bytes, ..Queued::default() });
        if !loads || disk_bytes + remote_bytes == 0 || request.shared.always_loads {
            return Ok(None);
        }
        let recompute_seconds = course.prefill.seconds(course.computed..tokens);
        let queue_seconds =
            ahead_bytes as f64 / rate.unwrap_or(MODEST_DISK_BYTES_PER_SECOND).max(1.0);
        let patience_seconds = LOAD_PATIENCE_SECONDS.max(RISK * recompute_seconds)
            + recompute_seconds.min(2.0 * queue_seconds);
        Ok(Some(Rival { recompute_seconds, patience_seconds }))
    }

    /// Takes note of how the load went, in the slowest worker. With `None` it taught nothing.
    pub fn loaded(&self, timing: Option<Timing>) -> Result<()> {
        let (request, engine) = (&self.0, self.0.shared.engine()?);
        request.queue(|queued| queued.loading_bytes = 0);
        let Reach { memory_bytes, disk_bytes, remote_bytes, .. } = request.course.lock().advised;
        let Some(Timing { took, ago, share }) = timing else { return Ok(()) };
        let end = Instant::now().checked_sub(ago);
        let Some((start, end)) = end.and_then(|end| Some((end.checked_sub(took)?, end))) else {
            return Ok(());
        };
        // What a load that was cut short has missed is from its slowest tier.
        let missed_bytes = (1.0 - share) * (memory_bytes + disk_bytes + remote_bytes) as f64;
        let got = |bytes: u64| (bytes as f64 - missed_bytes).max(0.0);
        if let Some(remote) = engine.remote.as_ref().filter(|_| remote_bytes > 0) {
            remote.pace.look(&remote.tier).meter.add(got(remote_bytes), start, end);
        } else if disk_bytes > memory_bytes || (disk_bytes > 0 && share < 1.0) {
            request.shared.state.lock().disk.add(got(disk_bytes), start, end);
        }
        Ok(())
    }

    /// The tier that each key came from, before any fetching ahead.
    pub fn sources(
        &self,
        namespace: &Namespace,
        keys: &[impl AsRef<[u8]>],
    ) -> Result<Vec<Option<TierKind>>> {
        Ok(self.0.sought.sources(&*self.0.shared.engine()?, &call::ids(namespace.id, keys)?))
    }

    /// The stored tokens that were not advised, and the tier that was too slow for them. Ask as
    /// late as possible: the remote may answer after the request has started.
    pub fn passed_over(&self) -> Option<(usize, TierKind)> {
        let Course { stored, advised, first_asked_at, .. } = *self.0.course.lock();
        let is_remote = stored.remote_bytes > advised.remote_bytes;
        let counts = first_asked_at.is_some() && (self.0.reads_remote || !is_remote);
        let tier = if is_remote { TierKind::Remote } else { TierKind::Disk };
        (counts && stored.tokens > advised.tokens).then(|| (stored.tokens - advised.tokens, tier))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        self.0.course.lock().end();
        self.0.shared.state.lock().queue.remove(&self.0.number);
    }
}
