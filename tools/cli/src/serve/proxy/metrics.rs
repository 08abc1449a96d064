//! The proxy's metrics, in Prometheus's text format, so that they can follow vLLM's in one page.

use std::fmt::{Display, Write};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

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
const STATES: [&str; 5] = ["asleep", "starting", "awake", "stopping", "backing_off"];
const REFUSALS: [&str; 4] = ["unauthorized", "queue_full", "queue_timeout", "shutting_down"];

impl State {
    pub fn name(self) -> &'static str {
        STATES[self as usize]
    }
}

impl Refusal {
    pub fn name(self) -> &'static str {
        REFUSALS[self as usize]
    }
}

#[derive(Default)]
pub struct Histogram {
    within: [u64; BUCKET_SECONDS.len()],
    count: u64,
    sum: Duration,
}

#[derive(Default)]
pub struct Counts {
    passed: u64,
    refused: [u64; REFUSALS.len()],
    waits: Histogram,
    pub starts: u64,
    pub failures: u64,
    pub unclean_stops: u64,
    pub wakes: Histogram,
    pub phases: [Duration; PHASES.len()],
    pub has_compile_cache: bool,
    pub last_stop: Duration,
}

#[derive(Default)]
pub struct Metrics(Mutex<Counts>);

struct Page(String);

impl Histogram {
    pub fn add(&mut self, time: Duration) {
        for (count, seconds) in self.within.iter_mut().zip(BUCKET_SECONDS) {
            *count += u64::from(time.as_secs_f64() <= seconds.into());
        }
        (self.count, self.sum) = (self.count + 1, self.sum + time);
    }
}

impl Page {
    fn head(&mut self, name: &str, kind: &str, help: &str) {
        let _ = write!(
            self.0,
            "# HELP rewarm_serve_{name} {help}\n# TYPE rewarm_serve_{name} {kind}\n"
        );
    }

    fn line(&mut self, series: impl Display, value: impl Display) {
        let _ = writeln!(self.0, "rewarm_serve_{series} {value}");
    }

    fn labelled<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (String, V)>,
    ) {
        self.head(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        values.into_iter().for_each(|(label, value)| self.line(format!("{name}{label}"), value));
    }

    fn one(&mut self, name: &str, help: &str, value: impl Display) {
        self.labelled(name, help, [(String::new(), value)]);
    }

    fn histogram(&mut self, name: &str, help: &str, histogram: &Histogram) {
        self.head(name, "histogram", help);
        for (count, seconds) in histogram.within.iter().zip(BUCKET_SECONDS) {
            self.line(format!("{name}_bucket{{le=\"{seconds}\"}}"), count);
        }
        self.line(format!("{name}_bucket{{le=\"+Inf\"}}"), histogram.count);
        self.line(format!("{name}_sum"), histogram.sum.as_secs_f64());
        self.line(format!("{name}_count"), histogram.count);
    }
}

fn labels<const N: usize>(name: &str, values: [&str; N]) -> impl Iterator<Item = String> {
    values.map(|value| format!("{{{name}=\"{value}\"}}")).into_iter()
}

impl Metrics {
    pub fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().expect("no holder panics")
    }

    pub fn refuse(&self, refusal: Refusal) {
        self.counts().refused[refusal as usize] += 1;
    }

    pub fn pass(&self, wait: Option<Duration>) {
        let mut counts = self.counts();
        counts.passed += 1;
        wait.into_iter().for_each(|wait| counts.waits.add(wait));
    }

    pub fn time(&self, phase: Phase, time: Duration) {
        self.counts().phases[phase as usize] = time;
    }

    pub fn text(&self, gate: &Gate) -> String {
        let (counts, status, mut page) = (self.counts(), gate.status(), Page(String::new()));
        let states = STATES.map(|name| u8::from(name == status.state.name()));
        let phases = labels("phase", PHASES).zip(counts.phases.map(|it| it.as_secs_f64()));
        let refused = labels("reason", REFUSALS).zip(counts.refused);
        let restored = u8::from(counts.has_compile_cache);
        page.labelled(
            "state",
            "1 for the state that vLLM is in.",
            labels("state", STATES).zip(states),
        );
        page.one("queued_requests", "Requests that wait for vLLM to start.", status.queued);
        page.one("queue_capacity", "How many requests may wait.", gate.queue_size);
        page.one("active_requests", "Requests that vLLM is answering.", status.active);
        page.one("requests_total", "Requests that were passed to vLLM.", counts.passed);
        page.labelled("refused_requests_total", "Requests that the proxy refused.", refused);
        page.histogram(
            "queue_wait_seconds",
            "How long requests waited for a start.",
            &counts.waits,
        );
        page.one("starts_total", "Starts of vLLM.", counts.starts);
        page.one(
            "failures_total",
            "Runs of vLLM that crashed, hung or never came up.",
            counts.failures,
        );
        page.histogram("wake_seconds", "From a start until vLLM answered.", &counts.wakes);
        page.labelled("wake_phase_seconds", "The phases of the latest start.", phases);
        page.one("compile_cache_restored", "1 if the latest start had a compile cache.", restored);
        page.one("stop_seconds", "How long the latest stop took.", counts.last_stop.as_secs_f64());
        page.one(
            "unclean_stops_total",
            "Stops that killed vLLM or did not flush.",
            counts.unclean_stops,
        );
        page.0
    }
}
