//! Runs requests, one by one and first come first served, through a pool that a policy scales.

use std::collections::VecDeque;
use std::ops::Range;

use super::pool::{Pool, Usage};
use crate::plan::scenario::{Scenario, Stack};
use crate::plan::traffic::{Demand, Request};

/// How often the policy acts. Requests keep their exact times.
pub const TICK_SECONDS: f64 = 5.0;
/// The ticks over which the autoscaler averages the load.
const WINDOW_TICKS: usize = 12;
/// How long past the SLA's time a request waits before it is dropped.
const PATIENCE_SECONDS: f64 = 3600.0;

#[derive(Clone, Copy, Default)]
pub struct Policy {
    /// Replicas that never stop.
    pub base: usize,
    /// Replicas in business hours, and how long before those they are launched.
    pub scheduled: usize,
    pub prewarm_seconds: f64,
    /// How busy the autoscaler keeps each replica, if there is one.
    pub target: Option<f64>,
    pub most: usize,
    /// Whether all but the base are spot instances.
    pub spot: bool,
}

/// Why a first token was late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Prefill,
    Closed,
    Wake,
    ScaleUp,
    Storage,
    Bursts,
    Size,
}

impl Limit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "long prompts",
            Self::Closed => "closed hours",
            Self::Wake => "wake from zero",
            Self::ScaleUp => "scale-up time",
            Self::Storage => "storage bandwidth",
            Self::Bursts => "bursts",
            Self::Size => "fleet size",
        }
    }
}

const LIMITS: [Limit; 7] = [
    Limit::Prefill,
    Limit::Closed,
    Limit::Wake,
    Limit::ScaleUp,
    Limit::Storage,
    Limit::Bursts,
    Limit::Size,
];

pub struct Run {
    pub requests: u64,
    late: [u64; LIMITS.len()],
    /// Counts of first tokens by their time's leading bits, so to within 0.8%.
    histogram: Vec<u64>,
    pub served: Demand,
    pub usage: Usage,
    /// Each hour's mean.
    pub replicas: Vec<f64>,
}

impl Run {
    fn record(&mut self, seconds: f64, is_late: bool, limit: Limit) {
        self.requests += 1;
        self.late[limit as usize] += u64::from(is_late);
        self.histogram[((seconds as f32).to_bits() >> 16) as usize] += 1;
    }

    pub fn late(&self) -> u64 {
        self.late.iter().sum()
    }

    pub fn late_by(&self, limit: Limit) -> u64 {
        self.late[limit as usize]
    }

    /// How many requests may be late at `percentile`.
    pub fn allowance(&self, percentile: f64) -> u64 {
        (self.requests as f64 * (1.0 - percentile) + 1e-6) as u64
    }

    /// What made the most requests late.
    pub fn limit(&self) -> Option<Limit> {
        LIMITS.into_iter().filter(|&it| self.late_by(it) > 0).max_by_key(|&it| self.late_by(it))
    }

    /// The time to first token at `percentile`, unless that request got none.
    pub fn first_token_seconds(&self, percentile: f64) -> Option<f64> {
        let mut left = self.requests.saturating_sub(self.allowance(percentile));
        let bucket = self.histogram.iter().position(|&count| {
            left = left.saturating_sub(count);
            left == 0
        })?;
        Some(f64::from(f32::from_bits((bucket as u32) << 16))).filter(|seconds| seconds.is_finite())
    }
}

/// Asks for replicas by the last minute's load, and gives them back only after the cool-down.
struct Autoscaler {
    window: VecDeque<Demand>,
    /// When each count was last wanted. Counts fall from front to back.
    wishes: VecDeque<(f64, usize)>,
}

impl Autoscaler {
    fn wish(&mut self, count: usize, now: f64, cool_down_seconds: f64) -> usize {
        while self.wishes.back().is_some_and(|&(_, earlier)| earlier <= count) {
            self.wishes.pop_back();
        }
        self.wishes.push_back((now, count));
        while self.wishes[0].0 + cool_down_seconds < now {
            self.wishes.pop_front();
        }
        self.wishes[0].1
    }
}

