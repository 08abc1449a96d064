//! Replicas: how they start, serve and stop.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fastrand::Rng;

use crate::plan::scenario::{Replica, Scenario, Stack};
use crate::plan::traffic::{Demand, Request, exponential};

/// What a pool has used.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Replicas' seconds from launch to stop: of the base pool, and of the rest.
    pub base_seconds: f64,
    pub elastic_seconds: f64,
    /// To and from shared storage.
    pub network_bytes: f64,
    pub starts: f64,
    pub most_replicas: usize,
}

struct Server {
    launched: f64,
    /// Weights that shared storage has yet to send.
    missing_bytes: f64,
    ready: f64,
    /// When it is taken away, if it is a spot instance.
    reclaimed: f64,
    has_disk: bool,
    /// When it can begin another prefill.
    free: f64,
    /// When its requests end. Times are not negative, so their bits sort as they do.
    ends: BinaryHeap<Reverse<u64>>,
    last_end: f64,
}

pub struct Pool<'a> {
    scenario: &'a Scenario,
    stack: &'a Stack,
    /// The first this many servers never stop.
    base: usize,
    spot: bool,
    servers: Vec<Server>,
    next: usize,
    rng: Rng,
    /// Whether shared storage has slowed a start that is still under way.
    pub throttled: bool,
    usage: Usage,
}

impl Stack {
    /// The seconds that a prompt's token takes if the store has it. A slow tier is not used.
    fn restore_token_seconds(&self, replica: &Replica, is_local: bool) -> f64 {
        let rate = if is_local { self.restore_rate } else { self.restore_rate.min(self.own_rate) };
        (replica.kv_bytes_per_token / rate).min(replica.prefill_token_seconds)
    }

    /// How many warm replicas `demand`, spread over `seconds`, keeps wholly busy.
    pub fn load(&self, replica: &Replica, demand: &Demand, seconds: f64) -> f64 {
        let restored = (self.hit_rate - replica.gpu_hit_rate).max(0.0);
        let computed = 1.0 - replica.gpu_hit_rate - restored;
        let restore = self.restore_token_seconds(replica, self.disk_rate.is_some());
        let prefill =
            demand.prompt_tokens * (computed * replica.prefill_token_seconds + restored * restore);
        let held = prefill + demand.output_tokens * replica.output_token_seconds;
        prefill.max(held / replica.slots as f64) / seconds
    }

    /// The seconds that weights take to load when `count` replicas start together.
    pub fn weights_seconds(&self, replica: &Replica, count: usize) -> f64 {
        let shared = self.own_rate.min(self.shared_rate / count as f64);
        replica.weights_bytes / self.disk_rate.unwrap_or(shared)
    }
}

impl<'a> Pool<'a> {
    /// A pool whose first `warm` replicas have run for long at `now`.
    pub fn new(
        scenario: &'a Scenario,
        stack: &'a Stack,
        base: usize,
        spot: bool,
        warm: usize,
        now: f64,
    ) -> Self {
        let (servers, rng, usage) = (Vec::new(), Rng::with_seed(1), Usage::default());
        let mut pool =
            Self { scenario, stack, base, spot, servers, next: 0, rng, throttled: false, usage };
        pool.resize(warm, now);
        for server in &mut pool.servers {
            (server.missing_bytes, server.ready, server.free) = (0.0, f64::NEG_INFINITY, now);
        }
        pool.usage = Usage { most_replicas: warm, ..usage };
        pool
    }

    pub fn len(&self) -> usize {
        self.servers.len()
    }

    pub fn ready(&self, now: f64) -> usize {
        self.servers.iter().filter(|server| server.ready <= now).count()
    }

    fn launch(&mut self, now: f64) {
        let Scenario { replica, scaling, .. } = self.scenario;
        // A spot instance comes back on another node, with an empty disk.
        let is_spot = self.spot && self.len() >= self.base;
        let has_disk = self.stack.disk_rate.is_some() && !is_spot;
        let (missing_bytes, ready) = if has_disk || replica.weights_bytes == 0.0 {
            let load = self.stack.weights_seconds(replica, 1);
            (0.0, now + replica.provision_seconds + load + self.stack.engine_start_seconds)
        } else {
            (replica.weights_bytes, f64::INFINITY)
        };
        let life = if is_spot {
            scaling.spot_lifetime_seconds * exponential(&mut self.rng)
        } else {
            f64::INFINITY
        };
        self.servers.push(Server {
            launched: now,
            reclaimed: now + life,
            free: ready,
            ends: BinaryHeap::new(),
            last_end: now,
            missing_bytes,
            ready,
            has_disk,
        });
        self.usage.starts += 1.0;
        self.usage.network_bytes += missing_bytes;
        self.usage.most_replicas = self.usage.most_replicas.max(self.len());
    }

