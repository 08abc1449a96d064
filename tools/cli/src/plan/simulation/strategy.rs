//! The ways to run a fleet, each sized and tuned until it keeps the SLA or cannot.

use serde::Serialize;

use super::costs::{Costs, YEAR_HOURS};
use super::queue::{Limit, Policy, Run, TICK_SECONDS, simulate};
use crate::plan::scenario::{Scenario, Stack};
use crate::plan::traffic::Demand;

/// How busy the autoscaler may keep replicas, cheapest first.
const TARGETS: [f64; 5] = [0.8, 0.65, 0.5, 0.35, 0.2];
/// How often a fleet that is too small for the whole traffic is enlarged.
const MAX_GROWTHS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    AlwaysOn,
    Reserved,
    BusinessHours,
    OnDemand,
    Base,
    BaseAndSpot,
}

#[derive(Serialize)]
pub struct Strategy {
    pub name: String,
    pub rewarm: bool,
    pub cost_per_year: f64,
    pub costs: Costs,
    /// Of prompts and outputs that were served, if any were.
    pub cost_per_million_tokens: Option<f64>,
    pub costs_per_million_tokens: Option<Costs>,
    pub meets_sla: bool,
    /// What made most late requests late, whether or not there were too many.
    pub limited_by: Option<&'static str>,
    /// At the SLA's percentile, unless that request was not served.
    pub first_token_seconds: Option<f64>,
    pub late_share: f64,
    pub base_replicas: usize,
    pub max_replicas: usize,
    pub max_gpus: f64,
    pub target_load: Option<f64>,
    pub prewarm_seconds: Option<f64>,
    pub starts_per_year: f64,
    #[serde(skip)]
    pub hourly_replicas: Vec<f64>,
}

/// One stack under a share of the traffic.
struct Case<'a> {
    scenario: &'a Scenario,
    stack: &'a Stack,
    share: f64,
    /// How many replicas each hour keeps wholly busy.
    loads: Vec<f64>,
    /// The replicas that the SLA's throughput and concurrency need.
    least: usize,
}

impl<'a> Case<'a> {
    fn new(scenario: &'a Scenario, stack: &'a Stack, share: f64, hourly: &[Demand]) -> Self {
        let Scenario { sla, replica, .. } = scenario;
        let all = hourly.iter().fold(Demand::default(), Demand::plus);
        let for_throughput =
            stack.load(replica, &all, all.output_tokens / sla.output_tokens_per_second);
        let for_concurrency = f64::from(sla.concurrency) / replica.slots as f64;
        let least = for_throughput.max(for_concurrency).max(1.0).ceil() as usize;
        let loads = hourly.iter().map(|hour| stack.load(replica, hour, 3600.0)).collect();
        Self { scenario, stack, share, loads, least }
    }

    fn run(&self, policy: &Policy, hours: std::ops::Range<usize>) -> Run {
        let warm = policy.target.map_or(0, |it| (self.loads[hours.start] / it).ceil() as usize);
        let requests = self.scenario.traffic.requests(hours.clone(), self.share);
        simulate(self.scenario, self.stack, policy, hours, warm, requests)
    }

    /// Whether few enough requests are late, leaving out long prompts if those alone are too many.
    fn suffices(&self, run: &Run) -> bool {
        let (allowance, long) =
            (run.allowance(self.scenario.sla.percentile), run.late_by(Limit::Prefill));
        run.late() - if long > allowance { long } else { 0 } <= allowance
    }

    /// The fewest replicas that keep the SLA in the busiest hour.
    fn peak(&self) -> usize {
        let busiest = self.loads.iter().enumerate().max_by(|one, other| one.1.total_cmp(other.1));
        let (hour, load) = busiest.map_or((0, 0.0), |(hour, &load)| (hour, load));
        let most = self.scenario.scaling.max_replicas;
        let counts: Vec<_> = (self.least.max(load.ceil() as usize)..most).collect();
        let fails = |&count: &usize| {
            !self.suffices(
                &self
                    .run(&Policy { base: count, most: count, ..Policy::default() }, hour..hour + 1),
            )
        };
        counts.get(counts.partition_point(fails)).copied().unwrap_or(most)
    }

    /// Reserving a replica pays if it is needed for more of the time than its share of the price.
    fn base(&self, target: f64, [reserved, elastic]: [f64; 2]) -> usize {
        let mut loads = self.loads.clone();
        loads.sort_by(|one, other| other.total_cmp(one));
        let load = loads.get((reserved / elastic * loads.len() as f64) as usize).unwrap_or(&0.0);
        self.scenario.scaling.base_replicas.unwrap_or((load / target).ceil().max(1.0) as usize)
    }

    fn policy(&self, kind: Kind, most: usize, target: f64, prices: [f64; 2]) -> Policy {
        let Scenario { scaling, replica, .. } = self.scenario;
        let spot = kind == Kind::BaseAndSpot;
        let (base, scheduled, target) = match kind {
            Kind::AlwaysOn | Kind::Reserved => (most, 0, None),
            Kind::BusinessHours => (0, most, None),
            Kind::OnDemand => (0, scaling.scheduled_replicas, Some(target)),
            _ => (self.base(target, prices), scaling.scheduled_replicas, Some(target)),
        };
        let (base, scheduled) = (base.min(most), scheduled.min(most));
        let stack = Stack { disk_rate: self.stack.disk_rate.filter(|_| !spot), ..*self.stack };
        let weights = stack.weights_seconds(replica, scheduled.saturating_sub(base));
        let wake = replica.provision_seconds + weights + stack.engine_start_seconds;
        let prewarm_seconds = scaling.prewarm_seconds.unwrap_or(wake + 2.0 * TICK_SECONDS);
        Policy { base, scheduled, prewarm_seconds, target, most, spot }
    }