/// Simulates `hours`. The autoscaler begins with `warm` replicas that have long been running.
pub fn simulate(
    scenario: &Scenario,
    stack: &Stack,
    policy: &Policy,
    hours: Range<usize>,
    warm: usize,
    requests: impl Iterator<Item = Request>,
) -> Run {
    let Scenario { sla, scaling, replica, traffic, .. } = scenario;
    let (start, end) = (hours.start as f64 * 3600.0, hours.end as f64 * 3600.0);
    let is_open = |now, lead| scaling.business_hours.open_within(traffic.start_seconds + now, lead);
    let size = |wanted: usize, now| {
        let scheduled = if is_open(now, policy.prewarm_seconds) { policy.scheduled } else { 0 };
        wanted.max(scheduled).max(policy.base).min(policy.most)
    };
    let mut pool = Pool::new(scenario, stack, policy.base, policy.spot, size(warm, start), start);
    let mut scaler = Autoscaler {
        window: [Demand::default(); WINDOW_TICKS].into(),
        wishes: [(start, warm)].into(),
    };
    let mut run = Run {
        requests: 0,
        late: Default::default(),
        histogram: vec![0; 1 << 15],
        served: Demand::default(),
        usage: Usage::default(),
        replicas: vec![0.0; hours.len()],
    };
    let (mut requests, mut waiting) = (requests.peekable(), VecDeque::<Request>::new());
    let (mut now, mut limit) = (start, Limit::Size);
    while now < end || !waiting.is_empty() {
        let tick_end = now + TICK_SECONDS;
        let mut wanted = 0;
        if let Some(target) = policy.target {
            let recent = scaler.window.iter().fold(Demand::default(), Demand::plus);
            let load = stack.load(replica, &recent, WINDOW_TICKS as f64 * TICK_SECONDS);
            let count = ((load / target).ceil() as usize).max((!waiting.is_empty()).into());
            wanted = scaler.wish(count, now, scaling.cool_down_seconds);
        }
        pool.resize(size(wanted, now), now);

        // A backlog keeps the cause that built it.
        let (had_backlog, mut arrived) = (!waiting.is_empty(), Demand::default());
        while let Some(request) = requests.next_if(|request| request.arrival_seconds < tick_end) {
            if pool.len() == 0 && policy.target.is_some() {
                pool.resize(1, request.arrival_seconds);
            }
            arrived.add(&request);
            waiting.push_back(request);
        }
        scaler.window.pop_front();
        scaler.window.push_back(arrived);
        pool.load_weights(now, tick_end);
        let ready = pool.ready(now);
        limit = match limit {
            _ if policy.target.is_none() && policy.base == 0 && !is_open(now, 0.0) => Limit::Closed,
            _ if ready < pool.len() && pool.throttled => Limit::Storage,
            _ if ready == 0 => Limit::Wake,
            Limit::Closed | Limit::Wake | Limit::ScaleUp | Limit::Storage if had_backlog => limit,
            _ if ready < pool.len() => Limit::ScaleUp,
            _ if ready < policy.most => Limit::Bursts,
            _ => Limit::Size,
        };

        while let Some(request) = waiting.front() {
            let gives_up = request.arrival_seconds + sla.first_token_seconds + PATIENCE_SECONDS;
            if pool.len() == 0 || gives_up < now {
                run.record(f64::INFINITY, true, limit);
            } else if let Some((wait, prefill)) = pool.serve(request, tick_end) {
                let limit = if prefill > sla.first_token_seconds { Limit::Prefill } else { limit };
                run.record(wait + prefill, wait + prefill > sla.first_token_seconds, limit);
                run.served.add(request);
            } else {
                break;
            }
            waiting.pop_front();
        }
        if let Some(mean) = run.replicas.get_mut(((now - start) / 3600.0) as usize) {
            *mean += pool.len() as f64 * TICK_SECONDS / 3600.0;
        }
        if tick_end == end {
            run.usage = pool.usage_at(end);
        }
        now = tick_end;
    }
    run
}