    /// A server finishes its requests before it stops. The base never does.
    fn stop(&mut self, place: usize, now: f64) {
        let server = self.servers.remove(place);
        self.usage.elastic_seconds += now.max(server.last_end) - server.launched;
    }

    pub fn usage_at(&self, now: f64) -> Usage {
        let seconds = |servers: &[Server]| servers.iter().map(|it| now - it.launched).sum::<f64>();
        let (base, elastic) = self.servers.split_at(self.base.min(self.len()));
        let elastic_seconds = self.usage.elastic_seconds + seconds(elastic);
        Usage { base_seconds: seconds(base), elastic_seconds, ..self.usage }
    }

    /// Launches replicas or stops the newest, and replaces those that were reclaimed.
    pub fn resize(&mut self, count: usize, now: f64) {
        while let Some(place) = self.servers.iter().position(|server| server.reclaimed <= now) {
            self.stop(place, now);
        }
        (count..self.len()).rev().for_each(|place| self.stop(place, now));
        (self.len()..count).for_each(|_| self.launch(now));
    }

    /// Shares the storage's bandwidth, from `start` to `end`, among the servers that are loading.
    pub fn load_weights(&mut self, start: f64, end: f64) {
        let provision = self.scenario.replica.provision_seconds;
        let is_loading = |it: &Server| it.missing_bytes > 0.0 && it.launched + provision < end;
        let count = self.servers.iter().filter(|server| is_loading(server)).count();
        let rate = self.stack.own_rate.min(self.stack.shared_rate / count as f64);
        self.throttled =
            (self.throttled && self.ready(start) < self.len()) || rate < self.stack.own_rate;
        for server in self.servers.iter_mut().filter(|server| is_loading(server)) {
            let from = start.max(server.launched + provision);
            let done = from + server.missing_bytes / rate;
            server.missing_bytes = (done - end).max(0.0) * rate;
            if done <= end {
                server.ready = done + self.stack.engine_start_seconds;
                server.free = server.ready;
            }
        }
    }

    /// Gives `request` to the server that can begin it first, if that is before `end`. Returns the
    /// seconds that it waits, and those from then to its first token.
    pub fn serve(&mut self, request: &Request, end: f64) -> Option<(f64, f64)> {
        let (mut place, mut begin) = (0, f64::INFINITY);
        for candidate in (self.next..self.len()).chain(0..self.next.min(self.len())) {
            let free = self.servers[candidate].free.max(request.arrival_seconds);
            if free < begin {
                (place, begin) = (candidate, free);
            }
            if begin == request.arrival_seconds {
                break;
            }
        }
        if begin >= end {
            return None;
        }
        self.next = place + 1;
        let (replica, server) = (&self.scenario.replica, &mut self.servers[place]);
        let warmth = ((begin - server.ready) / replica.warm_up_seconds).min(1.0);
        let (token_seconds, is_hit) = if request.novelty < replica.gpu_hit_rate * warmth {
            (0.0, true)
        } else if self.stack.rewarm && request.novelty < self.stack.hit_rate {
            (self.stack.restore_token_seconds(replica, server.has_disk), true)
        } else {
            (replica.prefill_token_seconds, false)
        };
        if self.stack.hit_rate > 0.0 && self.stack.rewarm && !server.has_disk && token_seconds > 0.0
        {
            self.usage.network_bytes += request.prompt_tokens * replica.kv_bytes_per_token;
        }
        let prefill = request.prompt_tokens * token_seconds;
        let done = begin + prefill + request.output_tokens * replica.output_token_seconds;
        while server.ends.peek().is_some_and(|first| f64::from_bits(first.0) <= begin) {
            server.ends.pop();
        }
        server.ends.push(Reverse(done.to_bits()));
        let first_end = server.ends.peek().filter(|_| server.ends.len() >= replica.slots);
        server.free = first_end.map_or(0.0, |first| f64::from_bits(first.0)).max(begin + prefill);
        server.last_end = server.last_end.max(done);
        // A prompt that is cached still takes one step of the model.
        let step = if is_hit { replica.output_token_seconds } else { 0.0 };
        Some((begin - request.arrival_seconds, prefill + step))
    }
}