    /// Adds replicas, or lowers the target, for as long as that is what requests are late for.
    fn tune(&self, kind: Kind, mut most: usize, prices: [f64; 2]) -> (Policy, Run) {
        let (mut target, mut growths) = (0, 0);
        loop {
            let policy = self.policy(kind, most, TARGETS[target], prices);
            let run = self.run(&policy, 0..self.loads.len());
            let allowance = run.allowance(self.scenario.sla.percentile);
            let fixed =
                run.late_by(Limit::Prefill) + run.late_by(Limit::Closed) + run.late_by(Limit::Wake);
            let by_size = run.late_by(Limit::Size);
            let can_grow =
                by_size > 0 && growths < MAX_GROWTHS && most < self.scenario.scaling.max_replicas;
            let can_lower = policy.target.is_some()
                && target + 1 < TARGETS.len()
                && run.late() > fixed + by_size;
            if run.late() <= allowance || fixed > allowance || !(can_grow || can_lower) {
                return (policy, run);
            } else if can_grow && (!can_lower || by_size * 2 > run.late() - fixed) {
                growths += 1;
                most = (most + most.div_ceil(10)).min(self.scenario.scaling.max_replicas);
            } else {
                target += 1;
            }
        }
    }

    fn strategy(&self, kind: Kind, peak: usize) -> Option<Strategy> {
        let Scenario { prices, sla, replica, traffic, .. } = self.scenario;
        let reserved = prices.reserved_gpu_hour.unwrap_or(prices.gpu_hour);
        let (name, prices) = match kind {
            Kind::AlwaysOn => ("always on", [prices.gpu_hour; 2]),
            Kind::Reserved => ("always on, reserved", [prices.reserved_gpu_hour?; 2]),
            Kind::BusinessHours => ("business hours", [prices.gpu_hour; 2]),
            Kind::OnDemand => ("on demand", [prices.gpu_hour; 2]),
            Kind::Base => ("base + on demand", [reserved, prices.gpu_hour]),
            Kind::BaseAndSpot => ("base + spot", [reserved, prices.spot_gpu_hour?]),
        };
        let (policy, run) = self.tune(kind, peak, prices);
        let costs = Costs::yearly(self.scenario, self.stack, &run.usage, prices);
        let years = traffic.hours as f64 / YEAR_HOURS;
        let millions = (run.served.prompt_tokens + run.served.output_tokens) / 1e6 / years;
        let per_million = (millions > 0.0).then(|| costs.per(millions));
        let too_small = policy.most < self.least;
        Some(Strategy {
            name: format!("{name}{}", if self.stack.rewarm { ", with rewarm" } else { "" }),
            rewarm: self.stack.rewarm,
            cost_per_year: costs.total(),
            costs,
            cost_per_million_tokens: per_million.map(|costs| costs.total()),
            costs_per_million_tokens: per_million,
            meets_sla: !too_small && run.late() <= run.allowance(sla.percentile),
            limited_by: if too_small { Some(Limit::Size) } else { run.limit() }.map(Limit::name),
            first_token_seconds: run.first_token_seconds(sla.percentile),
            late_share: run.late() as f64 / run.requests.max(1) as f64,
            base_replicas: policy.base,
            max_replicas: policy.most,
            max_gpus: policy.most as f64 * replica.gpus,
            target_load: policy.target,
            prewarm_seconds: (policy.scheduled > policy.base).then_some(policy.prewarm_seconds),
            starts_per_year: (run.usage.starts / years).round(),
            hourly_replicas: run.replicas,
        })
    }
}

/// Every strategy, without rewarm and with it, under a `share` of the traffic that makes `hourly`.
pub fn compare(scenario: &Scenario, share: f64, hourly: &[Demand]) -> Vec<Strategy> {
    use Kind::*;
    let cases = scenario.stacks.each_ref().map(|stack| Case::new(scenario, stack, share, hourly));
    let cases = cases.each_ref().map(|case| (case, case.peak()));
    std::thread::scope(|scope| {
        let start = |kind| cases.map(|(case, peak)| scope.spawn(move || case.strategy(kind, peak)));
        let threads = [AlwaysOn, Reserved, BusinessHours, OnDemand, Base, BaseAndSpot].map(start);
        threads.into_iter().flatten().filter_map(|it| it.join().expect("no run panics")).collect()
    })
}

/// The cheapest that keeps the SLA; of equals, the first.
pub fn cheapest<'a>(strategies: impl IntoIterator<Item = &'a Strategy>) -> Option<&'a Strategy> {
    let holding = strategies.into_iter().filter(|strategy| strategy.meets_sla);
    holding.min_by(|one, other| one.cost_per_year.total_cmp(&other.cost_per_year))
}
