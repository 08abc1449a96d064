//! What is known of one request, and the decision that follows from it.

use std::sync::Arc;

use super::choice::{self, Lane, Prefill, Reach, Shape};
use super::download::Download;
use super::sought::Sought;
use super::{Advice, GRACE_SECONDS, Queued, RISK, Shared};
use crate::TierKind;
use crate::record::identity::Id;
use crate::store::Transfer;
use crate::store::engine::Engine;
use crate::store::lookup::LOOKUP_PATIENCE;
use crate::sync::{Instant, Mutex};

type Chain = (Shape, Vec<Id>);

pub struct Request {
    pub shared: Arc<Shared>,
    pub number: u64,
    pub sought: Sought,
    pub reads_remote: bool,
    pub begun_at: Instant,
    pub course: Mutex<Course>,
}

#[derive(Default)]
pub struct Course {
    pub prefill: Prefill,
    /// The tokens that the caller has without a load.
    pub computed: usize,
    pub lookups: usize,
    pub fetch: Option<Download>,
    pub prefetches: Vec<Transfer>,
    pub first_asked_at: Option<Instant>,
    pub told_to_wait_at: Option<Instant>,
    /// The furthest that could be loaded, and what the caller was last told to load.
    pub stored: Reach,
    pub advised: Reach,
    pub is_admitted: bool,
}

impl Course {
    pub fn is_fetching(&self) -> bool {
        self.fetch.as_ref().is_some_and(|fetch| !fetch.is_done())
    }

    fn waited_seconds(&self) -> f64 {
        self.first_asked_at.map_or(0.0, |at| at.elapsed().as_secs_f64())
    }

    pub fn end(&mut self) {
        (self.is_admitted, self.fetch) = (true, None);
        self.prefetches.clear();
    }
}

impl Request {
    pub fn queue(&self, change: impl FnOnce(&mut Queued)) {
        self.shared.state.lock().queue.get_mut(&self.number).map(change);
    }

    /// Asks the remote for each strand that is not whole on this host.
    pub fn look_up(self: &Arc<Self>, engine: &Arc<Engine>) {
        if engine.working_remote().is_none() || !self.reads_remote {
            return;
        }
        let chains = self.sought.not_on_host(engine);
        self.course.lock().lookups = chains.len();
        let (whole, windows): (Vec<_>, _) =
            chains.into_iter().partition(|(shape, _)| shape.window_blocks.is_none());
        match whole.is_empty() {
            true => self.ask(engine, windows, Arc::default()),
            false => self.ask(engine, whole, windows.into()),
        }
    }

    /// Asks for `chains`, and once all are answered, for `later`.
    fn ask(self: &Arc<Self>, engine: &Arc<Engine>, chains: Vec<Chain>, later: Arc<[Chain]>) {
        let Some(remote) = &engine.remote else { return };
        for (shape, ids) in chains {
            let (request, engine, later) = (Arc::downgrade(self), engine.clone(), later.clone());
            remote.seekers.spawn(move || {
                let Some(request) = request.upgrade() else { return };
                request.sought.discover(&engine, shape, &ids);
                let mut course = request.course.lock();
                course.lookups -= 1;
                if course.lookups == 0 {
                    request.learn(&engine, &mut course);
                } else if course.lookups == later.len() {
                    drop(course);
                    request.ask(&engine, later.to_vec(), Arc::default());
                }
            });
        }
    }

    /// Acts on the remote's answer.
    fn learn(&self, engine: &Arc<Engine>, course: &mut Course) {
        let reaches = self.sought.reaches(engine, course.computed);
        let found = reaches.last().filter(|reach| reach.remote_bytes > 0);
        let mut state = self.shared.state.lock();
        let Some(&found) = found else {
            state.grace_seconds /= 2.0;
            state.miss_seconds +=
                (self.begun_at.elapsed().as_secs_f64() - state.miss_seconds) / 4.0;
            return;
        };
        let bytes = found.memory_bytes + found.disk_bytes + found.remote_bytes;
        state.remote_bytes_per_token = bytes as f64 / (found.tokens - course.computed) as f64;
        state.grace_seconds = GRACE_SECONDS;
        drop(state);
        if course.is_admitted {
            course.stored = found;
        } else {
            self.decide(engine, course);
        }
    }

