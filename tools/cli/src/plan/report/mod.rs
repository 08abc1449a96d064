//! A plan's results.

pub mod page;
mod words;

use serde::Serialize;

use super::scenario::{Input, Scenario, Sla, Stack};
use super::simulation::{Pool, Strategy, cheapest, compare};
use super::traffic::{Demand, Request};

#[derive(Serialize)]
pub struct Report {
    pub title: String,
    pub currency: String,
    pub sla: Sla,
    /// The name of the cheapest strategy that keeps the SLA.
    pub recommendation: Option<String>,
    pub strategies: Vec<Strategy>,
    pub wakes: [Wake; 2],
    pub sweep: Vec<Step>,
    pub inputs: Vec<Input>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub hourly: Vec<Demand>,
    #[serde(skip)]
    pub start_seconds: f64,
}

/// From zero replicas to the first token of a mean prompt, which the store holds if it has hits.
#[derive(Serialize)]
pub struct Wake {
    pub rewarm: bool,
    pub seconds: f64,
    pub provision_seconds: f64,
    pub weights_seconds: f64,
    pub engine_start_seconds: f64,
    pub prompt_seconds: f64,
}

/// The cheapest strategies that keep the SLA under a share of the traffic.
#[derive(Serialize)]
pub struct Step {
    pub traffic_share: f64,
    pub requests_per_week: f64,
    pub without_rewarm: Option<Choice>,
    pub with_rewarm: Option<Choice>,
}

#[derive(Serialize)]
pub struct Choice {
    pub name: String,
    pub cost_per_year: f64,
}

impl Wake {
    pub const PHASES: [&str; 4] = ["Node", "Weights", "Engine", "Prompt"];

    /// Runs one request through an empty pool, as the simulation does.
    pub fn new(scenario: &Scenario, stack: &Stack) -> Self {
        let prompt_tokens = scenario.traffic.prompt_tokens;
        let request =
            Request { arrival_seconds: 0.0, prompt_tokens, output_tokens: 1.0, novelty: 0.0 };
        let mut pool = Pool::new(scenario, stack, 0, false, 0, 0.0);
        pool.resize(1, 0.0);
        pool.load_weights(0.0, f64::MAX);
        let (wait, prompt_seconds) = pool.serve(&request, f64::MAX).unwrap_or_default();
        Self {
            rewarm: stack.rewarm,
            seconds: wait + prompt_seconds,
            provision_seconds: scenario.replica.provision_seconds,
            weights_seconds: stack.weights_seconds(&scenario.replica, 1),
            engine_start_seconds: stack.engine_start_seconds,
            prompt_seconds,
        }
    }

    pub fn name(&self) -> &'static str {
        if self.rewarm { "with rewarm" } else { "without rewarm" }
    }

    pub fn phases(&self) -> [f64; 4] {
        [
            self.provision_seconds,
            self.weights_seconds,
            self.engine_start_seconds,
            self.prompt_seconds,
        ]
    }
}

impl Step {
    fn new(traffic_share: f64, hourly: &[Demand], strategies: &[Strategy]) -> Self {
        let best = |rewarm| {
            let best = cheapest(strategies.iter().filter(|it| it.rewarm == rewarm))?;
            Some(Choice { name: best.name.clone(), cost_per_year: best.cost_per_year })
        };
        let requests: f64 = hourly.iter().map(|hour| hour.requests).sum();
        let requests_per_week = (requests * 168.0 / hourly.len() as f64).round();
        Self {
            traffic_share,
            requests_per_week,
            without_rewarm: best(false),
            with_rewarm: best(true),
        }
    }
}

impl Report {
    pub fn new(scenario: &Scenario, inputs: Vec<Input>) -> Self {
        let hourly = scenario.traffic.hourly(1.0);
        let strategies = compare(scenario, 1.0, &hourly);
        let step = |&share: &f64| {
            if share == 1.0 {
                return Step::new(share, &hourly, &strategies);
            }
            let hourly = scenario.traffic.hourly(share);
            Step::new(share, &hourly, &compare(scenario, share, &hourly))
        };
        Self {
            title: scenario.title.clone(),
            currency: scenario.prices.currency.clone(),
            sla: scenario.sla,
            recommendation: cheapest(&strategies).map(|best| best.name.clone()),
            wakes: scenario.stacks.each_ref().map(|stack| Wake::new(scenario, stack)),
            sweep: scenario.sweep.iter().map(step).collect(),
            notes: scenario.traffic.notes.clone(),
            start_seconds: scenario.traffic.start_seconds,
            strategies,
            inputs,
            hourly,
        }
    }
}
