//! When vLLM starts and stops: on demand, when idle, after a crash, and at a signal.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use hyper::StatusCode;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::gate::{State, Status};
use super::metrics::Phase;
use super::run::Run;
use super::{Proxy, routes, upstream};
use crate::Outcome;
use crate::serve::arguments::Arguments;
use crate::serve::keeper::messages::{Order, Report};
use crate::serve::{Options, say};

const START_POLL: Duration = Duration::from_millis(20);
const WORK_POLL: Duration = Duration::from_millis(250);
const HEALTH_EVERY: Duration = Duration::from_secs(10);
/// A busy server may be slow to answer, but not this many times in a row.
const MISSED_CHECKS: u32 = 8;
const FIRST_BACK_OFF: Duration = Duration::from_secs(1);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(60);
/// A run that has served for this long makes up for earlier failures.
const STEADY: Duration = Duration::from_secs(120);
/// If vLLM has never come up, the fault is likelier in its flags than passing.
const FIRST_TRIES: u32 = 3;
/// Bad flags, by vLLM's parser or ours.
const USAGE_STATUS: i32 = 2;

/// Why a run is over.
enum End {
    Idle,
    /// The process is to exit. With whether all requests have finished.
    Closing(bool),
    Failed(String),
}

struct Supervisor<'a> {
    proxy: &'static Proxy,
    options: &'a Options,
    idle_timeout: Duration,
    grace: Duration,
    /// How long the last good start took.
    last_wake: Option<Duration>,
    /// Starts since then.
    tries: u32,
}

/// Returns once the process is to exit, with whether the last stop was clean.
pub async fn run(proxy: &'static Proxy, options: &Options, arguments: &Arguments) -> Outcome {
    let (gate, grace) = (&proxy.gate, options.grace(arguments));
    let idle_timeout = options.idle_timeout.expect("it is what asks for a proxy");
    let mut supervisor =
        Supervisor { proxy, options, idle_timeout, grace, last_wake: None, tries: 0 };
    loop {
        let is_due = |it: &Status| it.state != State::Asleep || it.queued > 0;
        let status = gate.until(|it| is_due(it) || it.close_by.is_some()).await;
        if status.close_by.is_some() {
            return Ok(true);
        }
        say("starting vLLM");
        proxy.metrics.starts.inc();
        gate.enter(State::Starting);
        supervisor.tries += 1;
        // A cache that makes vLLM fail would do so for ever.
        let recompiles = supervisor.tries == FIRST_TRIES || status.failures + 1 == FIRST_TRIES;
        let (end, exit) = match Run::start(arguments, recompiles) {
            Ok(mut run) => {
                let end = supervisor.attend(&mut run).await;
                let exit = supervisor.stop(run, &end).await;
                (end, exit)
            }
            Err(error) => (End::Failed(format!("{error:#}")), None),
        };
        match end {
            End::Closing(has_drained) => return Ok(has_drained && exit == Some(0)),
            End::Idle if gate.status().close_by.is_some() => return Ok(exit == Some(0)),
            End::Idle => supervisor.fall_asleep(),
            End::Failed(why) => supervisor.back_off(&why, exit).await?,
        }
    }
}

