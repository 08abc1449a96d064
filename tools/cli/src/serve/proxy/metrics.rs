//! The proxy's metrics, which follow vLLM's in one page.

use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry,
    TextEncoder,
};

use super::gate::{Gate, Refusal, State};

const BUCKET_SECONDS: [u32; 12] = [1, 2, 5, 10, 20, 30, 45, 60, 120, 300, 600, 1800];

/// The first three follow one another. The last two run beside them.
#[derive(Clone, Copy)]
pub enum Phase {
    Prepare,
    Imports,
    Engine,
    Prefixes,
    Weights,
}

const PHASES: [&str; 5] = ["prepare", "imports", "engine", "prefixes", "weights"];

pub struct Metrics {
    pub passed: IntCounter,
    pub waits: Histogram,
    pub starts: IntCounter,
    pub failures: IntCounter,
    pub wakes: Histogram,
    pub has_compile_cache: Gauge,
    pub last_stop: Gauge,
    pub unclean_stops: IntCounter,
    refused: IntCounterVec,
    phases: GaugeVec,
    states: GaugeVec,
    queued: Gauge,
    capacity: Gauge,
    active: Gauge,
    registry: Registry,
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> C {
    let metric = metric.expect("its name is valid");
    registry.register(Box::new(metric.clone())).expect("its name is its own");
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("rewarm_serve");
        let counter = |name, help| register(&registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| register(&registry, Gauge::with_opts(opts(name, help)));
        let gauges = |name, by, help| register(&registry, GaugeVec::new(opts(name, help), &[by]));
        let histogram = |name, help| {
            let buckets = BUCKET_SECONDS.map(f64::from).into();
            let opts = HistogramOpts::from(opts(name, help)).buckets(buckets);
            register(&registry, Histogram::with_opts(opts))
        };
        let refused = opts("refused_requests_total", "Requests that the proxy refused.");
        let metrics = Self {
            passed: counter("requests_total", "Requests that were passed to vLLM."),
            waits: histogram("queue_wait_seconds", "How long requests waited for a start."),
            starts: counter("starts_total", "Starts of vLLM."),
            failures: counter("failures_total", "Runs that crashed, hung or never came up."),
            wakes: histogram("wake_seconds", "From a start until vLLM answered."),
            has_compile_cache: gauge("compile_cache_restored", "1 if the latest start had one."),
            last_stop: gauge("stop_seconds", "How long the latest stop took."),
            unclean_stops: counter("unclean_stops_total", "Stops that killed or did not flush."),
            refused: register(&registry, IntCounterVec::new(refused, &["reason"])),
            phases: gauges("wake_phase_seconds", "phase", "The phases of the latest start."),
            states: gauges("state", "state", "1 for the state that vLLM is in."),
            queued: gauge("queued_requests", "Requests that wait for vLLM to start."),
            capacity: gauge("queue_capacity", "How many requests may wait."),
            active: gauge("active_requests", "Requests that vLLM is answering."),
            registry,
        };
        // A series that first appears with a value would hide that value from a rate.
        for name in Refusal::NAMES {
            metrics.refused.with_label_values(&[name]).reset();
        }
        metrics.clear_phases();
        metrics
    }

    pub fn refuse(&self, refusal: Refusal) {
        self.refused.with_label_values(&[refusal.name()]).inc();
    }

    pub fn time(&self, phase: Phase, time: Duration) {
        self.phase(phase).set(time.as_secs_f64());
    }

    pub fn phase(&self, phase: Phase) -> Gauge {
        self.phases.with_label_values(&[PHASES[phase as usize]])
    }

    pub fn clear_phases(&self) {
        PHASES.iter().for_each(|name| self.phases.with_label_values(&[name]).set(0.0));
    }

    pub fn text(&self, gate: &Gate) -> String {
        let status = gate.status();
        for name in State::NAMES {
            self.states.with_label_values(&[name]).set((name == status.state.name()).into());
        }
        self.queued.set(status.queued.into());
        self.active.set(status.active.into());
        self.capacity.set(gate.queue_size.into());
        TextEncoder.encode_to_string(&self.registry.gather()).expect("every metric has a series")
    }
}