    /// Weighs what is known now, and starts the download if that is called for.
    pub fn decide(&self, engine: &Arc<Engine>, course: &mut Course) -> (Advice, Reach) {
        let (computed, prefill, always_loads) =
            (course.computed, course.prefill, self.shared.always_loads);
        let reaches = self.sought.reaches(engine, computed);
        let on_host = reaches.iter().rfind(|reach| reach.remote_bytes == 0);
        let beyond_host = on_host.map_or(computed, |reach| reach.tokens)..self.sought.tokens;
        let at_stake_seconds = prefill.seconds(beyond_host.clone());
        let [disk_rate, remote_rate] = [TierKind::Disk, TierKind::Remote]
            .map(|tier| self.shared.bytes_per_second(engine, tier).filter(|_| !always_loads));
        let state = self.shared.state.lock();
        let allowance_seconds = state.grace_seconds.max(RISK * at_stake_seconds);
        let (miss_seconds, bytes_per_token) = (state.miss_seconds, state.remote_bytes_per_token);
        let disk = Lane::new(disk_rate, state.loading_bytes());
        let mut remote = Lane::new(remote_rate, state.fetching_bytes(self.number));
        drop(state);

        let (waited_seconds, is_fetching) = (course.waited_seconds(), course.is_fetching());
        if let Some(fetch) = course.fetch.as_mut().filter(|_| is_fetching && !always_loads) {
            remote.bytes_per_second =
                fetch.bytes_per_second(engine, allowance_seconds, waited_seconds);
        }
        let deadline_seconds = allowance_seconds.max(prefill.seconds(computed..self.sought.tokens));
        let is_late = waited_seconds > deadline_seconds && !always_loads;
        if !self.reads_remote || is_late {
            remote = Lane::CLOSED;
        }
        let (advised, saved_seconds) = choice::best(&reaches, computed, prefill, [disk, remote]);
        course.stored = reaches.last().copied().unwrap_or(advised);

        if course.lookups > 0 {
            let tail_bytes = (bytes_per_token * beyond_host.len() as f64) as u64;
            // What has been found on a remote that is known to be fast is worth a longer wait.
            let is_proven = advised.remote_bytes > 0 && remote_rate.is_some();
            let bonus_seconds = if is_proven { saved_seconds.min(at_stake_seconds) } else { 0.0 };
            let age_seconds = self.begun_at.elapsed().as_secs_f64();
            let answer_seconds = waited_seconds + (miss_seconds - age_seconds).max(0.0);
            let is_worth_it = remote.seconds(tail_bytes) <= at_stake_seconds
                && answer_seconds < allowance_seconds + bonus_seconds;
            if (is_worth_it || always_loads) && age_seconds < LOOKUP_PATIENCE.as_secs_f64() {
                return (Advice::Wait, advised);
            }
        }
        // With nowhere to keep a download, the workers read the remote themselves.
        let can_keep = engine.dram.is_some() || !engine.drives.is_empty();
        if advised.remote_bytes > 0 && can_keep && course.fetch.is_none() {
            self.fetch(engine, course, advised, remote_rate);
            return self.decide(engine, course);
        }
        let advice = match advised.remote_bytes > 0 && is_fetching && !always_loads {
            true => Advice::Wait,
            // A lookup that is under way may yet find blocks, which nobody has weighed.
            false if advised == course.stored && course.lookups == 0 => Advice::Load,
            false => Advice::LoadUpTo(advised.tokens),
        };
        (advice, advised)
    }

    fn fetch(
        &self,
        engine: &Arc<Engine>,
        course: &mut Course,
        to: Reach,
        bytes_per_second: Option<f64>,
    ) {
        let (mut fetch, tokens) =
            (Download::new(engine, bytes_per_second), course.computed..to.tokens);
        let started = self.sought.lift(engine, tokens, TierKind::Remote);
        let fetches = started.iter().map(|(transfer, bytes)| (transfer.0.clone(), *bytes));
        self.queue(|queued| queued.fetches = fetches.collect());
        fetch.transfers = started.into_iter().map(|(transfer, _)| transfer).collect();
        course.fetch = Some(fetch);
    }
}