impl Supervisor<'_> {
    /// Follows a run until it is time to stop it.
    async fn attend(&mut self, run: &mut Run) -> End {
        let (proxy, socket, began) = (self.proxy, run.socket.clone(), Instant::now());
        proxy.metrics.clear_phases();
        proxy.gate.change(|status| status.expected_at = self.last_wake.map(|time| began + time));
        let follow = async {
            loop {
                match run.report().await {
                    Some(Report::Launched { has_compile_cache }) => {
                        proxy.metrics.has_compile_cache.set(has_compile_cache.into());
                        proxy.metrics.time(Phase::Prepare, began.elapsed());
                    }
                    Some(Report::Weights(time)) => proxy.metrics.time(Phase::Weights, time),
                    Some(Report::Prefixes(time)) => proxy.metrics.time(Phase::Prefixes, time),
                    Some(Report::Exited(status)) => {
                        break format!("it exited with status {status}");
                    }
                    None => break "its parent process has ended".into(),
                }
            }
        };
        let serve = async {
            let started = tokio::select! {
                started = timeout(self.options.start_timeout, self.await_start(&socket, began)) => started,
                _ = proxy.gate.until(|status| status.close_by.is_some()) => return End::Closing(true),
            };
            if started.is_err() {
                return End::Failed("it has not come up within --start-timeout".into());
            }
            (self.last_wake, self.tries) = (Some(began.elapsed()), 0);
            tokio::select! {
                biased;
                has_drained = self.drain(&socket) => End::Closing(has_drained),
                why = self.watch_health(&socket) => End::Failed(why),
                () = self.await_idle(&socket) => End::Idle,
            }
        };
        tokio::select! {
            why = follow => End::Failed(why),
            end = serve => end,
        }
    }

    async fn await_start(&self, socket: &Arc<Path>, began: Instant) {
        let Proxy { frontend, gate, metrics, remembered, .. } = self.proxy;
        // vLLM binds its socket when its imports are done, and listens when its engine is up.
        while !socket.exists() {
            sleep(START_POLL).await;
        }
        let bound_at = Instant::now();
        while upstream::fetch(frontend, socket, "/health").await.is_none() {
            sleep(START_POLL).await;
        }
        for path in routes::REMEMBERED {
            let answer = upstream::fetch(frontend, socket, path).await;
            remembered.lock().expect("no holder panics").extend(answer.map(|body| (path, body)));
        }
        let prepare = Duration::from_secs_f64(metrics.phase(Phase::Prepare).get());
        metrics.time(Phase::Imports, (bound_at - began).saturating_sub(prepare));
        metrics.time(Phase::Engine, bound_at.elapsed());
        metrics.wakes.observe(began.elapsed().as_secs_f64());
        say(format!("vLLM is up after {:.1} s", began.elapsed().as_secs_f64()));
        gate.change(|status| {
            (status.state, status.socket) = (State::Awake, Some(socket.clone()));
            (status.has_started, status.used_at) = (true, Instant::now());
        });
    }

    /// Whether vLLM has requests that no connection waits for, as the Responses API allows. `None`
    /// if it gives no answer.
    async fn has_work(&self, socket: &Path) -> Option<bool> {
        let (_, page) = upstream::ask(&self.proxy.frontend, socket, "/metrics").await?;
        let counts = ["vllm:num_requests_running{", "vllm:num_requests_waiting{"];
        let has_work = String::from_utf8_lossy(&page)
            .lines()
            .filter(|line| counts.iter().any(|name| line.starts_with(name)))
            .any(|line| line.rsplit(' ').next().and_then(|it| it.parse::<f64>().ok()) > Some(0.0));
        Some(has_work)
    }

    async fn await_idle(&self, socket: &Path) {
        let (gate, time) = (&self.proxy.gate, self.idle_timeout);
        let is_idle = || gate.status().idle_at(time).is_some_and(|at| at <= Instant::now());
        loop {
            let status = gate.until(|status| status.idle_at(time).is_some()).await;
            sleep_until(status.used_at + time).await;
            // One that is too busy to answer is not idle, and one that hangs fails its health checks.
            if is_idle() && self.has_work(socket).await != Some(false) {
                gate.change(|status| status.used_at = Instant::now());
            } else if is_idle() {
                return gate.change(|status| status.failures = 0);
            }
        }
    }

    /// After a signal, waits for the requests in flight, for two thirds of the grace period.
    async fn drain(&self, socket: &Path) -> bool {
        let gate = &self.proxy.gate;
        let status = gate.until(|status| status.close_by.is_some()).await;
        say(format!("shutting down, with {} requests in flight", status.active));
        let drained = async {
            gate.until(|status| status.active == 0).await;
            while self.has_work(socket).await == Some(true) {
                sleep(WORK_POLL).await;
            }
        };
        let deadline = status.close_by.expect("it was awaited") - self.grace / 3;
        let has_drained = tokio::select! {
            outcome = timeout_at(deadline, drained) => outcome.is_ok(),
            _ = gate.until(|now| now.close_by != status.close_by) => false,
        };
        if !has_drained {
            say("the requests that are still in flight are cut off");
        }
        has_drained
    }

    async fn watch_health(&self, socket: &Path) -> String {
        let (up_since, mut missed) = (Instant::now(), 0);
        while missed < MISSED_CHECKS {
            sleep(HEALTH_EVERY).await;
            match upstream::ask(&self.proxy.frontend, socket, "/health").await {
                Some((StatusCode::OK, _)) => missed = 0,
                // Its engine is dead, or for a moment it is scaling.
                Some(_) => missed += MISSED_CHECKS / 4,
                None => missed += 1,
            }
            if missed == 0 && up_since.elapsed() >= STEADY {
                self.proxy.gate.change(|status| status.failures = 0);
            }
        }
        "its health checks fail".into()
    }

    /// Has the keeper stop vLLM and flush, and kills it if it overruns. Returns its exit status.
    async fn stop(&self, mut run: Run, end: &End) -> Option<i32> {
        let (Proxy { gate, metrics, .. }, began) = (self.proxy, Instant::now());
        let has_failed = matches!(end, End::Failed(_));
        gate.enter(State::Stopping);
        gate.change(|status| status.failures += u32::from(has_failed));
        if matches!(end, End::Idle) {
            say("vLLM is idle, and is stopped");
        }
        let latest = began + self.grace;
        let deadline = || gate.status().close_by.map_or(latest, |other| other.min(latest));
        run.order(Order::Stop(deadline().saturating_duration_since(began))).await;
        let mut is_hurried = false;
        let has_overrun = loop {
            let close_by = gate.status().close_by;
            let is_needed = |it: &Status| it.close_by.is_none() && (has_failed || it.queued > 0);
            tokio::select! {
                report = run.report() => if report.is_none() { break false },
                () = sleep_until(deadline()) => break true,
                _ = gate.until(|status| status.close_by != close_by) => {}
                _ = gate.until(is_needed), if !is_hurried => {
                    is_hurried = true;
                    run.order(Order::Hurry).await;
                }
            }
        };
        let exit = run.end(has_overrun).await;
        metrics.last_stop.set(began.elapsed().as_secs_f64());
        metrics.unclean_stops.inc_by((exit != Some(0) && !has_failed).into());
        exit
    }

    fn fall_asleep(&self) {
        self.proxy.gate.enter(State::Asleep);
        say("asleep until the next request");
    }

    async fn back_off(&self, why: &str, exit: Option<i32>) -> anyhow::Result<()> {
        let gate = &self.proxy.gate;
        self.proxy.metrics.failures.inc();
        // A keeper that could not even be started has had no stop.
        gate.change(|status| status.failures += u32::from(status.state == State::Starting));
        let status = gate.status();
        if status.close_by.is_some()
            || (self.last_wake.is_none()
                && (exit == Some(USAGE_STATUS) || status.failures >= FIRST_TRIES))
        {
            bail!("vLLM has failed: {why}");
        }
        let pause = LONGEST_BACK_OFF.min(FIRST_BACK_OFF * (1 << (status.failures - 1).min(16)));
        say(format!("vLLM has failed: {why}; the next start is in {} s", pause.as_secs()));
        gate.enter(State::BackingOff);
        gate.change(|it| {
            it.expected_at = Some(Instant::now() + pause + self.last_wake.unwrap_or_default())
        });
        let _ = timeout(pause, gate.until(|status| status.close_by.is_some())).await;
        let is_idle =
            gate.status().idle_at(self.idle_timeout).is_some_and(|at| at <= Instant::now());
        if is_idle && status.failures >= FIRST_TRIES {
            self.fall_asleep();
        }
        Ok(())
    }
}
